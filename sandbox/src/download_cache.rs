//! Keeps the package managers' downloads between a project's runs.
//!
//! Each cache is a directory in the state directory, mounted where the guest's package manager looks
//! for it. Guests write these directories and the host never reads them. Each is shared on its own,
//! so none can be turned into a link to another project's.
//!
//! | in `downloads/PROJECT/GENERATION/` | contains |
//! |---|---|
//! | `npm/`, `pip/`, ... | one cache each |
//! | `locations-*` | the proxy's record of the download hosts that one set of indexes has listed |
//!
//! `PROJECT` is the hash of the workspace's path. `GENERATION` tells the directory from an earlier
//! one at that path.

use std::ffi::OsString;
use std::fs;
use std::io::ErrorKind;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::UNIX_EPOCH;

use belljar_images::ImageFiles;
use belljar_policy::{Policy, presets};
use belljar_supervisor::spec::{Boot, GUEST_HOME, Volume};
use belljar_supervisor::text::OsText;
use belljar_supervisor::workspace::Held;
use belljar_supervisor::{Spec, directory_key, real_path};
use tracing::debug;

use crate::usage::{DOWNLOADS_DIR, entries};
use crate::{Dirs, Error, Result, Status, StoredSandbox};

const MAX_PASSWD_BYTES: u64 = 1 << 20;

/// Each cache's name, and where its package manager has it: at the first of these places whose
/// variable is set.
const CACHES: [(&str, &[&str]); 14] = [
    ("cargo", &["$CARGO_HOME/registry", "~/.cargo/registry"]),
    ("cargo-git", &["$CARGO_HOME/git", "~/.cargo/git"]),
    (
        "corepack",
        &[
            "$COREPACK_HOME",
            "$XDG_CACHE_HOME/node/corepack",
            "~/.cache/node/corepack",
        ],
    ),
    ("go", &["$GOMODCACHE", "$GOPATH/pkg", "~/go/pkg"]),
    (
        "go-build",
        &["$GOCACHE", "$XDG_CACHE_HOME/go-build", "~/.cache/go-build"],
    ),
    ("maven", &["~/.m2/repository"]),
    ("maven-wrapper", &["~/.m2/wrapper"]),
    ("npm", &["$NPM_CONFIG_CACHE", "$npm_config_cache", "~/.npm"]),
    (
        "pip",
        &["$PIP_CACHE_DIR", "$XDG_CACHE_HOME/pip", "~/.cache/pip"],
    ),
    (
        "pnpm",
        &[
            "$PNPM_HOME/store",
            "$XDG_DATA_HOME/pnpm/store",
            "~/.local/share/pnpm/store",
        ],
    ),
    ("pnpm-metadata", &["$XDG_CACHE_HOME/pnpm", "~/.cache/pnpm"]),
    (
        "uv",
        &["$UV_CACHE_DIR", "$XDG_CACHE_HOME/uv", "~/.cache/uv"],
    ),
    (
        "yarn",
        &[
            "$YARN_GLOBAL_FOLDER",
            "$XDG_DATA_HOME/yarn/berry",
            "~/.yarn/berry",
        ],
    ),
    ("yarn-classic", &["$XDG_CACHE_HOME/yarn", "~/.cache/yarn"]),
];

/// Returns whether a new sandbox has a use for the caches: it may download packages, or an earlier
/// run has.
pub(crate) fn is_wanted(dirs: &Dirs, workspace: &Path, policy: &Policy) -> bool {
    let mut presets = policy.network.presets.iter();
    presets.any(|name| name == presets::PACKAGES)
        || directory(workspace).is_some_and(|it| dirs.state.join(it).exists())
}

/// Returns the file in which the proxy records download hosts, relative to the state directory. What
/// an index has listed is allowed again only while that index is.
pub(crate) fn record_path(workspace: &Path, policy: &Policy) -> Option<PathBuf> {
    let rules = policy.network.allow.iter().map(|rule| &rule.value);
    let mut indexes: Vec<_> = rules
        .filter(|rule| rule.index.is_some())
        .map(ToString::to_string)
        .collect();
    indexes.sort();
    let key = directory_key(indexes.join("\n").as_ref());
    Some(directory(workspace)?.join(format!("locations-{key}")))
}

/// Returns the directory of the workspace's caches, relative to the state directory, or `None` if
/// the workspace is gone.
fn directory(workspace: &Path) -> Option<PathBuf> {
    let metadata = fs::metadata(workspace).ok()?;
    // File systems reuse inode numbers at once, so the time of creation is the better mark.
    let created = metadata.created().ok();
    let age = created.and_then(|time| time.duration_since(UNIX_EPOCH).ok());
    let generation = age.map_or(metadata.ino().into(), |it| it.as_nanos());
    let project = Path::new(DOWNLOADS_DIR).join(directory_key(workspace));
    Some(project.join(generation.to_string()))
}

/// Adds the caches to a sandbox whose plan has a download record, and deletes those of earlier
/// directories at the workspace's path.
///
/// A cache is left out if the image has files in its place, or if it would overlap a share.
pub(crate) fn add_volumes(spec: &mut Spec, boot: &Boot) -> Result<()> {
    let record = spec
        .shares
        .as_ref()
        .and_then(|it| it.download_record.as_ref());
    let Some(directory) = record.and_then(|it| it.parent()).map(Path::to_owned) else {
        return Ok(());
    };
    let current = spec.dirs.private_dir(&directory)?;
    for generation in entries(current.parent().unwrap_or(&current))? {
        if generation != current {
            Held::remove_dir(&generation)?;
        }
    }

    let guest = Guest::new(spec, boot)?;
    let mut volumes = Vec::new();
    for (name, places) in CACHES {
        match guest.mount_point(places) {
            Some(target) => volumes.push(Volume {
                source: directory.join(name),
                target,
                readonly: false,
            }),
            None => debug!(
                name,
                "the guest's cache is not kept, since its place is taken"
            ),
        }
    }
    if let Some(shares) = &mut spec.shares {
        shares.state_volumes.extend(volumes);
    }
    // Nothing can be linked from a cache into the workspace, and uv would warn of that each time.
    let link_mode = (OsText::from(&"UV_LINK_MODE"), OsText::from(&"copy"));
    spec.guest.env.insert(0, link_mode);
    Ok(())
}

/// What decides where a guest has its caches.
struct Guest {
    image: ImageFiles,
    /// Later entries win.
    env: Vec<(OsString, OsString)>,
    /// The user's home directory. For a user whom the image lacks, it is [`GUEST_HOME`].
    home: PathBuf,
    /// The mount points of the other shares.
    shares: Vec<PathBuf>,
}

impl Guest {
    fn new(spec: &Spec, boot: &Boot) -> Result<Self> {
        let image =
            ImageFiles::open(&boot.root_disk).map_err(Error::file("read", &boot.root_disk))?;
        let config = &boot.image_config;
        let of_image = config.env.iter().filter_map(|it| it.split_once('='));
        let of_image = of_image.map(|(name, value)| (name.into(), value.into()));
        let of_spec = spec.guest.env.iter().cloned();
        let of_spec = of_spec.map(|(name, value)| (name.into(), value.into()));

        let user = spec.guest.user.as_ref().or(config.user.as_ref());
        let user = user.and_then(|it| it.split(':').next()).unwrap_or("root");
        let home = home_of(user, &image).unwrap_or_else(|| GUEST_HOME.into());
        let mut shares = vec![spec.workspace.clone()];
        if let Some(all) = &spec.shares {
            for volume in all.volumes.iter().chain(&all.state_volumes) {
                shares.push(match volume.target.strip_prefix(GUEST_HOME) {
                    Ok(in_home) => home.join(in_home),
                    Err(_) => volume.target.clone(),
                });
            }
        }
        Ok(Self {
            image,
            env: of_image.chain(of_spec).collect(),
            home,
            shares,
        })
    }

    /// Returns the target for the cache that has these `places`, if it is free.
    fn mount_point(&self, places: &[&str]) -> Option<PathBuf> {
        let path = places.iter().find_map(|place| self.expand(place))?;
        let overlaps = |share: &PathBuf| share.starts_with(&path) || path.starts_with(share);
        let is_empty = match self.image.list(&path, 1) {
            Ok(names) => names.is_empty(),
            Err(error) => error.kind() == ErrorKind::NotFound,
        };
        if !path.is_absolute() || !is_empty || self.shares.iter().any(overlaps) {
            return None;
        }
        match path.strip_prefix(&self.home) {
            Ok(in_home) => Some(Path::new(GUEST_HOME).join(in_home)),
            // Outside the home, root would own the directories that are made above the cache.
            Err(_) => self
                .image
                .canonicalize(path.parent()?)
                .is_ok()
                .then_some(path),
        }
    }

    /// Replaces the `~` or the variable at the start of `place`. Returns `None` if it is not set.
    fn expand(&self, place: &str) -> Option<PathBuf> {
        let (first, rest) = place.split_once('/').unwrap_or((place, ""));
        let start = match first.strip_prefix('$') {
            Some(variable) => {
                let (_, value) = self.env.iter().rfind(|(name, _)| name == variable)?;
                std::env::split_paths(value)
                    .next()
                    .filter(|it| it != Path::new(""))?
            }
            None => self.home.clone(),
        };
        Some(start.join(rest).components().collect())
    }
}

/// Returns the home directory of a user, by name or number, from the image's `/etc/passwd`.
fn home_of(user: &str, image: &ImageFiles) -> Option<PathBuf> {
    let passwd = image.read("/etc/passwd".as_ref(), MAX_PASSWD_BYTES).ok()?;
    String::from_utf8_lossy(&passwd).lines().find_map(|line| {
        match line.split(':').collect::<Vec<_>>()[..] {
            [name, _, uid, _, _, home, ..] if name == user || uid == user => Some(home.into()),
            _ => None,
        }
    })
}

/// What [`remove`] did.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Removed {
    /// The number of projects whose caches are deleted.
    pub projects: usize,
    /// The workspaces whose caches stay, because a sandbox runs there.
    pub in_use: Vec<PathBuf>,
}

/// Deletes the download caches of `workspaces`, which need not exist any more, or of every project
/// if the list is empty.
pub fn remove(dirs: &Dirs, workspaces: &[PathBuf]) -> Result<Removed> {
    let mut keys = Vec::new();
    for workspace in workspaces {
        let absolute = std::path::absolute(workspace).map_err(Error::file("find", workspace))?;
        // Joining an empty path adds a slash, which would change the hash.
        let real: PathBuf = real_path(&absolute).components().collect();
        keys.push(directory_key(&real));
    }
    let mut projects = entries(&dirs.state.join(DOWNLOADS_DIR))?;
    projects.retain(|path| keys.is_empty() || keys.iter().any(|key| path.ends_with(key)));

    let mut running = Vec::new();
    for sandbox in StoredSandbox::list(dirs)? {
        // A sandbox whose record cannot be read has not been started.
        if sandbox
            .summary()
            .is_ok_and(|it| it.status == Status::Running)
        {
            running.extend(sandbox.workspace().ok());
        }
    }
    let mut removed = Removed::default();
    for project in projects {
        match running
            .iter()
            .find(|it| project.ends_with(directory_key(it)))
        {
            Some(workspace) => removed.in_use.push(workspace.clone()),
            None => {
                Held::remove_dir(&project)?;
                removed.projects += 1;
            }
        }
    }
    Ok(removed)
}
