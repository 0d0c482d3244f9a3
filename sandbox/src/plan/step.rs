//! Plans the sandbox of one build step, which is a command that runs while an image is built.
//!
//! A step's result is cached and reused, so it must not depend on the workspace, the user's
//! terminal or locale, the host's ports or its SSH keys. Its spec has none of these.

use std::path::PathBuf;

use belljar_policy::Policy;
use belljar_protocol::Purpose;
use belljar_supervisor::spec::{GuestSpec, MachineOptions, NetworkOptions, Signing, Storage};
use belljar_supervisor::{Result, Spec};

use super::{environment, machine, rules, secrets};
use crate::config;
use crate::host_info::HostInfo;
use crate::request::Request;

/// The settings that a sandbox's request passes on to the steps that build its image.
#[derive(Clone)]
pub(crate) struct StepPlanner {
    pub host: HostInfo,
    /// No step sees this directory, but no secret may come from it.
    pub workspace: PathBuf,
    /// The request's policy, without the rules that its SSH hosts add.
    pub policy: Policy,
    pub machine: MachineOptions,
    /// The request's fixed addresses for host names. Its ports and SSH hosts are left out.
    network: NetworkOptions,
}

impl StepPlanner {
    pub(super) fn new(request: Request, policy: Policy, host: HostInfo) -> Self {
        Self {
            host,
            workspace: request.workspace,
            policy,
            machine: request.machine,
            network: NetworkOptions {
                add_hosts: request.network.add_hosts,
                ..NetworkOptions::default()
            },
        }
    }

    /// Returns the spec of a step that runs as `user` under `policy`, limited by the system policy.
    /// Fails if the back end is unusable or forbidden, or a secret comes from the workspace.
    pub fn plan(&self, mut policy: Policy, user: Option<String>) -> Result<Spec> {
        let host = &self.host;
        config::apply_system_policy(&mut policy, &host.dirs)?;
        let machine = machine::plan(&self.machine, &policy, host)?;
        machine::check_backend(&machine, &policy, host)?;
        let reach = secrets::GuestReach::new(&self.workspace, &policy, &[]);
        secrets::check_sources(&policy, [], &reach, host)?;
        Ok(Spec {
            dirs: host.dirs.clone(),
            storage: Storage::Temporary,
            workspace: self.workspace.clone(),
            machine,
            shares: None,
            network: rules::with_local_mirrors(&self.network, &policy),
            proxy_env: secrets::proxy_env(&policy, &self.network, &reach, host),
            guest: GuestSpec {
                purpose: Purpose::Step,
                user,
                workdir: "/".into(),
                aliases: Vec::new(),
                signing: Signing::Off,
                command: Vec::new(),
                env: environment::for_policy(&policy),
                default_files: config::default_guest_files(&policy),
                files: config::guest_files(&policy)?,
                templates: Vec::new(),
            },
            policy,
        })
    }
}
