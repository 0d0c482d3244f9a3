//! Finds out when one side is kept out of an SQLite database in WAL mode, so that the user can be
//! told why. The file server does the keeping out: see `jailed/fuse/locks/sqlite.rs`.
//!
//! The server reports the locks that it refuses to the guest. A lock that the host's kernel refuses
//! to another program leaves no trace, but that program's close of the database does.

use std::collections::{HashMap, HashSet};
use std::path::PathBuf;
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use crate::common::messages::WalClaim;

const MAX_CLAIMS: usize = 1024;
/// The most conflicts that one sandbox reports.
const MAX_REPORTS: usize = 16;
/// A close that is seen this soon after a claim may have happened before it.
const EVENT_DELAY: Duration = Duration::from_millis(100);

/// An SQLite database in WAL mode that both sides want. The path is the guest's.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum WalConflict {
    /// The host or another sandbox has the database open, and the guest was refused.
    OpenElsewhere(PathBuf),
    /// The guest has the database open, and the host or another sandbox tried to use it.
    OpenInGuest(PathBuf),
}

pub(super) type WalListener = Box<dyn Fn(WalConflict) + Send + Sync>;

/// A database that the guest has open.
struct Claim {
    guest_path: PathBuf,
    since: Instant,
    is_closed_by_other: bool,
}

#[derive(Default)]
pub(super) struct WalClaims {
    listener: Arc<OnceLock<WalListener>>,
    /// The claims, by the hash of their path.
    claims: HashMap<u64, Claim>,
    reported: HashSet<WalConflict>,
}

impl WalClaims {
    pub(super) fn listener(&self) -> Arc<OnceLock<WalListener>> {
        Arc::clone(&self.listener)
    }

    /// Records a message from the file server. `key` is the hash of the database's path.
    pub(super) fn record(&mut self, key: u64, guest_path: PathBuf, claim: WalClaim) {
        match claim {
            WalClaim::Granted if self.claims.len() >= MAX_CLAIMS => {}
            WalClaim::Granted => {
                let claim = Claim {
                    guest_path,
                    since: Instant::now(),
                    is_closed_by_other: false,
                };
                self.claims.insert(key, claim);
            }
            WalClaim::Released => drop(self.claims.remove(&key)),
            WalClaim::Refused => self.report(WalConflict::OpenElsewhere(guest_path)),
        }
    }

    /// Records that a file was closed which had been open for writing.
    pub(super) fn record_close(&mut self, key: u64) {
        if let Some(claim) = self.claims.get_mut(&key) {
            claim.is_closed_by_other |= claim.since.elapsed() > EVENT_DELAY;
        }
    }

    /// Reports the closes of databases that the guest still has open. Call this a little after the
    /// events: if a close was the server's own, its claim has been released by then.
    pub(super) fn report_closes(&mut self) {
        let mut conflicts = Vec::new();
        for claim in self.claims.values_mut() {
            if std::mem::take(&mut claim.is_closed_by_other) {
                conflicts.push(WalConflict::OpenInGuest(claim.guest_path.clone()));
            }
        }
        for conflict in conflicts {
            self.report(conflict);
        }
    }

    /// Passes a conflict to the listener, unless it has been reported before.
    fn report(&mut self, conflict: WalConflict) {
        if let Some(listener) = self.listener.get()
            && self.reported.len() < MAX_REPORTS
            && self.reported.insert(conflict.clone())
        {
            listener(conflict);
        }
    }
}
