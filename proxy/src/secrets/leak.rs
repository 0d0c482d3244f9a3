//! Reports a leak when the guest sends a placeholder or a decoy to a host that should not get it. A
//! placeholder is the guest's fake value for a secret, and a decoy is a file of fake credentials.
//! "Canary" is the word for either.
//!
//! A leak does not block the traffic, since neither is worth anything. Blocking would also break
//! ordinary work: a coding agent that has once printed its environment sends every placeholder in
//! each later request to its model.

use std::collections::BTreeSet;
use std::sync::Arc;

use aho_corasick::{AhoCorasick, BuildError};
use belljar_policy::HostPattern;
use hyper::http::request;

use super::masked::UnboundUse;
use crate::audit::{AuditLog, Decision, Kind, Record};
use crate::scrub::encodings;
use crate::target::Target;

/// Only this many bytes at the end of a marker are searched for. The end is the random part of any
/// placeholder.
const MAX_MARKER_BYTES: usize = 40;

/// A placeholder or decoy, which the guest should send only to `hosts`.
pub(super) struct Canary {
    /// The secret's name, or the decoy's path.
    pub name: String,
    /// The words for it in a leak's notice.
    pub description: String,
    /// The strings that identify it in traffic.
    pub markers: Vec<String>,
    pub hosts: Vec<HostPattern>,
}

/// All of a sandbox's canaries, with a matcher for their markers in every encoding.
pub(super) struct Canaries {
    all: Vec<Canary>,
    matcher: AhoCorasick,
    /// For each of the matcher's patterns, the index of its canary in `all`.
    owners: Vec<usize>,
}

impl Canaries {
    /// Builds the matcher. Fails if there are too many markers for it.
    pub fn new(all: Vec<Canary>) -> Result<Self, BuildError> {
        let mut patterns = BTreeSet::new();
        for (owner, canary) in all.iter().enumerate() {
            for marker in &canary.markers {
                let end = marker
                    .get(marker.len().saturating_sub(MAX_MARKER_BYTES)..)
                    .unwrap_or(marker);
                patterns.extend(encodings(end).into_iter().map(|pattern| (owner, pattern)));
            }
        }

        let (owners, patterns): (_, Vec<_>) = patterns.into_iter().unzip();
        let matcher = AhoCorasick::builder()
            .ascii_case_insensitive(true)
            .build(patterns)?;
        Ok(Self {
            all,
            matcher,
            owners,
        })
    }
}

/// Scans one request, or the guest's side of one connection. Each canary is reported once.
pub(crate) struct LeakScanner {
    canaries: Arc<Canaries>,
    log: Arc<AuditLog>,
    /// The audit record of the traffic, from which each leak's record is copied.
    attempt: Record,
    /// The canaries that do not belong at this target, and have not been seen yet.
    wanted: BTreeSet<usize>,
    /// The canaries that were found and are not reported yet, because `decision` is not known.
    seen: Vec<usize>,
    /// The same for the placeholders of masked files.
    unbound: Vec<UnboundUse>,
    decision: Option<Decision>,
    /// The end of the stream so far, to find a marker that spans two chunks.
    tail: Vec<u8>,
}

impl LeakScanner {
    /// Returns a scanner that has already scanned the target's host name. It reports nothing until
    /// [`with_decision`](Self::with_decision) is called.
    pub(super) fn new(
        canaries: Arc<Canaries>,
        log: Arc<AuditLog>,
        target: &Target,
        attempt: Record,
    ) -> Self {
        let belongs = |canary: &Canary| {
            canary
                .hosts
                .iter()
                .any(|host| host.matches(&target.host, target.port))
        };
        let wanted = canaries
            .all
            .iter()
            .enumerate()
            .filter(|(_, canary)| !belongs(canary));
        let wanted = wanted.map(|(index, _)| index).collect();

        let mut scanner = Self {
            canaries,
            log,
            attempt,
            wanted,
            seen: Vec::new(),
            unbound: Vec::new(),
            decision: None,
            tail: Vec::new(),
        };
        scanner.search(target.host.as_str().as_bytes());
        scanner
    }

    /// Scans a request's URI and headers. What it finds is reported by a later `with_decision` or
    /// `feed`.
    pub fn scan_head(&mut self, head: &request::Parts) {
        if self.wanted.is_empty() {
            return;
        }
        self.search(head.uri.to_string().as_bytes());
        for (name, value) in &head.headers {
            self.search(name.as_ref());
            self.search(value.as_bytes());
        }
    }

    /// Adds the placeholders of masked files that were found in a request's headers.
    pub fn add_unbound(&mut self, uses: Vec<UnboundUse>) {
        self.unbound.extend(uses);
    }

    /// Sets whether the traffic was allowed. Leaks are reported from now on, including those
    /// already found.
    pub fn with_decision(mut self, decision: Decision) -> Self {
        self.decision = Some(decision);
        self.report();
        self
    }

    /// Scans the next chunk of a stream, and records any leak in the audit log if the decision is
    /// known.
    pub fn feed(&mut self, chunk: &[u8]) {
        if self.wanted.is_empty() {
            return;
        }
        let overlap = self.canaries.matcher.max_pattern_len();
        let mut boundary = std::mem::take(&mut self.tail);
        boundary.extend(chunk.iter().take(overlap));
        self.search(&boundary);
        self.search(chunk);

        let recent = if chunk.len() < overlap {
            &boundary
        } else {
            chunk
        };
        self.tail = recent
            .get(recent.len().saturating_sub(overlap)..)
            .unwrap_or_default()
            .to_vec();
        self.report();
    }

    /// Moves the canaries that occur in `bytes` from `wanted` to `seen`.
    fn search(&mut self, bytes: &[u8]) {
        for found in self.canaries.matcher.find_iter(bytes) {
            if let Some(&owner) = self.canaries.owners.get(found.pattern().as_usize())
                && self.wanted.remove(&owner)
            {
                self.seen.push(owner);
            }
        }
    }

    /// Writes an audit record for each canary in `seen`, if the decision is known.
    fn report(&mut self) {
        let Some(decision) = self.decision else {
            return;
        };
        for UnboundUse { key, hint } in self.unbound.drain(..) {
            self.log.record(Record {
                kind: Kind::Leak,
                decision,
                reason: Some(format!("the placeholder of the masked {key}")),
                hint,
                secrets: vec![key],
                ..self.attempt.clone()
            });
        }
        for canary in self
            .seen
            .drain(..)
            .filter_map(|index| self.canaries.all.get(index))
        {
            self.log.record(Record {
                kind: Kind::Leak,
                decision,
                reason: Some(canary.description.clone()),
                secrets: vec![canary.name.clone()],
                ..self.attempt.clone()
            });
        }
    }
}
