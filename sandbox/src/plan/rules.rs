//! Checks a request's options against its policy, and adds the network rules that they imply.

use std::path::Path;

use belljar_policy::paths::PatternError;
use belljar_policy::{Forbidden, Layer, Policy, Sourced};
use belljar_supervisor::egress::AddHost;
use belljar_supervisor::spec::NetworkOptions;
use belljar_supervisor::{Error, Result};

use crate::request::Request;

/// Fails if the system policy forbids `what`.
pub(super) fn check_allowed(policy: &Policy, what: Forbidden) -> Result<()> {
    match policy.forbids(what) {
        Some(origin) => Err(Error::Forbidden {
            what,
            origin: origin.clone(),
        }),
        None => Ok(()),
    }
}

/// Fails if `request` uses an option that the system policy forbids, or a file rule's pattern
/// starts with the workspace's own path.
pub(super) fn check_request(request: &Request, policy: &Policy) -> Result<()> {
    for (is_used, option) in [
        (request.machine.no_jail, Forbidden::NoJail),
        (!request.volumes.is_empty(), Forbidden::Volumes),
        (!request.network.add_hosts.is_empty(), Forbidden::AddHost),
        (!request.network.host_ports.is_empty(), Forbidden::HostPorts),
    ] {
        if is_used {
            check_allowed(policy, option)?;
        }
    }
    for rule in &policy.files {
        check_relative(&rule.pattern, &request.workspace)?;
    }
    Ok(())
}

/// Fails if `pattern` begins with the workspace's own path. Patterns are relative to the workspace,
/// so such a pattern is valid but matches nothing.
fn check_relative(pattern: &str, workspace: &Path) -> Result<()> {
    // In a workspace such as `/app`, the pattern `/app/secret` may well mean a subdirectory.
    let is_ambiguous = workspace.iter().count() <= 2;
    let Ok(rest) = Path::new(pattern).strip_prefix(workspace) else {
        return Ok(());
    };
    if is_ambiguous {
        return Ok(());
    }
    let relative = Path::new("/").join(rest);
    let error = PatternError {
        pattern: pattern.into(),
        problem: format!("it must be relative to the workspace. Write {relative:?}"),
    };
    Err(Error::other(error))
}

/// Returns `policy` with an allow rule for each SSH host.
pub(super) fn with_ssh_hosts(policy: &Policy, network: &NetworkOptions) -> Policy {
    let mut policy = policy.clone();
    for host in &network.ssh_hosts {
        policy.network.allow.push(Sourced {
            value: host.rule(),
            origin: Layer::Flags.into(),
        });
    }
    policy
}

/// Returns `network` with a fixed address for each package mirror on the host's loopback.
pub(super) fn with_local_mirrors(network: &NetworkOptions, policy: &Policy) -> NetworkOptions {
    let mut network = network.clone();
    for (name, address) in &policy.mirrors.loopback {
        network.add_hosts.push(AddHost {
            name: name.clone(),
            ip: address.ip(),
            port: Some(address.port()),
        });
    }
    network
}
