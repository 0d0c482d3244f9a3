//! Tests of the checkouts that the guest cannot see. `tests/` runs a real git against them.

use belljar_policy::paths::Disposition::{Hide, Readonly, Share};
use rustix::io::Errno;

use crate::Volume;
use crate::testing::{Fixture, Guest};

const OTHER_ID: &str = "1111111111111111111111111111111111111111\n";

/// Writes `path` as git does, and returns the result of the final rename.
fn commit_lock(guest: &Guest, path: &str, text: &str) -> Result<(), Errno> {
    let lock = format!("{path}.lock");
    guest.write(&lock, text).unwrap();
    guest
        .rename(&lock, path)
        .inspect_err(|_| guest.unlink(&lock).unwrap())
}

/// Returns whether the guest sees a lock on the worktree `id`.
fn is_locked(guest: &Guest, id: &str) -> bool {
    guest.read(format!(".git/worktrees/{id}/locked")).is_ok()
}

/// The host adds the worktree while the guest runs.
#[test]
fn outside_worktree_is_locked_and_kept() {
    for review in [false, true] {
        let mut fixture = Fixture::new(&[("a", "")]).committed();
        fixture.spec.review = review;
        let guest = fixture.start();
        fixture.git(".", "worktree add -q ../feat");
        let before = fixture.snapshot();

        let reason = guest.read(".git/worktrees/feat/locked").unwrap();
        assert!(reason.contains("outside the sandbox"), "{reason}");
        for name in [
            "HEAD",
            "index",
            "gitdir",
            "commondir",
            "logs/HEAD",
            "locked",
        ] {
            let path = format!(".git/worktrees/feat/{name}");
            assert_eq!(guest.unlink(&path), Err(Errno::ROFS), "{name}");
            assert_eq!(guest.write(&path, ""), Err(Errno::ROFS), "{name}");
            assert_eq!(guest.rename(&path, "b"), Err(Errno::ROFS), "{name}");
            assert_eq!(guest.rename("a", &path), Err(Errno::ROFS), "{name}");
            assert!(guest.link(&path, "b").is_err(), "{name}");
        }
        let dir = ".git/worktrees/feat";
        assert_eq!(guest.rename(dir, ".git/worktrees/x"), Err(Errno::ROFS));
        assert_eq!(
            guest.write(format!("{dir}/index.lock"), ""),
            Err(Errno::ROFS)
        );
        let head = format!("{dir}/HEAD");
        assert_eq!(commit_lock(&guest, &head, OTHER_ID), Err(Errno::ROFS));
        assert_eq!((fixture.snapshot(), fixture.changes()), (before, vec![]));

        commit_lock(&guest, &format!("{dir}/logs/HEAD"), "").unwrap();
    }
}

#[test]
fn only_unreachable_worktrees_are_locked() {
    let mut fixture = Fixture::new(&[])
        .committed()
        .rule(Hide, "/hidden")
        .rule(Readonly, "/frozen");
    let paths = [
        "inside",
        "hidden",
        "frozen",
        "../mounted",
        "../elsewhere",
        "../readonly",
    ];
    for path in paths {
        fixture.git(".", &format!("worktree add -q {path}"));
    }
    for (source, target, readonly) in [
        ("../mounted", fixture.path("../mounted"), false),
        ("../elsewhere", "/mnt".into(), false),
        ("../readonly", fixture.path("../readonly"), true),
    ] {
        fixture.spec.volumes.push(Volume {
            source: fixture.path(source),
            target,
            readonly,
        });
    }
    let mut guest = fixture.start();
    guest.switch_to("workspace");
    // The guest's own worktree, on its own disk.
    guest.put(".git/worktrees/own/gitdir", "/tmp/own/.git\n");

    let locked = paths.map(|path| is_locked(&guest, path.trim_start_matches("../")));
    assert_eq!(locked, [false, true, true, false, true, true]);
    assert!(!is_locked(&guest, "own"));
    guest.remove_all(".git/worktrees/inside");
    guest.remove_all(".git/worktrees/own");
}

/// Without holds, as in a job, the guest's own outside worktree is still its own, and the host's are
/// still kept.
#[test]
fn guests_worktree_without_holds() {
    let fixture = Fixture::new(&[]).committed().rule(Share, "*");
    fixture.git(".", "worktree add -q ../feat");
    let guest = fixture.start();
    let pointer = "/tmp/own/.git\n";
    guest.put(".git/worktrees/own/gitdir", pointer);
    guest.put(".git/worktrees/own/HEAD", OTHER_ID);
    assert_eq!(fixture.read(".git/worktrees/own/gitdir").unwrap(), pointer);
    let refused = guest.write(".git/worktrees/feat/gitdir", pointer);
    assert_eq!(refused, Err(Errno::ROFS));
    assert!(is_locked(&guest, "feat") && !is_locked(&guest, "own"));

    // The new files must be later than a tick of the file system's clock.
    std::thread::sleep(std::time::Duration::from_millis(20));
    fixture.git(".", "worktree prune");
    fixture.git(".", "worktree add -q ../own");
    assert!(is_locked(&guest, "own"));
}

/// The branch can be packed, but not moved or deleted, whether it is loose or packed.
#[test]
fn other_checkouts_branch_keeps_its_value() {
    let fixture = Fixture::new(&[]).committed();
    fixture.git(".", "worktree add -q -b topic/a ../feat");
    let id = fixture.git(".", "rev-parse topic/a");
    let guest = fixture.start();
    let branch = ".git/refs/heads/topic/a";
    let log = ".git/logs/refs/heads/topic/a";
    let packed = ".git/packed-refs";

    assert_eq!(commit_lock(&guest, branch, OTHER_ID), Err(Errno::ROFS));
    assert_eq!(guest.unlink(branch), Err(Errno::ROFS));
    assert_eq!(guest.unlink(log), Err(Errno::ROFS));
    commit_lock(&guest, log, "").unwrap();
    commit_lock(&guest, ".git/refs/heads/topic/b", OTHER_ID).unwrap();

    commit_lock(&guest, packed, &format!("{id} refs/heads/topic/a\n")).unwrap();
    guest.unlink(branch).unwrap();
    assert_eq!(commit_lock(&guest, branch, OTHER_ID), Err(Errno::ROFS));
    assert_eq!(commit_lock(&guest, packed, ""), Err(Errno::ROFS));
    assert_eq!(guest.unlink(packed), Err(Errno::ROFS));
    assert_eq!(fixture.git("../feat", "rev-parse HEAD"), id);
}

#[test]
fn branch_checked_out_twice_is_writable() {
    let fixture = Fixture::new(&[]).committed();
    fixture.git(".", "worktree add -qf ../twin main");
    commit_lock(&fixture.start(), ".git/refs/heads/main", OTHER_ID).unwrap();
}

/// Seen from a linked worktree, the main checkout is another checkout.
#[test]
fn main_checkout_is_kept() {
    let mut fixture = Fixture::new(&[]).committed();
    fixture.git(".", "worktree add -q ../linked");
    fixture.git(".", "config submodule.m.active true");
    fixture.put(".git/modules/m/HEAD", OTHER_ID);
    fixture.spec.workspace = Some(fixture.path("../linked"));
    let mut guest = fixture.start();
    guest.switch_to("git");

    for path in [
        "HEAD",
        "ORIG_HEAD",
        "index",
        "index.lock",
        "modules/m/HEAD",
        "refs/heads/main",
    ] {
        assert_eq!(guest.write(path, OTHER_ID), Err(Errno::ROFS), "{path}");
    }
    for path in ["worktrees/linked/HEAD", "refs/heads/linked", "gc.pid"] {
        commit_lock(&guest, path, OTHER_ID).unwrap();
    }
    assert_eq!(guest.read("worktrees/linked/locked"), Err(Errno::NOENT));

    // `git submodule deinit` would switch the submodule off in the main checkout too.
    let config = guest.read("config").unwrap().replace("active = true", "");
    guest.put_locked("config", &config);
    assert_eq!(fixture.git(".", "config submodule.m.active"), "true");
}

/// `git gc` compacts another worktree's reftable, but the tables that are in use stay.
#[test]
fn reftable_can_only_be_compacted() {
    let fixture = Fixture::new(&[
        (".git/worktrees/w/gitdir", "/elsewhere/.git\n"),
        (".git/worktrees/w/reftable/tables.list", "old.ref\n"),
        (".git/worktrees/w/reftable/old.ref", ""),
    ]);
    let guest = fixture.start();
    let path = |name| format!(".git/worktrees/w/reftable/{name}");
    for name in ["tables.list", "old.ref"] {
        assert_eq!(guest.unlink(path(name)), Err(Errno::ROFS), "{name}");
    }
    guest.write(path("new.ref"), "").unwrap();
    commit_lock(&guest, &path("tables.list"), "new.ref\n").unwrap();
    guest.unlink(path("old.ref")).unwrap();
}
