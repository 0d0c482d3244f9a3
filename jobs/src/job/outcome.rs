//! `result.json`. A field may be added, but not changed.

use std::collections::BTreeMap;
use std::fmt;

use belljar_images::BASE;
use belljar_policy::Policy;
use belljar_sandbox::Backend;
use belljar_sandbox::TIMED_OUT;
use belljar_sandbox::egress::audit::{Decision, Kind, Record, Totals};
use jiff::Timestamp;
use serde::Serialize;

use super::{Job, trail};

const FORMAT: u32 = 1;
pub(super) const MACHINERY: u8 = 125;
/// A guest chooses the names, so there is a limit to how many are listed.
const MOST_HOSTS: usize = 500;

/// How a job stands.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Status {
    /// It had not ended when this was written: it still runs, or belljar was killed.
    Unfinished,
    /// Its command exited with 0.
    Succeeded,
    /// Its command exited with another code, or could not be started.
    Failed,
    /// Its time limit ended it.
    TimedOut,
    /// A signal to belljar ended it.
    Interrupted,
    /// The machinery failed.
    Error,
}

impl fmt::Display for Status {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(formatter)
    }
}

/// The result of a job. Paths and subjects are the guest's text, as it is.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Outcome {
    /// The version of this format.
    pub format: u32,
    /// The job's name.
    pub name: String,
    /// How it stands.
    pub status: Status,
    /// The command's exit code, 124 after a timeout, or 125 if the machinery failed.
    pub exit_code: Option<u8>,
    /// Why the machinery failed, or the command could not be started.
    pub error: Option<String>,
    /// Which attempt this is, from 1.
    pub attempt: u32,
    /// When the attempt began.
    pub started: Timestamp,
    /// When this was written, which for a finished job is its end.
    pub updated: Timestamp,
    /// What it worked on.
    pub source: Origin,
    /// What it ran.
    pub command: Vec<String>,
    /// The agent's recipe.
    pub recipe: Option<String>,
    /// The agent's task.
    pub prompt: Option<String>,
    /// The guest's image.
    pub image: String,
    /// The back end, once a guest has started.
    pub vmm: Option<Backend>,
    /// What it changed, once that has been recorded.
    pub changes: Option<Changes>,
    /// The files in `collected/`.
    pub collected: Vec<Collected>,
    /// Where it connected.
    pub network: Network,
    /// What else the reader should know, such as a log that was cut.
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
    /// When they were recorded.
    pub as_of: Timestamp,
    /// The commit that has them all.
    pub head: String,
    /// The newest 200 commits in the bundle, newest first.
    pub commits: Vec<Commit>,
    /// The first 2000 files, and as many more that would run on the host.
    pub files: Vec<ChangedFile>,
    /// How many files changed.
    pub file_count: usize,
    /// How many lines were added.
    pub added: u64,
    /// How many lines were removed.
    pub removed: u64,
}

/// A commit in the bundle.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Commit {
    /// Its full name.
    pub id: String,
    /// The first line of its message.
    pub subject: String,
}

/// A file in the patch.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct ChangedFile {
    /// Its path.
    pub path: String,
    /// `added`, `modified` or `deleted`.
    pub change: &'static str,
    /// Lines added, unless it is binary.
    pub added: Option<u64>,
    /// Lines removed, unless it is binary.
    pub removed: Option<u64>,
    /// Whether a shell, an editor or an agent would act on it unasked, once it is applied.
    pub runs_on_host: bool,
}

/// A file in `collected/`.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Collected {
    /// Its path there.
    pub path: String,
    /// Its size.
    pub bytes: u64,
}

/// The audit log, added up.
#[derive(Clone, Debug, Default, Serialize)]
#[non_exhaustive]
pub struct Network {
    /// The first 500 hosts that something was let through to.
    pub hosts: BTreeMap<String, Totals>,
    /// The first 500 different refusals.
    pub refusals: Vec<Refusal>,
    /// How many connections and requests were refused.
    pub refused: u64,
    /// How often a placeholder or a decoy was sent where it does not belong.
    pub leaks: u64,
}

/// Refusals that were alike.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Refusal {
    /// The host and the port.
    pub place: String,
    /// Why.
    pub reason: String,
    /// What `[network] allow` lacks, if that was the cause.
    pub allow: Option<String>,
    /// How many.
    pub count: u64,
}

impl Outcome {
    pub(super) fn begin(job: &Job, policy: &Policy) -> Self {
        let now = Timestamp::now();
        Self {
            format: FORMAT,
            name: job.name.clone(),
            status: Status::Unfinished,
            exit_code: None,
            error: None,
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
            collected: Vec::new(),
            network: Network::default(),
            notes: Vec::new(),
        }
    }

    /// The code for belljar to exit with. A command's own 124 or 125 becomes 1, so that those two
    /// always mean a timeout and a failure of the machinery.
    pub fn process_exit_code(&self) -> u8 {
        match (self.status, self.exit_code) {
            (Status::Failed, Some(TIMED_OUT | MACHINERY)) => 1,
            (_, code) => code.unwrap_or(MACHINERY),
        }
    }

    /// The end of a sentence that begins with the job, such as "failed with exit code 2".
    pub fn verdict(&self) -> String {
        match (self.status, self.exit_code) {
            (Status::Unfinished, _) => "has not finished".into(),
            (Status::Succeeded, _) => "succeeded".into(),
            (Status::Failed, code) => format!("failed with exit code {}", code.unwrap_or(1)),
            (Status::TimedOut, _) => "ran out of time".into(),
            (Status::Interrupted, _) => "was interrupted".into(),
            (Status::Error, _) => "could not be completed".into(),
        }
    }
}

impl Network {
    pub(super) fn add(&mut self, record: &Record) {
        if let Some(reason) = trail::refusal(record) {
            return self.refuse(record, reason);
        }
        let Some(host) = &record.host else { return };
        let has_room = self.hosts.len() < MOST_HOSTS || self.hosts.contains_key(host);
        if has_room && record.decision == Decision::Allow {
            let totals = self.hosts.entry(host.clone()).or_default();
            totals.sent += record.sent.unwrap_or(0);
            totals.received += record.received.unwrap_or(0);
            totals.allowed += u64::from(matches!(record.kind, Kind::Connect | Kind::Request));
        }
    }

    fn refuse(&mut self, record: &Record, reason: String) {
        let is_leak = record.kind == Kind::Leak;
        self.leaks += u64::from(is_leak);
        self.refused += u64::from(!is_leak);
        if let Some(totals) = record.host.as_ref().and_then(|h| self.hosts.get_mut(h)) {
            totals.leaks += u64::from(is_leak);
            totals.denied += u64::from(!is_leak);
        }
        let (place, has_room) = (record.place(), self.refusals.len() < MOST_HOSTS);
        let mut known = self.refusals.iter_mut();
        match known.find(|known| known.place == place && known.reason == reason) {
            Some(known) => known.count += 1,
            None if has_room => self.refusals.push(Refusal {
                place,
                reason,
                allow: trail::missing_rule(record),
                count: 1,
            }),
            None => {}
        }
    }
}
