//! Whether the host has room for another sandbox.
//!
//! A guest takes memory only as it needs it, so what is free now says too little. Each sandbox
//! claims its full size, in a file that every runner process of the user can add up.

use std::fs;
use std::path::{Path, PathBuf};

use belljar_policy::Size;
use belljar_sandbox::json;
use serde::{Deserialize, Serialize};

use super::config::AdmissionKeys;
use super::{Error, Result};

const CLAIM: &str = "claim.json";
const MIB: u64 = 1 << 20;

/// An amount of the host.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct Claim {
    pub memory: u64,
    pub cpus: u32,
}

impl Claim {
    /// What may be claimed in all. By default that is every CPU, and nine tenths of the memory.
    pub fn budget(keys: AdmissionKeys) -> Result<Self> {
        let memory = match keys.memory {
            Some(size) => size.bytes(),
            None => meminfo("MemTotal")?.min(cgroup_limit().unwrap_or(u64::MAX)) / 10 * 9,
        };
        Ok(Self {
            memory: memory / MIB * MIB,
            cpus: keys.cpus.unwrap_or_else(host_cpus),
        })
    }

    /// The sum of the claims in these working directories.
    pub fn of(workdirs: &[PathBuf]) -> Self {
        let claims = workdirs.iter().flat_map(|dir| json::read(&dir.join(CLAIM)));
        claims.fold(Self::default(), |sum, claim: Self| Self {
            memory: sum.memory.saturating_add(claim.memory),
            cpus: sum.cpus.saturating_add(claim.cpus),
        })
    }

    pub fn stake(self, workdir: &Path) -> Result<()> {
        Ok(json::write(&workdir.join(CLAIM), &self)?)
    }

    /// Fails if this would not fit even on an idle host.
    pub fn check_against(self, budget: Self) -> Result<()> {
        let (needed, budget) = if self.memory > budget.memory {
            (memory(self.memory), memory(budget.memory))
        } else if self.cpus > budget.cpus {
            (format!("{} CPUs", self.cpus), budget.cpus.to_string())
        } else {
            return Ok(());
        };
        Err(Error::NeverFits { needed, budget })
    }

    /// Why this has to wait, if it does.
    pub fn obstacle(self, claimed: Self, budget: Self, free_memory: u64) -> Option<String> {
        if claimed.cpus.saturating_add(self.cpus) > budget.cpus {
            let (claimed, all) = (claimed.cpus, budget.cpus);
            Some(format!("other sandboxes have {claimed} of {all} CPUs"))
        } else if claimed.memory.saturating_add(self.memory) > budget.memory {
            let (claimed, all) = (Size::from_bytes(claimed.memory), memory(budget.memory));
            Some(format!("other sandboxes have {claimed} of {all}"))
        } else {
            (free_memory < self.memory)
                .then(|| format!("the host has less than {} free", memory(self.memory)))
        }
    }
}

fn memory(bytes: u64) -> String {
    format!("{} of memory", Size::from_bytes(bytes))
}

/// This heeds a container's limit.
pub(super) fn host_cpus() -> u32 {
    let cpus = std::thread::available_parallelism().map_or(1, usize::from);
    u32::try_from(cpus).unwrap_or(u32::MAX)
}

pub(super) fn free_memory() -> Result<u64> {
    meminfo("MemAvailable")
}

fn meminfo(field: &str) -> Result<u64> {
    let path = Path::new("/proc/meminfo");
    let text = fs::read_to_string(path).map_err(belljar_sandbox::Error::file("read", path))?;
    let kibibytes = text.lines().find_map(|line| {
        let value = line.strip_prefix(field)?.strip_prefix(':')?;
        value.trim_end_matches("kB").trim().parse::<u64>().ok()
    });
    kibibytes
        .map(|kibibytes| kibibytes << 10)
        .ok_or_else(|| Error::Setting(format!("{path:?} has no {field}")))
}

/// The tightest `memory.max` over this process, as a container or a systemd unit sets it.
fn cgroup_limit() -> Option<u64> {
    let groups = fs::read_to_string("/proc/self/cgroup").ok()?;
    let own = groups.lines().find_map(|line| line.strip_prefix("0::/"))?;
    let limit = |group: &Path| {
        let file = Path::new("/sys/fs/cgroup").join(group).join("memory.max");
        fs::read_to_string(file).ok()?.trim().parse().ok()
    };
    Path::new(own).ancestors().filter_map(limit).min()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn claim(gibibytes: u64, cpus: u32) -> Claim {
        Claim {
            memory: gibibytes << 30,
            cpus,
        }
    }

    #[test]
    fn a_sandbox_waits_for_cpus_for_unclaimed_memory_and_for_free_memory() {
        let obstacle = |claimed, free: u64| claim(2, 2).obstacle(claimed, claim(8, 4), free << 30);
        assert_eq!(obstacle(claim(6, 2), 2), None);
        for (claimed, free, expected) in [
            (claim(2, 3), 9, "other sandboxes have 3 of 4 CPUs"),
            (claim(7, 1), 9, "other sandboxes have 7G of 8G of memory"),
            (claim(0, 0), 1, "the host has less than 2G of memory free"),
        ] {
            assert_eq!(obstacle(claimed, free).as_deref(), Some(expected));
        }
    }
}
