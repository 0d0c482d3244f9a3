//! Work that nobody watches: a file says what to run on which source, and a directory gets the result.
//!
//! The command works on a private copy of the source. The host never runs git in that copy once a
//! guest has had it: a second sandbox, without a network, turns it into a patch and a bundle.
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
mod logs;
mod notify;
mod outcome;
mod report;
mod results;
mod source;

use std::path::Path;

use belljar_policy::Policy;
use belljar_policy::paths::Disposition;
use belljar_sandbox::Dirs;

use self::attempt::Attempt;
pub use self::error::Error;
pub use self::file::Job;
pub(crate) use self::file::{check_variables, host_path};
pub use self::outcome::{
    ChangedFile, Changes, Collected, Commit, Network, Origin, Outcome, Refusal, Status,
};
use self::results::Results;
use self::source::Source;
pub use crate::host::Host;
pub(crate) use crate::host::everything;
pub use crate::stop::Stop;
pub(crate) use crate::{audit as trail, http as web, step as pipe, workdir};

pub(crate) type Result<T, E = Error> = std::result::Result<T, E>;

impl Job {
    /// Checks its policy against this host's files, and starts nothing.
    pub fn check(&self, host: &Host) -> Result<()> {
        self.policy(&host.dirs()?, host).map(drop)
    }

    /// Runs the job, and leaves its result in `out`, which must be new or empty.
    ///
    /// An error means that nothing ran, or that the result cannot be written. Every other failure
    /// is in the outcome.
    pub async fn run(&self, out: &Path, host: &Host, stop: &Stop) -> Result<Outcome> {
        let dirs = host.dirs()?;
        let policy = self.policy(&dirs, host)?;
        let results = Results::create(out, Outcome::begin(self, &policy))?;
        let attempt = Attempt {
            job: self,
            host,
            dirs: &dirs,
            policy: &policy,
            results: &results,
            stop,
        };
        let outcome = loop {
            attempt.run().await?;
            let outcome = results.outcome();
            if outcome.status == Status::Succeeded
                || outcome.attempt > self.retries
                || stop.signal().is_some()
            {
                break outcome;
            }
            host.notice(&format!(
                "attempt {} {}, so the job is run again",
                outcome.attempt,
                outcome.verdict()
            ));
            results.begin_again(Outcome::begin(self, &policy))?;
        };
        for error in self.notify.send(&outcome, results.dir()).await {
            host.notice(&error.with_causes());
            results.note(error.with_causes());
            results.save()?;
        }
        Ok(results.outcome())
    }

    fn policy(&self, dirs: &Dirs, host: &Host) -> Result<Policy> {
        let place = match &self.source {
            Source::Directory(directory) => dirs.shareable(directory)?,
            Source::Repository { .. } => workdir::root(dirs, workdir::JOBS)?,
        };
        let mut policy = host.policy(dirs, &place, self.document.clone())?;
        // The host runs nothing from the copy, and a write that was held would miss the result.
        policy
            .files
            .retain(|rule| rule.disposition != Disposition::Hold);
        policy.files.push(everything(Disposition::Share));
        // This finds what a start would refuse, before the source is copied.
        host.builder(&place, policy.clone()).plan()?;
        Ok(policy)
    }
}
