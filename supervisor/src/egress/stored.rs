//! The network's files in a sandbox's directory: the audit log, which records the guest's
//! connections, `network.json`, and `alarms.json`.

use std::fs;
use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use belljar_policy::{Policy, SecretSource};
use belljar_proxy::Config;
use belljar_proxy::audit::{self, Alarms, Suggestion};
use serde::{Deserialize, Serialize};
use tracing::{debug, warn};

use crate::error::{Error, Result};
use crate::{json, reserve};

const AUDIT_LOG: &str = "audit.jsonl";
/// One run adds at most this fraction of the reserve on the host's disk to the audit log.
const AUDIT_RESERVE_PARTS: u64 = 8;
const NETWORK: &str = "network.json";
const ALARMS: &str = "alarms.json";

/// The contents of `network.json`.
#[derive(Serialize, Deserialize)]
struct Network {
    /// The seed of the placeholders, the fake values that the guest has in place of secrets.
    /// Reusing the seed keeps the placeholders on the guest's disk valid after a restart. It is not
    /// secret.
    seed: [u8; 32],
    /// The policy of the last run. A suggestion compares the audit log with it.
    policy: Policy,
}

fn read(dir: &Path) -> Result<Network> {
    json::read(&dir.join(NETWORK))
}

/// Returns the size limit of the audit log for this run. It is `usual_bytes`, unless the host's disk
/// is small or nearly full.
pub(super) fn audit_limit(dir: &Path, usual_bytes: u64) -> Result<u64> {
    let growth = reserve::log_limit(dir, usual_bytes, AUDIT_RESERVE_PARTS);
    let growth = growth.map_err(Error::file("measure the space in", dir))?;
    // A new sandbox has no log yet.
    let length = fs::metadata(audit_log(dir)).map_or(0, |meta| meta.len());
    Ok(usual_bytes.min(length.saturating_add(growth)))
}

/// Stores the policy that a run starts with, without the sources of its secrets. Returns the seed
/// of the sandbox's previous run, or a new one if none can be read.
pub(super) fn save_policy(dir: &Path, policy: &Policy) -> Result<[u8; 32]> {
    let seed = match read(dir) {
        Ok(earlier) => earlier.seed,
        Err(Error::File { source, .. }) if source.kind() == ErrorKind::NotFound => {
            Config::random_seed()
        }
        Err(error) => {
            warn!(
                code = error.code(),
                "cannot read the last run's seed, so the placeholders change"
            );
            Config::random_seed()
        }
    };

    let mut policy = policy.clone();
    for (name, secret) in &mut policy.secrets {
        // A command's arguments could be secret themselves, and only the hosts matter here.
        secret.source = SecretSource::Variable(name.clone());
    }

    save_alarms(dir, &Alarms::default());
    // The file is not synced. That would slow every start, and a start works without the file.
    let path = dir.join(NETWORK);
    let write = || fs::write(&path, serde_json::to_vec(&Network { seed, policy })?);
    write().map_err(Error::file("write", &path))?;
    Ok(seed)
}

/// Stores a run's alarms, for the commands that report the end of a detached sandbox. The audit log
/// has the same facts, so a failure is only logged.
pub(crate) fn save_alarms(dir: &Path, alarms: &Alarms) {
    let path = dir.join(ALARMS);
    let save = || {
        if *alarms == Alarms::default() {
            fs::remove_file(&path)
        } else {
            fs::write(&path, serde_json::to_vec(alarms)?)
        }
    };
    if let Err(error) = save()
        && error.kind() != ErrorKind::NotFound
    {
        warn!(%error, "cannot store the network's alarms");
    }
}

/// Returns what [`save_alarms`] stored. A run without alarms has no file.
pub(crate) fn saved_alarms(dir: &Path) -> Alarms {
    json::read(&dir.join(ALARMS)).unwrap_or_default()
}

/// Returns the path of the audit log in a sandbox's directory.
pub(crate) fn audit_log(dir: &Path) -> PathBuf {
    dir.join(AUDIT_LOG)
}

/// Returns the smallest policy that allows what the sandbox in `dir` did, or tried to do. Damaged
/// lines of the audit log are skipped.
pub(crate) fn suggestion(dir: &Path) -> Result<Suggestion> {
    let mut suggestion = Suggestion::new(&read(dir)?.policy);
    for record in audit::read(&audit_log(dir))? {
        match record {
            Ok(record) => suggestion.add(&record),
            // The proxy never acted on a record that a crash cut short.
            Err(belljar_proxy::Error::AuditRecord { .. }) => {
                debug!("skipped a damaged line of the audit log");
            }
            Err(error) => return Err(error.into()),
        }
    }
    Ok(suggestion)
}
