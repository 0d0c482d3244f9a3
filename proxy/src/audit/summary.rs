//! A log added up.

use std::collections::{BTreeMap, BTreeSet};

use serde::Serialize;

use super::{Decision, Kind, Record};

/// How many different leaks [`Alarms`] names.
const MAX_LEAKS: usize = 20;

/// What the user should hear of a run at its end. It is kept in memory, so it is complete even
/// where the log is not.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Alarms {
    /// How many connections and requests were refused.
    pub refused: u64,
    /// How many met no rule, whether or not the mode let them through.
    pub unruled: u64,
    /// How many were allowed, and then did not reach their server.
    pub failed: u64,
    /// The notices of the first leaks.
    pub leaks: BTreeSet<String>,
}

impl Alarms {
    pub(super) fn add(&mut self, record: &Record) {
        if record.kind != Kind::Leak {
            self.refused += u64::from(record.decision == Decision::Deny);
            self.failed += u64::from(record.kind == Kind::Error);
            self.unruled += u64::from(record.no_rule && record.decision != Decision::Hold);
        } else if self.leaks.len() < MAX_LEAKS {
            self.leaks.extend(record.notice());
        }
    }
}

/// What happened at one host.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Totals {
    /// Requests and connections that were let through.
    pub allowed: u64,
    /// Those that were refused.
    pub denied: u64,
    /// Leak alarms.
    pub leaks: u64,
    /// Bytes that left the host.
    pub sent: u64,
    /// Bytes that came back.
    pub received: u64,
}

/// Adds up records by host.
#[derive(Debug, Default, Serialize)]
pub struct Summary(BTreeMap<String, Totals>);

impl Summary {
    /// Counts one record.
    pub fn add(&mut self, record: &Record) {
        let Some(host) = &record.host else { return };
        let totals = self.0.entry(host.clone()).or_default();
        totals.sent = totals.sent.saturating_add(record.sent.unwrap_or(0));
        totals.received = totals.received.saturating_add(record.received.unwrap_or(0));
        match (record.kind, record.decision) {
            (Kind::Leak, _) => totals.leaks += 1,
            (_, Decision::Deny) => totals.denied += 1,
            (Kind::Connect | Kind::Request | Kind::Port, Decision::Allow) => totals.allowed += 1,
            _ => {}
        }
    }

    /// The hosts in order. Their names are the guest's text.
    pub fn hosts(&self) -> impl Iterator<Item = (&str, &Totals)> {
        self.0.iter().map(|(host, totals)| (host.as_str(), totals))
    }
}
