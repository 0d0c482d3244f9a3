//! Admission control: decides whether another sandbox fits on the host.
//!
//! A guest takes memory only as it needs it, so the free memory alone does not answer that. Each
//! sandbox *claims* its full size in a file, and the user's runner processes add these files up.

use std::fs;
use std::path::{Path, PathBuf};

use belljar_sandbox::json;
use belljar_sandbox::policy::Size;
use serde::{Deserialize, Serialize};
use tracing::debug;

use super::config::AdmissionKeys;
use super::{Error, Result};
use crate::event::Shortage;

/// The file that marks a working directory whose sandbox has a job.
pub(super) const BUSY_MARKER: &str = "busy";
const CLAIM_FILE: &str = "claim.json";
const MIB: u64 = 1 << 20;

/// An amount of the host's memory and CPUs.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct Claim {
    /// In bytes.
    pub memory: u64,
    pub cpus: u32,
}

impl Claim {
    /// Returns what all sandboxes together may claim: by default, all CPUs and 90% of the memory.
    pub fn budget(keys: AdmissionKeys) -> Result<Self> {
        let memory = match keys.memory {
            Some(size) => size.bytes(),
            None => {
                let usable = meminfo("MemTotal")?.min(cgroup_memory_limit().unwrap_or(u64::MAX));
                usable / 10 * 9
            }
        };
        Ok(Self {
            memory: memory / MIB * MIB,
            cpus: keys.cpus.unwrap_or_else(host_cpus),
        })
    }

    /// Returns the sum of the claims in these working directories. A claim that cannot be read
    /// counts as zero.
    pub fn total(workdirs: &[PathBuf]) -> Self {
        let mut total = Self::default();
        for workdir in workdirs {
            match json::read::<Self>(&workdir.join(CLAIM_FILE)) {
                Ok(claim) => {
                    total.memory = total.memory.saturating_add(claim.memory);
                    total.cpus = total.cpus.saturating_add(claim.cpus);
                }
                // Another process may be removing the directory.
                Err(error) => debug!(
                    error = error.with_causes(),
                    "skipped a claim that cannot be read"
                ),
            }
        }
        total
    }

    /// Records this claim in `workdir`, where other processes count it.
    pub fn write(self, workdir: &Path) -> Result<()> {
        Ok(json::write(&workdir.join(CLAIM_FILE), &self)?)
    }

    /// Fails if this claim alone exceeds `budget`, so that it would not fit even on an idle host.
    pub fn check_within(self, budget: Self) -> Result<()> {
        if self.memory > budget.memory {
            return Err(Error::ExceedsBudget {
                needed: describe_memory(self.memory),
                budget: describe_memory(budget.memory),
            });
        }
        if self.cpus > budget.cpus {
            return Err(Error::ExceedsBudget {
                needed: format!("{} CPUs", self.cpus),
                budget: budget.cpus.to_string(),
            });
        }
        Ok(())
    }

    /// Returns what is lacking for this claim, or `None` if it fits beside what is `claimed`.
    pub fn shortage(self, claimed: Self, budget: Self, free_memory: u64) -> Option<Shortage> {
        if claimed.cpus.saturating_add(self.cpus) > budget.cpus {
            Some(Shortage::Cpus {
                claimed: claimed.cpus,
                budget: budget.cpus,
            })
        } else if claimed.memory.saturating_add(self.memory) > budget.memory {
            Some(Shortage::Memory {
                claimed: Size::from_bytes(claimed.memory),
                budget: Size::from_bytes(budget.memory),
            })
        } else if free_memory < self.memory {
            Some(Shortage::FreeMemory {
                needed: Size::from_bytes(self.memory),
            })
        } else {
            None
        }
    }
}

fn describe_memory(bytes: u64) -> String {
    format!("{} of memory", Size::from_bytes(bytes))
}

/// Returns how many CPUs this process may use, which respects a container's limit.
pub(super) fn host_cpus() -> u32 {
    let cpus = std::thread::available_parallelism().map_or(1, usize::from);
    u32::try_from(cpus).unwrap_or(u32::MAX)
}

/// Returns the bytes of memory that the host can provide without swapping (`MemAvailable`).
pub(super) fn free_memory() -> Result<u64> {
    meminfo("MemAvailable")
}

/// Returns a field of `/proc/meminfo`, in bytes.
fn meminfo(field: &'static str) -> Result<u64> {
    let path = Path::new("/proc/meminfo");
    let text = fs::read_to_string(path).map_err(belljar_sandbox::Error::file("read", path))?;
    let kibibytes = text.lines().find_map(|line| {
        let value = line.strip_prefix(field)?.strip_prefix(':')?;
        value.trim_end_matches("kB").trim().parse::<u64>().ok()
    });
    kibibytes
        .map(|kibibytes| kibibytes << 10)
        .ok_or(Error::MeminfoField(field))
}

/// Returns the lowest `memory.max` of this process's cgroup and its ancestors.
///
/// A container or a systemd unit sets that limit. A file that is missing or says `max` sets none.
fn cgroup_memory_limit() -> Option<u64> {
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

    /// A sandbox waits for unclaimed CPUs, for unclaimed memory, and for free memory.
    #[test]
    fn each_kind_of_shortage() {
        let size = |gibibytes: u64| Size::from_bytes(gibibytes << 30);
        let shortage = |claimed, free: u64| claim(2, 2).shortage(claimed, claim(8, 4), free << 30);
        assert_eq!(shortage(claim(6, 2), 2), None);
        for (claimed, free, expected) in [
            (
                claim(2, 3),
                9,
                Shortage::Cpus {
                    claimed: 3,
                    budget: 4,
                },
            ),
            (
                claim(7, 1),
                9,
                Shortage::Memory {
                    claimed: size(7),
                    budget: size(8),
                },
            ),
            (claim(0, 0), 1, Shortage::FreeMemory { needed: size(2) }),
        ] {
            assert_eq!(shortage(claimed, free), Some(expected));
        }
    }
}
