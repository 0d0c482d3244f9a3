//! Raises the alarm when a placeholder or a decoy is on its way to where it does not belong.
//!
//! Neither is worth anything, so the traffic itself is left to the rules: an agent that has once
//! printed its environment carries every placeholder in each later request to its model.

use std::collections::BTreeSet;
use std::sync::Arc;

use aho_corasick::{AhoCorasick, BuildError};
use belljar_policy::HostPattern;
use hyper::http::request;

use crate::audit::{Decision, Kind, Log, Record};
use crate::scrub::spellings;
use crate::target::Target;

/// A long marker is known by this much of its end, which is the random part of any placeholder.
const MARKER_BYTES: usize = 40;

/// Something in the guest that should stay there, or go only to `hosts`.
pub(super) struct Canary {
    /// The secret's name, or the decoy's path.
    pub name: String,
    pub description: String,
    pub markers: Vec<String>,
    pub hosts: Vec<HostPattern>,
}

pub(super) struct Canaries {
    all: Vec<Canary>,
    matcher: AhoCorasick,
    /// For each of the matcher's patterns, its place in `all`.
    owners: Vec<usize>,
}

impl Canaries {
    pub fn new(all: Vec<Canary>) -> Result<Self, BuildError> {
        let mut patterns = BTreeSet::new();
        for (owner, canary) in all.iter().enumerate() {
            for marker in &canary.markers {
                let end = marker
                    .get(marker.len().saturating_sub(MARKER_BYTES)..)
                    .unwrap_or(marker);
                patterns.extend(spellings(end).into_iter().map(|pattern| (owner, pattern)));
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

/// Looks through one request, or one direction of a connection. Each canary is reported once.
pub(crate) struct Watch {
    canaries: Arc<Canaries>,
    log: Arc<Log>,
    attempt: Record,
    /// The canaries that do not belong at this target, and have not been seen yet.
    wanted: BTreeSet<usize>,
    /// Seen, and waiting for the decision that their record is to carry.
    seen: Vec<usize>,
    decision: Option<Decision>,
    tail: Vec<u8>,
}

impl Watch {
    pub(super) fn new(
        canaries: Arc<Canaries>,
        log: Arc<Log>,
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
        let mut watch = Self {
            canaries,
            log,
            attempt,
            wanted,
            seen: Vec::new(),
            decision: None,
            tail: Vec::new(),
        };
        watch.search(target.host.as_str().as_bytes());
        watch
    }

    pub fn head(&mut self, head: &request::Parts) {
        if self.wanted.is_empty() {
            return;
        }
        self.search(head.uri.to_string().as_bytes());
        for (name, value) in &head.headers {
            self.search(name.as_ref());
            self.search(value.as_bytes());
        }
    }

    /// Says what became of the traffic. Alarms are raised from here on.
    pub fn decided(mut self, decision: Decision) -> Self {
        self.decision = Some(decision);
        self.report();
        self
    }

    /// Looks through the next piece of a stream.
    pub fn feed(&mut self, piece: &[u8]) {
        if self.wanted.is_empty() {
            return;
        }
        let overlap = self.canaries.matcher.max_pattern_len();
        let mut seam = std::mem::take(&mut self.tail);
        seam.extend(piece.iter().take(overlap));
        self.search(&seam);
        self.search(piece);
        let recent = if piece.len() < overlap { &seam } else { piece };
        self.tail = recent
            .get(recent.len().saturating_sub(overlap)..)
            .unwrap_or_default()
            .to_vec();
        self.report();
    }

    fn search(&mut self, bytes: &[u8]) {
        let found = self.canaries.matcher.find_iter(bytes);
        let owners = found.filter_map(|found| self.canaries.owners.get(found.pattern().as_usize()));
        self.seen
            .extend(owners.filter(|owner| self.wanted.remove(owner)));
    }

    fn report(&mut self) {
        let Some(decision) = self.decision else {
            return;
        };
        for canary in self
            .seen
            .drain(..)
            .filter_map(|index| self.canaries.all.get(index))
        {
            self.log.note(Record {
                kind: Kind::Leak,
                decision,
                reason: Some(canary.description.clone()),
                secrets: vec![canary.name.clone()],
                ..self.attempt.clone()
            });
        }
    }
}
