//! One shared directory as the guest sees it: the host's files under the guest's kept writes.
//!
//! Everything here goes by path, and decides anew each time. So no way of getting a name, and no
//! descriptor from earlier, gets round the rules.

use std::ffi::OsString;
use std::fs::Metadata;
use std::io;
use std::path::Path;

use belljar_policy::paths::{Disposition, Kind, PathRules, Scope};
use rustix::io::Errno;
use serde::{Deserialize, Serialize};

use crate::common::config::ViewConfig;
use crate::common::disk::{Root, Store, kind_of, parent};
use crate::common::git::Follower;

const MAX_FOLLOWED_BYTES: usize = 32 << 20;

/// Where an entry is stored.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(crate) enum Layer {
    Host,
    Held,
    Local,
}

impl Layer {
    /// Where writes under `disposition` go.
    pub(crate) fn for_writes(disposition: Disposition) -> io::Result<Self> {
        match disposition {
            Disposition::Share => Ok(Self::Host),
            Disposition::Hold => Ok(Self::Held),
            Disposition::Local => Ok(Self::Local),
            Disposition::Readonly => Err(Errno::ROFS.into()),
            Disposition::Hide => Err(Errno::ACCESS.into()),
        }
    }
}

/// What the guest finds at a path.
#[derive(Clone, Debug)]
pub(crate) struct Entry {
    pub(crate) layer: Layer,
    pub(crate) meta: Metadata,
    pub(crate) disposition: Disposition,
    pub(crate) scope: Scope,
    /// For a directory in a store, the host's directory whose entries show through it.
    pub(crate) merged: Option<Metadata>,
}

impl Entry {
    /// Whether this is a host file that writes must leave alone.
    pub(crate) fn is_guarded_original(&self) -> bool {
        self.layer == Layer::Host && self.disposition != Disposition::Share
    }
}

#[derive(Debug)]
pub(crate) struct View {
    pub(crate) config: ViewConfig,
    pub(crate) rules: PathRules,
    pub(crate) host: Root,
    pub(crate) held: Option<Store>,
    pub(crate) local: Option<Store>,
}

impl View {
    pub(crate) fn new(
        config: ViewConfig,
        host: Root,
        held: Option<Store>,
        local: Option<Store>,
    ) -> crate::Result<Self> {
        Ok(Self {
            rules: config.rules()?,
            config,
            host,
            held,
            local,
        })
    }

    pub(crate) fn root(&self, layer: Layer) -> io::Result<&Root> {
        match layer {
            Layer::Host => Ok(&self.host),
            _ => Ok(&self.store(layer)?.tree),
        }
    }

    pub(crate) fn store(&self, layer: Layer) -> io::Result<&Store> {
        let store = match layer {
            Layer::Host => &None,
            Layer::Held => &self.held,
            Layer::Local => &self.local,
        };
        Ok(store.as_ref().ok_or(Errno::ROFS)?)
    }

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

    /// Reads the guarded files in `dir`, and guards what they point at.
    pub(crate) fn follow(&mut self, dir: &Path) -> io::Result<()> {
        if self.held.is_none() {
            return Ok(());
        }
        let mut follower = self.follower();
        follower.directory(dir);
        for (path, what) in follower.finish()? {
            if !self.has_room_to_follow() {
                return Err(Errno::NOMEM.into());
            }
            self.rules.follow(&path, what);
        }
        Ok(())
    }

    /// The guest can make ever more repositories, and what is followed stays so.
    pub(crate) fn has_room_to_follow(&self) -> bool {
        self.rules.followed_bytes() < MAX_FOLLOWED_BYTES
    }

    pub(crate) fn follower(&self) -> Follower<'_> {
        Follower::new(&self.host, &self.config.path, &self.config.git)
    }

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

    /// Finds `path`, given the scope of its directory.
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
        let mut on_host = self.host.stat(path)?.map(|meta| entry(Layer::Host, meta));
        let mut lingers = false;
        if let Some(found) = &on_host
            && matches!(
                found.disposition,
                Disposition::Share | Disposition::Readonly
            )
        {
            if !self.is_removed(path, found)? {
                return Ok(on_host);
            }
            (on_host, lingers) = (None, true);
        }
        for (layer, store) in self.stores() {
            let Some(mut kept) = store.tree.stat(path)?.map(|meta| entry(layer, meta)) else {
                continue;
            };
            if lingers && kept.disposition == Disposition::Share && !kept.meta.is_dir() {
                kept.disposition = Disposition::Hold;
            }
            // A store also has the directories on the way to its files, and those are not its own.
            if Layer::for_writes(kept.disposition).ok() == Some(layer) {
                if let Some(host) = on_host.filter(|host| host.meta.is_dir() && kept.meta.is_dir())
                    && !self.is_cut_off(path, host.disposition)?
                {
                    kept.merged = Some(host.meta);
                }
                return Ok(Some(kept));
            }
        }
        match on_host {
            Some(found) if !self.is_removed(path, &found)? => Ok(Some(found)),
            _ => Ok(None),
        }
    }

    /// Whether the guest is not to see the host's entry.
    fn is_removed(&self, path: &Path, entry: &Entry) -> io::Result<bool> {
        let marked = || self.held.as_ref().map_or(Ok(false), |s| s.is_marked(path));
        Ok(match entry.disposition {
            Disposition::Hide => true,
            Disposition::Readonly => false,
            Disposition::Hold => marked()?,
            Disposition::Local => self.is_cut_off(path, entry.disposition)?,
            // The guest removed it while the host still had guarded files in it. It comes back if
            // the host puts something there.
            Disposition::Share => entry.meta.is_dir() && marked()? && self.is_empty(path, entry)?,
        })
    }

    /// Once the guest has removed a local directory, nothing of the host's shows in it again: what
    /// two package managers install does not mix.
    fn is_cut_off(&self, path: &Path, disposition: Disposition) -> io::Result<bool> {
        if let (Disposition::Local, Some(store)) = (disposition, &self.local) {
            for ancestor in path.ancestors() {
                if store.is_marked(ancestor)? {
                    return Ok(true);
                }
            }
        }
        Ok(false)
    }

    /// Every name that any layer has in a directory. The guest sees those that `find_in` finds.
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

    pub(crate) fn is_empty(&self, path: &Path, dir: &Entry) -> io::Result<bool> {
        for name in self.names(path, dir)? {
            if self.find_in(dir.scope, &path.join(name))?.is_some() {
                return Ok(false);
            }
        }
        Ok(true)
    }
}
