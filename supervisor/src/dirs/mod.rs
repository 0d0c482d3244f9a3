//! belljar's own directories, and the rule that none of them is shared with a guest.

mod exposure;

use std::ffi::OsString;
use std::fs;
use std::os::unix::fs::{DirBuilderExt, MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};

use belljar_share::LocalFiles;
use etcetera::base_strategy::{BaseStrategy, Xdg};
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

use crate::error::{Error, Result};
use crate::text::os_path;

/// The directory of `local` files, in the state directory. These are a guest's writes that later
/// runs see, but that never reach the workspace on the host.
const LOCAL: &str = "local";

/// belljar's directories, which follow the XDG base directory specification.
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
    /// Sandboxes, and everything else that cannot be made again.
    #[serde(with = "os_path")]
    pub state: PathBuf,
}

impl Dirs {
    /// Reads the directories from this process's environment.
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

    /// Returns the directory `name` in the state directory, and creates it if it is missing.
    ///
    /// Sets the mode of that directory and of the state directory to 0700 if others have access.
    /// Fails if either belongs to another user.
    pub fn private_dir(&self, name: impl AsRef<Path>) -> Result<PathBuf> {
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

    /// Returns the real path of `path`. Fails if it does not exist, or if sharing it with a guest
    /// would expose the whole home directory or any of belljar's own directories.
    pub fn check_shareable(&self, path: &Path) -> Result<PathBuf> {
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
        if exposes(&path, &self.home) {
            return refuse("that would expose your whole home directory".into());
        }
        for (kind, own_dir) in [
            ("configuration", &self.config),
            ("cache", &self.cache),
            ("state", &self.state),
        ] {
            if exposes(&path, own_dir) || path.starts_with(real_path(own_dir)) {
                return refuse(format!(
                    "it overlaps belljar's {kind} directory, {own_dir:?}"
                ));
            }
        }
        Ok(path)
    }

    /// Returns the directory that keeps the `local` files of `workspace` between runs. Creates the
    /// parent of that directory, but not the directory itself.
    pub fn local_files(&self, workspace: &Path) -> Result<PathBuf> {
        Ok(LocalFiles::of(&self.local_root()?, workspace).path().into())
    }

    /// Returns the `local` files of the workspace or volume `shared`, and its real path. The
    /// directory need not exist any more.
    pub fn local_files_of(&self, shared: &Path) -> Result<(LocalFiles, PathBuf)> {
        let absolute = std::path::absolute(shared).map_err(Error::file("find", shared))?;
        // Joining an empty path adds a slash, which would change the hash.
        let real: PathBuf = real_path(&absolute).components().collect();
        Ok((LocalFiles::of(&self.local_root()?, &real), real))
    }

    /// Returns the directory that has the [`LocalFiles`] of every workspace and volume, and creates
    /// it if it is missing.
    pub fn local_root(&self) -> Result<PathBuf> {
        self.private_dir(LOCAL)
    }

    /// Returns the path of [`local_root`](Self::local_root), and creates nothing.
    pub fn local_root_path(&self) -> PathBuf {
        self.state.join(LOCAL)
    }

    /// Records that a guest is about to get write access to `share`, which is a real path. The
    /// record is a file in the state directory, and outlasts the sandbox.
    pub(crate) fn record_shared(&self, share: &Path) -> Result<()> {
        exposure::record(self, share)
    }

    /// Returns whether any guest, now or earlier, could have created a file in `directory`, which
    /// must be a real path.
    pub fn was_ever_shared(&self, directory: &Path) -> bool {
        exposure::was_ever_shared(self, directory)
    }

    /// Returns this process's `PATH` without the directories in which a guest could have put a
    /// program: those in any share so far, or in `workspace`, such as a virtual environment's
    /// `bin`.
    pub fn search_path(&self, workspace: &Path) -> OsString {
        exposure::search_path(self, workspace)
    }
}

/// Returns the file name under which the state directory keeps things about `directory`.
pub fn directory_key(directory: &Path) -> String {
    let digest = Sha256::digest(directory.as_os_str().as_encoded_bytes());
    format!("{digest:x}")
}

/// Returns whether `share` contains `target`, or any directory or link on the way to `target`.
fn exposes(share: &Path, target: &Path) -> bool {
    target
        .ancestors()
        .any(|ancestor| real_path(ancestor).starts_with(share))
}

/// Resolves the links in as much of `path` as exists.
pub fn real_path(path: &Path) -> PathBuf {
    for ancestor in path.ancestors() {
        if let Ok(real_ancestor) = ancestor.canonicalize()
            && let Ok(rest) = path.strip_prefix(ancestor)
        {
            return real_ancestor.join(rest);
        }
    }
    path.to_owned()
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::symlink;

    use super::*;

    fn dirs(root: &Path) -> Dirs {
        Dirs {
            home: root.join("home"),
            config: root.join("linked/belljar"),
            cache: root.join("ci/cache/belljar"),
            state: root.join("state/belljar"),
        }
    }

    /// A share may not contain the home directory, or overlap belljar's own directories.
    #[test]
    fn overlapping_share_is_refused() {
        let root = tempfile::tempdir().unwrap();
        for name in ["home/project", "dotfiles", "ci", "state/belljar/sandboxes"] {
            fs::create_dir_all(root.path().join(name)).unwrap();
        }
        symlink("dotfiles", root.path().join("linked")).unwrap();
        let shareable = |name: &str| {
            dirs(root.path())
                .check_shareable(&root.path().join(name))
                .is_ok()
        };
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
    fn state_directory_is_made_private() {
        let root = tempfile::tempdir().unwrap();
        let dirs = dirs(root.path());
        fs::create_dir_all(&dirs.state).unwrap();
        fs::set_permissions(&dirs.state, fs::Permissions::from_mode(0o755)).unwrap();
        dirs.private_dir("sandboxes").unwrap();
        assert_eq!(fs::metadata(&dirs.state).unwrap().mode() & 0o777, 0o700);
    }
}
