//! Caches that outlive a job. Each is a tar that one guest made and another unpacks.
//!
//! The host never looks inside one. Its name is the hash of its scope, and a scope is made only of
//! what the CI service told the host, so a guest has no say in which cache it reads or writes.

use std::fs::{self, File, FileTimes};
use std::io::{self, ErrorKind};
use std::path::PathBuf;
use std::time::SystemTime;

use belljar_policy::Size;
use belljar_sandbox::{Command, Dirs, Error, StoredSandbox};
use sha2::{Digest, Sha256};
use tempfile::NamedTempFile;

use super::Result;
use super::config::CacheKeys;
use crate::job::pipe;

const PACK: &str = r#"cd / && for path; do
    case $path in "~/"*) path=$HOME/${path#"~/"} ;; esac
    [ ! -e "$path" ] || printf '%s\n' ".$path"
done | tar -cf - -T -"#;

/// Who may share one cache.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct Scope(String);

impl Scope {
    pub fn new(parts: &[&str]) -> Self {
        // JSON keeps the parts apart, whatever is in them.
        let name = Sha256::digest(serde_json::json!(parts).to_string());
        Self(format!("{name:x}.tar"))
    }
}

pub(super) struct Caches {
    dir: PathBuf,
    size: Size,
    total: Size,
}

impl Caches {
    pub fn open(dirs: &Dirs, keys: &CacheKeys) -> Result<Self> {
        Ok(Self {
            dir: dirs.private("caches")?,
            size: keys.size.min(keys.total),
            total: keys.total,
        })
    }

    /// When the scope's cache was saved, if it has one.
    pub fn saved(&self, scope: &Scope) -> Option<SystemTime> {
        self.dir.join(&scope.0).metadata().ok()?.modified().ok()
    }

    /// Unpacks the scope's cache in the guest, and says whether there was one.
    pub async fn restore(
        &self,
        sandbox: &StoredSandbox,
        scope: &Scope,
        user: User,
    ) -> Result<bool> {
        let path = self.dir.join(&scope.0);
        let file = match File::open(&path) {
            Err(error) if error.kind() == ErrorKind::NotFound => return Ok(false),
            opened => opened.map_err(Error::file("read", &path))?,
        };
        // Eviction goes by this time, which many file systems do not keep by themselves.
        file.set_times(FileTimes::new().set_accessed(SystemTime::now()))
            .map_err(Error::file("mark", &path))?;
        let tar = user.runs(Command::new(["tar", "-xf", "-", "-C", "/"]));
        let (tar, input) = (sandbox.exec(tar).await?, tokio::fs::File::from_std(file));
        let mut output = tokio::io::sink();
        pipe::run("restore the cache", tar, input, &mut output, self.size).await?;
        Ok(true)
    }

    /// Makes the guest's `paths` the cache of each of `scopes`. If that fails, the old one stays.
    pub async fn save(
        &self,
        sandbox: &StoredSandbox,
        scopes: &[Scope],
        paths: &[&str],
        user: User,
    ) -> Result<()> {
        let unwritable = || Error::file::<io::Error>("write in", &self.dir);
        let staged = NamedTempFile::new_in(&self.dir).map_err(unwritable())?;
        let mut output = tokio::fs::File::from_std(staged.reopen().map_err(unwritable())?);
        let tar = user.runs(Command::new([&["sh", "-c", PACK, "sh"], paths].concat()));
        let (tar, input) = (sandbox.exec(tar).await?, tokio::io::empty());
        pipe::run("save the cache", tar, input, &mut output, self.size).await?;
        output.sync_data().await.map_err(unwritable())?;
        for scope in scopes {
            let link = tempfile::Builder::new().make_in(&self.dir, |at| fs::hard_link(&staged, at));
            link.and_then(|link| Ok(link.persist(self.dir.join(&scope.0))?))
                .map_err(unwritable())?;
        }
        drop(staged);
        Ok(self.evict().map_err(unwritable())?)
    }

    /// Removes the caches that were used longest ago, until the rest are within the total.
    fn evict(&self) -> io::Result<()> {
        let mut caches = Vec::new();
        for entry in fs::read_dir(&self.dir)?.flatten() {
            if let Ok(metadata) = entry.metadata() {
                let used = metadata.accessed()?.max(metadata.modified()?);
                caches.push((used, metadata.len(), entry.path()));
            }
        }
        caches.sort();
        let mut kept = 0;
        for (_, bytes, path) in caches.into_iter().rev() {
            kept += bytes;
            if kept > self.total.bytes() {
                // Another runner may have been faster.
                let _ = fs::remove_file(path);
            }
        }
        Ok(())
    }
}

/// Whose files a cache holds.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum User {
    Job,
    Root,
}

impl User {
    pub fn runs(self, command: Command) -> Command {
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
    fn no_part_of_a_scope_can_pass_for_two() {
        assert_ne!(Scope::new(&["a\",\"b"]), Scope::new(&["a", "b"]));
        assert_ne!(Scope::new(&["ab", ""]), Scope::new(&["a", "b"]));
    }

    #[test]
    fn the_caches_that_were_used_longest_ago_go_first() {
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
            size: Size::from_bytes(10),
            total: Size::from_bytes(25),
        };
        caches.evict().unwrap();
        let is_kept = |name| dir.path().join(name).exists();
        assert_eq!(["old", "read", "new"].map(is_kept), [false, true, true]);
    }
}
