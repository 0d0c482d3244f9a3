//! Swaps real values out of what a server sends back.
//!
//! A stand-in is always as long as what it replaces, so the lengths that HTTP, gRPC and WebSocket
//! state stay true, and nothing has to be buffered to correct them.

mod body;
mod grpc;
mod stream;
mod websocket;

use std::collections::VecDeque;
use std::sync::{Arc, Mutex};

use aho_corasick::{AhoCorasick, AhoCorasickKind, MatchKind};

use super::spelling::spellings;
use crate::lock;
pub(super) use body::{prepare_request, scrub_response};
pub(crate) use websocket::WebSocketScrubber;

/// How many of one secret's earlier values are still swapped out.
const MAX_VALUES: usize = 64;
/// The same for whole `Basic` credentials. Older ones are still caught by their value's spellings.
const MAX_CREDENTIALS: usize = 16;
/// Past this, a full automaton would take megabytes.
const MAX_DFA_BYTES: usize = 4096;

/// Every real value that the proxy has handled, with its stand-in.
#[derive(Default)]
pub(crate) struct Redactions(Mutex<State>);

#[derive(Default)]
struct State {
    values: VecDeque<Swap>,
    credentials: VecDeque<Swap>,
    needles: Arc<Needles>,
}

struct Swap {
    secret: String,
    real: String,
    stand_in: String,
}

impl Redactions {
    /// Must come before `real` is sent anywhere.
    pub(super) fn add(&self, secret: &str, real: &str, placeholder: &str) {
        let mut state = lock(&self.0);
        if remember(&mut state.values, MAX_VALUES, secret, real, placeholder) {
            state.rebuild();
        }
    }

    /// Has the Base64 that was sent come back as just what the guest had sent in its place.
    pub(super) fn add_basic(&self, sent: &str, original: &str) {
        let mut state = lock(&self.0);
        if remember(&mut state.credentials, MAX_CREDENTIALS, "", sent, original) {
            state.rebuild();
        }
    }

    fn needles(&self) -> Arc<Needles> {
        Arc::clone(&lock(&self.0).needles)
    }

    /// Swaps the values out of something complete.
    pub fn apply(&self, bytes: &[u8]) -> Vec<u8> {
        let mut bytes = bytes.to_vec();
        self.needles().swap(&mut bytes, true);
        bytes
    }

    pub fn apply_to_text(&self, text: &str) -> String {
        String::from_utf8_lossy(&self.apply(text.as_bytes())).into_owned()
    }
}

/// Makes the swap the newest of its secret's, and returns whether it is new.
fn remember(
    swaps: &mut VecDeque<Swap>,
    limit: usize,
    secret: &str,
    real: &str,
    placeholder: &str,
) -> bool {
    let known = swaps
        .iter()
        .position(|swap| swap.real == real)
        .and_then(|at| swaps.remove(at));
    let is_new = known.is_none();
    swaps.push_front(known.unwrap_or_else(|| Swap {
        secret: secret.to_owned(),
        real: real.to_owned(),
        stand_in: placeholder.chars().cycle().take(real.len()).collect(),
    }));
    let mut kept = 0;
    swaps.retain(|swap| {
        kept += usize::from(swap.secret == secret);
        swap.secret != secret || kept <= limit
    });
    is_new
}

impl State {
    fn rebuild(&mut self) {
        let values = self.values.iter().flat_map(|swap| {
            spellings(&swap.real)
                .into_iter()
                .zip(spellings(&swap.stand_in))
        });
        let credentials = self
            .credentials
            .iter()
            .map(|swap| (swap.real.clone().into(), swap.stand_in.clone().into()));
        self.needles = Arc::new(Needles::new(values.chain(credentials)));
    }
}

struct Needles {
    /// What to find, in lower case and in order, with what to put in its place.
    swaps: Vec<(Vec<u8>, Vec<u8>)>,
    longest: usize,
    matcher: Option<AhoCorasick>,
}

impl Default for Needles {
    fn default() -> Self {
        Self::new(std::iter::empty())
    }
}

impl Needles {
    fn new(swaps: impl Iterator<Item = (Vec<u8>, Vec<u8>)>) -> Self {
        let fit = |(real, stand_in): (Vec<u8>, Vec<u8>)| {
            let stand_in = stand_in.into_iter().cycle().take(real.len()).collect();
            (real.to_ascii_lowercase(), stand_in)
        };
        let mut swaps: Vec<(Vec<u8>, Vec<u8>)> = swaps.map(fit).collect();
        swaps.sort_by(|a, b| a.0.cmp(&b.0));
        swaps.dedup_by(|a, b| a.0 == b.0);
        let lengths = || swaps.iter().map(|(real, _)| real.len());
        let small = lengths().sum::<usize>() <= MAX_DFA_BYTES;
        let matcher = AhoCorasick::builder()
            .ascii_case_insensitive(true)
            .match_kind(MatchKind::LeftmostLongest)
            .kind(Some(if small {
                AhoCorasickKind::DFA
            } else {
                AhoCorasickKind::ContiguousNFA
            }))
            .build(swaps.iter().map(|(real, _)| real));
        Self {
            longest: lengths().max().unwrap_or(0),
            matcher: matcher.ok(),
            swaps,
        }
    }

    /// Swaps in place, and returns how much of `bytes` is settled. Unless `complete`, that leaves
    /// out a tail which more bytes could turn into a value.
    fn swap(&self, bytes: &mut [u8], complete: bool) -> usize {
        let Some(matcher) = &self.matcher else {
            // It takes gigabytes of secrets to get here. With no way to look, nothing may pass.
            bytes.fill(b'*');
            return bytes.len();
        };
        let mut settled = if complete {
            bytes.len()
        } else {
            self.open_tail(bytes, 0)
        };
        let mut from = 0;
        while let Some(found) = matcher.find(aho_corasick::Input::new(&*bytes).range(from..))
            && found.start() < settled
            && let Some((_, stand_in)) = self.swaps.get(found.pattern().as_usize())
            && let Some(place) = bytes.get_mut(found.range())
        {
            place.copy_from_slice(stand_in);
            from = found.end();
            if from > settled {
                settled = self.open_tail(bytes, from);
            }
        }
        settled
    }

    /// The first offset, from `from` on, after which `bytes` are the start of a longer needle.
    fn open_tail(&self, bytes: &[u8], from: usize) -> usize {
        let first = from.max(bytes.len().saturating_sub(self.longest));
        let tail = bytes.get(first..).unwrap_or_default().to_ascii_lowercase();
        let opens = |start: &[u8]| {
            let after = self
                .swaps
                .partition_point(|(real, _)| real.as_slice() <= start);
            self.swaps
                .get(after)
                .is_some_and(|(real, _)| real.starts_with(start))
        };
        let offset = (0..tail.len()).find(|&offset| tail.get(offset..).is_some_and(opens));
        offset.map_or(bytes.len(), |offset| first + offset)
    }
}

#[cfg(test)]
#[path = "scrub_test.rs"]
mod tests;
