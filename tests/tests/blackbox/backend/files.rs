//! Shares (the host directories and files that a guest sees), on the back end under test.

use std::ffi::OsStr;
use std::fs;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;

use belljar_tests::{Scratch, TestCommand};

/// Returns the `belljar run` command to test.
type RunFn = fn(&Scratch) -> TestCommand;

/// Defines two tests for each function: one with the back end's own file transport, and one with
/// the vsock relay.
macro_rules! direct_and_relayed {
    ($($name:ident,)*) => {
        mod direct {
            $(#[test] fn $name() { super::$name(super::Scratch::run) })*
        }
        mod relayed {
            $(#[test] fn $name() { super::$name(crate::backend::run_relayed) })*
        }
    };
}

direct_and_relayed! {
    git_and_python_project,
    root_cannot_bypass_share_rules,
    concurrent_writers,
    open_sees_latest_content,
}

/// Git and a Python test suite work in a real repository.
fn git_and_python_project(run: RunFn) {
    let scratch = Scratch::new();
    scratch.write("sums.py", "def add(a, b):\n    return a + b\n");
    scratch.write(
        "test_sums.py",
        "import sums, unittest\n\
         class Sums(unittest.TestCase):\n    \
             def test_add(self): self.assertEqual(sums.add(1, 2), 3)\n",
    );
    scratch.write(".gitignore", "__pycache__/\n");
    let log = scratch.write("log", "host\n");
    // Git hashes a file that is as new as its index, whatever the file system.
    scratch.host(
        "touch -d 2020-01-01 * .gitignore
         git init -q && git config user.name T && git config user.email t@example.com
         git add -A && git commit -qm first",
    );
    let owner = fs::metadata(&log).unwrap().uid();

    let script = r#"test "$(id -u)" != 0
           index=$(sha1sum < .git/index)
           test -z "$(git status --porcelain)"
           test "$index" = "$(sha1sum < .git/index)"
           python3 -m unittest 2>&1 | tail -1
           echo guest >> log
           printf '#!/bin/sh\necho ran\n' > s && chmod +x s && ln -s s l && ./l
           git status --porcelain
           git add -A && git commit -qm second"#;
    let output = run(&scratch).sh(script).output().success();
    assert_eq!(output, "OK\nran\n M log\n?? l\n?? s\n");
    assert_eq!(scratch.read("log"), "host\nguest\n");
    assert_eq!(fs::metadata(&log).unwrap().uid(), owner);
    assert_eq!(
        scratch.host(
            "git status --porcelain; git fsck --strict; git log --format=%s; readlink l; ./s"
        ),
        "second\nfirst\ns\nran\n"
    );
}

/// Root in the guest cannot get past any rule of any share.
fn root_cannot_bypass_share_rules(run: RunFn) {
    let mut scratch = Scratch::new();
    scratch.workspace = scratch.outside(OsStr::from_bytes(b"a b,c:d \xff"));
    scratch.write("vendor/lib", "vendored");
    let canary = scratch.write(scratch.outside("canary"), "untouched");
    fs::hard_link(&canary, scratch.workspace.join("linked")).unwrap();
    let read_only = scratch.write(scratch.outside("ro/file"), "read only");
    let single = scratch.write(scratch.outside("single"), "one ");
    fs::create_dir(scratch.outside("rw")).unwrap();

    let output = run(&scratch)
        .args(["--user", "root", "--readonly", "vendor/"])
        .args([
            "-v",
            "../ro:/mnt/ro:ro",
            "-v",
            "../rw:/mnt/rw",
            "-v",
            "../single:/mnt/single",
        ])
        // Root owns these files, so for most users this is a share of another user's files.
        .args(["-v", "/usr/share/common-licenses:/mnt/foreign:ro"])
        .sh(
            r#"fails() { if sh -c "$1" 2>/dev/null; then echo "worked: $1"; fi; }
               python3 -c 'import ctypes; REMOUNT_BIND = 32 | 4096
exit(ctypes.CDLL(None).mount(None, b"/mnt/ro", None, REMOUNT_BIND, None))'
               for file in /mnt/ro/file vendor/lib; do
                   cat $file; echo
                   fails "echo x >> $file"; fails "rm $file"; fails "chmod 777 $file"
                   fails "mv $file moved"; fails "ln $file hard"; fails "touch $file.new"
               done
               fails 'mknod null c 1 3'
               grep -q . /mnt/foreign/*
               echo written > /mnt/rw/file; echo two >> /mnt/single
               echo changed > linked; cat linked
               echo > "$(printf 'odd \377')"
               touch setid; chown 1234:1234 setid; chmod 6755 setid"#,
        )
        .output()
        .success();
    assert_eq!(output, "read only\nvendored\nchanged\n");
    let contents = [
        read_only,
        "vendor/lib".into(),
        canary,
        single,
        scratch.outside("rw/file"),
    ];
    assert_eq!(
        contents.map(|path| scratch.read(path)),
        [
            "read only",
            "vendored",
            "untouched",
            "one two\n",
            "written\n"
        ]
    );
    assert_eq!(scratch.read(OsStr::from_bytes(b"odd \xff")), "\n");
    let [setid, ours] =
        ["setid", "."].map(|name| fs::metadata(scratch.workspace.join(name)).unwrap());
    assert_eq!((setid.mode(), setid.uid()), (0o100755, ours.uid()));
}

/// A Python program that renames files and writes to SQLite from many processes at once, and then
/// tries a memory mapping, a lock and an unlinked file. It prints `ok 100` if all 4 × 25 rows
/// arrived.
const CONCURRENT_WRITERS: &str = r#"
import fcntl, mmap, os, sqlite3

def together(count, work):
    for number in range(count):
        if os.fork() == 0:
            work(number)
            os._exit(0)
    assert [os.wait()[1] for _ in range(count)] == [0] * count

def replace(number):
    for _ in range(12):
        with open(f"tmp{number}", "w") as file: file.write("x" * (100 + number) + "end")
        os.rename(f"tmp{number}", "target")
        with open("target") as file: assert file.read().endswith("end")
together(16, replace)

def insert(number):
    db = sqlite3.connect("db", timeout=600, isolation_level=None)
    db.execute("pragma synchronous=off")
    for _ in range(25): db.execute("insert into t values (?, randomblob(3000))", (number,))
    db.close()
db = sqlite3.connect("db")
db.executescript("pragma journal_mode=wal; create table t(n, b)")
db.close()
together(4, insert)
db = sqlite3.connect("db")
print(*db.execute("pragma integrity_check").fetchone(), *db.execute("select count(*) from t").fetchone())

with open("mapped", "w+b") as file:
    file.truncate(5000)
    with mmap.mmap(file.fileno(), 0) as pages: pages[4090:4100] = b"0123456789"

with open("gone", "w+") as file, open("gone") as other:
    fcntl.flock(file, fcntl.LOCK_EX)
    try: fcntl.flock(other, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError: print("locked")
    os.unlink("gone")
    os.fchmod(file.fileno(), 0o600)
    print("unlinked", file=file, flush=True)
    print(other.read(), end="")
"#;

/// Renames, SQLite, memory mappings and locks work correctly with many writers.
fn concurrent_writers(run: RunFn) {
    let scratch = Scratch::new();
    scratch.write("storm.py", CONCURRENT_WRITERS);
    assert_eq!(
        run(&scratch).sh("python3 storm.py").output().success(),
        "ok 100\nlocked\nunlinked\n"
    );
    assert_eq!(&scratch.read("mapped")[4090..4100], "0123456789");
    assert!(scratch.read("target").ends_with("end"));
}

/// Opening a file in the guest gives the host's latest content.
fn open_sees_latest_content(run: RunFn) {
    let scratch = Scratch::new();
    scratch.write("file", "0\n");
    let script = r#"while read -r turn; do read -r line < file; echo "$turn=$line."; done"#;
    let mut running = run(&scratch).sh(script).start();
    for (turn, content) in ["0", "1", "much longer", "2", "replaced"]
        .into_iter()
        .enumerate()
    {
        let new = scratch.write(
            if turn < 3 { "file" } else { "new" },
            format!("{content}\n"),
        );
        fs::rename(new, scratch.workspace.join("file")).unwrap();
        running.write(&format!("{turn}\n"));
        running.expect(&format!("{turn}={content}."));
    }
    running.finish().success();
}
