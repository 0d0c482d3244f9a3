//! `belljar job`, which runs an unattended job from a TOML file, and the options that it shares
//! with `belljar runner`.

use std::path::PathBuf;
use std::sync::Arc;

use anyhow::Result;
use belljar::egress::AddHost;
use belljar::job::{self, Host, Outcome, Stop};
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

/// Returns the job's name, its verdict, and how many files it changed.
fn summary(outcome: &Outcome) -> String {
    let summary = format!("{} {}", printable(&outcome.name), outcome.verdict());
    match outcome.changes.as_ref().map(|changes| changes.file_count) {
        None => summary,
        Some(1) => format!("{summary}, and changed 1 file"),
        Some(count) => format!("{summary}, and changed {count} files"),
    }
}
