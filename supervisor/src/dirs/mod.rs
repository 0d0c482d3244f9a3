//! belljar's own directories, and the rule that no share contains them.

mod exposure;

use std::ffi::OsString;
use std::fs;
use std::os::unix::fs::{DirBuilderExt, MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};

use etcetera::base_strategy::{BaseStrategy, Xdg};
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

use crate::error::{Error, Result};
use crate::text::os_path;

/// The directory of `local` files, in the state directory.
const LOCAL: &str = "local";

/// Where belljar keeps things, by the XDG base directory specification.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Dirs {
    /// The user's home directory.
    #[serde(with = "os_path")]
    pub home: PathBuf,
    /// The user's policy and presets.
    #[serde(with = "os_path")]
    pub config: PathBuf,
    /// Kernels and images, which can be made again.
    #[serde(with = "os_path")]
    pub cache: PathBuf,
    /// Sandboxes, and all else that cannot.
    #[serde(with = "os_path")]
    pub state: PathBuf,
}

impl Dirs {
    /// The directories that this process's environment names.
    pub fn from_env() -> Result<Self> {
        let xdg = Xdg::new().map_err(|_| Error::NoHome)?;
        Ok(Self {
            home: xdg.home_dir().to_owned(),
            config: xdg.config_dir().join("belljar"),
            cache: xdg.cache_dir().join("belljar"),
            state: xdg.state_dir().ok_or(Error::NoHome)?.join("belljar"),
        })
    }

    /// Puts all four directories under `root`, as for a test.
    pub fn under(root: &Path) -> Self {
        Self {
            home: root.join("home"),
            config: root.join("config"),
            cache: root.join("cache"),
            state: root.join("state"),
        }
    }

    /// The directory `name` in the state directory, which is made if need be, and kept private.
    pub fn private(&self, name: impl AsRef<Path>) -> Result<PathBuf> {
        let directory = self.state.join(name);
        fs::DirBuilder::new()
            .recursive(true)
            .mode(0o700)
            .create(&directory)
            .map_err(Error::file("create", &directory))?;
        for path in [&self.state, &directory] {
            let metadata = fs::metadata(path).map_err(Error::file("read", path))?;
            if metadata.uid() != rustix::process::geteuid().as_raw() {
                return Err(Error::ForeignState(path.clone()));
            }
            if metadata.mode() & 0o077 != 0 {
                fs::set_permissions(path, fs::Permissions::from_mode(0o700))
                    .map_err(Error::file("protect", path))?;
            }
        }
        Ok(directory)
    }

    /// The real path of `path`, unless sharing it would give a guest the home directory or ours.
    pub fn shareable(&self, path: &Path) -> Result<PathBuf> {
        let path = path.canonicalize().map_err(Error::file("share", path))?;
        let refuse = |reason: String| {
            Err(Error::Unshareable {
                path: path.clone(),
                reason,
            })
        };
        if path.parent().is_none() {
            return refuse("it is the whole file system".into());
        }
        if reaches(&path, &self.home) {
            return refuse("that would expose your whole home directory".into());
        }
        for (kind, ours) in [
            ("configuration", &self.config),
            ("cache", &self.cache),
            ("state", &self.state),
        ] {
            if reaches(&path, ours) || path.starts_with(real_path(ours)) {
                return refuse(format!("it overlaps belljar's {kind} directory, {ours:?}"));
            }
        }
        Ok(path)
    }

    /// Returns the directory that keeps the `local` files of `workspace` between runs.
    pub fn local_files(&self, workspace: &Path) -> Result<PathBuf> {
        Ok(self.private(LOCAL)?.join(directory_key(workspace)))
    }

    /// Records that a guest is about to get write access to `share`, which is a real path.
    pub(crate) fn record_shared(&self, share: &Path) -> Result<()> {
        exposure::record(self, share)
    }

    /// Whether a guest, now or at any earlier time, could have made an entry of this real directory.
    pub fn was_ever_shared(&self, directory: &Path) -> bool {
        exposure::was_ever_shared(self, directory)
    }

    /// Returns this process's `PATH` without the directories in which a guest could have put a
    /// program: those in any share so far, or in `workspace`. A virtual environment adds such.
    pub fn search_path(&self, workspace: &Path) -> OsString {
        exposure::search_path(self, workspace)
    }
}

/// Returns the file name under which the state directory keeps things about `directory`.
pub fn directory_key(directory: &Path) -> String {
    let digest = Sha256::digest(directory.as_os_str().as_encoded_bytes());
    format!("{digest:x}")
}

/// Whether `share` holds `target`, or any directory or link that is followed on the way to it.
fn reaches(share: &Path, target: &Path) -> bool {
    target
        .ancestors()
        .any(|step| real_path(step).starts_with(share))
}

/// Resolves the links in as much of `path` as exists.
pub fn real_path(path: &Path) -> PathBuf {
    let resolve = |existing: &Path| {
        Some(
            existing
                .canonicalize()
                .ok()?
                .join(path.strip_prefix(existing).ok()?),
        )
    };
    path.ancestors()
        .find_map(resolve)
        .unwrap_or_else(|| path.to_owned())
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::symlink;

    use super::*;

    fn dirs(root: &Path) -> Dirs {
        let [home, config, cache, state] = [
            "home",
            "linked/belljar",
            "ci/cache/belljar",
            "state/belljar",
        ]
        .map(|name| root.join(name));
        Dirs {
            home,
            config,
            cache,
            state,
        }
    }

    #[test]
    fn a_share_that_overlaps_the_home_or_our_directories_is_refused() {
        let root = tempfile::tempdir().unwrap();
        for name in ["home/project", "dotfiles", "ci", "state/belljar/sandboxes"] {
            fs::create_dir_all(root.path().join(name)).unwrap();
        }
        symlink("dotfiles", root.path().join("linked")).unwrap();
        let shareable = |name: &str| dirs(root.path()).shareable(&root.path().join(name)).is_ok();
        assert!(shareable("home/project"));
        for name in [
            "/",
            ".",
            "home",
            "home/project/..",
            "dotfiles",
            "ci",
            "state/belljar/sandboxes",
        ] {
            assert!(!shareable(name), "{name}");
        }
    }

    #[test]
    fn a_state_directory_that_others_could_enter_is_made_private() {
        let root = tempfile::tempdir().unwrap();
        let dirs = dirs(root.path());
        fs::create_dir_all(&dirs.state).unwrap();
        fs::set_permissions(&dirs.state, fs::Permissions::from_mode(0o755)).unwrap();
        dirs.private("sandboxes").unwrap();
        assert_eq!(fs::metadata(&dirs.state).unwrap().mode() & 0o777, 0o700);
    }
}
