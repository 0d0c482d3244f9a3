//! Records what a job changed, as a patch, a git bundle (a file of commits) and a list of files.
//!
//! Git runs in a sandbox of its own, so this works with any job image, and even if the job's guest
//! has died. Git's output comes from a guest, so it is untrusted.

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

use belljar_sandbox::policy::paths::{Disposition, PathRules};
use belljar_sandbox::policy::{Policy, Size};
use belljar_sandbox::{Builder, Command, Quiet, Sandbox};
use jiff::Timestamp;
use tempfile::NamedTempFile;

use super::source::{COMMITTER_EMAIL, COMMITTER_NAME};
use super::{ChangedFile, Changes, Commit, Result, result_dir};
use crate::host::{Host, rule_for_all_files};
use crate::step::{self, StepError};

/// Completes "cannot ..." in this module's errors.
const ACTION: &str = "record the job's changes";
/// The size limit of the patch, and of the bundle.
const MAX_FILE_SIZE: Size = Size::from_bytes(1 << 30);
/// The limit on the output of `snapshot.sh`, which prints one commit ID.
const MAX_SCRIPT_OUTPUT: Size = Size::from_bytes(1 << 10);
const MAX_LISTED_FILES: usize = 2000;
const MAX_LISTED_COMMITS: usize = 200;
/// A path or a commit's subject is cut to this length.
const MAX_TEXT_BYTES: usize = 1000;
const SANDBOX_MEMORY: Size = Size::from_bytes(1 << 30);
const SANDBOX_TIMEOUT: Duration = Duration::from_secs(30 * 60);

/// The state of the source before the job ran.
pub(super) struct Base {
    /// The ID of the tree or the commit that the patch is made against.
    pub tree: String,
    /// The source's own commit, if the source is a repository.
    pub commit: Option<String>,
}

/// The changes at one moment, in temporary files.
pub(super) struct Snapshot {
    pub changes: Changes,
    pub patch: NamedTempFile,
    /// `None` if there is no new commit.
    pub bundle: Option<NamedTempFile>,
    /// Git's warnings about files that it could not record.
    pub warnings: String,
}

/// Starts the sandboxes that run git on a job's working copy.
pub(super) struct Recorder<'a> {
    pub host: &'a Host,
    pub job_policy: &'a Policy,
    pub workspace: &'a Path,
}

impl Recorder<'_> {
    /// Returns a builder for a sandbox with the default image, a fixed size and no network.
    ///
    /// Files that are hidden from the job are hidden here too. All others get `disposition`.
    fn builder(&self, disposition: Disposition) -> Builder {
        let mut policy = Policy::default();
        for rule in &self.job_policy.files {
            if rule.disposition == Disposition::Hide {
                policy.files.push(rule.clone());
            }
        }
        policy.files.push(rule_for_all_files(disposition));
        policy.resources.cpus = Some(1);
        policy.resources.memory = Some(SANDBOX_MEMORY);
        policy.resources.timeout = Some(SANDBOX_TIMEOUT.into());
        self.host.builder(self.workspace, policy)
    }

    /// Records the state of the working copy before the job runs, and fetches the image for git.
    ///
    /// `commit` is the checked-out commit of a clone, which then is the base. It is `None` for a
    /// copied directory. In that case a sandbox runs `begin.sh`, which writes to the copy's `.git`,
    /// and creates a repository if there is none.
    pub async fn record_base(&self, commit: Option<String>) -> Result<Base> {
        // If the recorder's image is unavailable, the job must fail now, and not after it has run.
        let builder = self.builder(Disposition::Share);
        builder.prefetch().await?;
        if let Some(commit) = commit {
            return Ok(Base {
                tree: commit.clone(),
                commit: Some(commit),
            });
        }

        let sandbox = builder.reporter(Arc::new(Quiet)).start().await?;
        let script = include_str!("begin.sh");
        let command = Command::new(["sh", "-c", script, "sh", COMMITTER_NAME, COMMITTER_EMAIL]);
        let output = step::output("record the source", sandbox.spawn(command).await?).await?;
        sandbox.shutdown().await?;

        let mut ids = output.trim_ascii().split(|&byte| byte == b' ');
        Ok(Base {
            tree: parse_object_id(ids.next().unwrap_or_default())?,
            commit: ids.next().map(parse_object_id).transpose()?,
        })
    }

    /// Records the changes since `base`, in temporary files in the directory `out`. Each call boots
    /// a sandbox that sees the working copy read-only, and removes that sandbox afterwards.
    pub async fn snapshot(&self, base: &Base, out: &Path) -> Result<Snapshot> {
        let sandbox = self
            .builder(Disposition::Readonly)
            .reporter(Arc::new(Quiet))
            .env("GIT_DIR", "/var/tmp/result.git")
            .env("GIT_WORK_TREE", self.workspace)
            .env("GIT_AUTHOR_NAME", COMMITTER_NAME)
            .env("GIT_COMMITTER_NAME", COMMITTER_NAME)
            .env("EMAIL", COMMITTER_EMAIL)
            .start()
            .await?;
        let snapshot = snapshot_in(&sandbox, base, out).await;

        let stored = sandbox.stored().clone();
        let finished = sandbox.shutdown().await;
        // A long job takes many snapshots, and their sandboxes must not pile up.
        stored.remove(true).await?;
        finished?;
        snapshot
    }
}

/// Commits the files to the branch `result` of a scratch repository, and compares that with `base`.
async fn snapshot_in(sandbox: &Sandbox, base: &Base, out: &Path) -> Result<Snapshot> {
    let as_of = Timestamp::now();
    let base_commit = base.commit.as_deref().unwrap_or_default();
    let script = Command::new(["sh", "-c", include_str!("snapshot.sh"), "sh", base_commit]);
    let script = sandbox.spawn(script).await?;
    let mut head = Vec::new();
    let warnings = step::run(
        ACTION,
        script,
        tokio::io::empty(),
        &mut head,
        MAX_SCRIPT_OUTPUT,
    )
    .await?;
    let head = parse_object_id(head.trim_ascii())?;

    let diff = ["diff-tree", "-r", "--no-renames", &base.tree, "result"];
    let list_files = [&diff[..], &["-z", "--raw", "--numstat", "--"]].concat();
    let mut changes = parse_changed_files(&git_output(sandbox, &list_files).await?)?;
    changes.head = head;
    changes.as_of = as_of;

    let range = match &base.commit {
        Some(commit) => format!("{commit}..result"),
        None => "result".into(),
    };
    let max_count = format!("-{MAX_LISTED_COMMITS}");
    let list_commits = ["log", &max_count, "--format=%H %s", &range, "--"];
    changes.commits = parse_commits(&git_output(sandbox, &list_commits).await?);

    let make_patch = [&diff[..], &["--patch", "--binary", "--"]].concat();
    let patch = git_output_to_file(sandbox, &make_patch, out).await?;
    // Git refuses to make a bundle without a commit.
    let bundle = if changes.commits.is_empty() {
        None
    } else {
        let make_bundle = ["bundle", "create", "-q", "-", &range, "--"];
        Some(git_output_to_file(sandbox, &make_bundle, out).await?)
    };
    Ok(Snapshot {
        changes,
        patch,
        bundle,
        warnings,
    })
}

/// Returns the command `git ARGUMENTS`, without running it.
fn git(arguments: &[&str]) -> Command {
    Command::new([&["git"], arguments].concat())
}

/// Runs git in the guest, and returns its stdout.
async fn git_output(sandbox: &Sandbox, arguments: &[&str]) -> Result<Vec<u8>> {
    let process = sandbox.spawn(git(arguments)).await?;
    Ok(step::output(ACTION, process).await?)
}

/// Runs git in the guest, and writes its stdout to a temporary file in `dir`.
async fn git_output_to_file(
    sandbox: &Sandbox,
    arguments: &[&str],
    dir: &Path,
) -> Result<NamedTempFile> {
    let temp_file = result_dir::temp_file_in(dir)?;
    let file = temp_file
        .reopen()
        .map_err(belljar_sandbox::Error::file("write in", dir))?;
    let mut file = tokio::fs::File::from_std(file);
    let process = sandbox.spawn(git(arguments)).await?;
    step::run(
        ACTION,
        process,
        tokio::io::empty(),
        &mut file,
        MAX_FILE_SIZE,
    )
    .await?;
    Ok(temp_file)
}

/// Fails unless `bytes` is a SHA-1 or SHA-256 hash in hexadecimal.
fn parse_object_id(bytes: &[u8]) -> Result<String> {
    if matches!(bytes.len(), 40 | 64) && bytes.iter().all(u8::is_ascii_hexdigit) {
        return Ok(truncated_text(bytes));
    }
    Err(StepError::failed(ACTION, "git printed no object ID").into())
}

/// Decodes the first [`MAX_TEXT_BYTES`] of `bytes`, and replaces invalid UTF-8.
fn truncated_text(bytes: &[u8]) -> String {
    String::from_utf8_lossy(bytes.get(..MAX_TEXT_BYTES).unwrap_or(bytes)).into()
}

/// Parses the output of `git diff-tree -z --raw --numstat`, whose fields end with a NUL.
///
/// First come two fields for each file: `:MODES IDS STATUS` and the path. Then comes one more field
/// for each file, in the same order: `ADDED<tab>REMOVED<tab>PATH`.
///
/// The totals count every file, but the list has a limit: see [`Changes::files`].
fn parse_changed_files(listing: &[u8]) -> Result<Changes> {
    let default_rules =
        PathRules::new(&[], false).map_err(|error| StepError::failed(ACTION, error))?;
    let mut changes = Changes::default();
    // Maps a file's position in the listing to its index in `changes.files`, which may skip files.
    let mut indexes = HashMap::new();
    let mut numstat_position = 0;

    let mut fields = listing.split(|&byte| byte == 0);
    while let Some(field) = fields.next() {
        if field.is_empty() {
            break;
        }
        if field.starts_with(b":") {
            let path = fields.next().unwrap_or_default();
            let runs_on_host = could_run_on_host(&default_rules, path);
            // Such files have a higher limit, so that a job cannot hide one behind many others.
            let limit = if runs_on_host {
                2 * MAX_LISTED_FILES
            } else {
                MAX_LISTED_FILES
            };
            if changes.files.len() < limit {
                indexes.insert(changes.file_count, changes.files.len());
                changes.files.push(ChangedFile {
                    path: truncated_text(path),
                    change: match field.last() {
                        Some(b'A') => "added",
                        Some(b'D') => "deleted",
                        _ => "modified",
                    },
                    added: None,
                    removed: None,
                    runs_on_host,
                    position: changes.file_count,
                });
            }
            changes.file_count += 1;
            continue;
        }

        let mut columns = field.splitn(3, |&byte| byte == b'\t');
        let added = columns.next().and_then(parse_line_count);
        let removed = columns.next().and_then(parse_line_count);
        changes.added = changes.added.saturating_add(added.unwrap_or(0));
        changes.removed = changes.removed.saturating_add(removed.unwrap_or(0));
        if let Some(&index) = indexes.get(&numstat_position)
            && let Some(file) = changes.files.get_mut(index)
        {
            file.added = added;
            file.removed = removed;
        }
        numstat_position += 1;
    }
    Ok(changes)
}

/// Returns whether a host program could run the file at `path` automatically. Those are the files
/// whose writes belljar's default rules hold for the user's review.
fn could_run_on_host(default_rules: &PathRules, path: &[u8]) -> bool {
    // A path this long cannot be created on the host, and would take too long to match.
    if path.len() > libc::PATH_MAX as usize {
        return true;
    }
    let path = Path::new(OsStr::from_bytes(path));
    default_rules.decide(path, false).disposition == Disposition::Hold
}

/// Parses a count of lines from `--numstat`. Returns `None` for a binary file, whose count git
/// prints as `-`.
fn parse_line_count(digits: &[u8]) -> Option<u64> {
    str::from_utf8(digits).ok()?.parse().ok()
}

/// Parses the first [`MAX_LISTED_COMMITS`] lines, of the form `ID SUBJECT`. Skips a line of any
/// other form.
fn parse_commits(log: &[u8]) -> Vec<Commit> {
    let parse_line = |line: &[u8]| {
        let mut parts = line.splitn(2, |&byte| byte == b' ');
        Some(Commit {
            id: parse_object_id(parts.next()?).ok()?,
            subject: truncated_text(parts.next()?),
        })
    };
    let lines = log.split(|&byte| byte == b'\n');
    lines
        .take(MAX_LISTED_COMMITS)
        .filter_map(parse_line)
        .collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Each file gets its line counts, even if its name looks like another field.
    #[test]
    fn line_counts_with_odd_names() {
        let listing = b":0 0 a b A\0:odd\tname\0:0 0 a b M\0.envrc\0:0 0 a b D\0b.png\0\
            3\t0\t:odd\tname\x001\t2\t.envrc\0-\t-\tb.png\0";
        let changes = parse_changed_files(listing).unwrap();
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
    fn long_listing_is_counted_and_cut() {
        let changes = parse_changed_files(&b":A\0x\0".repeat(3 * MAX_LISTED_FILES)).unwrap();
        assert_eq!(changes.file_count, 3 * MAX_LISTED_FILES);
        assert_eq!(changes.files.len(), MAX_LISTED_FILES);
    }

    /// A file that the host could run is listed, however many other files come before it.
    #[test]
    fn risky_file_is_always_listed() {
        let deep = format!(":A\0{}.envrc\0", "d/".repeat(MAX_TEXT_BYTES));
        let changes =
            parse_changed_files((":A\0x\0".repeat(3 * MAX_LISTED_FILES) + &deep).as_bytes())
                .unwrap();
        assert!(changes.files.last().unwrap().runs_on_host);
    }
}
