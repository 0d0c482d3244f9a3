//! Tests of owners, root's rights, extended attributes and files without a name.

use std::fs::{self, Permissions};
use std::os::unix::fs::{MetadataExt, PermissionsExt};

use belljar_policy::paths::Disposition::{Hide, Readonly};
use rustix::fs::{OFlags, XattrFlags};
use rustix::io::Errno;
use zerocopy::IntoBytes;

use super::wire::{ROOT, SetattrIn, op, set};
use crate::testing::{Fixture, FuseResult, Guest, TOP, become_ordinary_user};
use crate::{UndoOptions, Undone};

fn undo(fixture: &Fixture, to: Option<&str>, paths: &[&str]) -> Undone {
    let options = UndoOptions {
        to: to.map(String::from),
        paths: paths.iter().map(Into::into).collect(),
        ..UndoOptions::default()
    };
    fixture.journal().undo(&options, &mut |_, _| {}).unwrap()
}

fn chown_node(guest: &Guest, node: u64, id: u32) -> FuseResult<()> {
    let to = SetattrIn {
        valid: set::UID | set::GID,
        uid: id,
        gid: id,
        ..Default::default()
    };
    guest.setattr(node, to).map(drop)
}

fn chown(guest: &Guest, path: &str, id: u32) -> FuseResult<()> {
    chown_node(guest, guest.node(path)?, id)
}

fn owners<const N: usize>(guest: &Guest, paths: [&str; N]) -> [u32; N] {
    paths.map(|path| guest.stat(path).unwrap().uid)
}

fn set_xattr(guest: &Guest, path: &str, name: &str, value: &str) -> FuseResult<()> {
    let head = [u32::try_from(value.len()).unwrap(), 0];
    let parts = [head.as_bytes(), name.as_bytes(), b"\0", value.as_bytes()];
    guest
        .call(op::SETXATTR, guest.node(path)?, &parts)
        .map(drop)
}

fn get_xattr(guest: &Guest, path: &str, name: &str) -> FuseResult<String> {
    let parts = [[100u32, 0].as_bytes(), name.as_bytes(), b"\0"];
    let value = guest.call(op::GETXATTR, guest.node(path)?, &parts)?;
    Ok(String::from_utf8(value).unwrap())
}

fn host_xattr(fixture: &Fixture, path: &str, name: &str) -> Option<String> {
    let mut value = [0; 100];
    let length = rustix::fs::getxattr(fixture.path(path), name, &mut value).ok()?;
    Some(String::from_utf8_lossy(&value[..length]).into())
}

fn set_host_xattr(fixture: &Fixture, path: &str, name: &str, value: &str) {
    let flags = XattrFlags::empty();
    rustix::fs::setxattr(fixture.path(path), name, value.as_bytes(), flags).unwrap();
}

fn host_mode(fixture: &Fixture, path: &str) -> u32 {
    fs::metadata(fixture.path(path)).unwrap().mode() & 0o7777
}

/// The sandbox's user may be another in the next run. What the host makes anew is that user's.
#[test]
fn owners_outlast_the_run() {
    let mut fixture = Fixture::new(&[("mine", ""), ("given", ""), ("replaced", "")]);
    let mut guest = fixture.start();
    chown(&guest, "given", 5).unwrap();
    chown(&guest, "replaced", 5).unwrap();
    guest.caller = 7;
    guest.put("data/file", "");
    guest.symlink("data/link", "file").unwrap();
    guest.put("node_modules/a", "");
    drop(guest);

    fs::rename(fixture.path("data"), fixture.path("moved")).unwrap();
    fixture.put("next", "");
    fs::rename(fixture.path("next"), fixture.path("replaced")).unwrap();
    fixture.next_sandbox();
    let guest = fixture.start();
    chown_node(&guest, ROOT, 1000).unwrap();
    assert_eq!(
        owners(&guest, ["mine", "replaced", "given"]),
        [1000, 1000, 5]
    );
    let made = ["moved", "moved/file", "moved/link", "node_modules/a"];
    assert_eq!(owners(&guest, made), [7; 4]);
    let on_host = ["mine", "given", "moved"].map(|it| fixture.path(it).metadata().unwrap().uid());
    assert_eq!(on_host, [on_host[0]; 3]);
}

/// A change of owner copies nothing, and a later copy keeps the owner.
#[test]
fn owners_follow_copies() {
    let files = [
        (".envrc", ""),
        (".env", "PORT=1\n"),
        ("d/a", ""),
        ("frozen", ""),
    ];
    let fixture = Fixture::new(&files).rule(Readonly, "frozen");
    let guest = fixture.start();
    for path in [".envrc", ".env", "d", "d/a"] {
        chown(&guest, path, 5).unwrap();
    }
    assert_eq!(chown(&guest, "frozen", 5), Err(Errno::ROFS));
    assert!(!fixture.spec.held_dir.join("workspace/tree/.envrc").exists());
    guest.put(".envrc", "new");
    guest.put(".env", "PORT=2\n");
    guest.rename("d", "node_modules").unwrap();
    let paths = [".envrc", ".env", "node_modules", "node_modules/a"];
    assert_eq!(owners(&guest, paths), [5; 4]);
}

#[test]
fn undo_restores_owners() {
    let fixture = Fixture::new(&[("mine", "")]);
    let mut guest = fixture.start();
    guest.caller = 7;
    guest.put("data/base/1", "row");
    drop(guest);

    for paths in [&["data"][..], &[]] {
        let guest = fixture.start();
        guest.remove_all("data");
        if paths.is_empty() {
            chown(&guest, "mine", 5).unwrap();
        }
        drop(guest);
        undo(&fixture, None, paths);
        let paths = ["data", "data/base", "data/base/1", "mine"];
        assert_eq!(owners(&fixture.start(), paths), [7, 7, 7, 0]);
    }
}

#[test]
fn root_passes_closed_modes() {
    become_ordinary_user();
    let fixture = Fixture::new(&[("m/sub/a", "mine"), ("m/b", "mine"), ("other/", "")]);
    for path in ["m/sub/a", "m/b", "m/sub", "m"] {
        fs::set_permissions(fixture.path(path), Permissions::from_mode(0o555)).unwrap();
    }
    let before = fixture.snapshot();
    let guest = fixture.start();
    guest.put("node_modules/d/a", "local");
    for path in ["m/sub/a", "m/sub", "node_modules/d"] {
        guest.chmod(guest.node(path).unwrap(), 0).unwrap();
    }

    assert_eq!(guest.read("m/sub/a").unwrap(), "mine");
    set_xattr(&guest, "m/sub/a", "user.a", "1").unwrap();
    guest.link("m/sub/a", "m/twin").unwrap();
    assert_eq!(guest.read("m/twin").unwrap(), "mine");
    guest.put("m/sub/new", "x");
    guest.put("node_modules/d/new", "x");
    guest.rename("m/sub", "other/sub").unwrap();
    assert_eq!(guest.stat("other/sub").unwrap().mode, libc::S_IFDIR);
    assert_eq!(
        ["m", "other/sub"].map(|it| host_mode(&fixture, it)),
        [0o555, 0]
    );
    for dir in ["m", "other", "node_modules"] {
        guest.remove_all(dir);
    }
    assert_eq!(fixture.snapshot().len(), 0);

    undo(&fixture, None, &[]);
    assert_eq!(fixture.snapshot(), before);
    for dir in ["m", "m/sub"] {
        assert_eq!(host_mode(&fixture, dir), 0o555);
        fs::set_permissions(fixture.path(dir), Permissions::from_mode(0o755)).unwrap();
    }
}

/// The guest cannot change the mode of these, so the mode goes on protecting them.
#[test]
fn guarded_modes_are_not_lifted() {
    become_ordinary_user();
    let files = [("frozen", "x"), (".envrc", "x"), ("../outside/canary", "x")];
    let fixture = Fixture::new(&files).rule(Readonly, "frozen");
    fs::hard_link(fixture.path("../outside/canary"), fixture.path("link")).unwrap();
    let guest = fixture.start();
    for path in ["frozen", ".envrc", "link"] {
        fs::set_permissions(fixture.path(path), Permissions::from_mode(0o000)).unwrap();
        assert_eq!(guest.read(path), Err(Errno::ACCESS), "{path}");
    }
    // Removing a name needs no permission on the file, though the journal must copy it.
    guest.unlink("link").unwrap();
    assert_eq!(host_mode(&fixture, "../outside/canary"), 0);
}

#[test]
fn xattrs_follow_the_rules() {
    let files = [
        ("a", ""),
        (".envrc", ""),
        ("frozen", ""),
        ("../outside/canary", ""),
    ];
    let fixture = Fixture::new(&files).rule(Readonly, "frozen");
    fs::hard_link(fixture.path("../outside/canary"), fixture.path("link")).unwrap();
    set_host_xattr(&fixture, ".envrc", "user.host", "1");
    let guest = fixture.start();
    for path in ["a", ".envrc", "link"] {
        set_xattr(&guest, path, "user.a", "2").unwrap();
        assert_eq!(get_xattr(&guest, path, "user.a").unwrap(), "2");
    }
    assert_eq!(get_xattr(&guest, ".envrc", "user.host").unwrap(), "1");
    assert_eq!(set_xattr(&guest, "frozen", "user.a", ""), Err(Errno::ROFS));
    for name in [
        "security.capability",
        "trusted.a",
        "system.posix_acl_access",
    ] {
        assert_eq!(set_xattr(&guest, "a", name, "x"), Err(Errno::OPNOTSUPP));
    }
    let on_host = files.map(|(path, _)| host_xattr(&fixture, path, "user.a"));
    assert_eq!(on_host, [Some("2".into()), None, None, None]);
}

/// A file's attributes may repeat its secret. A file that is masked only by name is like any other.
#[test]
fn masked_files_show_no_xattrs() {
    const SECRET: &str = "API_KEY=madeUp4Tests9x8y7z6w5v\n";
    let paths = ["a/.env", "b/.env", "c/.env", "d/.env"];
    let fixture = Fixture::new(&paths.map(|path| (path, SECRET)));
    fixture.put(".env", "PORT=1\n");
    for path in paths.into_iter().chain([".env"]) {
        set_host_xattr(&fixture, path, "user.url", "token");
    }
    let guest = fixture.start();
    guest.rename("b/.env", "renamed").unwrap();
    let mut text = guest.read("c/.env").unwrap();
    text.push_str("PORT=2\n");
    guest.put("c/.env", text);
    for path in ["a/.env", "renamed", "c/.env"] {
        assert_eq!(get_xattr(&guest, path, "user.url"), Err(Errno::NODATA));
    }
    let deleted = guest.open("d/.env", OFlags::RDONLY).unwrap();
    fs::remove_file(fixture.path("d/.env")).unwrap();
    let listed = guest.call(op::LISTXATTR, deleted.node, &[[100u32, 0].as_bytes()]);
    assert_eq!(listed.unwrap(), b"");

    set_xattr(&guest, ".env", "user.a", "1").unwrap();
    assert_eq!(get_xattr(&guest, ".env", "user.a").unwrap(), "1");
    fixture.apply(&["c"]).unwrap();
    for path in [".env", "c/.env"] {
        assert_eq!(host_xattr(&fixture, path, "user.url").unwrap(), "token");
    }
}

#[test]
fn apply_lands_xattrs_with_their_file() {
    let fixture = Fixture::new(&[("a", "old")]).review();
    set_host_xattr(&fixture, "a", "user.host", "1");
    let guest = fixture.start();
    guest.put("a", "new");
    guest.mkdir("d").unwrap();
    for path in ["a", "d"] {
        set_xattr(&guest, path, "user.a", "2").unwrap();
    }
    assert_eq!(set_xattr(&guest, "", "user.a", "2"), Err(Errno::OPNOTSUPP));
    assert_eq!(host_xattr(&fixture, "a", "user.a"), None);
    fixture.apply(&[]).unwrap();
    for (path, name, value) in [
        ("a", "user.host", "1"),
        ("a", "user.a", "2"),
        ("d", "user.a", "2"),
    ] {
        assert_eq!(host_xattr(&fixture, path, name).unwrap(), value);
    }
}

/// A value that the host has set since stays, and the `undo` can be taken back too.
#[test]
fn undo_restores_xattrs() {
    let paths = ["kept", "dir", "moved", "written", "deleted", "hosts"];
    let fixture = Fixture::new(&[("dir/", "")]);
    for path in paths {
        if path != "dir" {
            fixture.put(path, "mine");
        }
        set_host_xattr(&fixture, path, "user.a", "old");
    }
    let values = |name| paths.map(|path| host_xattr(&fixture, path, name).unwrap_or_default());

    set_xattr(&fixture.start(), "kept", "user.a", "only this").unwrap();
    assert_eq!(undo(&fixture, None, &[]).changes.len(), 1);
    assert_eq!(values("user.a"), ["old"; 6]);

    let guest = fixture.start();
    guest.rename("moved", "elsewhere").unwrap();
    for path in ["kept", "dir", "elsewhere", "written", "deleted", "hosts"] {
        set_xattr(&guest, path, "user.a", "new").unwrap();
        set_xattr(&guest, path, "user.b", "added").unwrap();
    }
    guest.put("written", "guest's");
    guest.unlink("deleted").unwrap();
    set_host_xattr(&fixture, "hosts", "user.a", "host");
    let checkpoint = undo(&fixture, None, &[]).checkpoint.unwrap();
    assert_eq!(
        values("user.a"),
        ["old", "old", "old", "old", "old", "host"]
    );
    assert_eq!(values("user.b"), [""; 6]);

    undo(&fixture, Some(&checkpoint.to_string()), &[]);
    assert_eq!(values("user.a"), ["new", "new", "", "new", "", "host"]);
}

#[test]
fn unnamed_files_follow_the_rules() {
    let fixture = Fixture::new(&[("taken", "mine")]).rule(Hide, "key");
    let before = fixture.snapshot();
    let guest = fixture.start();
    let link = |node: u64, name: &str| {
        let parts = [node.as_bytes(), name.as_bytes(), b"\0"];
        guest.call(op::LINK, TOP, &parts).map(drop)
    };
    for name in ["a", ".envrc"] {
        let file = guest.create_unnamed(TOP).unwrap();
        guest.write_at(file, 0, "early").unwrap();
        assert_eq!(link(file.node, "taken"), Err(Errno::EXIST));
        assert_eq!(link(file.node, "key"), Err(Errno::ACCESS));
        link(file.node, name).unwrap();
        guest.write_at(file, 5, " late").unwrap();
        guest.close(file);
        assert_eq!(guest.read(name).unwrap(), "early late");
    }
    assert_eq!(fixture.read("a").unwrap(), "early late");
    assert_eq!(fixture.changes(), ["added .envrc"]);

    // A deleted file is no such file, and gets no name again.
    let deleted = guest.open("taken", OFlags::RDONLY).unwrap();
    guest.unlink("taken").unwrap();
    assert_eq!(link(deleted.node, "back"), Err(Errno::STALE));
    undo(&fixture, None, &[]);
    assert_eq!(fixture.snapshot(), before);
}
