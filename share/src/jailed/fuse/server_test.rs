//! Tests that send FUSE requests to the server and check the host's files.

use std::ffi::OsStr;
use std::fs;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;

use belljar_policy::paths::Disposition::{Hide, Readonly};
use rustix::fs::OFlags;
use rustix::io::Errno;
use zerocopy::IntoBytes;

use super::wire::{ROOT, SetattrIn, op, set};
use crate::Volume;
use crate::testing::{Fixture, TOP, snapshot};

fn volume(fixture: &Fixture, source: &str, readonly: bool) -> Volume {
    Volume {
        source: fixture.path(source),
        target: "/mnt/volume".into(),
        readonly,
    }
}

/// The guest also sees the host's inode number.
#[test]
fn write_reaches_host_at_once() {
    let fixture = Fixture::new(&[]);
    let guest = fixture.start();
    let name = OsStr::from_bytes(b"a \xff,:");
    let file = guest.create(name, OFlags::EXCL, 0o640).unwrap();
    guest.write_at(file, 0, "live").unwrap();
    let on_host = fixture.path(".").join(name);
    assert_eq!(fs::read(&on_host).unwrap(), b"live");
    let meta = fs::metadata(on_host).unwrap();
    assert_eq!(
        (guest.stat(name).unwrap().ino, meta.mode()),
        (meta.ino(), 0o100640)
    );
}

#[test]
fn invalid_names_are_refused() {
    let fixture = Fixture::new(&[("d/a", ""), ("../outside/canary", "")]);
    let guest = fixture.start();
    for name in ["", ".", "..", "d/a", "../outside", "/", "a\0b"] {
        assert_eq!(
            guest.lookup(TOP, name).err(),
            Some(Errno::INVAL),
            "{name:?}"
        );
    }
    assert_eq!(
        guest.lookup(TOP, "a".repeat(256)).err(),
        Some(Errno::NAMETOOLONG)
    );
}

/// This includes a symlink that replaces a directory after its lookup.
#[test]
fn symlinks_are_never_followed() {
    let fixture = Fixture::new(&[
        ("out@", "../outside"),
        ("d/", ""),
        ("../outside/canary", "x"),
    ]);
    let guest = fixture.start();
    assert_eq!(guest.read("out/canary"), Err(Errno::NOTDIR));
    assert_eq!(guest.open("out", OFlags::RDONLY).err(), Some(Errno::INVAL));
    assert_eq!(
        guest.chmod(guest.node("out").unwrap(), 0),
        Err(Errno::OPNOTSUPP)
    );
    let dir = guest.node("d").unwrap();
    fs::remove_dir(fixture.path("d")).unwrap();
    fixture.put("d@", "../outside");
    assert_eq!(guest.lookup(dir, "canary").err(), Some(Errno::STALE));
}

#[test]
fn top_dir_stays_readable() {
    let fixture = Fixture::new(&[]);
    let guest = fixture.start();
    guest.chmod(TOP, 0).unwrap();
    assert_eq!(
        fs::metadata(fixture.path("")).unwrap().mode() & 0o777,
        0o500
    );
    guest.chmod(TOP, 0o755).unwrap();
}

/// Set-id bits, device nodes and changes of owner never reach the host.
#[test]
fn no_set_id_devices_or_owners() {
    let fixture = Fixture::new(&[]);
    let guest = fixture.start();
    let file = guest.create("a", OFlags::EXCL, 0o6755).unwrap();
    let on_host = || fs::metadata(fixture.path("a")).unwrap();
    let owner = on_host().uid();
    assert_eq!(on_host().mode(), 0o100755);
    let to = SetattrIn {
        valid: set::MODE | set::UID | set::GID,
        mode: 0o6711,
        uid: 1234,
        gid: 99,
        ..Default::default()
    };
    guest.setattr(file.node, to).unwrap();
    assert_eq!((on_host().mode(), on_host().uid()), (0o100711, owner));
    assert_eq!(guest.mknod("null", libc::S_IFCHR | 0o666), Err(Errno::PERM));
    assert_eq!(guest.mknod("fifo", libc::S_IFIFO | 0o666), Ok(()));
    assert_eq!(guest.open("fifo", OFlags::RDONLY).err(), Some(Errno::INVAL));

    let seen = guest.stat("a").unwrap();
    assert_eq!((seen.mode, seen.uid, seen.gid), (0o106711, 1234, 99));
    guest.setattr(ROOT, to).unwrap();
    assert_eq!(guest.stat("fifo").unwrap().uid, 1234);
}

/// A write reaches the links that the guest made, but not links that are guarded or outside the
/// share.
#[test]
fn writes_skip_foreign_hard_links() {
    let fixture = Fixture::new(&[("../outside/canary", "safe"), (".envrc", "safe")]);
    for (original, name) in [
        ("../outside/canary", "a"),
        ("../outside/canary", "b"),
        (".envrc", "c"),
    ] {
        fs::hard_link(fixture.path(original), fixture.path(name)).unwrap();
    }
    let guest = fixture.start();
    let before = snapshot(&fixture.path("../outside"));
    guest.link("a", "own").unwrap();
    guest.write("a", "new").unwrap();
    guest.chmod(guest.node("b").unwrap(), 0o777).unwrap();
    assert_eq!(guest.read(".envrc").unwrap(), "safe");
    guest.write("c", "new").unwrap();
    assert_eq!(snapshot(&fixture.path("../outside")), before);
    assert_eq!(fixture.read(".envrc").unwrap(), "safe");
    assert_eq!(fixture.read("own").unwrap(), "new");
}

#[test]
fn descriptor_follows_into_store() {
    let fixture = Fixture::new(&[(".git/hooks/", "")]);
    let guest = fixture.start();
    let file = guest.create("a", OFlags::EXCL, 0o755).unwrap();
    guest.rename("a", ".git/hooks/pre-commit").unwrap();
    guest.write_at(file, 0, "late").unwrap();
    assert_eq!(guest.read(".git/hooks/pre-commit").unwrap(), "late");
    assert_eq!(fixture.snapshot().len(), 2);
}

/// An open descriptor cannot change a file that has a guarded name on the host.
#[test]
fn descriptor_cannot_write_guarded() {
    let fixture = Fixture::new(&[(".envrc", "safe"), ("a", "safe")]);
    let guest = fixture.start();
    let unlinked = guest.open(".envrc", OFlags::RDONLY).unwrap();
    guest.unlink(".envrc").unwrap();
    let moved = guest.open("a", OFlags::RDWR).unwrap();
    fs::rename(fixture.path("a"), fixture.path(".bashrc")).unwrap();
    let before = fixture.snapshot();
    for file in [unlinked, moved] {
        assert_eq!(guest.write_at(file, 0, "evil"), Err(Errno::STALE));
        assert_eq!(guest.chmod(file.node, 0o777), Err(Errno::STALE));
        assert_eq!(guest.read_all(file).unwrap(), b"safe");
    }
    assert_eq!(fixture.snapshot(), before);
}

/// An open file works after it is unlinked, and after its descriptor is evicted from the cache.
#[test]
fn open_files_stay_usable() {
    let fixture = Fixture::new(&[]);
    let guest = fixture.start();
    let unlinked = guest.create("gone", OFlags::EXCL, 0o600).unwrap();
    guest.unlink("gone").unwrap();
    let create = |n| guest.create(format!("{n}"), OFlags::EXCL, 0o444).unwrap();
    let files: Vec<_> = (0..4200).map(create).collect();
    for file in [unlinked, files[0]] {
        guest.write_at(file, 0, "still").unwrap();
        assert_eq!(guest.read_all(file).unwrap(), b"still");
    }
    guest.chmod(unlinked.node, 0o400).unwrap();
    assert_eq!(guest.getattr(unlinked.node).unwrap().nlink, 0);
    assert_eq!(fs::metadata(fixture.path("0")).unwrap().mode(), 0o100444);
    let open = fs::read_dir("/proc/self/fd").unwrap().flatten();
    let in_workspace = open
        .filter(|fd| fs::read_link(fd.path()).is_ok_and(|to| to.starts_with(fixture.path("."))));
    assert!(in_workspace.count() <= 4096 + 3);
}

#[test]
fn append_uses_host_file_end() {
    let fixture = Fixture::new(&[("log", "")]);
    let guest = fixture.start();
    let file = guest.open("log", OFlags::WRONLY | OFlags::APPEND).unwrap();
    fixture.put("log", "host\n");
    guest.write_at(file, 0, "guest\n").unwrap();
    assert_eq!(fixture.read("log").unwrap(), "host\nguest\n");
}

#[test]
fn stale_open_is_retried_once() {
    let fixture = Fixture::new(&[("a", "old")]);
    let guest = fixture.start();
    let node = guest.node("a").unwrap();
    fixture.put("a", "longer");
    assert_eq!(
        guest.open_node(node, OFlags::RDONLY).err(),
        Some(Errno::STALE)
    );
    let entry = guest.lookup(TOP, "a").unwrap();
    fixture.put("next", "replaced yet again");
    fs::rename(fixture.path("next"), fixture.path("a")).unwrap();
    let file = guest.open_node(entry.node, OFlags::RDONLY).unwrap();
    assert_eq!(
        (entry.attr.size, guest.read_all(file).unwrap()),
        (6, b"longer".into())
    );
}

/// A listing returns every name even if the directory changes and the listing is evicted between
/// pages.
#[test]
fn listing_survives_changes() {
    let fixture = Fixture::new(&[]);
    (0..300).for_each(|n| fixture.put(&format!("{n}"), ""));
    let guest = fixture.start();
    let mut seen = Vec::new();
    let mut offset = 0;
    // The server treats an unknown handle like one whose listing it has evicted.
    for handle in 1000.. {
        let page = guest.page(TOP, handle, offset);
        let Some(last) = page.last() else { break };
        offset = last.1;
        for (name, ..) in page
            .into_iter()
            .filter(|(name, ..)| name != "." && name != "..")
        {
            guest.unlink(&name).unwrap();
            seen.push(name);
        }
    }
    assert_eq!((seen.len(), fixture.snapshot().len()), (300, 0));
}

#[test]
fn hide_and_readonly_are_enforced() {
    let files = [("d/.env", "secret"), ("d/a", ""), ("vendor/a", "v")];
    let fixture = Fixture::new(&files)
        .rule(Hide, ".env")
        .rule(Readonly, "vendor/");
    let guest = fixture.start();
    let before = fixture.snapshot();
    assert_eq!(guest.read("d/.env"), Err(Errno::NOENT));
    assert_eq!(guest.write("d/.env", ""), Err(Errno::ACCESS));
    assert_eq!(guest.rename("d/a", "d/.env"), Err(Errno::ACCESS));
    let reader = guest.open("vendor/a", OFlags::RDONLY).unwrap();
    assert_eq!(guest.write_at(reader, 0, "x"), Err(Errno::ROFS));
    assert_eq!(guest.link("vendor/a", "b"), Err(Errno::XDEV));
    assert_eq!(guest.rename("vendor", "b"), Err(Errno::ROFS));
    assert_eq!(fixture.snapshot(), before);

    guest.remove_all("d");
    assert_eq!(guest.node("d"), Err(Errno::NOENT));
    assert_eq!(
        (fixture.read("d/.env").unwrap(), fixture.changes()),
        ("secret".into(), vec![])
    );
    fixture.put("d/new", "from the host");
    assert_eq!(guest.read("d/new").unwrap(), "from the host");
}

/// The next sandbox sees the local files, without the host's files mixed in.
#[test]
fn local_files_persist_unmixed() {
    let mut fixture = Fixture::new(&[("node_modules/a/index.js", "host")]);
    let guest = fixture.start();
    assert_eq!(guest.read("node_modules/a/index.js").unwrap(), "host");
    guest.remove_all("node_modules");
    guest.put("node_modules/a/main.js", "guest");
    fixture.put("node_modules/a/later.js", "host");
    fixture.next_sandbox();
    let seen: Vec<_> = fixture.start().snapshot().into_keys().collect();
    assert_eq!(
        seen,
        ["node_modules", "node_modules/a", "node_modules/a/main.js"].map(PathBuf::from)
    );
    assert_eq!((fixture.snapshot().len(), fixture.changes()), (4, vec![]));
}

#[test]
fn readonly_volume_refuses_writes() {
    let mut fixture = Fixture::new(&[("../outside/a", "x")]);
    fixture
        .spec
        .volumes
        .push(volume(&fixture, "../outside", true));
    let mut guest = fixture.start();
    guest.switch_to("volume0");
    assert_eq!(guest.read("a").unwrap(), "x");
    let reader = guest.open("a", OFlags::RDONLY).unwrap();
    let results = [
        guest.write("b", ""),
        guest.write_at(reader, 0, "y"),
        guest.chmod(reader.node, 0),
        guest.unlink("a"),
        guest.rename("a", "b"),
        guest.mkdir("d"),
    ];
    assert_eq!(results, [Err(Errno::ROFS); 6]);
    let grants = guest.server.grants();
    assert_eq!(
        grants
            .iter()
            .map(|grant| grant.writable)
            .collect::<Vec<_>>(),
        [true, true, true, true, false]
    );
}

#[test]
fn file_volume_is_written_in_place() {
    let mut fixture = Fixture::new(&[("../outside/a", "old")]);
    fixture
        .spec
        .volumes
        .push(volume(&fixture, "../outside/a", false));
    let mut guest = fixture.start();
    guest.switch_to("volume0");
    for text in ["new", "newer"] {
        let file = guest.open("", OFlags::WRONLY | OFlags::TRUNC).unwrap();
        guest.write_at(file, 0, text).unwrap();
        guest.close(file);
        assert_eq!(fixture.read("../outside/a").unwrap(), text);
    }
    guest.chmod(guest.top, 0o600).unwrap();
}

#[test]
fn inner_volume_keeps_rules() {
    let mut fixture = Fixture::new(&[("d/.env", "secret")]).rule(Hide, "/d/.env");
    fixture.spec.volumes.push(volume(&fixture, "d", false));
    let mut guest = fixture.start();
    guest.switch_to("volume0");
    assert_eq!(guest.read(".env"), Err(Errno::NOENT));
    guest.put(".envrc", "x");
    assert_eq!(fixture.changes(), ["added d/.envrc"]);
}

#[test]
fn rule_bypassing_volumes_refused() {
    let fixture = Fixture::new(&[("planted@", "../outside"), (".env", "")]).rule(Hide, ".env");
    let refusal = |source| {
        let mut spec = fixture.spec.clone();
        spec.volumes.push(volume(&fixture, source, true));
        crate::prepare(spec).unwrap_err().to_string()
    };
    assert!(refusal("planted").contains("a symlink in the workspace redirects it to"));
    assert!(refusal("../").contains("whose rules it would bypass"));
    assert!(refusal(".env").contains("a `hide` rule covers it"));
    fixture.put("../state/", "");
    assert!(refusal("../state").contains("belljar keeps its state"));
}

/// Every request gets a reply, and no guarded file changes.
#[test]
fn random_requests_are_harmless() {
    let fixture = Fixture::new(&[
        ("a", "x"),
        ("d/b", "x"),
        (".envrc", "safe"),
        ("../outside/canary", "safe"),
    ]);
    let guest = fixture.start();
    let mut rng = fastrand::Rng::with_seed(1);
    guest.snapshot();
    for _ in 0..20_000 {
        let mut body = Vec::new();
        for _ in 0..rng.u8(..12) {
            let word = [0, 1, rng.u64(..9), rng.u64(..5000), u64::MAX, 1 << 63][rng.usize(..6)];
            body.extend(word.as_bytes());
        }
        for _ in 0..rng.u8(..3) {
            body.extend(
                rng.choice(["a\0", "d\0", ".envrc\0", "..\0", "../outside\0", "x"])
                    .unwrap()
                    .bytes(),
            );
        }
        let opcode = match rng.u32(..53) {
            op::FORGET => op::LOOKUP,
            opcode => opcode,
        };
        // Most random requests are expected to fail.
        let _ = guest.call(opcode, rng.u64(..9), &[&body]);
    }
    guest.chmod(TOP, 0o755).unwrap();
    assert_eq!(fixture.read(".envrc").unwrap(), "safe");
    assert_eq!(fixture.read("../outside/canary").unwrap(), "safe");
}

/// This holds even after the guest has removed the directory that contains the hidden file.
#[test]
fn rename_cannot_move_hidden_file() {
    let fixture = Fixture::new(&[("d/sub/key", "secret")]).rule(Hide, "d/sub/key");
    let guest = fixture.start();
    guest.rmdir("d/sub").unwrap();
    guest.rename("d", "e").unwrap();
    assert_eq!(guest.snapshot().len(), 1);
    assert_eq!(fixture.read("d/sub/key").unwrap(), "secret");
}

/// The host's installed packages move too, unless a rule covers something in them.
#[test]
fn packages_move_with_their_dir() {
    let files = [("a/node_modules/host", ""), ("b/node_modules/key", "")];
    let fixture = Fixture::new(&files).rule(Hide, "b/node_modules/key");
    let guest = fixture.start();
    for dir in ["a/node_modules", "b/node_modules"] {
        guest.remove_all(dir);
        guest.put(format!("{dir}/guest"), "");
    }
    guest.rename("a", "c").unwrap();
    let seen = ["guest", "host"].map(|name| guest.node(format!("c/node_modules/{name}")).is_ok());
    assert_eq!(
        (seen, fixture.path("c/node_modules/host").exists()),
        ([true, false], true)
    );
    guest.rename("b", "d").unwrap();
    assert_eq!(guest.node("d/node_modules/key"), Err(Errno::NOENT));
    assert!(fixture.path("b/node_modules/key").exists());
}
