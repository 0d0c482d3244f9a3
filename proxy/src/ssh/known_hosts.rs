//! Finds a server's public keys in the host's `known_hosts` files.

use std::collections::{BTreeSet, HashMap};
use std::path::{Path, PathBuf};
use std::process::Stdio;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use tokio::process::Command;

use super::wire::KEY_TYPES;
use crate::target::{SSH_PORT, Target};

const SYSTEM_FILE: &str = "/etc/ssh/ssh_known_hosts";

/// A server, with the public keys that the user already trusts for it.
pub(super) struct KnownHost {
    pub target: Target,
    /// Each key's type and its bytes.
    keys: Vec<(&'static str, Vec<u8>)>,
}

impl KnownHost {
    /// Looks up the keys of `target` in the user's and the system's `known_hosts`, by running
    /// `ssh-keygen`. Fails if there is no usable key, with a message that says how to get one.
    pub async fn find(target: Target, env: &HashMap<String, String>) -> Result<Self, String> {
        let own_file = env
            .get("HOME")
            .map(|home| Path::new(home).join(".ssh/known_hosts"));
        let mut found = String::new();
        let files = own_file.into_iter().chain([PathBuf::from(SYSTEM_FILE)]);
        for file in files.filter(|file| file.exists()) {
            // ssh-keygen understands the file's wildcards and hashed names.
            let mut search = Command::new("ssh-keygen");
            search
                .arg("-F")
                .arg(entry_name(&target))
                .arg("-f")
                .arg(file)
                .stdin(Stdio::null());
            search.envs(env.get_key_value("PATH"));
            let output = search
                .output()
                .await
                .map_err(|error| format!("cannot run ssh-keygen: {error}"))?;
            // The exit status is ignored: it is also a failure when the file has no match.
            found += &String::from_utf8_lossy(&output.stdout);
        }

        let keys = usable_keys(&found);
        if keys.is_empty() {
            return Err(
                "~/.ssh/known_hosts has no Ed25519, P-256, P-384 or RSA key for it \
                        (a certificate authority does not count); connect to it once from the host"
                    .to_owned(),
            );
        }
        Ok(Self { target, keys })
    }

    /// Returns whether `key`, in SSH's wire format, is one of the server's keys.
    pub fn has_key(&self, key: &[u8]) -> bool {
        self.keys.iter().any(|(_, known)| known == key)
    }

    /// Returns the server's entries for the guest's `known_hosts`.
    pub fn lines(&self) -> String {
        let name = entry_name(&self.target);
        let lines = self.keys.iter().map(|(kind, key)| {
            [&name, " ", kind, " ", &BASE64_STANDARD.encode(key), "\n"].concat()
        });
        lines.collect()
    }
}

/// Returns the name under which `known_hosts` lists a target.
fn entry_name(Target { host, port }: &Target) -> String {
    let name = host
        .ip()
        .map_or_else(|| host.to_string(), |ip| ip.to_string());
    if *port == SSH_PORT {
        name
    } else {
        format!("[{name}]:{port}")
    }
}

/// Parses `known_hosts` lines, and returns the keys that are of a supported type and not revoked.
fn usable_keys(entries: &str) -> Vec<(&'static str, Vec<u8>)> {
    let mut keys = BTreeSet::new();
    let mut revoked = BTreeSet::new();
    for line in entries.lines().filter(|line| !line.starts_with('#')) {
        match line.split_whitespace().collect::<Vec<_>>().as_slice() {
            ["@revoked", _, _, key, ..] => {
                revoked.insert(*key);
            }
            [names, kind, key, ..] if !names.starts_with('@') => {
                if let Some(kind) = KEY_TYPES.into_iter().find(|known| known == kind) {
                    keys.insert((kind, *key));
                }
            }
            _ => {}
        }
    }
    let keys = keys.into_iter().filter(|(_, key)| !revoked.contains(key));
    keys.filter_map(|(kind, key)| Some((kind, BASE64_STANDARD.decode(key).ok()?)))
        .collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn skips_revoked_keys_and_cas() {
        let entries = "# Host a.test found: line 1\n\
                       a.test ssh-ed25519 AAAA comment\n\
                       |1|c2FsdA==|aGFzaA== ssh-rsa AQID\n\
                       @revoked * ssh-ed25519 AAAA\n\
                       @cert-authority *.test ssh-ed25519 BBBB\n\
                       a.test ssh-dss CCCC\n";
        assert_eq!(usable_keys(entries), [("ssh-rsa", vec![1, 2, 3])]);
    }
}
