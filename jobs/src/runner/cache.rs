//! Caches that outlive a job. Each is a tar that one guest made and another unpacks.
//!
//! The host never looks inside one. A cache's file name is the hash of its [`Scope`]. A scope is
//! built only from what the CI service told the host, so a guest cannot choose its cache.

use std::fs::{self, File, FileTimes};
use std::io::{self, ErrorKind};
use std::path::PathBuf;
use std::time::{Instant, SystemTime};

use belljar_sandbox::policy::Size;
use belljar_sandbox::{Command, Dirs, Error, StoredSandbox};
use sha2::{Digest, Sha256};
use tempfile::NamedTempFile;
use tracing::{debug, info};

use super::Result;
use super::config::CacheKeys;
use crate::step;

/// The directory of caches, in the state directory.
pub(crate) const CACHES: &str = "caches";

/// Writes a tar of its arguments to stdout. It expands `~/`, and skips paths that do not exist.
const PACK_SCRIPT: &str = r#"cd / && for path; do
    case $path in "~/"*) path=$HOME/${path#"~/"} ;; esac
    [ ! -e "$path" ] || printf '%s\n' ".$path"
done | tar -cf - -T -"#;

/// The identity of a cache. Jobs with the same scope share one cache.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct Scope {
    file_name: String,
}

impl Scope {
    /// Returns the scope that `parts` identify, such as a server, a project and a branch.
    pub fn new(parts: &[&str]) -> Self {
        // JSON keeps the boundaries between the parts unambiguous.
        let hash = Sha256::digest(serde_json::json!(parts).to_string());
        Self {
            file_name: format!("{hash:x}.tar"),
        }
    }
}

/// The directory of caches.
pub(super) struct Caches {
    dir: PathBuf,
    max_size: Size,
    max_total: Size,
}

impl Caches {
    /// Creates the directory if needed. `keys` gives the size limits.
    pub fn open(dirs: &Dirs, keys: &CacheKeys) -> Result<Self> {
        Ok(Self {
            dir: dirs.private_dir(CACHES)?,
            max_size: keys.size.min(keys.total),
            max_total: keys.total,
        })
    }

    /// Returns when the scope's cache was saved, or `None` if it has no cache.
    pub fn saved_at(&self, scope: &Scope) -> Option<SystemTime> {
        self.dir
            .join(&scope.file_name)
            .metadata()
            .ok()?
            .modified()
            .ok()
    }

    /// Unpacks the scope's cache in the guest, as `user`. Returns false if there is none. Marks the
    /// cache as recently used.
    pub async fn restore(
        &self,
        sandbox: &StoredSandbox,
        scope: &Scope,
        user: User,
    ) -> Result<bool> {
        let started = Instant::now();
        let path = self.dir.join(&scope.file_name);
        let file = match File::open(&path) {
            Err(error) if error.kind() == ErrorKind::NotFound => return Ok(false),
            opened => opened.map_err(Error::file("read", &path))?,
        };
        // Eviction uses the access time, which many file systems do not update on a read.
        file.set_times(FileTimes::new().set_accessed(SystemTime::now()))
            .map_err(Error::file("set the access time of", &path))?;

        let tar = user.apply_to(Command::new(["tar", "-xf", "-", "-C", "/"]));
        let tar = sandbox.exec(tar).await?;
        let input = tokio::fs::File::from_std(file);
        let mut output = tokio::io::sink();
        step::run("restore the cache", tar, input, &mut output, self.max_size).await?;
        info!(elapsed = ?started.elapsed(), "restored a cache");
        Ok(true)
    }

    /// Saves the guest's `paths` as the cache of each of `scopes`. A failure keeps the old caches.
    ///
    /// Afterwards evicts the least recently used caches of any scope, if the total is over its
    /// limit.
    pub async fn save(
        &self,
        sandbox: &StoredSandbox,
        scopes: &[Scope],
        paths: &[&str],
        user: User,
    ) -> Result<()> {
        let started = Instant::now();
        let write_error = || Error::file::<io::Error>("write in", &self.dir);
        let temp_file = NamedTempFile::new_in(&self.dir).map_err(write_error())?;
        let mut output = tokio::fs::File::from_std(temp_file.reopen().map_err(write_error())?);
        let tar = user.apply_to(Command::new(
            [&["sh", "-c", PACK_SCRIPT, "sh"], paths].concat(),
        ));
        let tar = sandbox.exec(tar).await?;
        let input = tokio::io::empty();
        step::run("save the cache", tar, input, &mut output, self.max_size).await?;
        output.sync_data().await.map_err(write_error())?;

        for scope in scopes {
            // A hard link cannot replace a file, so it is made under a temporary name and renamed.
            let link = tempfile::Builder::new()
                .make_in(&self.dir, |path| fs::hard_link(&temp_file, path))
                .map_err(write_error())?;
            link.persist(self.dir.join(&scope.file_name))
                .map_err(|error| write_error()(error.error))?;
        }
        info!(elapsed = ?started.elapsed(), "saved a cache");
        drop(temp_file);
        Ok(self.evict().map_err(write_error())?)
    }

    /// Removes the least recently used caches, until the rest are within the total limit.
    fn evict(&self) -> io::Result<()> {
        let mut caches = Vec::new();
        // An entry that cannot be read has been removed by another runner process.
        for entry in fs::read_dir(&self.dir)?.flatten() {
            if let Ok(metadata) = entry.metadata() {
                let used = metadata.accessed()?.max(metadata.modified()?);
                caches.push((used, metadata.len(), entry.path()));
            }
        }
        caches.sort();

        let mut total_bytes = 0;
        for (_, bytes, path) in caches.into_iter().rev() {
            total_bytes += bytes;
            if total_bytes > self.max_total.bytes() {
                match fs::remove_file(&path) {
                    Ok(()) => debug!(?path, bytes, "evicted a cache"),
                    // Another runner process may have removed it first.
                    Err(error) => debug!(%error, ?path, "cannot evict a cache"),
                }
            }
        }
        Ok(())
    }
}

/// The user that runs a command of belljar's own in the guest.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum User {
    /// The sandbox's default user, which runs the job.
    Job,
    Root,
}

impl User {
    /// Returns `command`, set to run as this user.
    pub fn apply_to(self, command: Command) -> Command {
        match self {
            Self::Job => command,
            Self::Root => command.user("0:0"),
        }
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    #[test]
    fn scope_parts_are_unambiguous() {
        assert_ne!(Scope::new(&["a\",\"b"]), Scope::new(&["a", "b"]));
        assert_ne!(Scope::new(&["ab", ""]), Scope::new(&["a", "b"]));
    }

    #[test]
    fn least_recently_used_is_evicted() {
        let dir = tempfile::tempdir().unwrap();
        let at = |seconds| SystemTime::UNIX_EPOCH + Duration::from_secs(seconds);
        for (name, saved, read) in [("old", 2, 2), ("read", 1, 9), ("new", 5, 5)] {
            let file = File::create(dir.path().join(name)).unwrap();
            let times = FileTimes::new()
                .set_modified(at(saved))
                .set_accessed(at(read));
            file.set_len(10)
                .and_then(|()| file.set_times(times))
                .unwrap();
        }
        let caches = Caches {
            dir: dir.path().into(),
            max_size: Size::from_bytes(10),
            max_total: Size::from_bytes(25),
        };
        caches.evict().unwrap();
        let is_kept = |name| dir.path().join(name).exists();
        assert_eq!(["old", "read", "new"].map(is_kept), [false, true, true]);
    }
}
