//! The host's edits to files that the guest has cached for minutes.

use std::thread::sleep;
use std::time::Duration;

use belljar_tests::{Running, Scratch, TestCommand, eventually, scaled_timeout, tools};
use rustix::process::Signal;

use crate::backend::run_relayed;

const NAMES: [&str; 6] = ["edited", "replaced", "removed", "open", "moved", "linked"];
/// A script that changes each file of [`NAMES`] in the way that its name says. Their sizes go from
/// 2 each to `3 4 0 5 0 6`, where 0 is a missing file.
const EDITS: &str = "cd a/b/c; echo 22 >edited; echo 333 >new; mv new replaced; rm removed
    echo 4444 >new; mv new open; mv moved ..; ln linked ../link; echo 55555 >../link";

/// Creates the files in [`NAMES`], and starts a guest that prints all their sizes whenever one
/// changes. The guest polls with `lstat`, and never reopens a file. Returns once the guest has
/// printed the first sizes.
fn start_size_watcher(scratch: &Scratch, run: TestCommand) -> Running {
    for name in NAMES {
        scratch.write(format!("a/b/c/{name}"), "1\n");
    }
    // The guest caches a file for long only if the file has not changed for three seconds.
    sleep(Duration::from_millis(3100));
    let script = format!(
        r#"exec python3 -uc 'import os, select, sys
os.chdir("a/b/c")
def size(name):
    try: return os.lstat(name).st_size
    except OSError: return 0
held, last = open("open"), None
while not select.select([0], [], [], 0.1)[0]:
    now = [size(name) for name in sys.argv[1:]]
    if now != last: print(*now)
    last = now' {}"#,
        NAMES.join(" ")
    );
    let mut running = run.sh(&script).start();
    running.expect("2 2 2 2 2 2\n");
    running
}

/// Asserts that the guest sees [`EDITS`] well before its cache entries would expire, and then ends
/// the guest.
fn assert_edits_are_seen(running: Running) {
    eventually("the guest sees the edits", scaled_timeout(40), || {
        running.stdout().ends_with("3 4 0 5 0 6\n")
    });
    running.finish().success();
}

#[test]
fn stat_sees_each_kind_of_edit() {
    for run in [Scratch::run, run_relayed] {
        let scratch = Scratch::new();
        let running = start_size_watcher(&scratch, run(&scratch));
        // A new hard link invalidates the guest's whole cache, which would hide a bug in the other
        // edits.
        let (by_name, link) = EDITS.split_once("; ln").unwrap();
        scratch.host(by_name);
        eventually("the guest sees the edits", scaled_timeout(40), || {
            running.stdout().ends_with("3 4 0 5 0 2\n")
        });
        scratch.host(&format!("cd a/b/c; ln{link}"));
        assert_edits_are_seen(running);
    }
}

/// `stat` sees edits even when the host has run out of inotify watches.
#[test]
fn edits_past_inotify_watch_limit() {
    let scratch = Scratch::new();
    let limit = r#"echo 1 >/proc/sys/user/max_inotify_watches && exec "$@""#;
    let run = TestCommand::from(scratch.command("unshare"))
        .args(["--map-root-user", "sh", "-c", limit, "sh"])
        .arg(tools::binary())
        .args(["run", "--vmm", &tools::vmm()]);
    let running = start_size_watcher(&scratch, run);
    scratch.host(EDITS);
    assert_edits_are_seen(running);
}

/// `stat` sees edits whose events were lost because the inotify queue overflowed.
#[test]
fn edits_after_inotify_overflow() {
    let scratch = Scratch::new();
    let running = start_size_watcher(&scratch, scratch.run());
    running.signal(Signal::STOP);
    let queue_size = scratch.read("/proc/sys/fs/inotify/max_queued_events");
    // inotify merges consecutive identical events, so alternate between two files.
    for number in 0..=queue_size.trim().parse::<u32>().unwrap() {
        scratch.write(["even", "odd"][number as usize % 2], "x");
    }
    scratch.host(EDITS);
    running.signal(Signal::CONT);
    assert_edits_are_seen(running);
}

/// A directory listing always includes the host's and the guest's latest change.
#[test]
fn listings_are_never_stale() {
    let scratch = Scratch::new();
    for path in ["d/a", "d/.envrc"] {
        scratch.write(path, "");
    }
    let wait_until_cacheable = || sleep(Duration::from_millis(3100));
    wait_until_cacheable();
    let script =
        r#"while read -r step change; do $change; echo "$step" $(ls -A d) $(ls -A d); done"#;
    let mut running = scratch.run().arg("--name=box").sh(script).start();
    let mut expect = |step: &str, change: &str, names: &str| {
        running.write(&format!("{step} {change}\n"));
        running.expect(&format!("{step} {names} {names}\n"));
    };
    expect("1", ":", ".envrc a");
    // This restores the directory's modification time, as `tar` and `rsync` do.
    scratch.host("touch -r d ../time; touch d/b; touch -r ../time d");
    wait_until_cacheable();
    expect("2", ":", ".envrc a b");
    expect("3", "rm d/.envrc", "a b");
    scratch.belljar(["discard", "box"]).output().success();
    expect("4", "sleep 1.1", ".envrc a b");
    running.finish().success();
}

/// The guest's `git commit -a` sees what the host has written through a mapping.
#[test]
fn mapped_write_is_committed() {
    let scratch = super::repository(&[("data", "old text\n")]);
    // The guest caches a file for long only if the file has not changed for three seconds.
    sleep(Duration::from_millis(3100));
    scratch.host("git update-index --refresh");
    // Reading a file makes the guest fetch its attributes once more, so nothing reads it last.
    let script = "git status -s; git status -s; echo ready; read x; sleep 2; git commit -qam edit";
    let mut running = scratch.run().sh(script).start();
    running.expect("ready\n");
    scratch.host(
        r#"python3 -c 'import mmap, os
mmap.mmap(os.open("data", os.O_RDWR), 0)[:4] = b"NEW!"'"#,
    );
    running.write("\n");
    running.finish().success();
    assert_eq!(scratch.host("git show HEAD:data"), "NEW!text\n");
}

/// A program that watches the directories in its arguments, and prints each event's mask and name
/// until it sees `last`.
const WATCHER: &str = r#"
import ctypes, os, struct, sys
libc = ctypes.CDLL(None)
events = libc.inotify_init()
CREATE_OR_DELETE = 0x300
for path in sys.argv[1:]: libc.inotify_add_watch(events, path.encode(), CREATE_OR_DELETE)
print("ready", flush=True)
while data := os.read(events, 4096):
    while data:
        _, mask, _, length = struct.unpack("iIII", data[:16])
        name, data = data[16:16 + length].rstrip(b"\0").decode(), data[16 + length:]
        print(hex(mask), name, flush=True)
        if name == "last": sys.exit()
"#;

/// Watchers fire in read-only volumes too, but not for a hidden name. The replay of the host's
/// changes leaves the host's files, the journal and the guest's own mounts as they are.
#[test]
fn replay_changes_nothing() {
    for run in [Scratch::run, run_relayed] {
        let scratch = Scratch::new();
        scratch.write("watch.py", WATCHER);
        scratch.host("mkdir covered ../volume; touch again covered/mine");
        let script = "ls covered; mount -t tmpfs none covered; echo guest >covered/mine
            python3 -S watch.py . /volume; cat covered/mine";
        let options = [
            "--name=box",
            "--user=root",
            "--hide=key",
            "-v../volume:/volume:ro",
        ];
        let mut running = run(&scratch).args(options).sh(script).start();
        running.expect("ready\n");
        scratch.host("rm again covered/mine; echo host >again; touch key ../volume/new");
        let stat = "stat -c '%i %a %s %y %z' again";
        let before = scratch.host(stat);
        scratch.write("last", "");

        let finished = running.finish();
        let events = "0x200 again\n0x100 again\n0x100 new\n0x100 last\n";
        assert_eq!(finished.success(), format!("mine\nready\n{events}guest\n"));
        assert_eq!(scratch.host(stat), before);
        assert!(!finished.stderr.contains("changed"), "{}", finished.stderr);
        let recorded = scratch.belljar(["diff", "--all", "box"]).output();
        assert_eq!(recorded.text(), "");
    }
}
