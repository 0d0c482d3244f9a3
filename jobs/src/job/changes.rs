//! Records what a job changed in each of its repositories, as a patch, a git bundle (a file of
//! commits) and a list of files.
//!
//! Git runs in a sandbox of its own, so this works with any job image, and even if the job's guest
//! has died. Git's output comes from a guest, so it is untrusted.

#![deny(
    clippy::unwrap_used,
    clippy::expect_used,
    clippy::indexing_slicing,
    clippy::panic
)]

use std::ffi::OsStr;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use belljar_sandbox::policy::paths::Disposition;
use belljar_sandbox::policy::{Policy, Size};
use belljar_sandbox::{Builder, Command, Quiet, Sandbox, printable};
use jiff::Timestamp;
use tempfile::NamedTempFile;

use super::layout::Layout;
use super::listing::{MAX_LISTED_COMMITS, parse_changed_files, parse_commits};
use super::manifest::{ACTION, Manifest, parse_object_id, truncated_text};
use super::source::{COMMITTER_EMAIL, COMMITTER_NAME};
use super::{Changes, NestedRepository, Result, result_dir};
use crate::host::{Host, rule_for_all_files};
use crate::step;

const BEGIN: &str = concat!(
    include_str!("scripts/common.sh"),
    include_str!("scripts/begin.sh")
);
const SNAPSHOT: &str = concat!(
    include_str!("scripts/common.sh"),
    include_str!("scripts/snapshot.sh")
);
const WORKTREES: &str = include_str!("scripts/worktrees.sh");
/// Prints the bundle that [`SNAPSHOT`] has prepared.
const BUNDLE: &str = r#"cat "$GIT_DIR/bundle-header" &&
    git pack-objects -q --revs --thin --delta-base-offset --stdout <"$GIT_DIR/bundle-revisions""#;
/// Prints a tar of the ignored files that [`SNAPSHOT`] has listed.
const IGNORED: &str = r#"tar -cf - --no-recursion --null -T "$GIT_DIR/ignored-files""#;

/// The size limit of a patch, and of a bundle.
const MAX_FILE_SIZE: Size = Size::from_bytes(1 << 30);
/// No further nested repository is recorded once their patches and bundles have this size.
const MAX_NESTED_BYTES: u64 = 4 << 30;
const MAX_SCRIPT_OUTPUT: Size = Size::from_bytes(32 << 20);
/// The limit on the refs, and on the files that a host could run, that a nested repository lists.
const MAX_NESTED_ENTRIES: usize = 20;
const SANDBOX_MEMORY: Size = Size::from_bytes(1 << 30);
const SANDBOX_TIMEOUT: Duration = Duration::from_secs(30 * 60);

/// The state of the source before the job ran.
pub(super) struct Base {
    /// The ID of the tree or the commit that the patch is made against.
    pub tree: String,
    /// The source's own commit, if the source is a repository.
    pub commit: Option<String>,
}

/// The changes at one moment.
pub(super) struct Snapshot {
    pub changes: Changes,
    pub files: ChangeFiles,
    /// The files for each of `changes.repositories`.
    pub nested: Vec<ChangeFiles>,
    /// Git's warnings.
    pub warnings: String,
    /// A note on each part of the job's work that the files lack.
    pub gaps: Vec<String>,
}

/// One repository's changes, in temporary files.
pub(super) struct ChangeFiles {
    pub patch: NamedTempFile,
    /// `None` if there is no new commit or ref.
    pub bundle: Option<NamedTempFile>,
    /// A tar of the ignored files that the job wrote, if there are any.
    pub ignored: Option<NamedTempFile>,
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
        // The copy has only placeholders.
        policy.files.push(rule_for_all_files(Disposition::Unmask));
        policy.resources.cpus = Some(1);
        policy.resources.memory = Some(SANDBOX_MEMORY);
        policy.resources.timeout = Some(SANDBOX_TIMEOUT.into());
        self.host.builder(self.workspace, policy)
    }

    /// Records the state of the working copy before the job runs, and fetches the image for git.
    ///
    /// `commit` is the checked-out commit of a clone, which then is the base. It is `None` for a
    /// copied directory. In that case a sandbox runs `begin.sh`, which writes to each repository in
    /// the copy, and creates one at the top if there is none.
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

        let layout = Layout::find(self.workspace).await?;
        let sandbox = builder.reporter(Arc::new(Quiet)).start().await?;
        let committer = [COMMITTER_NAME, COMMITTER_EMAIL].map(OsStr::new);
        let command = script(BEGIN, &committer, &layout.checkouts);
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
    ///
    /// Only the last snapshot has the ignored files. Until it is made, the copy is kept.
    pub async fn snapshot(&self, base: &Base, out: &Path, is_last: bool) -> Result<Snapshot> {
        let layout = Layout::find(self.workspace).await?;
        let sandbox = self
            .builder(Disposition::Readonly)
            // The job may have given its files to any user.
            .user("root")
            .reporter(Arc::new(Quiet))
            .env("GIT_DIR", "/var/tmp/result.git")
            .env("GIT_AUTHOR_NAME", COMMITTER_NAME)
            .env("GIT_COMMITTER_NAME", COMMITTER_NAME)
            .env("EMAIL", COMMITTER_EMAIL)
            .env("WITH_IGNORED", if is_last { "1" } else { "" })
            .start()
            .await?;
        let reader = RepositoryReader {
            sandbox: &sandbox,
            workspace: self.workspace,
            layout: &layout,
            out,
        };
        let snapshot = Box::pin(reader.snapshot(base, self.host)).await;

        let stored = sandbox.stored().clone();
        let finished = sandbox.shutdown().await;
        // A long job takes many snapshots, and their sandboxes must not pile up. The last one takes
        // over any held changes of the job's sandbox, and those must last as long as the copy.
        match stored.remove(false).await {
            Ok(()) | Err(belljar_sandbox::Error::HoldsChanges(_)) => {}
            Err(error) => return Err(error.into()),
        }
        finished?;
        snapshot
    }

    /// Has the job's own `sandbox` record the linked worktrees that are on its disk, where no other
    /// sandbox can see them. Runs nothing if there is no linked worktree.
    pub async fn record_outside_worktrees(&self, sandbox: &Sandbox) -> Result<()> {
        let layout = Layout::find(self.workspace).await?;
        if !layout.worktrees.is_empty() {
            let command = script(WORKTREES, &[self.workspace.as_ref()], &layout.worktrees);
            step::output("record a linked worktree", sandbox.spawn(command).await?).await?;
        }
        Ok(())
    }
}

/// Reads the repositories of a working copy, through git in `sandbox`.
struct RepositoryReader<'a> {
    sandbox: &'a Sandbox,
    workspace: &'a Path,
    layout: &'a Layout,
    /// The directory for the temporary files.
    out: &'a Path,
}

impl RepositoryReader<'_> {
    /// Records every repository. Only a failure of the top one is an error: that of a nested one
    /// becomes one of the snapshot's gaps.
    async fn snapshot(&self, base: &Base, host: &Host) -> Result<Snapshot> {
        let as_of = Timestamp::now();
        let (output, warnings) = self.commit_files(self.workspace, Some(base)).await?;
        let mut manifest = Manifest::parse(&output)?;
        // What the patch is compared with must not depend on anything that the job could write.
        manifest.start.clone_from(&base.tree);
        manifest.base.clone_from(&base.commit);
        let gaps = gaps(&manifest, "the job's directory");
        let (changes, files) = self.export(manifest).await?;
        let mut snapshot = Snapshot {
            changes: Changes { as_of, ..changes },
            files,
            nested: Vec::new(),
            warnings,
            gaps,
        };

        let mut is_cut = self.layout.is_cut;
        for path in self.layout.checkouts.iter().chain(&self.layout.modules) {
            if snapshot.nested.iter().map(ChangeFiles::size).sum::<u64>() > MAX_NESTED_BYTES {
                is_cut = true;
                break;
            }
            let relative = path.strip_prefix(self.workspace).unwrap_or(path);
            let name = truncated_text(relative.as_os_str().as_encoded_bytes());
            if let Err(error) = self.add_nested(path, &name, &mut snapshot).await {
                let gap = format!("in {}: {}", printable(name), host.describe(&error));
                snapshot.gaps.push(gap);
            }
        }
        if is_cut {
            let gap = "the nested repositories are too many or too large to record them all";
            snapshot.gaps.push(gap.into());
        }
        Ok(snapshot)
    }

    /// Adds the nested repository at `path` to `snapshot` as `name`, if the job has worked in it.
    async fn add_nested(&self, path: &Path, name: &str, snapshot: &mut Snapshot) -> Result<()> {
        let (output, _) = self.commit_files(path, None).await?;
        if output.is_empty() {
            return Ok(());
        }
        let manifest = Manifest::parse(&output)?;
        snapshot.gaps.extend(gaps(&manifest, &printable(name)));
        let base = manifest.base.clone();
        let (changes, files) = self.export(manifest).await?;
        let risky = changes.files.into_iter().filter(|file| file.runs_on_host);
        let risky = risky.take(MAX_NESTED_ENTRIES).map(|file| file.path);
        snapshot.changes.repositories.push(NestedRepository {
            path: name.into(),
            directory: result_dir::nested_dir(snapshot.nested.len(), name),
            base,
            head: changes.head,
            has_bundle: files.bundle.is_some(),
            refs: changes.refs.into_iter().take(MAX_NESTED_ENTRIES).collect(),
            ref_count: changes.ref_count,
            file_count: changes.file_count,
            runs_on_host: risky.collect(),
        });
        snapshot.nested.push(files);
        Ok(())
    }

    /// Runs `snapshot.sh` on the repository at `path`, and returns its output and its warnings.
    /// Only the top repository has a `base`.
    async fn commit_files(&self, path: &Path, base: Option<&Base>) -> Result<(Vec<u8>, String)> {
        let tree = base.map_or("", |base| &base.tree);
        let commit = base.and_then(|base| base.commit.as_deref()).unwrap_or("");
        let arguments = [path.as_ref(), tree.as_ref(), commit.as_ref()];
        let command = script(SNAPSHOT, &arguments, &self.layout.checkouts);
        let process = self.sandbox.spawn(command).await?;
        let mut output = Vec::new();
        let input = tokio::io::empty();
        let warnings = step::run(ACTION, process, input, &mut output, MAX_SCRIPT_OUTPUT).await?;
        Ok((output, warnings))
    }

    /// Lists the changes of the repository that was committed last, and writes its patch and its
    /// bundle.
    async fn export(&self, manifest: Manifest) -> Result<(Changes, ChangeFiles)> {
        let Self { sandbox, out, .. } = *self;
        let head = manifest.head.as_str();
        let diff = ["diff-tree", "-r", "--no-renames", &manifest.start, head];
        let list_files = [&diff[..], &["-z", "--raw", "--numstat", "--"]].concat();
        let changes = parse_changed_files(&git_output(sandbox, &list_files).await?)?;

        let range = match &manifest.base {
            Some(commit) => format!("{commit}..{head}"),
            None => head.into(),
        };
        let max_count = format!("-{MAX_LISTED_COMMITS}");
        let list_commits = ["log", &max_count, "--format=%H %s", &range, "--"];
        let commits = parse_commits(&git_output(sandbox, &list_commits).await?);

        let make_patch = [&diff[..], &["--patch", "--binary", "--"]].concat();
        let patch = output_to_file(sandbox, git(&make_patch), out).await?;
        let bundle = if commits.is_empty() && manifest.refs.is_empty() {
            None
        } else {
            Some(output_to_file(sandbox, script(BUNDLE, &[], &[]), out).await?)
        };
        let ignored = if manifest.ignored.saved == 0 {
            None
        } else {
            Some(output_to_file(sandbox, script(IGNORED, &[], &[]), out).await?)
        };
        let changes = Changes {
            head: manifest.head,
            commits,
            earlier_edits: manifest.earlier_edits,
            branch: manifest.branch,
            refs: manifest.refs,
            ref_count: manifest.ref_count,
            ignored: manifest.ignored,
            ..changes
        };
        Ok((
            changes,
            ChangeFiles {
                patch,
                bundle,
                ignored,
            },
        ))
    }
}

impl ChangeFiles {
    fn size(&self) -> u64 {
        let files = self.bundle.iter().chain(&self.ignored).chain([&self.patch]);
        let sizes = files.filter_map(|file| Some(file.as_file().metadata().ok()?.len()));
        sizes.sum()
    }
}

/// Returns a note on each kind of work that the saved files of the repository in `place` lack.
fn gaps(manifest: &Manifest, place: &str) -> Vec<String> {
    let mut gaps = Vec::new();
    if manifest.lacks_files {
        gaps.push(format!("git could not add every file in {place}"));
    }
    if manifest.ignored.left_out > 0 {
        gaps.push(format!(
            "ignored.tar has no room for {} of the files that git ignores. If they are not worth \
             keeping, have the job delete them",
            manifest.ignored.left_out
        ));
    }
    if manifest.lacks_lfs_content {
        gaps.push(format!(
            "a commit in {place} has Git LFS files, whose content a bundle cannot hold"
        ));
    }
    gaps
}

/// Returns the command that runs the shell script `text` with `arguments` and then `paths`.
fn script(text: &str, arguments: &[&OsStr], paths: &[PathBuf]) -> Command {
    let mut argv = Vec::from(["sh", "-c", text, "sh"].map(OsStr::new));
    argv.extend(arguments);
    argv.extend(paths.iter().map(|path| path.as_os_str()));
    Command::new(argv)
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

/// Runs `command` in the guest, and writes its stdout to a temporary file in `dir`.
async fn output_to_file(sandbox: &Sandbox, command: Command, dir: &Path) -> Result<NamedTempFile> {
    let temp_file = result_dir::temp_file_in(dir)?;
    let file = temp_file
        .reopen()
        .map_err(belljar_sandbox::Error::file("write in", dir))?;
    let mut file = tokio::fs::File::from_std(file);
    let process = sandbox.spawn(command).await?;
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
