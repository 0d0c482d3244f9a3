//! `belljar job`, which runs an unattended job from a TOML file, and the options that it shares
//! with `belljar runner`.

use std::path::PathBuf;
use std::sync::Arc;

use anyhow::Result;
use belljar::egress::AddHost;
use belljar::job::{self, Host, KeptCopy, Outcome, Stop};
use belljar::{Dirs, printable};
use clap::Args;

use crate::console::Console;
use crate::flags::MachineFlags;
use crate::output;
use crate::signals::Signals;

#[derive(Args)]
pub struct Job {
    /// The job's TOML file
    file: PathBuf,
    /// A new or empty directory for the result
    #[arg(long, value_name = "DIR", required_unless_present = "check")]
    out: Option<PathBuf>,
    /// Check the job file without running it
    #[arg(long, conflicts_with = "out")]
    check: bool,
    /// Print result.json at the end
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    host: HostFlags,
}

// The flags with which the owner of the host configures jobs and runners. This is not a doc
// comment, because clap would show it as a description.
#[derive(Args)]
pub struct HostFlags {
    /// Apply this policy file on top of the job's or runner's own rules
    #[arg(long, value_name = "FILE")]
    policy: Vec<PathBuf>,
    /// Resolve a host name to this address. The host must still be allowed
    #[arg(long, value_name = "NAME:IP")]
    add_host: Vec<AddHost>,
    /// Hide belljar's own messages, except errors
    #[arg(short, long)]
    quiet: bool,
    #[command(flatten, next_help_heading = "Machine")]
    machine: MachineFlags,
}

impl HostFlags {
    /// Converts the flags to the host settings of the jobs library.
    pub fn into_host(self, dirs: &Dirs) -> Host {
        let mut host = Host::default();
        host.dirs = Some(dirs.clone());
        host.machine = self.machine.options();
        self.machine.add_to_policy(&mut host.policy_flags);
        host.add_hosts = self.add_host;
        host.policy_files = self.policy;
        host.reporter = Arc::new(Console::default().quiet(self.quiet));
        host
    }
}

/// Catches the termination signals, and starts a task that turns each into a request on the
/// returned [`Stop`]. From then on, those signals no longer end the process.
pub fn stop_on_signals() -> Result<Stop> {
    let mut signals = Signals::catch()?;
    let stop = Stop::default();
    let requester = stop.clone();
    tokio::spawn(async move {
        loop {
            requester.request(signals.next().await);
        }
    });
    Ok(stop)
}

impl Job {
    /// Runs the job and prints a summary, or with `--check` only validates the job's file.
    ///
    /// Returns the exit code: 124 after a timeout, 125 if belljar failed, 128 plus the number of a
    /// signal that stopped the job, or else the command's own, with its 124 or 125 turned into 1.
    pub async fn run(self, dirs: &Dirs) -> Result<u8> {
        let console = Console::default().quiet(self.host.quiet);
        let job = job::Job::read_with(dirs, &self.file)?;
        let host = self.host.into_host(dirs);
        let Some(out) = self.out else {
            job.check(&host)?;
            return Ok(0);
        };

        let outcome = job.run(&out, &host, &stop_on_signals()?).await?;
        if let Some(error) = &outcome.error {
            output::message(error);
        }
        let report = printable(out.join("report.html"));
        console.notice(&format!("{}. See {report}", summary(&outcome)));
        if self.json {
            output::json(&outcome)?;
        }
        Ok(outcome.process_exit_code())
    }
}

/// Returns the job's name, its verdict, how many files it changed, and what else the result has.
fn summary(outcome: &Outcome) -> String {
    let mut summary = format!("{} {}", printable(&outcome.name), outcome.verdict());
    let Some(changes) = &outcome.changes else {
        return summary;
    };
    summary += &format!(
        ", and changed {}",
        count(changes.file_count, "file", "files")
    );

    let mut more = Vec::new();
    if changes.other_ref_count() > 0 {
        let plural = "other branches, tags or stashes";
        more.push(count(
            changes.other_ref_count(),
            "other branch, tag or stash",
            plural,
        ));
    }
    if !changes.repositories.is_empty() {
        let plural = "nested repositories";
        more.push(count(
            changes.repositories.len(),
            "nested repository",
            plural,
        ));
    }
    if changes.ignored.saved > 0 {
        more.push(count(
            changes.ignored.saved,
            "ignored file",
            "ignored files",
        ));
    }
    if !more.is_empty() {
        summary += &format!(". The result also has {}", more.join(", and "));
    }
    if let Some(edits) = &changes.earlier_edits {
        let files = count(edits.file_count, "file", "files");
        summary += &format!(". Your uncommitted edits of {files} are a commit of their own");
    }
    summary
}

fn count(number: usize, singular: &str, plural: &str) -> String {
    format!("{number} {}", if number == 1 { singular } else { plural })
}

/// Names each working copy that a job has kept. With `remove`, deletes them too.
pub async fn prune_copies(dirs: &Dirs, remove: bool) -> Result<()> {
    for copy in KeptCopy::list(dirs).await? {
        let job = printable(copy.name().unwrap_or("unknown"));
        let path = copy.path();
        if remove {
            copy.remove().await?;
            output::message(&format!("removed the copy of the job {job}, {path:?}"));
        } else {
            output::message(&format!(
                "{path:?} stays, because it may have the only copy of work of the job {job}. To \
                 delete it: belljar prune --jobs"
            ));
        }
    }
    Ok(())
}
