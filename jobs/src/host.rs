//! The settings that come from the host, as opposed to a job's or a runner's file.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use belljar_sandbox::egress::AddHost;
use belljar_sandbox::policy::paths::{Disposition, FileRule};
use belljar_sandbox::policy::{Document, Layer, Policy};
use belljar_sandbox::{
    Builder, Diagnostic, Dirs, Event, MachineOptions, Quiet, Result, Sandbox, config,
};

use crate::event::{JobEvent, JobReporter};

/// How this host starts the sandboxes of jobs and runners.
#[derive(Clone)]
#[non_exhaustive]
pub struct Host {
    /// belljar's own directories. The default is [`Dirs::from_env`].
    pub dirs: Option<Dirs>,
    /// The options of every VM.
    pub machine: MachineOptions,
    /// Host names that resolve to fixed addresses.
    pub add_hosts: Vec<AddHost>,
    /// Policy files that apply after the policy tables in the job's or the runner's file.
    pub policy_files: Vec<PathBuf>,
    /// A layer of policy that applies after those files. It holds the command line's resource
    /// limits.
    pub policy_flags: Document,
    /// Receives events and progress.
    pub reporter: Arc<dyn JobReporter>,
}

impl Default for Host {
    fn default() -> Self {
        Self {
            dirs: None,
            machine: MachineOptions::default(),
            add_hosts: Vec::new(),
            policy_files: Vec::new(),
            policy_flags: Document::default(),
            reporter: Arc::new(Quiet),
        }
    }
}

impl Host {
    /// Returns the configured directories, or else those from the environment.
    pub(crate) fn dirs(&self) -> Result<Dirs> {
        self.dirs.clone().map_or_else(Dirs::from_env, Ok)
    }

    pub(crate) fn report(&self, event: &JobEvent) {
        self.reporter.job_event(event);
    }

    /// Returns the text to store for `error`. The reporter may add a next step to it.
    pub(crate) fn describe(&self, error: &impl Diagnostic) -> String {
        self.reporter.describe_error(&error.report())
    }

    /// Merges `document` with the other layers of policy, for a sandbox in `workspace`. Reads the
    /// policy files, and sends the resulting notices to the reporter.
    pub(crate) fn resolve_policy(
        &self,
        dirs: &Dirs,
        workspace: &Path,
        document: Document,
    ) -> Result<Policy> {
        let flags = self.policy_flags.clone();
        let (policy, notices) =
            config::embedded::load(dirs, workspace, document, &self.policy_files, flags)?;
        self.reporter.event(&Event::PolicyNotices(notices));
        Ok(policy)
    }

    /// Returns a builder with this host's options, for a sandbox in `workspace`.
    pub(crate) fn builder(&self, workspace: &Path, mut policy: Policy) -> Builder {
        // The workspace is a copy of the job's own, so there is nothing of the user's to restore,
        // and a held write would be missing from the result.
        policy.review = false;
        let mut builder = Sandbox::builder()
            .undo(false)
            .git_config(false)
            .download_caches(false)
            .workspace(workspace)
            .policy(policy)
            .machine(self.machine.clone())
            .reporter(self.reporter.clone());
        if let Some(dirs) = &self.dirs {
            builder = builder.dirs(dirs.clone());
        }
        for host in &self.add_hosts {
            builder = builder.add_host(host.clone());
        }
        builder
    }
}

/// Returns the rule that gives every path in a workspace this disposition, which says whether the
/// guest sees a path and where its writes go.
pub(crate) fn rule_for_all_files(disposition: Disposition) -> FileRule {
    FileRule {
        pattern: "*".into(),
        disposition,
        origin: Layer::Flags.into(),
    }
}
