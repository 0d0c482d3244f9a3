//! Totals over the records of an audit log.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

use super::{Decision, Kind, Record};

/// The maximum number of distinct leaks in [`Alarms`].
const MAX_LEAKS: usize = 20;

/// The problems to report to the user at the end of a run. They are counted in memory, so they are
/// complete even if the audit log is not.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct Alarms {
    /// How many connections and requests were refused.
    pub refused: u64,
    /// How many matched no rule, whether or not the mode let them through.
    pub unruled: u64,
    /// How many failed for a reason that may pass: the server could not be reached, was overloaded
    /// or broken, or cut its response short, or the proxy was at a limit.
    pub failed: u64,
    /// The notices of the first leaks. A leak is a fake credential (a placeholder or decoy) that
    /// the guest sent to a host that should not get it.
    pub leaks: BTreeSet<String>,
}

impl Alarms {
    /// Counts `record`, or keeps its notice if it is one of the first [`MAX_LEAKS`] distinct leaks.
    pub(super) fn add(&mut self, record: &Record) {
        if record.kind != Kind::Leak {
            self.refused += u64::from(record.decision == Decision::Deny);
            self.failed += u64::from(matches!(record.kind, Kind::Error | Kind::Limit));
            self.unruled += u64::from(record.no_rule && record.decision != Decision::Hold);
        } else if self.leaks.len() < MAX_LEAKS {
            self.leaks.extend(record.notice());
        }
    }
}

/// The totals for one host.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Totals {
    /// Requests and connections that were let through.
    pub allowed: u64,
    /// Requests and connections that were refused.
    pub denied: u64,
    /// Leaks that were reported.
    pub leaks: u64,
    /// Bytes that left the host.
    pub sent: u64,
    /// Bytes that the servers sent back.
    pub received: u64,
}

/// Adds up records by host.
#[derive(Debug, Default, Serialize)]
pub struct Summary(BTreeMap<String, Totals>);

impl Summary {
    /// Adds `record` to the totals of its host. A record with no host is ignored.
    pub fn add(&mut self, record: &Record) {
        let Some(host) = &record.host else { return };
        let totals = self.0.entry(host.clone()).or_default();
        totals.sent = totals.sent.saturating_add(record.sent.unwrap_or(0));
        totals.received = totals.received.saturating_add(record.received.unwrap_or(0));
        match (record.kind, record.decision) {
            (Kind::Leak, _) => totals.leaks += 1,
            (_, Decision::Deny) => totals.denied += 1,
            (Kind::Connect | Kind::Request | Kind::Port | Kind::Lookup, Decision::Allow) => {
                totals.allowed += 1
            }
            _ => {}
        }
    }

    /// Returns the totals, sorted by host name. The names come from the guest, and are not escaped.
    pub fn hosts(&self) -> impl Iterator<Item = (&str, &Totals)> {
        self.0.iter().map(|(host, totals)| (host.as_str(), totals))
    }
}
