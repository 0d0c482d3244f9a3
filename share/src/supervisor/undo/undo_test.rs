//! Tests of `undo`, `history` and the summary, with a fake guest.

use std::fs::{self, File};
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use rustix::fs::{OFlags, XattrFlags, getxattr, setxattr};
use rustix::io::Errno;

use super::model_test::{assert_same, exact_tree};
use crate::testing::{Fixture, Guest, snapshot};
use crate::{
    Action, CheckpointKind, Error, Expiry, Journal, Result, UndoOptions, Undone, Unrestorable,
    Volume,
};

pub(super) fn undo_with(
    fixture: &Fixture,
    change: impl FnOnce(&mut UndoOptions),
) -> Result<Undone> {
    let mut options = UndoOptions::default();
    change(&mut options);
    fixture.journal().undo(&options, &mut |_, _| {})
}

pub(super) fn undo(fixture: &Fixture) -> Undone {
    undo_with(fixture, |_| {}).unwrap()
}

fn undo_to(fixture: &Fixture, to: impl ToString) -> Undone {
    undo_with(fixture, |options| options.to = Some(to.to_string())).unwrap()
}

pub(super) fn paths<const N: usize>(names: [&str; N]) -> [PathBuf; N] {
    names.map(PathBuf::from)
}

fn write_at(guest: &Guest, path: &str, offset: u64, text: &str) {
    let file = guest.open(path, OFlags::RDWR).unwrap();
    guest.write_at(file, offset, text).unwrap();
    guest.close(file);
}

fn read_at(fixture: &Fixture, path: &str, offset: u64) -> [u8; 4] {
    let mut bytes = [0; 4];
    File::open(fixture.path(path))
        .unwrap()
        .read_exact_at(&mut bytes, offset)
        .unwrap();
    bytes
}

/// Creates a sparse file of 10 GiB, with `user` in its middle.
fn create_large(fixture: &Fixture, path: &str) {
    let file = File::create(fixture.path(path)).unwrap();
    file.set_len(10 << 30).unwrap();
    file.write_all_at(&b"user".repeat(1 << 18), 5 << 30)
        .unwrap();
}

#[test]
fn later_host_edit_is_a_conflict() {
    let fixture = Fixture::new(&[("a", "first"), ("b", "first"), ("c", "first")]);
    let guest = fixture.start();
    guest.put("a", "guest");
    guest.put("b", "guest");
    guest.put("new/guests", "guest");
    guest.chmod(guest.node("c").unwrap(), 0o755).unwrap();
    for path in ["a", "c", "new/users"] {
        fixture.put(path, "the user's");
    }
    let error = undo_with(&fixture, |_| {}).unwrap_err();
    assert!(
        matches!(&error, Error::UndoConflicts { paths: found } if *found == paths(["a"])),
        "{error}"
    );
    assert_eq!(fixture.read("b").unwrap(), "guest");

    let planned = undo_with(&fixture, |options| options.dry_run = true).unwrap();
    let changes = [
        (Action::Modified, "b".into()),
        (Action::Deleted, "new/guests".into()),
    ];
    assert_eq!(
        (&planned.changes[..], planned.checkpoint),
        (&changes[..], None)
    );
    undo_with(&fixture, |options| options.keep_mine = true).unwrap();
    let texts = || ["a", "b", "c", "new/users"].map(|path| fixture.read(path).unwrap());
    assert_eq!(texts(), ["the user's", "first", "the user's", "the user's"]);

    let forced = undo_with(&fixture, |options| options.force = true).unwrap();
    assert_eq!(texts()[0], "first");
    undo_to(&fixture, forced.checkpoint.unwrap());
    assert_eq!(texts()[0], "the user's");
}

/// The default gives the user's last edit during the run, and a checkpoint gives its own moment.
#[test]
fn edits_during_the_run_come_back() {
    let fixture = Fixture::new(&[("a", "first")]);
    let guest = fixture.start();
    for text in ["an edit", "the last edit"] {
        guest.put("a", "guest");
        fixture.put("a", text);
    }
    guest.unlink("a").unwrap();
    undo(&fixture);
    assert_eq!(fixture.read("a").unwrap(), "the last edit");
    assert!(undo(&fixture).is_empty());
    undo_to(&fixture, "start");
    assert_eq!(fixture.read("a").unwrap(), "first");
    undo_to(&fixture, "0.1");
    assert_eq!(fixture.read("a").unwrap(), "an edit");
}

#[test]
fn held_and_local_changes_are_taken_back() {
    let fixture = Fixture::new(&[
        (".envrc", "1"),
        (".vscode/tasks.json", "1"),
        ("node_modules/a/i.js", "1"),
    ]);
    let guest = fixture.start();
    let first = (fixture.snapshot(), guest.snapshot());
    guest.put(".envrc", "2");
    guest.remove_all(".vscode");
    guest.remove_all("node_modules");
    guest.put("node_modules/b/i.js", "2");
    let last = guest.snapshot();

    undo_with(&fixture, |options| {
        options.paths = paths([".vscode/tasks.json"]).into()
    })
    .unwrap();
    assert_eq!(fixture.changes(), ["modified .envrc"]);
    undo(&fixture);
    assert_eq!(fixture.changes(), [""; 0]);
    assert_eq!((fixture.snapshot(), guest.snapshot()), first);

    let (runs, _) = fixture.journal().history().unwrap();
    let first_undo = runs[0]
        .checkpoints
        .iter()
        .find(|it| it.kind == CheckpointKind::BeforeUndo);
    undo_to(&fixture, first_undo.unwrap().id);
    assert_eq!(
        (fixture.snapshot(), guest.snapshot()),
        (first.0, last),
        "nothing lands"
    );
}

#[test]
fn apply_and_discard_can_be_undone() {
    let fixture = Fixture::new(&[("a", "1"), ("dir/b", "1")]).review();
    let first = exact_tree(&fixture.path("."));
    let guest = fixture.start();
    guest.put("a", "2");
    guest.put("c", "2");
    guest.remove_all("dir");
    let held = fixture.changes();
    let last_checkpoint = || {
        fixture.journal().history().unwrap().0[0]
            .checkpoints
            .pop()
            .unwrap()
    };

    fixture.apply(&[]).unwrap();
    assert_eq!(last_checkpoint().kind, CheckpointKind::BeforeApply);
    undo_to(&fixture, last_checkpoint().id);
    assert_same(&exact_tree(&fixture.path(".")), &first, "after apply");
    assert_eq!(fixture.changes(), held);

    fixture.held().discard(&[]).unwrap();
    undo_to(&fixture, last_checkpoint().id);
    assert_eq!(
        (fixture.changes(), guest.read("a").unwrap()),
        (held, "2".into())
    );
}

/// A held deletion that a later run has taken over must not be left for its `apply`.
#[test]
fn held_changes_are_found_in_the_next_run() {
    let mut fixture = Fixture::new(&[(".envrc", "1")]);
    fixture.start().unlink(".envrc").unwrap();
    let mut journal = fixture.journal();
    let earlier = fixture.held();
    fixture.next_sandbox();
    earlier
        .transfer_to(&fixture.spec.held_dir)
        .unwrap()
        .unwrap()
        .confirm()
        .unwrap();
    assert_eq!(fixture.changes(), ["deleted .envrc"]);
    journal
        .undo(&UndoOptions::default(), &mut |_, _| {})
        .unwrap();
    assert_eq!(fixture.changes(), [""; 0]);
}

#[test]
fn volumes_are_restored() {
    let mut fixture = Fixture::new(&[("../data/a", "1"), ("../outside/conf", "1")]);
    for name in ["data", "outside/conf"] {
        fixture.spec.volumes.push(Volume {
            source: fixture.path(&format!("../{name}")),
            target: Path::new("/").join(name),
            readonly: false,
        });
    }
    let mut guest = fixture.start();
    guest.switch_to("volume0");
    guest.unlink("a").unwrap();
    guest.switch_to("volume1");
    let file = guest
        .open_node(guest.top, OFlags::WRONLY | OFlags::TRUNC)
        .unwrap();
    guest.write_at(file, 0, "guest").unwrap();
    guest.close(file);
    assert_eq!(
        fixture.held().summary().unwrap().lost,
        [fixture.path("../data/a")]
    );

    let own_checkpoint = undo(&fixture).checkpoint.unwrap();
    assert_eq!(
        ["../data/a", "../outside/conf"].map(|path| fixture.read(path).unwrap()),
        ["1", "1"]
    );

    fs::remove_dir_all(fixture.path("../data")).unwrap();
    let gone = (fixture.path("../data"), Unrestorable::DirectoryGone);
    assert_eq!(undo_to(&fixture, own_checkpoint).unrestorable, [gone]);
    assert_eq!(
        fixture.read("../outside/conf").unwrap(),
        "guest",
        "the rest is restored"
    );
}

#[test]
fn large_file_is_saved_in_blocks() {
    let fixture = Fixture::new(&[]);
    create_large(&fixture, "disk");
    let guest = fixture.start();
    write_at(&guest, "disk", 5 << 30, &"x".repeat(4096));
    assert!(fixture.journal().size().unwrap() < 256 << 10);
    let undone = undo(&fixture);
    assert_eq!(&read_at(&fixture, "disk", 5 << 30), b"user");
    undo_to(&fixture, undone.checkpoint.unwrap());
    assert_eq!(&read_at(&fixture, "disk", 5 << 30), b"xxxx");

    // The blocks fit no other file.
    let other = File::create(fixture.path("other")).unwrap();
    other.set_len(10 << 30).unwrap();
    other
        .set_modified(fixture.path("disk").metadata().unwrap().modified().unwrap())
        .unwrap();
    fs::rename(fixture.path("other"), fixture.path("disk")).unwrap();
    let forced = undo_with(&fixture, |options| options.force = true).unwrap();
    assert_eq!(
        forced.unrestorable,
        [("disk".into(), Unrestorable::ChangedOnHost)]
    );
    assert_eq!(read_at(&fixture, "disk", 5 << 30), [0; 4]);
}

/// Neither the guest's deletions and renames nor their undo copy a large file.
#[test]
fn large_file_is_never_copied() {
    let fixture = Fixture::new(&[("dir/", "")]);
    let names = ["deleted", "dir/moved"];
    names
        .into_iter()
        .for_each(|path| create_large(&fixture, path));
    let inodes = || {
        names.map(|path| {
            fixture
                .path(path)
                .metadata()
                .map(|it| (it.ino(), it.nlink()))
                .ok()
        })
    };
    let first = inodes();
    let guest = fixture.start();
    guest.unlink("deleted").unwrap();
    guest.rename("dir", "elsewhere").unwrap();
    for _ in 0..2 {
        let undone = undo(&fixture);
        assert_eq!(inodes(), first);
        assert!(fixture.journal().size().unwrap() < 256 << 10);
        undo_to(&fixture, undone.checkpoint.unwrap());
        assert_eq!(inodes(), [None, None]);
    }
}

/// A process that still has a deleted file open must not change the journal's version.
#[test]
fn file_with_a_writer_is_copied() {
    let fixture = Fixture::new(&[("hosts", "first"), ("guests", "first")]);
    let guest = fixture.start();
    let on_host = File::options()
        .write(true)
        .open(fixture.path("hosts"))
        .unwrap();
    let in_guest = guest.open("guests", OFlags::RDWR).unwrap();
    guest.unlink("hosts").unwrap();
    guest.unlink("guests").unwrap();
    on_host.write_all_at(b"later", 0).unwrap();
    guest.write_at(in_guest, 0, "later").unwrap();
    assert_eq!(guest.getattr(in_guest.node).unwrap().nlink, 0);
    undo(&fixture);
    assert_eq!(
        ["hosts", "guests"].map(|path| fixture.read(path).unwrap()),
        ["first", "first"]
    );
}

#[test]
fn extended_attributes_are_restored() {
    let fixture = Fixture::new(&[("deleted", "1"), ("written", "1")]);
    let files = ["deleted", "written"].map(|name| fixture.path(name));
    for file in &files {
        setxattr(file, "user.note", b"mine", XattrFlags::empty()).unwrap();
    }
    let guest = fixture.start();
    guest.unlink("deleted").unwrap();
    guest.put("written", "2");
    undo(&fixture);
    for file in &files {
        let mut value = [0; 4];
        getxattr(file, "user.note", &mut value).unwrap();
        assert_eq!(&value, b"mine");
    }
}

#[test]
fn guest_symlink_is_not_followed() {
    let fixture = Fixture::new(&[("dir/a", "1"), ("dir/b", "1"), ("../outside/a", "canary")]);
    let guest = fixture.start();
    guest.remove_all("dir");
    guest.symlink("dir", "../outside").unwrap();
    undo_with(&fixture, |options| options.paths = paths(["dir/a"]).into()).unwrap();
    assert_eq!(fixture.read("../outside/a").unwrap(), "canary");
    assert_eq!(
        ["dir/a", "dir/b"].map(|path| fixture.read(path)),
        [Some("1".into()), None]
    );
    let typo = undo_with(&fixture, |options| options.paths = paths(["dri"]).into());
    assert!(matches!(typo, Err(Error::NothingRecorded { .. })));
}

/// A change on the host in the middle of an undo makes it roll back.
#[test]
fn all_or_nothing() {
    let fixture = Fixture::new(&[("a", "1"), ("dir/b", "1"), ("z", "1")]);
    let guest = fixture.start();
    guest.put("a", "2");
    guest.rename("dir", "moved").unwrap();
    guest.put("z", "2");
    let mut last = exact_tree(&fixture.path("."));
    let mut interfere = |done, total| {
        if done + 1 == total {
            assert_eq!(fixture.read("a").unwrap(), "1");
            fixture.put("z", "the user's");
        }
    };
    let failed = fixture
        .journal()
        .undo(&UndoOptions::default(), &mut interfere);
    assert!(
        matches!(failed, Err(Error::UndoConflicts { .. })),
        "{failed:?}"
    );
    assert_eq!(fixture.read("z").unwrap(), "the user's");
    let mut found = exact_tree(&fixture.path("."));
    for tree in [&mut found, &mut last] {
        tree.remove(Path::new("z"));
    }
    assert_same(&found, &last, "rolled back");
}

#[test]
fn damage_is_named_and_the_rest_restored() {
    let names = ["aaaa", "bbbb", "cccc", "dddd"];
    let fixture = Fixture::new(&names.map(|name| (name, name)));
    let guest = fixture.start();
    names
        .into_iter()
        .for_each(|name| guest.unlink(name).unwrap());
    let dir = fixture.journal().path().to_owned();
    let log = dir.join("guest/0/log");
    let mut bytes = fs::read(&log).unwrap();
    let name = bytes
        .windows(4)
        .position(|window| window == b"bbbb")
        .unwrap();
    bytes[name] = b'x';
    fs::write(&log, bytes).unwrap();
    fs::write(dir.join("guest/0/2"), "").unwrap();
    fs::write(dir.join("manifest.json"), "").unwrap();

    assert!(fixture.held().summary().unwrap().incomplete);
    let undone = undo(&fixture);
    assert_eq!(undone.damaged_logs, [log]);
    assert_eq!(
        undone.unrestorable,
        [("cccc".into(), Unrestorable::Damaged)]
    );
    assert_eq!(
        fixture.snapshot().into_keys().collect::<Vec<_>>(),
        paths(["aaaa", "dddd"])
    );
}

/// The journal comes first: without it, the host's files stay as they are.
#[test]
fn unrecorded_change_fails() {
    let fixture = Fixture::new(&[("a", "1"), ("dir/", "")]);
    let first = exact_tree(&fixture.path("."));
    let guest = fixture.start();
    fs::remove_dir_all(fixture.journal().path().join("guest")).unwrap();
    let file = guest.open("a", OFlags::RDWR).unwrap();
    let results = [
        guest.write_at(file, 0, "2"),
        guest.write("a", "2"),
        guest.write("b", "2"),
        guest.chmod(file.node, 0o600),
        guest.rename("a", "b"),
        guest.unlink("a"),
        guest.rmdir("dir"),
    ];
    assert_eq!(results, [Err(Errno::NOENT); 7]);
    assert_same(&exact_tree(&fixture.path(".")), &first, "refused");
}

/// An agent that works and then wipes the directory loses nothing.
#[test]
fn deletions_get_a_checkpoint() {
    let fixture = Fixture::new(&[("src/users", "1")]);
    let guest = fixture.start();
    guest.put("src/users", "hours of work");
    guest.put("src/new", "more");
    guest.remove_all("src");
    let (runs, _) = fixture.journal().history().unwrap();
    let [start, automatic] = &runs[0].checkpoints[..] else {
        panic!("{runs:?}");
    };
    assert_eq!(automatic.kind, CheckpointKind::BeforeDeletion);
    let counts = [start.changes, automatic.changes, runs[0].changes];
    assert_eq!(
        counts.map(|it| (it.added, it.modified, it.deleted)),
        [(1, 1, 0), (0, 0, 2), (0, 0, 1)]
    );
    undo_to(&fixture, automatic.id);
    assert_eq!(
        ["src/users", "src/new"].map(|path| fixture.read(path).unwrap()),
        ["hours of work", "more"]
    );
}

/// An applied edit has the real values around it.
#[test]
fn landed_patch_shows_no_secret() {
    const LINE: &str = "API_KEY=sk_live_madeUp0123456789abcdefgh\n";

    let fixture = Fixture::new(&[(".env", LINE), ("keys.conf", LINE), ("plain", LINE)]);
    let fixture = fixture.rule(belljar_policy::paths::Disposition::Mask, "keys.conf");
    let guest = fixture.start();
    for path in [".env", "keys.conf", "plain"] {
        guest.put(path, guest.read(path).unwrap() + "PORT=1\n");
    }
    fixture.apply(&[]).unwrap();
    let journal = fixture.journal();
    let landed = journal.landed(&[]).unwrap();
    let shows_value = |change| format!("{:?}", landed.patch(change)).contains("madeUp");
    assert_eq!(
        Vec::from_iter(landed.changes.iter().map(shows_value)),
        [false, false, true]
    );
}

/// A later run's undo gives a large file a new inode, which the earlier run's blocks must still fit.
#[test]
fn runs_are_undone_in_turn() {
    let mut fixture = Fixture::new(&[]);
    File::create(fixture.path("db"))
        .unwrap()
        .set_len(20 << 20)
        .unwrap();
    write_at(&fixture.start(), "db", 0, "once");
    let mut earlier = fixture.journal();
    fixture.next_sandbox();
    fixture.start().unlink("db").unwrap();
    undo(&fixture);
    assert_eq!(&read_at(&fixture, "db", 0), b"once");
    assert!(
        earlier
            .undo(&UndoOptions::default(), &mut |_, _| {})
            .unwrap()
            .is_complete()
    );
    assert_eq!(read_at(&fixture, "db", 0), [0; 4]);
}

/// `git stash` and `git stash pop` write the guest's bytes again, during the run or after it.
#[test]
fn rewriting_the_same_bytes_is_no_edit() {
    let fixture = Fixture::new(&[("a", "first"), ("b", "first")]);
    let guest = fixture.start();
    let rewrite = |path| {
        fixture.put("copy", &fixture.read(path).unwrap());
        File::open(fixture.path("copy"))
            .unwrap()
            .set_modified(SystemTime::UNIX_EPOCH)
            .unwrap();
        fs::rename(fixture.path("copy"), fixture.path(path)).unwrap();
    };
    for text in ["trash", "more trash"] {
        guest.put("a", text);
        guest.put_locked("new", text);
        ["a", "new"].into_iter().for_each(rewrite);
        fixture.put("b", "the user's");
        guest.put("b", text);
    }
    assert_eq!(undo(&fixture).with_host_versions, paths(["b"]));
    assert_eq!(
        ["a", "new"].map(|path| fixture.read(path)),
        [Some("first".into()), None]
    );
}

/// Writing the same bytes or a cache is no change, and deleting packages is one.
#[test]
fn latest_run_with_changes() {
    let mut fixture = Fixture::new(&[
        ("a", "1"),
        ("__pycache__/a.pyc", "1"),
        ("node_modules/a/i.js", "1"),
    ]);
    let journals_dir = fixture.spec.journal.clone().unwrap().journals_dir;
    let mut run = |change: fn(&Guest)| {
        fixture.next_sandbox();
        change(&fixture.start());
        let latest = Journal::with_latest_changes(Journal::list(&journals_dir).unwrap().0);
        latest.unwrap().unwrap().0.id() == fixture.journal().id()
    };
    assert!(run(|guest| guest.put("a", "2")));
    assert!(!run(|guest| guest.put("a", "2")));
    assert!(!run(|guest| guest.put_locked("__pycache__/a.pyc", "2")));
    assert!(run(|guest| guest.unlink("node_modules/a/i.js").unwrap()));
}

#[test]
fn labels() {
    let fixture = Fixture::new(&[]);
    let guest = fixture.start();
    guest.put("a", "1");
    for bad in ["", "7", "1.2", "start", "a\x1b[2J"] {
        assert!(
            matches!(
                fixture.journal().checkpoint(Some(bad)),
                Err(Error::BadLabel { .. })
            ),
            "{bad:?}"
        );
    }
    fixture.journal().checkpoint(Some("tests pass")).unwrap();
    guest.put("a", "2");
    undo_to(&fixture, "tests pass");
    assert_eq!(fixture.read("a").unwrap(), "1");
    let unknown = undo_with(&fixture, |options| options.to = Some("99".into()));
    assert!(matches!(unknown, Err(Error::NoSuchCheckpoint { .. })));
}

/// Size drops automatic checkpoints, but the user's versions only once they are old enough.
#[test]
fn expiry() {
    const DAY: Duration = Duration::from_secs(24 * 60 * 60);

    let mut fixture = Fixture::new(&[("a", "the user's")]);
    let journals_dir = fixture.spec.journal.clone().unwrap().journals_dir;
    let count = || Journal::list(&journals_dir).unwrap().0.len();
    drop(fixture.start());
    assert_eq!(count(), 0, "a run without changes leaves no journal");

    let guest = fixture.start();
    guest.put("a", "the guest's");
    guest.put("edited", "the guest's");
    fixture.put("edited", "the user's edit");
    guest.put("edited", "the guest's again");
    guest.unlink("a").unwrap();
    drop(guest);
    let mut old = fixture.journal();
    fixture.next_sandbox();
    fixture.start().put("b", "a later run");
    let tight = Expiry {
        max_bytes: 0,
        ..Expiry::default()
    };
    Journal::expire(&journals_dir, &tight).unwrap();
    let mut options = UndoOptions {
        to: Some("1".into()),
        ..UndoOptions::default()
    };
    let thinned = old.undo(&options, &mut |_, _| {});
    assert!(
        matches!(
            thinned,
            Err(Error::NoSuchCheckpoint {
                is_thinned: true,
                ..
            })
        ),
        "{thinned:?}"
    );
    options.to = None;
    old.undo(&options, &mut |_, _| {}).unwrap();
    assert_eq!(fixture.read("a").unwrap(), "the user's");
    assert_eq!(fixture.read("edited").unwrap(), "the user's edit");

    let set_age = |journal: &Journal, days: u32| {
        for path in snapshot(journal.path())
            .into_keys()
            .filter(|path| path.ends_with("log"))
        {
            File::open(journal.path().join(path))
                .unwrap()
                .set_modified(SystemTime::now() - days * DAY)
                .unwrap();
        }
    };
    set_age(&old, 8);
    Journal::expire(&journals_dir, &Expiry::default()).unwrap();
    assert_eq!(count(), 2);
    Journal::expire(&journals_dir, &tight).unwrap();
    assert_eq!(count(), 1, "by size");
    set_age(&fixture.journal(), 31);
    Journal::expire(&journals_dir, &Expiry::default()).unwrap();
    assert_eq!(count(), 0, "by age");
}

/// The journal of a restored repository's workspace keeps its packages for the next run.
#[test]
fn local_files_survive_a_restored_repository() {
    let mut fixture = Fixture::new(&[]).committed();
    fixture.start().put("node_modules/a/i.js", "installed");
    fixture.next_sandbox();
    for guarded in ["config", "hooks", "info"] {
        let path = fixture.path(".git").join(guarded);
        fs::remove_dir_all(&path)
            .or_else(|_| fs::remove_file(&path))
            .unwrap();
    }
    fixture.start().remove_all(".git");
    assert!(!fixture.path(".git").exists());
    std::thread::sleep(Duration::from_millis(20));
    undo(&fixture);
    fixture.next_sandbox();
    assert_eq!(
        fixture.start().read("node_modules/a/i.js").unwrap(),
        "installed"
    );
}
