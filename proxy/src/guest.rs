//! What the guest is given so that its programs work with the proxy.

use std::collections::BTreeSet;
use std::fmt::Write;

use belljar_policy::{HostName, Policy};

use crate::gate::Gate;
use crate::secrets::Vault;
use crate::target::{HTTPS_PORT, SSH_PORT, Target};

const GIT_CONFIG: &str = "/etc/belljar/gitconfig";

/// A file to write into the guest before its command starts.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct GuestFile {
    /// An absolute path, or one that starts with `~/` for the home of the guest's user.
    pub path: String,
    /// What it holds.
    pub contents: Vec<u8>,
}

/// Sends git's SSH remotes over HTTPS, where a token can be bound, and has git offer that token.
///
/// It is included through the environment, which leaves the image's and the user's files alone.
pub(crate) fn furnish_git(
    policy: &Policy,
    gate: &Gate,
    vault: &Vault,
    env: &mut Vec<(String, String)>,
    files: &mut Vec<GuestFile>,
) {
    let allowed = policy.network.allow.iter().map(|rule| &rule.value.host);
    let bound = policy.secrets.values().flat_map(|secret| &secret.hosts);
    let hosts: BTreeSet<&HostName> = allowed
        .chain(bound)
        .filter_map(|pattern| pattern.exact())
        .collect();
    let mut text = String::new();
    for host in hosts {
        let is_open = |port| {
            gate.has_rule_for(&Target {
                host: host.clone(),
                port,
            })
        };
        // A canonical name and a placeholder hold nothing that git or a shell would interpret.
        let name = host.bracketed();
        if is_open(HTTPS_PORT) && !is_open(SSH_PORT) {
            let _ = writeln!(text, "[url \"https://{name}/\"]");
            for remote in [
                format!("git@{name}:"),
                format!("ssh://git@{name}/"),
                format!("ssh://git@{name}:22/"),
            ] {
                let _ = writeln!(text, "\tinsteadOf = {remote}");
            }
        }
        if let Some(password) = vault.git_password(host) {
            let answer = format!("echo username=x-access-token; echo password={password}");
            let _ = writeln!(
                text,
                "[credential \"https://{name}\"]\n\thelper = \"!f() {{ {answer}; }}; f\""
            );
        }
    }
    if !text.is_empty() {
        let variables = [
            ("GIT_CONFIG_COUNT", "1"),
            ("GIT_CONFIG_KEY_0", "include.path"),
            ("GIT_CONFIG_VALUE_0", GIT_CONFIG),
        ];
        env.extend(variables.map(|(name, value)| (name.to_owned(), value.to_owned())));
        files.push(GuestFile {
            path: GIT_CONFIG.to_owned(),
            contents: text.into(),
        });
    }
}
