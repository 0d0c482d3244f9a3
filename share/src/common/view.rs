//! A view is one shared directory as the guest sees it.
//!
//! # Dispositions and layers
//!
//! A view works like overlayfs, except that the path of a file selects the layer that takes its
//! writes. The rules give each path a [`Disposition`]:
//!
//! | disposition | the guest reads | its writes go to |
//! |---|---|---|
//! | `share` | the host's file | the host's file ([`Layer::Host`]) |
//! | `hold` | its own copy, or else the host's file | the held store ([`Layer::Held`]), until `belljar apply` |
//! | `local` | its own copy, or else the host's file | the local store ([`Layer::Local`]), which is never applied |
//! | `mask` | its own copy, or else the host's file with placeholders | the held store, and from there to the host if its file has no secret (see `mask`) |
//! | `readonly` | the host's file | nowhere: they fail with `EROFS` |
//! | `hide` | nothing | nowhere: they fail with `EACCES` |
//!
//! The first write to a held or local file *copies it up* from the host into the [`Store`]. A
//! *whiteout* in the store then hides the host's file. Deleting such a file creates only the
//! whiteout. A directory that exists both in a store and on the host shows the entries of both.
//!
//! # Guarded files
//!
//! A path is *guarded* if the guest's writes must not reach the host's file, that is, if its
//! disposition is not `share`. The default rules guard the files that the host would run, such as
//! git hooks. Those files can refer to others: a hook may be a symlink, and a git config may
//! include another. To *follow references* is to read the guarded files and guard what they refer
//! to.
//!
//! Every operation takes a path and applies the rules again. So renames, links and descriptors that
//! were opened earlier cannot bypass the rules.
//!
//! This module only reads. The operations that write are in `jailed/view/`.

use std::ffi::OsString;
use std::fs::Metadata;
use std::io;
use std::path::Path;

use belljar_policy::paths::{Disposition, Kind, PathRules, Scope, database_of};
use rustix::io::Errno;
use serde::{Deserialize, Serialize};
use tracing::warn;

use crate::common::config::ViewConfig;
use crate::common::disk::{RootDir, Store, kind_of, parent};
use crate::common::git::ReferenceFollower;
use crate::common::other_checkouts::{GuestWorktrees, OtherCheckouts};
use crate::common::sqlite::open_database;
use crate::common::survey;

/// The memory limit for the paths that guarded files refer to.
const MAX_FOLLOWED_BYTES: usize = 32 << 20;

/// Where an entry is stored.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(crate) enum Layer {
    Host,
    Held,
    Local,
}

impl Layer {
    /// Returns the layer that takes writes with this disposition. Fails if it forbids writes.
    pub(crate) fn for_writes(disposition: Disposition) -> io::Result<Self> {
        match disposition {
            Disposition::Share | Disposition::Unmask => Ok(Self::Host),
            Disposition::Hold | Disposition::Mask => Ok(Self::Held),
            Disposition::Local => Ok(Self::Local),
            Disposition::Readonly => Err(Errno::ROFS.into()),
            Disposition::Hide => Err(Errno::ACCESS.into()),
        }
    }
}

/// The file, directory or symlink that the guest sees at a path.
#[derive(Clone, Debug)]
pub(crate) struct Entry {
    pub(crate) layer: Layer,
    pub(crate) meta: Metadata,
    pub(crate) disposition: Disposition,
    /// The state of rule matching at this path, from which a child's disposition is computed.
    pub(crate) scope: Scope,
    /// For a directory in a store, the metadata of the host directory whose entries it also shows.
    pub(crate) merged: Option<Metadata>,
}

impl Entry {
    /// Returns whether this is a host file that the guest's writes must not change.
    pub(crate) fn is_guarded_original(&self) -> bool {
        self.layer == Layer::Host && self.disposition != Disposition::Share
    }
}

/// A host directory, its rules, and its stores.
#[derive(Debug)]
pub(crate) struct View {
    pub(crate) config: ViewConfig,
    pub(crate) rules: PathRules,
    pub(crate) host: RootDir,
    pub(crate) held: Option<Store>,
    pub(crate) local: Option<Store>,
    pub(crate) guest_worktrees: GuestWorktrees,
}

impl View {
    pub(crate) fn new(
        config: ViewConfig,
        host: RootDir,
        held: Option<Store>,
        local: Option<Store>,
    ) -> crate::Result<Self> {
        Ok(Self {
            rules: config.rules()?,
            config,
            host,
            held,
            local,
            guest_worktrees: GuestWorktrees::default(),
        })
    }

    /// Returns the directory that contains the files of `layer`. Fails with `EROFS` if the view has
    /// no store for that layer.
    pub(crate) fn root(&self, layer: Layer) -> io::Result<&RootDir> {
        match layer {
            Layer::Host => Ok(&self.host),
            _ => Ok(&self.store(layer)?.tree),
        }
    }

    /// Returns the store of `layer`. Fails with `EROFS` if the view has no such store.
    pub(crate) fn store(&self, layer: Layer) -> io::Result<&Store> {
        let store = match layer {
            Layer::Host => &None,
            Layer::Held => &self.held,
            Layer::Local => &self.local,
        };
        Ok(store.as_ref().ok_or(Errno::ROFS)?)
    }

    /// Returns each store that the view has, with its layer.
    pub(crate) fn stores(&self) -> impl Iterator<Item = (Layer, &Store)> {
        let stores = [(Layer::Held, &self.held), (Layer::Local, &self.local)];
        stores
            .into_iter()
            .filter_map(|(layer, store)| Some((layer, store.as_ref()?)))
    }

    pub(crate) fn disposition(&self, path: &Path, kind: Kind) -> Disposition {
        self.rules
            .decision(self.rules.scope(path, kind))
            .disposition
    }

    /// Reads the guarded files in `dir`, and extends this view's rules to guard the paths that
    /// those files refer to. Also notes whether `dir` ignores case, and finds its environments.
    /// Fails if there are too many such paths.
    pub(crate) fn follow_references(&mut self, dir: &Path) -> io::Result<()> {
        let names = survey::list(&mut self.rules, &self.host, dir)?;
        self.follow_names(dir, &names)
    }

    /// Like [`follow_references`](Self::follow_references), for a caller that has the relevant
    /// `names` in `dir`. Does nothing in a view without a held store.
    pub(crate) fn follow_names(&mut self, dir: &Path, names: &[OsString]) -> io::Result<()> {
        if self.held.is_none() {
            return Ok(());
        }
        let is_local = self.disposition(dir, Kind::Directory) == Disposition::Local;
        if !is_local && self.has_room_to_follow() {
            survey::find_environments(&mut self.rules, &self.host, self.local.as_ref(), dir, names);
        }
        let mut follower = self.follower();
        follower.follow_dir(dir, names);
        for (path, what) in follower.finish()? {
            if !self.has_room_to_follow() {
                warn!(?dir, "guarded files refer to too many paths");
                return Err(Errno::NOMEM.into());
            }
            self.rules.follow(&path, what);
        }
        Ok(())
    }

    /// Returns whether the followed paths are within their memory limit. A limit is needed because
    /// the guest can keep creating repositories, and a followed path is never forgotten.
    pub(crate) fn has_room_to_follow(&self) -> bool {
        self.rules.followed_bytes() < MAX_FOLLOWED_BYTES
    }

    /// Returns a new follower for the host's files in this view.
    pub(crate) fn follower(&self) -> ReferenceFollower<'_> {
        ReferenceFollower::new(&self.host, &self.config.path, &self.config.git)
    }

    /// Returns the entry that the guest sees at `path`, if any.
    pub(crate) fn find(&self, path: &Path) -> io::Result<Option<Entry>> {
        if path.file_name().is_some() {
            return self.find_in(self.rules.scope(parent(path), Kind::Directory), path);
        }
        let scope = self.rules.scope(path, Kind::Directory);
        Ok(self.host.stat(path)?.map(|meta| Entry {
            layer: Layer::Host,
            meta,
            disposition: self.rules.decision(scope).disposition,
            scope,
            merged: None,
        }))
    }

    /// Like [`find`](Self::find), but takes the scope of the parent directory instead of computing
    /// it.
    pub(crate) fn find_in(&self, dir: Scope, path: &Path) -> io::Result<Option<Entry>> {
        let entry = |layer, meta: Metadata| {
            let scope = self.rules.step(dir, path, kind_of(&meta));
            Entry {
                layer,
                meta,
                disposition: self.rules.decision(scope).disposition,
                scope,
                merged: None,
            }
        };

        // For a shared or read-only path, the host's entry takes precedence.
        let mut on_host = self.host.stat(path)?.map(|meta| entry(Layer::Host, meta));
        let mut is_removed_host_dir = false;
        if let Some(found) = &on_host
            && matches!(
                found.disposition,
                Disposition::Share | Disposition::Readonly
            )
        {
            if !self.is_hidden_from_guest(path, found)? {
                return Ok(on_host);
            }
            on_host = None;
            is_removed_host_dir = true;
        }

        for (layer, store) in self.stores() {
            let Some(mut stored) = store.tree.stat(path)?.map(|meta| entry(layer, meta)) else {
                continue;
            };
            // The guest removed a directory that is still on the host, and created a file with its
            // name. That name is taken on the host, so the file is held.
            if is_removed_host_dir
                && stored.disposition == Disposition::Share
                && !stored.meta.is_dir()
            {
                stored.disposition = Disposition::Hold;
            }
            // A store also contains the parent directories of its files. Skip those, because their
            // disposition belongs to another layer.
            if Layer::for_writes(stored.disposition).ok() == Some(layer) {
                if let Some(host) =
                    on_host.filter(|host| host.meta.is_dir() && stored.meta.is_dir())
                    && !self.is_in_removed_local_dir(path, host.disposition)?
                {
                    stored.merged = Some(host.meta);
                }
                return Ok(Some(stored));
            }
        }

        match on_host {
            Some(found) if !self.is_hidden_from_guest(path, &found)? => Ok(Some(found)),
            Some(_) => Ok(None),
            None => OtherCheckouts(self).lock_file(dir, path),
        }
    }

    /// Returns whether a `hide` rule, a whiteout or a database's copy hides the host's entry.
    fn is_hidden_from_guest(&self, path: &Path, entry: &Entry) -> io::Result<bool> {
        if self.is_side_file_of_copy(path, entry) {
            return Ok(true);
        }
        let has_whiteout = || {
            self.held
                .as_ref()
                .map_or(Ok(false), |s| s.has_whiteout(path))
        };
        Ok(match entry.disposition {
            Disposition::Hide => true,
            Disposition::Readonly | Disposition::Unmask => false,
            Disposition::Hold | Disposition::Mask => has_whiteout()?,
            Disposition::Local => self.is_in_removed_local_dir(path, entry.disposition)?,
            // The guest removed this directory, but guarded files keep it on the host. The
            // directory reappears if the host adds an entry that the guest can see.
            Disposition::Share => {
                entry.meta.is_dir() && has_whiteout()? && self.is_empty(path, entry)?
            }
        })
    }

    /// Returns whether the host's `entry` is a side file of an SQLite database of which the guest
    /// has its own copy. SQLite would replay the host's journal or log onto that copy.
    fn is_side_file_of_copy(&self, path: &Path, entry: &Entry) -> bool {
        let store = || self.store(Layer::for_writes(entry.disposition).ok()?).ok();
        let copy = || open_database(&store()?.tree, database_of(path)?);
        entry.is_guarded_original() && entry.meta.is_file() && copy().is_some()
    }

    /// Returns whether `path` is local, and it or one of its parents has a whiteout.
    ///
    /// Once the guest has removed a local directory, the host's files never show in it again. This
    /// keeps the host's and the guest's installed packages from mixing.
    fn is_in_removed_local_dir(&self, path: &Path, disposition: Disposition) -> io::Result<bool> {
        if disposition == Disposition::Local
            && let Some(store) = &self.local
        {
            for ancestor in path.ancestors() {
                if store.has_whiteout(ancestor)? {
                    return Ok(true);
                }
            }
        }
        Ok(false)
    }

    /// Returns the names that any layer has in a directory. The guest sees only those for which
    /// [`find_in`](Self::find_in) returns an entry.
    pub(crate) fn names(&self, path: &Path, dir: &Entry) -> io::Result<Vec<OsString>> {
        let mut names = Vec::new();
        if dir.layer == Layer::Host || dir.merged.is_some() {
            names = self.host.list(path)?;
        }
        let on_host = names.len();
        for (_, store) in self.stores() {
            names.extend(store.tree.list(path)?);
        }
        if names.len() > on_host {
            names.sort_unstable();
            names.dedup();
        }
        Ok(names)
    }

    /// Returns whether the guest sees no entry in the directory.
    pub(crate) fn is_empty(&self, path: &Path, dir: &Entry) -> io::Result<bool> {
        for name in self.names(path, dir)? {
            if self.find_in(dir.scope, &path.join(name))?.is_some() {
                return Ok(false);
            }
        }
        Ok(true)
    }
}
