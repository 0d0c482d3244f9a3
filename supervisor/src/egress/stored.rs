//! What the network leaves in a sandbox's directory.

use std::fs;
use std::path::{Path, PathBuf};

use belljar_policy::{Policy, SecretSource};
use belljar_proxy::Config;
use belljar_proxy::audit::{self, Suggestion};
use serde::{Deserialize, Serialize};

use crate::error::{Error, Result};
use crate::json;

const AUDIT_LOG: &str = "audit.jsonl";
const NETWORK: &str = "network.json";

#[derive(Serialize, Deserialize)]
struct Network {
    /// Keeps the placeholders that a kept disk holds valid over a restart. It is no secret.
    seed: [u8; 32],
    /// What the audit log is to be read against.
    policy: Policy,
}

fn read(dir: &Path) -> Result<Network> {
    json::read(&dir.join(NETWORK))
}

/// Stores the policy that a run starts with, and returns the sandbox's seed.
pub(super) fn save_policy(dir: &Path, policy: &Policy) -> Result<[u8; 32]> {
    let seed = read(dir).map_or_else(|_| Config::random_seed(), |earlier| earlier.seed);
    let mut policy = policy.clone();
    for (name, secret) in &mut policy.secrets {
        // A command's arguments could be secret themselves, and only the hosts matter here.
        secret.source = SecretSource::Variable(name.clone());
    }
    // This is on the way to every start, and nothing depends on it, so it is not synced.
    let path = dir.join(NETWORK);
    let write = || fs::write(&path, serde_json::to_vec(&Network { seed, policy })?);
    write().map_err(Error::file("write", &path))?;
    Ok(seed)
}

/// Returns the path of the audit log in a sandbox's directory.
pub(crate) fn audit_log(dir: &Path) -> PathBuf {
    dir.join(AUDIT_LOG)
}

/// Returns the smallest policy that allows what the sandbox in `dir` did, or tried to do.
pub(crate) fn suggestion(dir: &Path) -> Result<Suggestion> {
    let mut suggestion = Suggestion::new(&read(dir)?.policy);
    for record in audit::read(&audit_log(dir))? {
        match record {
            Ok(record) => suggestion.add(&record),
            // The proxy never acted on a record that a crash cut short.
            Err(belljar_proxy::Error::AuditRecord { .. }) => {}
            Err(error) => return Err(error.into()),
        }
    }
    Ok(suggestion)
}
