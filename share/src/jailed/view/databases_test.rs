//! Tests of SQLite databases in holds, volumes and `undo`, with files that only look like SQLite's.

use std::fs::File;

use belljar_policy::paths::Disposition;
use rustix::fs::OFlags;
use rustix::io::Errno;

use crate::common::ofd::{self, Kind};
use crate::common::sqlite::SHARED_LOCK;
use crate::testing::Fixture;
use crate::{ApplyOptions, UndoOptions, Volume, prepare};

const OLD: &str = "SQLite format 3\0old";
const NEW: &str = "SQLite format 3\0new";

fn forced_apply_error(fixture: &Fixture) -> &'static str {
    let options = ApplyOptions {
        force: true,
        ..ApplyOptions::default()
    };
    fixture.held().apply(&options).unwrap_err().code()
}

/// Whichever file the guest opens first, it keeps the log from that moment, and never sees a later
/// journal. Files that are only named like a database's are left alone.
#[test]
fn copied_as_one() {
    for disposition in [Disposition::Hold, Disposition::Local] {
        for first in ["db", "db-wal"] {
            let files = [("db", OLD), ("db-wal", "rows"), ("notes", "")];
            let fixture = Fixture::new(&files).rule(disposition, "db");
            let fixture = fixture.rule(disposition, "notes");
            let guest = fixture.start();
            guest.close(guest.open(first, OFlags::RDWR).unwrap());
            guest.put("notes", "edited");
            for (path, content) in [("db", NEW), ("db-wal", ""), ("db-journal", "later")] {
                fixture.put(path, content);
            }
            fixture.put("notes-journal", "text");

            assert_eq!(guest.read("db").unwrap(), OLD);
            assert_eq!(guest.read("db-wal").unwrap(), "rows");
            assert_eq!(guest.read("db-journal"), Err(Errno::NOENT));
            assert_eq!(guest.read("notes-journal").unwrap(), "text");
            guest.put("db-journal", "guest");
            assert_eq!(fixture.read("db-journal").unwrap(), "later");
        }
    }
}

#[test]
fn apply_keeps_a_database_whole() {
    let fixture = Fixture::new(&[("db", OLD)]).review();
    let guest = fixture.start();
    guest.put("db", NEW);
    for top in [
        fixture.path("."),
        fixture.spec.held_dir.join("workspace/tree"),
    ] {
        let user = File::open(top.join("db")).unwrap();
        ofd::set(&user, Kind::Read, SHARED_LOCK).unwrap();
        assert_eq!(forced_apply_error(&fixture), "database_in_use");
    }

    fixture.put("db-wal", "the host's rows");
    assert_eq!(forced_apply_error(&fixture), "database_mismatch");
    std::fs::remove_file(fixture.path("db-wal")).unwrap();
    guest.put("db-wal", "the guest's rows");
    for part in ["db", "db-wal"] {
        let error = fixture.apply(&[part]).unwrap_err();
        assert_eq!(error.code(), "database_mismatch", "only {part}");
    }
    assert_eq!(fixture.read("db").unwrap(), OLD);

    fixture.put("db-journal", "\0finished");
    fixture.apply(&[]).unwrap();
    assert_eq!(fixture.read("db").unwrap(), NEW);
    assert_eq!(fixture.read("db-wal").unwrap(), "the guest's rows");
}

#[test]
fn not_a_writable_volume_by_itself() {
    let mut fixture = Fixture::new(&[("../outside/db", OLD)]);
    for readonly in [true, false] {
        fixture.spec.volumes = vec![Volume {
            source: fixture.path("../outside/db"),
            target: "/db".into(),
            readonly,
        }];
        let error = prepare(fixture.spec.clone()).err().map(|e| e.code());
        assert_eq!(error, (!readonly).then_some("path_not_shareable"));
    }
}

#[test]
fn undo_leaves_an_open_database_alone() {
    for changed in ["db", "db-wal"] {
        let fixture = Fixture::new(&[("db", OLD), ("db-wal", OLD)]);
        fixture.start().put(changed, NEW);
        let undo = || {
            fixture
                .journal()
                .undo(&UndoOptions::default(), &mut |_, _| {})
        };
        let user = File::open(fixture.path("db")).unwrap();
        ofd::set(&user, Kind::Read, SHARED_LOCK).unwrap();
        assert_eq!(undo().unwrap_err().code(), "database_in_use");
        assert_eq!(fixture.read(changed).unwrap(), NEW);
        drop(user);
        undo().unwrap();
        assert_eq!(fixture.read(changed).unwrap(), OLD);
    }
}
