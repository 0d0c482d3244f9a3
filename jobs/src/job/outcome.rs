//! The contents of `result.json`. Its format is stable: a field may be added, but not changed.

use std::collections::BTreeMap;

use belljar_sandbox::egress::audit::{Decision, Kind, Record, Totals};
use belljar_sandbox::images::BASE;
use belljar_sandbox::policy::Policy;
use belljar_sandbox::{Backend, TIMED_OUT};
use jiff::Timestamp;
use serde::Serialize;

use super::Job;
use crate::audit;
use crate::event::Blocked;
use crate::status::Status;

const FORMAT: u32 = 1;
/// The exit code that goes with [`Status::Error`].
pub(super) const BELLJAR_FAILED: u8 = 125;
/// The limit on the listed hosts, and on the listed refusals. A guest could cause any number.
const MAX_LIST_ENTRIES: usize = 500;

/// The result of a job. Paths and commit subjects come from the guest, and are not escaped.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Outcome {
    /// The version of this format.
    pub format: u32,
    /// The job's name.
    pub name: String,
    /// The job's status.
    pub status: Status,
    /// The command's exit code, 124 after a timeout, or 125 if belljar itself failed.
    pub exit_code: Option<u8>,
    /// Why belljar failed, or why the command could not be started.
    pub error: Option<String>,
    /// The stable code of `error`, such as `checkout_failed`.
    pub error_code: Option<String>,
    /// Which attempt this is, from 1.
    pub attempt: u32,
    /// When the attempt began.
    pub started: Timestamp,
    /// When the result was written. For a finished job, that is when it ended.
    pub updated: Timestamp,
    /// The source that the job worked on.
    pub source: Origin,
    /// The command that the job ran.
    pub command: Vec<String>,
    /// The coding agent's recipe.
    pub recipe: Option<String>,
    /// The coding agent's task.
    pub prompt: Option<String>,
    /// The guest's image.
    pub image: String,
    /// The back end, once a guest has started.
    pub vmm: Option<Backend>,
    /// What the job changed, once that has been recorded.
    pub changes: Option<Changes>,
    /// The job's working copy, if it still exists: while the job runs, and afterwards if this result
    /// may lack some of its work. See [`KeptCopy`](super::KeptCopy).
    pub copy: Option<String>,
    /// The files in `collected/`.
    pub collected: Vec<Collected>,
    /// The job's network traffic.
    pub network: Network,
    /// Other messages for the user, for example that a log was truncated.
    pub notes: Vec<String>,
}

/// A job's source.
#[derive(Clone, Debug, Default, Serialize)]
#[non_exhaustive]
pub struct Origin {
    /// The repository, without its credentials.
    pub repository: Option<String>,
    /// The revision, as the file names it.
    pub revision: Option<String>,
    /// The directory.
    pub directory: Option<String>,
    /// The commit that the job began with.
    pub commit: Option<String>,
}

/// What a job changed.
#[derive(Clone, Debug, Default, Serialize)]
#[non_exhaustive]
pub struct Changes {
    /// When the changes were recorded.
    pub as_of: Timestamp,
    /// The commit that contains all the changes.
    pub head: String,
    /// The newest 200 commits of the bundle's branch `result`, newest first.
    pub commits: Vec<Commit>,
    /// The user's own edits, if a source directory had uncommitted ones. They are not in the patch.
    pub earlier_edits: Option<EarlierEdits>,
    /// The ref of the branch that the job had checked out.
    pub branch: Option<String>,
    /// The first 200 of the bundle's refs other than `result`.
    pub refs: Vec<Ref>,
    /// How many such refs the bundle has.
    pub ref_count: usize,
    /// The nested repositories and submodules that the job worked in.
    pub repositories: Vec<NestedRepository>,
    /// What the patch and the bundle leave out because git ignores it.
    pub ignored: Ignored,
    /// The first 2000 files, and up to 2000 more that have
    /// [`runs_on_host`](ChangedFile::runs_on_host).
    pub files: Vec<ChangedFile>,
    /// How many files changed.
    pub file_count: usize,
    /// How many lines were added.
    pub added: u64,
    /// How many lines were removed.
    pub removed: u64,
}

/// What was uncommitted in a source directory before the job.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct EarlierEdits {
    /// The commit in the bundle that has these edits alone. The job's commits follow it.
    pub commit: String,
    /// How many files they change.
    pub file_count: usize,
}

/// The files that git ignores.
#[derive(Clone, Debug, Default, Serialize)]
#[non_exhaustive]
pub struct Ignored {
    /// The first 100 ignored files and directories.
    pub paths: Vec<String>,
    /// How many files are in `ignored.tar`: those that the job wrote, apart from caches and
    /// installed packages.
    pub saved: usize,
    /// How many more such files, the largest, did not fit in it.
    pub left_out: usize,
}

/// A branch, a tag, a stash or another ref in a bundle.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Ref {
    /// The full name, such as `refs/heads/topic` or `refs/belljar/stash/0`.
    pub name: String,
    /// The object's full hash.
    pub id: String,
}

/// A repository or a submodule inside the job's directory, which has its own patch and bundle.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct NestedRepository {
    /// The path from the top of the source.
    pub path: String,
    /// The directory in the result that has its `changes.patch` and `changes.bundle`.
    pub directory: String,
    /// The commit that the bundle builds on, or `None` if it has the whole history.
    pub base: Option<String>,
    /// The commit that contains all the changes.
    pub head: String,
    /// Whether there is a bundle.
    pub has_bundle: bool,
    /// The first 20 of the bundle's refs other than `result`.
    pub refs: Vec<Ref>,
    /// How many such refs the bundle has.
    pub ref_count: usize,
    /// How many files changed.
    pub file_count: usize,
    /// The first 20 changed files that a shell, an editor or a coding agent would act on
    /// automatically.
    pub runs_on_host: Vec<String>,
}

/// A commit in the bundle.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Commit {
    /// The commit's full hash.
    pub id: String,
    /// The first line of its message.
    pub subject: String,
}

/// A file in the patch.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct ChangedFile {
    /// The path from the top of the source.
    pub path: String,
    /// `added`, `modified` or `deleted`.
    pub change: &'static str,
    /// Lines added, or `None` for a binary file.
    pub added: Option<u64>,
    /// Lines removed, or `None` for a binary file.
    pub removed: Option<u64>,
    /// Whether a shell, an editor or a coding agent would act on the file automatically.
    pub runs_on_host: bool,
    /// The file's position in the patch. A long list skips files, so this is not its index there.
    #[serde(skip)]
    pub(super) position: usize,
}

/// A file in `collected/`.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Collected {
    /// The path inside `collected/`.
    pub path: String,
    /// The file's size.
    pub bytes: u64,
}

/// Totals from the audit log.
#[derive(Clone, Debug, Default, Serialize)]
#[non_exhaustive]
pub struct Network {
    /// The first 500 hosts to which the proxy allowed traffic.
    pub hosts: BTreeMap<String, Totals>,
    /// The first 500 different refusals.
    pub refusals: Vec<Refusal>,
    /// How many connections and requests were refused.
    pub refused: u64,
    /// How often the guest sent a fake credential (a placeholder or a decoy) to a host that must
    /// not get it.
    pub leaks: u64,
}

/// The refusals that have the same destination and reason.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Refusal {
    /// The host and the port.
    pub place: String,
    /// Why the proxy refused.
    pub reason: String,
    /// The entry to add to `[network] allow`, if the cause was that no rule matched.
    pub allow: Option<String>,
    /// How often this refusal happened.
    pub count: u64,
}

impl Outcome {
    /// Returns the outcome of a first attempt that starts now.
    pub(super) fn new(job: &Job, policy: &Policy) -> Self {
        let now = Timestamp::now();
        Self {
            format: FORMAT,
            name: job.name.clone(),
            status: Status::Unfinished,
            exit_code: None,
            error: None,
            error_code: None,
            attempt: 1,
            started: now,
            updated: now,
            source: job.source.origin(),
            command: job.command.clone(),
            recipe: job.recipe.as_ref().map(|recipe| recipe.name().into()),
            prompt: job.prompt.clone(),
            image: policy.image.clone().unwrap_or_else(|| BASE.into()),
            vmm: None,
            changes: None,
            copy: None,
            collected: Vec::new(),
            network: Network::default(),
            notes: Vec::new(),
        }
    }

    /// Returns the code for belljar to exit with. A command's own 124 or 125 becomes 1, so that
    /// those two codes always mean a timeout and a failure of belljar.
    pub fn process_exit_code(&self) -> u8 {
        match (self.status, self.exit_code) {
            (Status::Failed, Some(TIMED_OUT | BELLJAR_FAILED)) => 1,
            (_, code) => code.unwrap_or(BELLJAR_FAILED),
        }
    }

    /// Returns the words that follow the job's name in a sentence, such as "failed with exit code
    /// 2".
    pub fn verdict(&self) -> String {
        self.status.verdict(self.exit_code)
    }
}

impl Changes {
    /// Returns how many of the bundle's refs may have work that `result` lacks. That is all but the
    /// branch that the job had checked out.
    pub fn other_ref_count(&self) -> usize {
        let is_checked_out = |it: &Ref| Some(&it.name) == self.branch.as_ref();
        self.ref_count - usize::from(self.refs.iter().any(is_checked_out))
    }
}

impl Network {
    /// Adds one audit record to the totals. Once [`MAX_LIST_ENTRIES`] hosts are listed, allowed
    /// traffic to any other host is not counted.
    pub(super) fn add(&mut self, record: &Record) {
        if let Some(blocked) = audit::as_blocked(record) {
            self.add_refusal(record, blocked);
            return;
        }
        let Some(host) = &record.host else { return };
        let is_within_limit = self.hosts.len() < MAX_LIST_ENTRIES || self.hosts.contains_key(host);
        if is_within_limit && record.decision == Decision::Allow {
            let totals = self.hosts.entry(host.clone()).or_default();
            totals.sent += record.sent.unwrap_or(0);
            totals.received += record.received.unwrap_or(0);
            if matches!(record.kind, Kind::Connect | Kind::Request) {
                totals.allowed += 1;
            }
        }
    }

    /// Counts a refusal or a leak: in the overall total, for its host if that is listed already,
    /// and in the list of refusals if it is listed or there is room.
    fn add_refusal(&mut self, record: &Record, blocked: Blocked) {
        let host_totals = record
            .host
            .as_ref()
            .and_then(|host| self.hosts.get_mut(host));
        if record.kind == Kind::Leak {
            self.leaks += 1;
            if let Some(totals) = host_totals {
                totals.leaks += 1;
            }
        } else {
            self.refused += 1;
            if let Some(totals) = host_totals {
                totals.denied += 1;
            }
        }

        let is_same = |refusal: &&mut Refusal| {
            refusal.place == blocked.destination && refusal.reason == blocked.reason
        };
        if let Some(refusal) = self.refusals.iter_mut().find(is_same) {
            refusal.count += 1;
        } else if self.refusals.len() < MAX_LIST_ENTRIES {
            self.refusals.push(Refusal {
                place: blocked.destination,
                reason: blocked.reason,
                allow: blocked.missing_rule,
                count: 1,
            });
        }
    }
}
