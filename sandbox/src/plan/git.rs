//! Adds the user's git configuration to a guest's spec, and decides who signs its commits.

use belljar_policy::Policy;
use belljar_supervisor::spec::{GuestSpec, Shares, Signing};
use belljar_supervisor::{Error, Result};

use crate::event::Event;
use crate::git::{self, Surroundings};
use crate::host_info::HostInfo;
use crate::request::Request;

/// Adds git's files and variables to `guest`. Fails if the policy has the host sign, and it cannot.
pub(super) fn add_to_guest(
    guest: &mut GuestSpec,
    request: &Request,
    policy: &Policy,
    shares: &Shares,
    host: &HostInfo,
    events: &mut Vec<Event>,
) -> Result<()> {
    let workspace = &*request.workspace;
    let alias = guest.aliases.iter().find(|alias| alias.real == workspace);
    let logical_workspace = alias.map_or_else(|| workspace.into(), |alias| alias.path.clone());
    let around = Surroundings {
        workspace,
        logical_workspace: logical_workspace.as_ref(),
        volumes: &shares.volumes,
        ssh_hosts: &request.network.ssh_hosts,
    };
    let imported = git::for_guest(&around, policy.sign_commits, host);
    guest.files.extend(imported.files);
    // Any other variable of the same name overrides these.
    guest.env.splice(..0, imported.env);
    events.extend(imported.events);
    if policy.sign_commits {
        guest.signing = Signing::Host(git::find_signer(&around, host).map_err(Error::other)?);
    } else if imported.asks_host_to_sign {
        guest.signing = Signing::Skip;
    }
    Ok(())
}
