//! What the machine that runs a job decides, as opposed to the job's file.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use belljar_images::KernelChoice;
use belljar_policy::paths::{Disposition, FileRule};
use belljar_policy::{Document, Layer, Policy};
use belljar_sandbox::egress::AddHost;
use belljar_sandbox::{Builder, Dirs, Quiet, Reporter, Result, Sandbox, Vmm, config};

/// How this host starts the sandboxes of jobs and runners.
#[derive(Clone)]
#[non_exhaustive]
pub struct Host {
    /// The back end.
    pub vmm: Vmm,
    /// The kernel.
    pub kernel: KernelChoice,
    /// Whether the machine process is jailed.
    pub jail: bool,
    /// Names with fixed addresses.
    pub add_hosts: Vec<AddHost>,
    /// Policy files that apply after the job's own tables.
    pub policy_files: Vec<PathBuf>,
    /// Who hears of progress and refusals.
    pub reporter: Arc<dyn Reporter>,
}

impl Default for Host {
    fn default() -> Self {
        Self {
            vmm: Vmm::default(),
            kernel: KernelChoice::default(),
            jail: true,
            add_hosts: Vec::new(),
            policy_files: Vec::new(),
            reporter: Arc::new(Quiet),
        }
    }
}

impl Host {
    /// The whole policy round `document`, whose paths are taken from `place`.
    pub(crate) fn policy(&self, dirs: &Dirs, place: &Path, document: Document) -> Result<Policy> {
        let (policy, notices) = config::embedded::load(dirs, place, document, &self.policy_files)?;
        for line in config::summarise(&notices) {
            self.reporter.notice(&line);
        }
        Ok(policy)
    }

    pub(crate) fn builder(&self, workspace: &Path, policy: Policy) -> Builder {
        let builder = Sandbox::builder()
            .workspace(workspace)
            .policy(policy)
            .vmm(self.vmm)
            .kernel(self.kernel.clone())
            .jail(self.jail)
            .reporter(Arc::clone(&self.reporter));
        self.add_hosts
            .iter()
            .cloned()
            .fold(builder, Builder::add_host)
    }
}

/// The rule that gives every path in a workspace this disposition.
pub(crate) fn everything(disposition: Disposition) -> FileRule {
    FileRule {
        pattern: "*".into(),
        disposition,
        origin: Layer::Flags.into(),
    }
}
