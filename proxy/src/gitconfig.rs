//! The git configuration that makes the guest's git work through the proxy.
//!
//! The guest has no real token. It has a placeholder, a fake value that the proxy swaps for the
//! token in HTTPS requests.

use std::collections::BTreeSet;

use belljar_policy::{HostName, Policy};

use crate::access::AccessControl;
use crate::guest::GuestSetup;
use crate::secrets::SecretStore;
use crate::target::{HTTPS_PORT, SSH_PORT, Target};

const GIT_CONFIG: &str = "/etc/belljar/gitconfig";

/// Adds a git configuration for the hosts that the policy names exactly. Where a host is allowed on
/// port 443 but not 22, SSH remotes are rewritten to HTTPS. Where a host has a token, git sends the
/// token's placeholder as its password. Adds nothing if no host needs either.
///
/// `GIT_CONFIG_*` variables make git include the file, so the image's and the user's own files stay
/// unchanged.
pub(crate) fn add_to_guest(
    policy: &Policy,
    access: &AccessControl,
    secret_store: &SecretStore,
    guest: &mut GuestSetup,
) {
    let allowed = policy.network.allow.iter().map(|rule| &rule.value.host);
    let with_secret = policy.secrets.values().flat_map(|secret| &secret.hosts);
    let hosts: BTreeSet<&HostName> = allowed
        .chain(with_secret)
        .filter_map(|pattern| pattern.exact())
        .collect();

    let mut text = String::new();
    for host in hosts {
        let is_allowed = |port| {
            access.has_rule_for(&Target {
                host: host.clone(),
                port,
            })
        };
        // A canonical name and a placeholder hold nothing that git or a shell would interpret.
        let name = host.bracketed();
        if is_allowed(HTTPS_PORT) && !is_allowed(SSH_PORT) {
            text += &format!("[url \"https://{name}/\"]\n");
            text += &format!("\tinsteadOf = git@{name}:\n");
            text += &format!("\tinsteadOf = ssh://git@{name}/\n");
            text += &format!("\tinsteadOf = ssh://git@{name}:22/\n");
        }
        if let Some(password) = secret_store.git_password(host) {
            let script = format!("echo username=x-access-token; echo password={password}");
            text += &format!("[credential \"https://{name}\"]\n");
            text += &format!("\thelper = \"!f() {{ {script}; }}; f\"\n");
        }
    }

    if !text.is_empty() {
        guest.set_env("GIT_CONFIG_COUNT", "1");
        guest.set_env("GIT_CONFIG_KEY_0", "include.path");
        guest.set_env("GIT_CONFIG_VALUE_0", GIT_CONFIG);
        guest.add_file(GIT_CONFIG, text);
    }
}
