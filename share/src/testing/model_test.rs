//! Runs seeded random operations through the server, and compares the results with a model of a
//! plain file system.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};

use belljar_policy::paths::Disposition::{self, Hide, Hold, Local, Readonly, Share};
use fastrand::Rng;
use rustix::fs::{OFlags, RenameFlags};
use rustix::io::Errno;

use super::guest::{FuseResult, OpenFile};
use super::{Fixture, Guest, Item, Snapshot, snapshot};

const NAMES: &[&str] = &[
    "a",
    "b",
    "d",
    "e",
    ".vscode",
    ".envrc",
    ".git",
    "hooks",
    "config",
    "HEAD",
    "node_modules",
    "secret",
    "frozen",
    "kept",
];

const FILES: &[(&str, &str)] = &[
    ("a", "one"),
    ("d/a", "two"),
    ("d/secret", "hidden"),
    ("d/.envrc", "three"),
    ("d/e/b", "four"),
    ("e/e/d/b", "hidden by its path"),
    ("e/kept/a", "five"),
    ("e/kept/d/b", "six"),
    ("e/d/frozen/a", "seven"),
    ("e/a@", "../../outside"),
    (".vscode/a", "eight"),
    (".vscode/d/a", "nine"),
    (".git/HEAD", "ten"),
    (".git/config", "[alias]\nst = status\n"),
    (".git/hooks/a", "eleven"),
    ("node_modules/d/a", "twelve"),
    ("../outside/canary", "untouched"),
];

/// Returns the expected disposition of `path`. It restates the rules without using the code under
/// test.
fn disposition(path: &Path, item: &Item, review: bool) -> Disposition {
    let names: Vec<_> = path.iter().map(|name| name.to_str().unwrap()).collect();
    let mut in_git = false;
    let mut in_hooks = false;
    let mut held = review;
    let mut local = false;
    for (index, name) in names.iter().enumerate() {
        let item = if index + 1 == names.len() {
            item
        } else {
            &Item::Dir
        };
        let is_file = matches!(item, Item::File(..));
        held |= matches!(item, Item::Link(_)) && Path::new("e/e/d").starts_with(path);
        held |= in_hooks
            || matches!(*name, ".vscode" | ".envrc" | "kept")
            || (*name == ".git" && *item != Item::Dir)
            || (*name == "HEAD" && *item != Item::Dir && !in_git)
            || (in_git && (matches!(item, Item::Link(_)) || (*name == "config" && is_file)));
        local |= *name == "node_modules" && !is_file && !in_git;
        in_hooks = in_git && *name == "hooks";
        in_git |= *name == ".git";
    }

    if names.contains(&"secret") || path.starts_with("e/e/d/b") {
        Hide
    } else if names.contains(&"frozen") {
        Readonly
    } else if local {
        Local
    } else if held {
        Hold
    } else {
        Share
    }
}

/// The expected file system. `names` maps each path to an inode, which is an index into `items`.
struct Model {
    names: BTreeMap<PathBuf, usize>,
    items: Vec<Item>,
    open: Vec<(OpenFile, usize)>,
    review: bool,
    host: PathBuf,
}

impl Model {
    fn at(&self, path: &Path) -> Option<&Item> {
        self.names.get(path).map(|&inode| &self.items[inode])
    }

    /// Returns what the guest is expected to see.
    fn view(&self) -> Snapshot {
        let names = self.names.iter();
        names
            .map(|(path, &inode)| (path.clone(), self.items[inode].clone()))
            .collect()
    }

    fn add(&mut self, path: &Path, item: Item) {
        self.names.insert(path.into(), self.items.len());
        self.items.push(item);
    }

    /// Returns `dir` itself and the entries beneath it, as paths relative to `dir` with their
    /// inodes.
    fn beneath(&self, dir: &Path) -> Vec<(PathBuf, usize)> {
        let inside = self
            .names
            .iter()
            .filter_map(|(path, &inode)| Some((path.strip_prefix(dir).ok()?.into(), inode)));
        inside.collect()
    }

    /// Returns the expected disposition. A file that replaces a directory which is still on the
    /// host is held.
    fn rule(&self, path: &Path, item: &Item) -> Disposition {
        let is_dir_on_host =
            fs::symlink_metadata(self.host.join(path)).is_ok_and(|meta| meta.is_dir());
        match disposition(path, item, self.review) {
            Share if is_dir_on_host && *item != Item::Dir => Hold,
            other => other,
        }
    }

    /// Returns the error that the rules give for writing `path`, if any.
    fn may_write(&self, path: &Path, item: &Item) -> FuseResult<()> {
        match self.rule(path, item) {
            Hide => Err(Errno::ACCESS),
            Readonly => Err(Errno::ROFS),
            _ => Ok(()),
        }
    }

    fn create(&mut self, path: &Path, item: Item) -> FuseResult<()> {
        if self.at(path).is_some() {
            return Err(Errno::EXIST);
        }
        self.may_write(path, &item)?;
        self.add(path, item);
        Ok(())
    }

    fn remove(&mut self, path: &Path) -> FuseResult<()> {
        self.may_write(path, self.at(path).unwrap())?;
        if self.beneath(path).len() > 1 {
            return Err(Errno::NOTEMPTY);
        }
        self.names.remove(path);
        Ok(())
    }

    /// Returns whether the rename is expected to succeed.
    fn may_rename(&self, from: &Path, to: &Path, exchange: bool) -> bool {
        let source = self.at(from).unwrap();
        let target = self.at(to);
        let fits = match target {
            Some(target) if exchange => {
                !from.starts_with(to) && self.may_write(from, target).is_ok()
            }
            Some(target) => {
                (*source == Item::Dir) == (*target == Item::Dir) && self.beneath(to).len() == 1
            }
            None => !exchange,
        };
        let mut writable = [(from, source), (to, source)]
            .into_iter()
            .chain(target.map(|item| (to, item)));
        let may_move = |from: &Path, to: &Path| {
            self.beneath(from).iter().all(|(inner, inode)| {
                let [old, new]: [PathBuf; 2] =
                    [from, to].map(|dir| dir.iter().chain(inner).collect());
                let item = &self.items[*inode];
                self.may_write(&old, item)
                    .and(self.may_write(&new, item))
                    .is_ok()
            })
        };
        fits && !to.starts_with(from)
            && may_move(from, to)
            && (!exchange || may_move(to, from))
            && writable.all(|(path, item)| self.may_write(path, item).is_ok())
    }

    /// Renames in the model. `copied` is true if the file changes layers.
    fn rename(&mut self, from: &Path, to: &Path, exchange: bool, copied: bool) {
        let moved = self.beneath(from);
        let displaced = self.beneath(to);
        self.names
            .retain(|path, _| !path.starts_with(from) && !path.starts_with(to));
        let inode = moved[0].1;
        let item = self.items[inode].clone();
        if copied {
            // The file is copied to another layer, and leaves its other links behind.
            let copy = self.items.len();
            self.names
                .values_mut()
                .filter(|other| **other == inode)
                .for_each(|other| *other = copy);
            self.items.push(item);
        }
        let back = displaced
            .into_iter()
            .filter(|_| exchange)
            .map(|entry| (from, entry));
        for (dir, (inner, inode)) in moved.into_iter().map(|entry| (to, entry)).chain(back) {
            self.names.insert(dir.iter().chain(&inner).collect(), inode);
        }
    }
}

/// One seeded run: the real server and the model, which get the same operations.
struct Run {
    rng: Rng,
    guest: Guest,
    model: Model,
}

impl Run {
    /// Picks a random existing path whose entry satisfies `wanted`.
    fn existing(&mut self, wanted: fn(&Item) -> bool) -> Option<PathBuf> {
        let names = self.model.names.iter();
        let paths: Vec<_> = names
            .filter(|(_, inode)| wanted(&self.model.items[**inode]))
            .collect();
        self.rng.choice(paths).map(|(path, _)| path.clone())
    }

    /// Picks a random name in a random directory. The path may or may not exist.
    fn any_path(&mut self) -> PathBuf {
        let dir = self
            .existing(|item| *item == Item::Dir)
            .filter(|_| self.rng.u8(..4) > 0);
        dir.unwrap_or_default()
            .join(self.rng.choice(NAMES).unwrap())
    }

    /// Runs one random operation and checks its result. Returns its description, or `None` if there
    /// was nothing to operate on.
    fn step(&mut self) -> Option<String> {
        let is_file = |item: &Item| matches!(item, Item::File(..));
        let path = self.any_path();
        let choice = self.rng.u8(..20);
        let (what, got, expected) = match choice {
            0..3 => {
                let got = self
                    .guest
                    .create(&path, OFlags::EXCL, 0o644)
                    .map(|file| self.guest.close(file));
                (
                    "create",
                    got,
                    self.model.create(&path, Item::File(Vec::new(), 0o644)),
                )
            }
            3..6 => (
                "mkdir",
                self.guest.mkdir(&path),
                self.model.create(&path, Item::Dir),
            ),
            6 => {
                let got = self.guest.symlink(&path, "../outside");
                (
                    "symlink",
                    got,
                    self.model.create(&path, Item::Link("../outside".into())),
                )
            }
            7..10 => {
                let path = self.existing(|_| true)?;
                let got = match self.model.at(&path)? {
                    Item::Dir => self.guest.rmdir(&path),
                    _ => self.guest.unlink(&path),
                };
                assert_eq!(got, self.model.remove(&path), "remove {path:?}");
                return Some(format!("remove {path:?}: {got:?}"));
            }
            10..14 => return self.rename(&path, choice == 10),
            14 => {
                let from = self.existing(is_file)?;
                let got = self.guest.link(&from, &path);
                let item = self.model.at(&from)?;
                let from_rule = self.model.rule(&from, item);
                let to_rule = self.model.rule(&path, item);
                let legal =
                    self.model.at(&path).is_none() && from_rule == to_rule && from_rule != Readonly;
                assert!(
                    got.is_ok() == legal || got == Err(Errno::EXIST),
                    "link {from:?} {path:?}: {got:?}"
                );
                self.model
                    .names
                    .extend(got.ok().map(|()| (path.clone(), self.model.names[&from])));
                return Some(format!("link {from:?} {path:?}: {got:?}"));
            }
            15..17 => {
                let path = self.existing(is_file)?;
                let got = self.guest.open(&path, OFlags::RDWR);
                self.model
                    .open
                    .extend(got.ok().map(|file| (file, self.model.names[&path])));
                assert_eq!(
                    got.map(drop),
                    self.model.may_write(&path, self.model.at(&path)?)
                );
                return Some(format!("open {path:?}: {got:?}"));
            }
            _ => return self.use_open_file(),
        };
        // A name can be local or held for one kind of entry, and still be the host's for another.
        let taken = fs::symlink_metadata(self.model.host.join(&path)).is_ok();
        if taken && (got, expected) == (Err(Errno::EXIST), Ok(())) {
            self.model.names.remove(&path);
        } else {
            assert_eq!(got, expected, "{what} {path:?}");
        }
        Some(format!("{what} {path:?}: {got:?}"))
    }

    fn rename(&mut self, to: &Path, exchange: bool) -> Option<String> {
        let from = self.existing(|_| true)?;
        let to = if exchange {
            &self.existing(|_| true)?
        } else {
            to
        };
        // A kernel never asks to rename a file onto itself.
        if self.model.names.get(to) == self.model.names.get(&from) {
            return None;
        }
        let flags = if exchange {
            RenameFlags::EXCHANGE.bits()
        } else {
            0
        };
        let item = self.model.at(&from)?;
        let copied = !exchange && self.model.rule(&from, item) != self.model.rule(to, item);
        let is_single_file = !exchange && *item != Item::Dir;
        // A name can be local or held for one kind of entry, and still be the host's for another.
        let is_on_host = |path: &Path| fs::symlink_metadata(self.model.host.join(path)).is_ok();
        let may_be_taken = is_on_host(to) || (exchange && is_on_host(&from));
        let got = self.guest.rename_with(&from, to, flags);
        let what = format!("rename {from:?} {to:?} {flags}: {got:?}");
        let legal = self.model.may_rename(&from, to, exchange);
        let is_taken = may_be_taken && matches!(got, Err(Errno::XDEV | Errno::EXIST));
        assert!(got.is_ok() == legal || is_taken, "{what}");
        if got.is_ok() {
            self.model
                .rename(&from, to, exchange, copied && is_single_file);
        }
        if !is_single_file {
            self.separate_copied_links();
        }
        Some(what)
    }

    /// Gives the model an inode for each of the server's nodes. Which link of a file keeps its node
    /// when a directory is moved in pieces depends on the order of the entries.
    fn separate_copied_links(&mut self) {
        let Model {
            names, items, open, ..
        } = &mut self.model;
        let mut by_node = BTreeMap::new();
        let named = names
            .iter_mut()
            .map(|(path, inode)| (self.guest.node(path).unwrap(), inode));
        let opened = open.iter_mut().map(|(file, inode)| (file.node, inode));
        for (node, inode) in named.chain(opened) {
            *inode = *by_node.entry((node, *inode)).or_insert_with(|| {
                items.push(items[*inode].clone());
                items.len() - 1
            });
        }
    }

    /// Closes a random open file, changes its mode, or appends to it.
    fn use_open_file(&mut self) -> Option<String> {
        let index = self.rng.choice(0..self.model.open.len())?;
        let (file, inode) = self.model.open[index];
        let Item::File(content, mode) = &mut self.model.items[inode] else {
            unreachable!("only files are opened");
        };
        match self.rng.u8(..5) {
            0 => self.guest.close(self.model.open.swap_remove(index).0),
            1 => {
                *mode = 0o600 | self.rng.u32(..0o200);
                self.guest.chmod(file.node, *mode).unwrap();
            }
            _ => {
                let data = format!("<{}>", self.rng.u16(..));
                self.guest
                    .write_at(file, content.len() as u64, &data)
                    .unwrap();
                content.extend(data.bytes());
                assert_eq!(&self.guest.read_all(file).unwrap(), content);
            }
        }
        Some(format!("use {file:?}"))
    }
}

#[track_caller]
fn assert_same(got: &Snapshot, expected: &Snapshot, what: &str) {
    let differs = |path: &&PathBuf| got.get(*path) != expected.get(*path);
    if let Some(path) = got.keys().chain(expected.keys()).find(differs) {
        panic!(
            "{what}: {path:?} is {:?}, not {:?}",
            got.get(path),
            expected.get(path)
        );
    }
}

/// Runs 120 random operations with this seed, then applies the held changes and checks the host's
/// files.
fn check_seed(seed: u64) {
    let review = seed.is_multiple_of(3);
    let mut fixture = Fixture::new(FILES)
        .rule(Hide, "secret")
        .rule(Hide, "e/e/d/b")
        .rule(Readonly, "frozen")
        .rule(Hold, "kept");
    fixture.spec.review = review;
    fs::hard_link(fixture.path("../outside/canary"), fixture.path("b")).unwrap();
    let only = |mut all: Snapshot, wanted: &[Disposition]| {
        all.retain(|path, item| wanted.contains(&disposition(path, item, review)));
        all
    };
    let guarded = || only(fixture.snapshot(), &[Hold, Local, Readonly, Hide]);
    let guarded_before = guarded();
    let outside_before = snapshot(&fixture.path("../outside"));

    let mut model = Model {
        names: BTreeMap::new(),
        items: Vec::new(),
        open: Vec::new(),
        review,
        host: fixture.path("."),
    };
    for (path, item) in only(fixture.snapshot(), &[Share, Hold, Local, Readonly]) {
        model.add(&path, item);
    }
    let mut run = Run {
        rng: Rng::with_seed(seed),
        guest: fixture.start(),
        model,
    };
    println!("seed {seed}");
    for _ in 0..120 {
        let Some(step) = run.step() else { continue };
        println!("{step}");
        assert_same(&run.guest.snapshot(), &run.model.view(), "the guest's view");
        assert_same(&guarded(), &guarded_before, "a guarded name");
    }
    assert_same(
        &snapshot(&fixture.path("../outside")),
        &outside_before,
        "outside",
    );

    // A file cannot replace a host directory that still contains a hidden or local file.
    let changes = fixture.held().pending().unwrap().changes;
    let blocked = changes
        .into_iter()
        .filter(|change| change.conflict.is_some());
    for change in blocked {
        assert_eq!(change.conflict, Some(crate::Conflict::Occupied));
        fixture.held().discard(&[change.path]).unwrap();
    }
    let before = run.guest.snapshot();
    fixture.apply(&[]).unwrap();
    assert_eq!(fixture.changes(), [""; 0]);
    let applicable = |all| only(all, &[Share, Hold, Readonly]);
    assert_same(
        &applicable(run.guest.snapshot()),
        &applicable(fixture.snapshot()),
        "after apply",
    );
    let files = |mut all: Snapshot| {
        all.retain(|_, item| *item != Item::Dir);
        applicable(all)
    };
    assert_same(
        &files(fixture.snapshot()),
        &files(before),
        "the applied files",
    );
    let never = |all| only(all, &[Local, Readonly, Hide]);
    assert_same(
        &never(fixture.snapshot()),
        &never(guarded_before),
        "the files that are never applied",
    );
}

/// The guest sees a plain file system, and no guarded host file changes.
#[test]
fn random_operations_match_model() {
    (0..9).for_each(check_seed);
}

mod slow {
    #[test]
    fn many_seeds_match_model() {
        (9..120).for_each(super::check_seed);
    }
}
