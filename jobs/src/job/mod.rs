//! Unattended jobs: a file names a source and a command, and the result is written to a directory.
//!
//! The command works on a private copy of the source. The host never runs git in that copy once a
//! guest has had access to it. A second sandbox, without a network, makes the patch and the bundle.
//! The copy is deleted once the whole result is on the disk, and is otherwise a [`KeptCopy`].
//!
//! ```no_run
//! # async fn example() -> Result<(), belljar_jobs::job::Error> {
//! use belljar_jobs::job::{Host, Job, Stop};
//!
//! let job = Job::read("nightly.toml".as_ref())?;
//! let outcome = job.run("result".as_ref(), &Host::default(), &Stop::default()).await?;
//! println!("{}", outcome.status);
//! # Ok(())
//! # }
//! ```

mod attempt;
mod changes;
mod collect;
mod error;
mod file;
mod kept;
mod layout;
mod listing;
mod manifest;
mod masked;
mod notify;
mod outcome;
mod output;
mod report;
mod result_dir;
mod source;

use std::path::Path;
use std::time::Duration;

use belljar_sandbox::policy::paths::Disposition;
use belljar_sandbox::policy::{Document, Policy};
use belljar_sandbox::recipe::Recipe;
use belljar_sandbox::{Diagnostic, Dirs};
use tracing::{info, warn};

use self::attempt::Attempt;
use self::collect::Patterns;
pub use self::error::Error;
pub use self::kept::KeptCopy;
use self::notify::Notify;
pub use self::outcome::{
    ChangedFile, Changes, Collected, Commit, EarlierEdits, Ignored, NestedRepository, Network,
    Origin, Outcome, Ref, Refusal,
};
use self::result_dir::ResultDir;
use self::source::Source;
use crate::event::JobEvent;
pub use crate::host::Host;
use crate::host::rule_for_all_files;
pub use crate::status::Status;
pub use crate::step::StepError;
pub use crate::stop::Stop;
use crate::workdir;

type Result<T, E = Error> = std::result::Result<T, E>;

/// A job, as its file describes it.
#[derive(Clone, Debug)]
pub struct Job {
    name: String,
    source: Source,
    command: Vec<String>,
    recipe: Option<Recipe>,
    prompt: Option<String>,
    collect: Patterns,
    retries: u32,
    /// How often the changes are recorded while the command runs.
    checkpoint_interval: Duration,
    env: Vec<(String, String)>,
    user: Option<String>,
    notify: Notify,
    /// The file's policy tables.
    document: Document,
}

impl Job {
    /// Reads and checks a job's file. Relative paths in it start at the file's directory.
    pub fn read(path: &Path) -> Result<Self> {
        Self::read_with(&Dirs::from_env()?, path)
    }

    /// Like [`read`](Self::read), but does not take belljar's directories from the environment.
    pub fn read_with(dirs: &Dirs, path: &Path) -> Result<Self> {
        file::read(dirs, path)
    }

    /// Checks the job's policy against the host's policy files. It starts no sandbox.
    pub fn check(&self, host: &Host) -> Result<()> {
        self.resolve_policy(&host.dirs()?, host)?;
        Ok(())
    }

    /// Runs the job, and writes its result to the directory `out`, which must be new or empty.
    /// Retries an unsuccessful attempt as often as the job's file allows, and then sends the job's
    /// notifications.
    ///
    /// An error means that nothing ran, or that the result cannot be written. Every other failure
    /// is in the outcome.
    pub async fn run(&self, out: &Path, host: &Host, stop: &Stop) -> Result<Outcome> {
        let dirs = host.dirs()?;
        let policy = self.resolve_policy(&dirs, host)?;
        let result_dir = ResultDir::create(&dirs, out, Outcome::new(self, &policy))?;

        let outcome = loop {
            Attempt::new(self, host, &policy, &result_dir, stop)
                .run(&dirs)
                .await?;
            let outcome = result_dir.outcome();
            if outcome.status == Status::Succeeded
                || outcome.attempt > self.retries
                || stop.signal().is_some()
            {
                break outcome;
            }
            info!(
                attempt = outcome.attempt,
                retries = self.retries,
                "retrying the job"
            );
            host.report(&JobEvent::Retrying {
                attempt: outcome.attempt,
                status: outcome.status,
                exit_code: outcome.exit_code,
            });
            result_dir.start_next_attempt(Outcome::new(self, &policy))?;
        };

        for error in self.notify.send(&outcome, result_dir.path()).await {
            warn!(code = error.code(), "cannot send a notification");
            host.report(&JobEvent::NotifyFailed(error.report()));
            result_dir.add_note(host.describe(&error));
            result_dir.save()?;
        }
        Ok(result_dir.outcome())
    }

    /// Returns the final policy for the job's sandbox. Fails if no sandbox could start with it.
    ///
    /// The policy has no rule that holds writes for review, so such writes go straight to the copy.
    fn resolve_policy(&self, dirs: &Dirs, host: &Host) -> Result<Policy> {
        // The working copy does not exist yet, so another directory stands in as the workspace.
        let workspace = match &self.source {
            Source::Directory(directory) => dirs.check_shareable(directory)?,
            Source::Repository { .. } => workdir::root(dirs, workdir::JOBS)?,
        };
        let mut policy = host.resolve_policy(dirs, &workspace, self.document.clone())?;
        // The host runs nothing from the copy, and a held write would be missing from the result.
        policy
            .files
            .retain(|rule| rule.disposition != Disposition::Hold);
        policy.files.push(rule_for_all_files(Disposition::Share));
        // Planning finds what a start would refuse, before the source is copied.
        let plan = host.builder(&workspace, policy.clone()).plan()?;
        // The copy is in another place, so only this plan can tell that the source has credentials.
        let has_credentials = |it: &_| matches!(it, belljar_sandbox::Error::HasCredentials { .. });
        if let Some(error) = plan.blockers.into_iter().find(has_credentials) {
            return Err(error.into());
        }
        Ok(policy)
    }
}
