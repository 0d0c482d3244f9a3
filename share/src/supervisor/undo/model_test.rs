//! Seeded tests of `undo` against a model: a snapshot of the tree at each checkpoint.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::fs::{self, File};
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use fastrand::Rng;
use rustix::fs::{OFlags, RenameFlags};
use rustix::io::Errno;
use tempfile::TempDir;

use crate::jailed::fuse::wire::{SetattrIn, set};
use crate::testing::{Fixture, Guest};
use crate::{Error, UndoOptions, Undone};

const SEEDS: u64 = 40;
/// A file this large is saved in blocks.
const LARGE_BYTES: u64 = 17 << 20;
/// The guest writes only just after these offsets, so the snapshot reads only there.
const OFFSETS: [u64; 3] = [0, (1 << 20) - 8, 16 << 20];
const WINDOW_BYTES: usize = 128;
const HOST_PREFIX: &str = "the user's version ";

/// Everything about one path that `undo` restores.
#[derive(Debug, PartialEq)]
pub(super) struct Exact {
    mode: String,
    /// The size, the modification time and the first name of anything but a directory.
    file: Option<(u64, SystemTime, PathBuf)>,
    content: Vec<String>,
}

pub(super) type Tree = BTreeMap<PathBuf, Exact>;

pub(super) fn exact_tree(root: &Path) -> Tree {
    let mut paths = BTreeSet::new();
    let mut pending = vec![root.to_owned()];
    while let Some(dir) = pending.pop() {
        for entry in fs::read_dir(dir).unwrap().map(Result::unwrap) {
            pending.extend(entry.file_type().unwrap().is_dir().then(|| entry.path()));
            paths.insert(entry.path());
        }
    }
    let mut first_names = HashMap::new();
    let describe = |path: PathBuf| {
        let meta = path.symlink_metadata().unwrap();
        let name = path.strip_prefix(root).unwrap().to_owned();
        let mut content = Vec::new();
        if meta.is_symlink() {
            content.push(fs::read_link(&path).unwrap().display().to_string());
        } else if meta.is_file() {
            let file = File::open(&path).unwrap();
            for offset in OFFSETS {
                let mut window = [0; WINDOW_BYTES];
                let length = file.read_at(&mut window, offset).unwrap();
                content.push(String::from_utf8_lossy(&window[..length]).replace('\0', "_"));
            }
        }
        let first_name = first_names
            .entry(meta.ino())
            .or_insert(name.clone())
            .clone();
        let exact = Exact {
            mode: format!("{:o}", meta.mode()),
            file: (!meta.is_dir()).then(|| (meta.len(), meta.modified().unwrap(), first_name)),
            content,
        };
        (name, exact)
    };
    paths.into_iter().map(describe).collect()
}

#[track_caller]
pub(super) fn assert_same(found: &Tree, expected: &Tree, what: &str) {
    for path in found.keys().chain(expected.keys()) {
        assert_eq!(found.get(path), expected.get(path), "{what}: {path:?}");
    }
}

struct Model {
    fixture: Fixture,
    rng: Rng,
    /// Makes each write's content and time differ from all others.
    counter: u64,
    _other_file_system: Option<TempDir>,
}

impl Model {
    /// An odd seed has the journal on another file system than the workspace.
    fn new(seed: u64) -> Self {
        let files = [
            ("a", "first a"),
            ("b/a", "first b/a"),
            ("b/b/c", "first b/b/c"),
            ("b/c@", "a"),
            ("d/", ""),
        ];
        let mut fixture = Fixture::new(&files);
        fs::hard_link(fixture.path("a"), fixture.path("d/a")).unwrap();
        let large = File::create(fixture.path("c")).unwrap();
        large.set_len(LARGE_BYTES).unwrap();
        large.write_all_at(b"first c", OFFSETS[1]).unwrap();

        let other = (seed % 2 == 1).then(|| tempfile::tempdir_in("/dev/shm").unwrap());
        if let Some(dir) = &other {
            let device = |path: &Path| path.metadata().unwrap().dev();
            assert_ne!(device(dir.path()), device(&fixture.path(".")));
            fixture.spec.journal.as_mut().unwrap().journals_dir = dir.path().into();
        }
        Self {
            fixture,
            rng: Rng::with_seed(seed),
            counter: 0,
            _other_file_system: other,
        }
    }

    fn tree(&self) -> Tree {
        exact_tree(&self.fixture.path("."))
    }

    fn checkpoint(&self) -> u32 {
        self.fixture.journal().checkpoint(None).unwrap()
    }

    fn undo(
        &self,
        to: Option<String>,
        change: impl FnOnce(&mut UndoOptions),
    ) -> crate::Result<Undone> {
        let mut options = UndoOptions {
            to,
            ..UndoOptions::default()
        };
        change(&mut options);
        self.fixture.journal().undo(&options, &mut |_, _| {})
    }

    /// Returns a path that exists more often than not.
    fn path(&mut self) -> PathBuf {
        let existing: Vec<_> = self.tree().into_keys().collect();
        let base = self.rng.choice(existing).unwrap_or_default();
        let name = self.rng.choice(["a", "b", "c", "d"]).unwrap();
        match self.rng.u8(..6) {
            0 => base.with_file_name(name),
            1 if self.fixture.path(".").join(&base).is_dir() => base.join(name),
            _ if base.as_os_str().is_empty() => name.into(),
            _ => base,
        }
    }

    /// Makes one random change from the guest. Many fail, as they would on the host.
    fn change_in_guest(&mut self, guest: &Guest) -> Result<(), Errno> {
        self.counter += 1;
        let text = format!("guest {:04}", self.counter);
        let path = self.path();
        let other = self.path();
        let offset = self.rng.choice(OFFSETS).unwrap() + self.rng.u64(..32);
        let setattr = |to| guest.setattr(guest.node(&path)?, to).map(drop);
        match self.rng.u8(..16) {
            0 | 1 => guest.write(&path, text),
            2 | 3 => {
                let file = guest.open(&path, OFlags::RDWR)?;
                if self.rng.u8(..8) == 0 {
                    guest.unlink(&path).unwrap();
                }
                let written = guest.write_at(file, offset, text);
                guest.close(file);
                written
            }
            4 => setattr(SetattrIn {
                valid: set::SIZE,
                size: if self.rng.bool() { offset } else { LARGE_BYTES },
                ..Default::default()
            }),
            // The same time for many versions, as a program that sets times back leaves.
            5 => setattr(SetattrIn {
                valid: set::MTIME,
                mtime: 1_000_000,
                ..Default::default()
            }),
            6 => {
                let is_dir = self.fixture.path(".").join(&path).is_dir();
                let modes = if is_dir {
                    [0o755, 0o700, 0o555]
                } else {
                    [0o755, 0o600, 0o444]
                };
                guest.chmod(guest.node(&path)?, self.rng.choice(modes).unwrap())
            }
            7 | 8 => guest.rename(&path, &other),
            9 => guest.rename_with(&path, &other, RenameFlags::EXCHANGE.bits()),
            10 => guest.link(
                &other,
                path.with_file_name(self.rng.choice(["a", "b", "c", "d"]).unwrap()),
            ),
            11 => guest.symlink(&path, &text),
            12 => guest.mkdir(&path),
            13 => guest.unlink(&path),
            14 => guest.rmdir(&path),
            _ => {
                let all = self.tree().into_iter().rev();
                all.filter(|(inner, _)| inner.starts_with(&path))
                    .try_for_each(|(inner, exact)| {
                        if exact.file.is_some() {
                            guest.unlink(inner)
                        } else {
                            guest.rmdir(inner)
                        }
                    })
            }
        }
    }

    /// Writes a small file on the host, in place or as an editor does. Returns its text.
    fn change_on_host(&mut self) -> Option<String> {
        self.counter += 1;
        let text = format!("{HOST_PREFIX}{}", self.counter);
        let path = self.fixture.path(".").join(self.path());
        // Only blocks of a large file are saved, and those are of no use once the host has written it.
        if path
            .symlink_metadata()
            .is_ok_and(|meta| !meta.is_file() || meta.len() > 1 << 20)
        {
            return None;
        }
        let written = if self.rng.bool() {
            path.clone()
        } else {
            path.with_extension("new")
        };
        fs::write(&written, &text).ok()?;
        let time = SystemTime::UNIX_EPOCH + Duration::from_secs(2_000_000 + self.counter);
        File::open(&written).unwrap().set_modified(time).unwrap();
        fs::rename(written, path).unwrap();
        Some(text)
    }

    /// Returns the host's versions that are in the tree, whole.
    fn host_versions(&self) -> BTreeSet<String> {
        let whole = |exact: Exact| {
            let text = exact.content.into_iter().next()?;
            let number = text.strip_prefix(HOST_PREFIX)?;
            (number.parse::<u64>().is_ok() && exact.file?.0 == text.len() as u64).then_some(text)
        };
        self.tree().into_values().filter_map(whole).collect()
    }
}

/// Every checkpoint gives exactly its tree, in any order, and so does every undo's own. The guest
/// goes on working in between.
#[test]
fn each_checkpoint_gives_its_tree() {
    for seed in 0..SEEDS {
        let mut model = Model::new(seed);
        let mut trees = vec![(0, model.tree())];
        let guest = model.fixture.start();
        let mut changes = 0;
        for round in 0..3 {
            for _ in 0..4 {
                changes += (0..12)
                    .filter(|_| model.change_in_guest(&guest).is_ok())
                    .count();
                trees.push((model.checkpoint(), model.tree()));
            }
            let mut order: Vec<_> = (0..trees.len()).collect();
            model.rng.shuffle(&mut order);
            for index in order
                .into_iter()
                .take(if round == 2 { usize::MAX } else { 3 })
            {
                let last = model.tree();
                let (number, expected) = &trees[index];
                let what = format!("seed {seed}, checkpoint {number}");
                let undone = model.undo(Some(number.to_string()), |_| {}).expect(&what);
                assert!(undone.is_complete(), "{what}: {undone:?}");
                assert_same(&model.tree(), expected, &what);
                if let Some(own) = undone.checkpoint.filter(|_| model.rng.bool()) {
                    model.undo(Some(own.to_string()), |_| {}).expect(&what);
                    assert_same(&model.tree(), &last, &format!("{what}, undone again"));
                }
            }
        }
        assert!(changes > 30, "seed {seed} made only {changes} changes");
        model.undo(None, |_| {}).unwrap();
        assert_same(
            &model.tree(),
            &trees[0].1,
            &format!("seed {seed}, the whole run"),
        );
    }
}

/// Every version of the host's that the guest replaced can be had back, and no `undo` overwrites
/// one without `force`.
#[test]
fn host_edits_are_kept() {
    let mut replaced_in_all = 0;
    for seed in 0..SEEDS {
        let mut model = Model::new(seed);
        let guest = model.fixture.start();
        let mut replaced = BTreeSet::new();
        for step in 1..=120 {
            if model.rng.u8(..3) == 0 {
                model.change_on_host();
            }
            let before = model.host_versions();
            _ = model.change_in_guest(&guest);
            replaced.extend(before.difference(&model.host_versions()).cloned());
            if step % 30 == 0 {
                model.checkpoint();
            }
        }
        replaced_in_all += replaced.len();

        let latest: BTreeSet<_> = (0..4).filter_map(|_| model.change_on_host()).collect();
        let latest = &latest & &model.host_versions();
        let last = model.tree();
        if let Err(error) = model.undo(None, |_| {}) {
            assert!(
                matches!(error, Error::UndoConflicts { .. }),
                "seed {seed}: {error:?}"
            );
            assert_same(&model.tree(), &last, &format!("seed {seed}, refused"));
            model
                .undo(None, |options| options.keep_mine = true)
                .unwrap();
        }
        assert!(
            latest.is_subset(&model.host_versions()),
            "seed {seed}: overwrote one of {latest:?}"
        );

        let (runs, _) = model.fixture.journal().history().unwrap();
        let checkpoints = runs[0].checkpoints.iter().map(|it| it.id.to_string());
        for id in checkpoints.chain(runs[0].versions.iter().map(|it| it.id.clone())) {
            let what = format!("seed {seed}, {id}");
            model
                .undo(Some(id), |options| options.force = true)
                .expect(&what);
            replaced = &replaced - &model.host_versions();
        }
        assert_eq!(replaced, BTreeSet::new(), "seed {seed}: not to be had back");
    }
    assert!(replaced_in_all as u64 > 5 * SEEDS, "{replaced_in_all}");
}

/// An undo that stops at any point, as if it were killed, is finished by the next. Or its own
/// checkpoint gives the last tree back.
#[test]
fn interrupted_undo_can_be_finished() {
    for seed in 0..SEEDS {
        let mut model = Model::new(seed);
        let first = model.tree();
        let guest = model.fixture.start();
        (0..40).for_each(|_| _ = model.change_in_guest(&guest));
        let last = model.tree();
        let before_undo = model.checkpoint();

        for _ in 0..2 {
            let fraction = model.rng.u64(..100);
            let mut stop = |done, total| {
                if done * 100 > total * fraction {
                    std::panic::resume_unwind(Box::new(()));
                }
            };
            let undo = || {
                model
                    .fixture
                    .journal()
                    .undo(&UndoOptions::default(), &mut stop)
            };
            if let Ok(result) = std::panic::catch_unwind(std::panic::AssertUnwindSafe(undo)) {
                result.unwrap();
            }
        }
        let (to, expected) = if model.rng.bool() {
            (0, &first)
        } else {
            (before_undo, &last)
        };
        model.undo(Some(to.to_string()), |_| {}).unwrap();
        assert_same(&model.tree(), expected, &format!("seed {seed}"));
    }
}
