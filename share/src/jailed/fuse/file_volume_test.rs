//! Single-file volumes whose file the host replaces.

use std::fs;
use std::os::unix::fs::{MetadataExt, symlink};

use rustix::fs::OFlags;
use rustix::io::Errno;

use crate::Volume;
use crate::testing::{Fixture, Guest};

const CONF: &str = "../outside/conf";

fn start(readonly: bool) -> (Fixture, Guest) {
    let mut fixture = Fixture::new(&[(CONF, "old\n"), ("../outside/canary", "canary")]);
    fixture.spec.volumes.push(Volume {
        source: fixture.path(CONF),
        target: "/mnt/conf".into(),
        readonly,
    });
    let mut guest = fixture.start();
    guest.switch_to("volume0");
    (fixture, guest)
}

fn replace(fixture: &Fixture, content: &str) {
    fixture.put("../outside/new", content);
    fs::rename(fixture.path("../outside/new"), fixture.path(CONF)).unwrap();
}

/// That holds while the guest has the old file open, too.
#[test]
fn writes_reach_the_new_file() {
    let (fixture, guest) = start(false);
    let append = OFlags::WRONLY | OFlags::APPEND;
    let early = guest.open("", append).unwrap();
    replace(&fixture, "second\n");
    let late = guest.open("", append).unwrap();
    guest.write_at(late, 4, "a\n").unwrap();
    guest.close(late);
    assert_eq!(fixture.read(CONF).unwrap(), "second\na\n");

    replace(&fixture, "third\n");
    guest.write_at(early, 4, "b\n").unwrap();
    guest.close(early);
    assert_eq!(fixture.read(CONF).unwrap(), "third\nb\n");

    replace(&fixture, "4");
    guest.chmod(guest.top, 0o600).unwrap();
    assert_eq!(fixture.path(CONF).metadata().unwrap().mode(), 0o100600);

    // A file that was last opened for reading must be opened again for a write.
    replace(&fixture, "fifth");
    assert_eq!(guest.read("").unwrap(), "fifth");
    let file = guest.open("", OFlags::WRONLY).unwrap();
    guest.write_at(file, 0, "F").unwrap();
    assert_eq!(fixture.read(CONF).unwrap(), "Fifth");
}

#[test]
fn readonly_volume_follows_too() {
    let (fixture, guest) = start(true);
    replace(&fixture, "longer than before");
    assert_eq!(guest.stat("").unwrap().size, 18);
    assert_eq!(guest.read("").unwrap(), "longer than before");
    assert_eq!(guest.open("", OFlags::WRONLY).unwrap_err(), Errno::ROFS);
    assert_eq!(guest.chmod(guest.top, 0o600), Err(Errno::ROFS));
}

/// The jail gets no access to the directory. Neither a file that was moved away nor the target of a
/// symlink is written.
#[test]
fn only_the_name_is_shared() {
    let (fixture, guest) = start(false);
    assert_eq!(guest.server.grants().len(), 4);

    fs::rename(fixture.path(CONF), fixture.path("../outside/backup")).unwrap();
    let truncate = OFlags::WRONLY | OFlags::TRUNC;
    assert_eq!(guest.open("", truncate).unwrap_err(), Errno::NOENT);
    assert_eq!(guest.chmod(guest.top, 0), Err(Errno::PERM));

    symlink("canary", fixture.path(CONF)).unwrap();
    assert_eq!(guest.open("", truncate).unwrap_err(), Errno::LOOP);
    assert_eq!(guest.read("").unwrap(), "old\n");
    assert_eq!(fixture.read("../outside/backup").unwrap(), "old\n");
    assert_eq!(fixture.read("../outside/canary").unwrap(), "canary");
}
