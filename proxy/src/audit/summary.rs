//! A log added up by host.

use std::collections::BTreeMap;

use serde::Serialize;

use super::{Decision, Kind, Record};

/// What happened at one host.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize)]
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
#[derive(Debug, Default)]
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
