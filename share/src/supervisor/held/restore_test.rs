//! Tests of giving back the files that the guest moved into a hold.

use std::fs::{self, File, Permissions};
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::PathBuf;
use std::time::{Duration, SystemTime};

use crate::UndoOptions;
use crate::testing::Fixture;

/// Discards the changes at `paths`, and returns where the moved files are now.
fn discard(fixture: &Fixture, paths: &[&str]) -> Vec<String> {
    let paths: Vec<_> = paths.iter().map(PathBuf::from).collect();
    let restored = fixture.held().discard(&paths).unwrap().restored;
    let paths = restored.iter().map(|file| file.path.display().to_string());
    paths.collect()
}

/// The file comes back as it was, whatever the guest did to the held copy.
#[test]
fn moved_file_comes_back() {
    let fixture = Fixture::new(&[("d/notes.md", "mine"), ("link@", "d/notes.md")]);
    let file = File::open(fixture.path("d/notes.md")).unwrap();
    let time = SystemTime::UNIX_EPOCH + Duration::from_secs(1_000_000);
    file.set_modified(time).unwrap();
    file.set_permissions(Permissions::from_mode(0o640)).unwrap();
    let before = fixture.snapshot();

    let guest = fixture.start();
    guest.mkdir(".claude").unwrap();
    guest.rename("d/notes.md", ".claude/notes.md").unwrap();
    guest.rename("link", ".claude/link").unwrap();
    guest.rmdir("d").unwrap();
    guest.put(".claude/notes.md", "overwritten");
    guest.rename(".claude/notes.md", ".claude/other").unwrap();
    assert_eq!(fixture.snapshot().len(), 0);

    assert_eq!(discard(&fixture, &[".claude/other"]), ["d/notes.md"]);
    assert_eq!(discard(&fixture, &[]), ["link"]);
    assert_eq!(fixture.snapshot(), before);
    let meta = fs::metadata(fixture.path("d/notes.md")).unwrap();
    assert_eq!(meta.modified().unwrap(), time);
    assert_eq!(guest.read("d/notes.md").unwrap(), "mine");
}

#[test]
fn moved_directory_comes_back() {
    let fixture = Fixture::new(&[("docs/a", "1"), ("docs/d/b", "2"), ("docs/empty/", "")]);
    fs::set_permissions(fixture.path("docs/d"), Permissions::from_mode(0o700)).unwrap();
    let before = fixture.snapshot();
    let guest = fixture.start();
    guest.rename("docs", ".claude").unwrap();
    assert_eq!(fixture.snapshot().len(), 0);

    assert_eq!(discard(&fixture, &[]), ["docs/a", "docs/d/b"]);
    assert_eq!(fixture.snapshot(), before);
    let mode = fs::metadata(fixture.path("docs/d")).unwrap().mode();
    assert_eq!(mode & 0o777, 0o700);
}

#[test]
fn nothing_is_overwritten() {
    let fixture = Fixture::new(&[("a", "old"), ("d/b", "old")]);
    let guest = fixture.start();
    guest.rename("a", ".envrc").unwrap();
    guest.rename("d/b", ".envrc").unwrap();
    guest.put("a", "new");
    guest.rmdir("d").unwrap();
    guest.symlink("d", "../outside").unwrap();

    assert_eq!(discard(&fixture, &[]), ["a.restored", "b.restored"]);
    let contents = ["a", "a.restored", "b.restored"].map(|path| fixture.read(path).unwrap());
    assert_eq!(contents, ["new", "old", "old"]);
    assert_eq!(fixture.read("../outside/b"), None);
}

/// A program that saves by renaming leaves nothing behind. A new link to the host's file is kept.
#[test]
fn temporary_file_is_not_kept() {
    let fixture = Fixture::new(&[("a", "mine")]);
    let guest = fixture.start();
    guest.put("sed123", "new");
    guest.rename("sed123", ".envrc").unwrap();
    guest.link("a", "b").unwrap();
    guest.unlink("a").unwrap();
    guest.rename("b", ".bashrc").unwrap();
    assert_eq!(discard(&fixture, &[]), ["b"]);
}

#[test]
fn applied_move_stays_done() {
    let fixture = Fixture::new(&[("a", "1"), ("b", "2")]);
    let guest = fixture.start();
    guest.rename("a", ".envrc").unwrap();
    guest.rename("b", ".bashrc").unwrap();
    fixture.apply(&[".envrc"]).unwrap();
    assert_eq!(discard(&fixture, &[]), ["b"]);
    assert_eq!(fixture.read("a"), None);
}

/// The original follows the held change to the next run, and comes back if that run is removed.
#[test]
fn original_survives_transfer_and_removal() {
    let mut fixture = Fixture::new(&[("a", "mine")]);
    fixture.start().rename("a", ".envrc").unwrap();
    let first = fixture.held();
    let first_dir = fixture.spec.held_dir.clone();
    fixture.next_sandbox();
    let transfer = first.transfer_to(&fixture.spec.held_dir).unwrap();
    transfer.unwrap().confirm().unwrap();
    assert!(!first_dir.join("workspace/moved").exists());

    fixture.held().abandon().unwrap();
    assert_eq!(fixture.read("a").unwrap(), "mine");
}

/// The guest parks a script in a hold, and then makes its old path a hook of a new checkout.
#[test]
fn restoring_plants_no_hook() {
    let fixture = Fixture::new(&[("w/checks/pre-commit", "planted")]).committed();
    fixture.git(".", "config core.hooksPath checks");
    let guest = fixture.start();
    guest.rename("w/checks/pre-commit", ".envrc").unwrap();
    guest.rmdir("w/checks").unwrap();
    guest.put(".git/worktrees/w/HEAD", "ref: refs/heads/w\n");
    guest.put("w/.git", "gitdir: ../.git/worktrees/w\n");
    assert_eq!(fixture.changes(), ["added .envrc"]);

    assert_eq!(discard(&fixture, &[]), ["pre-commit.restored"]);
    assert_eq!(fixture.read("w/checks/pre-commit"), None);
}

/// `undo` and `discard` each give the file back once, in either order.
#[test]
fn undo_and_discard_agree() {
    let fixture = Fixture::new(&[("a", "mine")]);
    let before = fixture.snapshot();
    let undo = |to| {
        let options = UndoOptions {
            to,
            ..UndoOptions::default()
        };
        fixture.journal().undo(&options, &mut |_, _| {}).unwrap();
    };
    fixture.start().rename("a", ".envrc").unwrap();
    assert_eq!(discard(&fixture, &[]), ["a"]);
    let (mut runs, _) = fixture.journal().history().unwrap();
    let before_discard = runs[0].checkpoints.pop().unwrap();
    undo(Some(before_discard.id.to_string()));
    assert_eq!((fixture.read("a"), fixture.changes().len()), (None, 1));
    assert_eq!(discard(&fixture, &[]), ["a"]);

    fixture.start().rename("a", ".envrc").unwrap();
    undo(None);
    assert_eq!(discard(&fixture, &[]), [""; 0]);
    assert_eq!(fixture.snapshot(), before);
}

/// A file that is masked by its name alone is deleted and created at once, like a shared one.
#[test]
fn masked_names_without_secrets() {
    let fixture = Fixture::new(&[(".env", "PORT=1\n"), ("a", "PORT=2\n")]);
    let guest = fixture.start();
    guest.rename(".env", ".bashrc").unwrap();
    guest.node("a").unwrap();
    guest.rename("a", ".env.local").unwrap();
    assert_eq!(fixture.changes(), ["added .bashrc"]);
    assert_eq!(fixture.read(".env"), None);
    assert_eq!(discard(&fixture, &[]), [".env"]);
}
