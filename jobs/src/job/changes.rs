//! What a job changed, as a patch, a bundle and a list.
//!
//! Git runs in a sandbox of its own, so this works whatever image the job had, and however its
//! guest ended. All that comes back is a guest's bytes.

#![deny(
    clippy::unwrap_used,
    clippy::expect_used,
    clippy::indexing_slicing,
    clippy::panic
)]

use std::collections::HashMap;
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use belljar_policy::paths::{Disposition, PathRules};
use belljar_policy::{Policy, Size};
use belljar_sandbox::{Builder, Command, Quiet, Sandbox};
use jiff::Timestamp;
use tempfile::NamedTempFile;

use super::source::COMMITTER;
use super::{ChangedFile, Changes, Commit, Error, Host, Result, everything, pipe, results};

const ACTION: &str = "record the job's changes";
const MOST_BYTES: Size = Size::from_bytes(1 << 30);
const MOST_FILES: usize = 2000;
const MOST_COMMITS: usize = 200;
const LONGEST_TEXT: usize = 1000;
const MEMORY: Size = Size::from_bytes(1 << 30);
const TIMEOUT: Duration = Duration::from_secs(30 * 60);

/// Where a job began.
pub(super) struct Base {
    /// What the patch is against: a tree, or a commit.
    pub files: String,
    /// The commit that the source has too, if it is a repository.
    pub commit: Option<String>,
}

/// The changes at one moment. The files do not have their names yet.
pub(super) struct Snapshot {
    pub changes: Changes,
    pub patch: NamedTempFile,
    pub bundle: Option<NamedTempFile>,
    /// What git could not record.
    pub warnings: String,
}

/// Starts the sandboxes that run git on a job's copy.
pub(super) struct Recorder<'a> {
    pub host: &'a Host,
    /// The job's.
    pub policy: &'a Policy,
    pub work: &'a Path,
}

impl Recorder<'_> {
    /// The default image and no network. What is hidden from the job is hidden here too.
    fn builder(&self, access: Disposition) -> Builder {
        let hidden = self.policy.files.iter();
        let hidden = hidden.filter(|rule| rule.disposition == Disposition::Hide);
        let mut policy = Policy::default();
        policy.files.extend(hidden.cloned());
        policy.files.push(everything(access));
        policy.resources.cpus = Some(1);
        policy.resources.memory = Some(MEMORY);
        policy.resources.timeout = Some(TIMEOUT.into());
        self.host.builder(self.work, policy)
    }

    /// Finds where the job begins. `commit` is that of a clone, and a copied directory has none.
    pub async fn begin(&self, commit: Option<String>) -> Result<Base> {
        // A host that cannot record changes must fail before the job runs, and not after.
        let builder = self.builder(Disposition::Share);
        builder.prefetch().await?;
        if let Some(commit) = commit {
            return Ok(Base {
                files: commit.clone(),
                commit: Some(commit),
            });
        }
        let sandbox = builder.reporter(Arc::new(Quiet)).start().await?;
        let [(_, name), (_, email)] = COMMITTER;
        let script = Command::new(["sh", "-c", include_str!("begin.sh"), "sh", name, email]);
        let printed = pipe::output("record the source", sandbox.spawn(script).await?).await?;
        sandbox.shutdown().await?;
        let mut ids = printed.trim_ascii().split(|&byte| byte == b' ');
        Ok(Base {
            files: object_id(ids.next().unwrap_or_default())?,
            commit: ids.next().map(object_id).transpose()?,
        })
    }

    /// Records the changes so far, in new files in `out`.
    pub async fn snapshot(&self, base: &Base, out: &Path) -> Result<Snapshot> {
        let [(_, name), (_, email)] = COMMITTER;
        let sandbox = self
            .builder(Disposition::Readonly)
            .reporter(Arc::new(Quiet))
            .env("GIT_DIR", "/var/tmp/result.git")
            .env("GIT_WORK_TREE", self.work)
            .env("GIT_AUTHOR_NAME", name)
            .env("GIT_COMMITTER_NAME", name)
            .env("EMAIL", email)
            .start()
            .await?;
        let snapshot = snapshot(&sandbox, base, out).await;
        let stored = sandbox.stored().clone();
        let ended = sandbox.shutdown().await;
        // A long job takes many snapshots.
        stored.remove(true).await?;
        ended?;
        snapshot
    }
}

async fn snapshot(sandbox: &Sandbox, base: &Base, out: &Path) -> Result<Snapshot> {
    let as_of = Timestamp::now();
    let since = base.commit.as_deref().unwrap_or_default();
    let script = Command::new(["sh", "-c", include_str!("snapshot.sh"), "sh", since]);
    let (script, mut head) = (sandbox.spawn(script).await?, Vec::new());
    let line = Size::from_bytes(1 << 10);
    let warnings = pipe::run(ACTION, script, tokio::io::empty(), &mut head, line).await?;
    let head = object_id(head.trim_ascii())?;

    let git = async |words: &[&str]| {
        sandbox
            .spawn(Command::new([&["git"], words].concat()))
            .await
    };
    let diff = ["diff-tree", "-r", "--no-renames", &base.files, "result"];
    let listing = git(&[&diff[..], &["-z", "--raw", "--numstat", "--"]].concat()).await?;
    let mut changes = changed_files(&pipe::output(ACTION, listing).await?)?;
    let range = match since {
        "" => "result".into(),
        since => format!("{since}..result"),
    };
    let most = format!("-{MOST_COMMITS}");
    let log = git(&["log", &most, "--format=%H %s", &range, "--"]).await?;
    changes.commits = commits(&pipe::output(ACTION, log).await?);
    (changes.head, changes.as_of) = (head, as_of);

    let save = async |words: &[&str]| -> Result<NamedTempFile> {
        let staged = results::stage(out)?;
        let file = staged
            .reopen()
            .map_err(belljar_sandbox::Error::file("write in", out))?;
        let (process, mut file) = (git(words).await?, tokio::fs::File::from_std(file));
        pipe::run(ACTION, process, tokio::io::empty(), &mut file, MOST_BYTES).await?;
        Ok(staged)
    };
    let patch = save(&[&diff[..], &["--patch", "--binary", "--"]].concat()).await?;
    // Git makes no bundle without a commit.
    let bundle = if changes.commits.is_empty() {
        None
    } else {
        Some(save(&["bundle", "create", "-q", "-", &range, "--"]).await?)
    };
    Ok(Snapshot {
        changes,
        patch,
        bundle,
        warnings,
    })
}

fn object_id(bytes: &[u8]) -> Result<String> {
    if matches!(bytes.len(), 40 | 64) && bytes.iter().all(u8::is_ascii_hexdigit) {
        return Ok(text(bytes));
    }
    Err(Error::step(ACTION, "git printed no object's name"))
}

fn text(bytes: &[u8]) -> String {
    String::from_utf8_lossy(bytes.get(..LONGEST_TEXT).unwrap_or(bytes)).into()
}

/// Reads `-z --raw --numstat`: `:MODES IDS STATUS` and a path for each file, and then for each
/// `ADDED<tab>REMOVED<tab>PATH`.
fn changed_files(listing: &[u8]) -> Result<Changes> {
    let defaults = PathRules::new(&[], false).map_err(|error| Error::step(ACTION, error))?;
    let (mut changes, mut counted) = (Changes::default(), 0);
    let mut listed = HashMap::new();
    let mut fields = listing.split(|&byte| byte == 0);
    while let Some(field) = fields.next().filter(|field| !field.is_empty()) {
        if field.starts_with(b":") {
            let path = fields.next().unwrap_or_default();
            changes.file_count += 1;
            // No such path can be made on the host, or judged in good time.
            let runs_on_host = path.len() > libc::PATH_MAX as usize
                || defaults
                    .decide(Path::new(OsStr::from_bytes(path)), false)
                    .disposition
                    == Disposition::Hold;
            // Those have room of their own, so that no heap of other files can hide one.
            let room = if runs_on_host {
                2 * MOST_FILES
            } else {
                MOST_FILES
            };
            if changes.files.len() < room {
                listed.insert(changes.file_count - 1, changes.files.len());
                changes.files.push(ChangedFile {
                    path: text(path),
                    change: match field.last() {
                        Some(b'A') => "added",
                        Some(b'D') => "deleted",
                        _ => "modified",
                    },
                    added: None,
                    removed: None,
                    runs_on_host,
                });
            }
            continue;
        }
        let mut numbers = field
            .splitn(3, |&byte| byte == b'\t')
            .map(|digits| str::from_utf8(digits).ok()?.parse::<u64>().ok());
        let (added, removed) = (numbers.next().flatten(), numbers.next().flatten());
        changes.added = changes.added.saturating_add(added.unwrap_or(0));
        changes.removed = changes.removed.saturating_add(removed.unwrap_or(0));
        if let Some(file) = listed
            .get(&counted)
            .and_then(|&at| changes.files.get_mut(at))
        {
            (file.added, file.removed) = (added, removed);
        }
        counted += 1;
    }
    Ok(changes)
}

fn commits(log: &[u8]) -> Vec<Commit> {
    let commit = |line: &[u8]| {
        let mut parts = line.splitn(2, |&byte| byte == b' ');
        Some(Commit {
            id: object_id(parts.next()?).ok()?,
            subject: text(parts.next()?),
        })
    };
    let lines = log.split(|&byte| byte == b'\n');
    lines.take(MOST_COMMITS).filter_map(commit).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_listing_gives_each_file_its_counts_whatever_its_name() {
        let listing = b":0 0 a b A\0:odd\tname\0:0 0 a b M\0.envrc\0:0 0 a b D\0b.png\0\
            3\t0\t:odd\tname\x001\t2\t.envrc\0-\t-\tb.png\0";
        let changes = changed_files(listing).unwrap();
        let files = changes.files.iter();
        let files: Vec<_> = files
            .map(|file| (&*file.path, file.change, file.added, file.runs_on_host))
            .collect();
        assert_eq!(
            files,
            [
                (":odd\tname", "added", Some(3), false),
                (".envrc", "modified", Some(1), true),
                ("b.png", "deleted", None, false),
            ]
        );
        assert_eq!((changes.added, changes.removed), (4, 2));
    }

    #[test]
    fn an_endless_listing_is_counted_but_not_kept() {
        let changes = changed_files(&b":A\0x\0".repeat(3 * MOST_FILES)).unwrap();
        assert_eq!(changes.file_count, 3 * MOST_FILES);
        assert_eq!(changes.files.len(), MOST_FILES);
    }

    #[test]
    fn a_file_that_the_host_would_run_is_listed_behind_any_number_of_others() {
        let deep = format!(":A\0{}.envrc\0", "d/".repeat(LONGEST_TEXT));
        let changes = changed_files((":A\0x\0".repeat(3 * MOST_FILES) + &deep).as_bytes()).unwrap();
        assert!(changes.files.last().unwrap().runs_on_host);
    }
}
