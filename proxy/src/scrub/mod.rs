//! Swaps real values out of what a server sends back.
//!
//! A stand-in is always as long as what it replaces, so the lengths that HTTP, gRPC and WebSocket
//! state stay true, and nothing has to be buffered to correct them.

#![cfg_attr(
    not(test),
    deny(
        clippy::unwrap_used,
        clippy::expect_used,
        clippy::indexing_slicing,
        clippy::panic
    )
)]

mod body;
mod encodings;
#[cfg(feature = "fuzz")]
pub(crate) mod fuzz;
mod grpc;
mod stream;
mod websocket;

use std::collections::VecDeque;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use aho_corasick::{AhoCorasick, AhoCorasickKind, Input, Match, MatchKind};

use crate::lock;
pub(crate) use body::{prepare_request, scrub_response};
pub(crate) use encodings::spellings;
pub(crate) use websocket::WebSocketScrubber;

/// How many values of one secret are swapped out. The guest can hasten rotation, so one is only
/// forgotten when it has long been out of use. Until then no new one is taken on.
const MAX_VALUES: usize = 512;
const OUT_OF_USE: Duration = Duration::from_hours(6);
/// How many whole `Basic` credentials are kept. Older ones are caught by their value's spellings.
const MAX_CREDENTIALS: usize = 16;
/// Past this, a full automaton would take megabytes.
const MAX_DFA_BYTES: usize = 4096;
/// This many random bytes are all a token's once in 170 tries.
const PROBE_BYTES: usize = 4;

/// Every real value that the proxy has handled, with its stand-in.
#[derive(Default)]
pub(crate) struct Redactions(Mutex<State>);

#[derive(Default)]
struct State {
    values: Vec<Swap>,
    credentials: VecDeque<Swap>,
    needles: Arc<Needles>,
}

struct Swap {
    secret: String,
    real: String,
    stand_in: String,
    used: Instant,
}

impl Swap {
    fn new(secret: &str, real: &str, placeholder: &str) -> Self {
        let stand_in = placeholder.chars().cycle().take(real.len()).collect();
        Self {
            secret: secret.to_owned(),
            real: real.to_owned(),
            stand_in,
            used: Instant::now(),
        }
    }
}

impl Redactions {
    /// Must come before `real` is sent anywhere. If this returns false, it must not be sent.
    #[must_use]
    pub fn add(&self, secret: &str, real: &str, placeholder: &str) -> bool {
        let mut state = lock(&self.0);
        if let Some(known) = state.values.iter_mut().find(|swap| swap.real == real) {
            known.used = Instant::now();
            return true;
        }
        let is_full = |state: &State| {
            state
                .values
                .iter()
                .filter(|swap| swap.secret == secret)
                .count()
                >= MAX_VALUES
        };
        if is_full(&state) {
            state
                .values
                .retain(|swap| swap.secret != secret || swap.used.elapsed() < OUT_OF_USE);
        }
        if is_full(&state) {
            return false;
        }
        state.values.push(Swap::new(secret, real, placeholder));
        state.rebuild();
        true
    }

    /// Has the Base64 that was sent come back as just what the guest had sent in its place.
    pub fn add_basic(&self, sent: &str, original: &str) {
        let mut state = lock(&self.0);
        if state.credentials.iter().all(|swap| swap.real != sent) {
            state.credentials.push_front(Swap::new("", sent, original));
            state.credentials.truncate(MAX_CREDENTIALS);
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
    /// What to find, in lower case, with what to put in its place.
    swaps: Vec<(Vec<u8>, Vec<u8>)>,
    shortest: usize,
    longest: usize,
    only_token_bytes: bool,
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
            shortest: lengths().min().unwrap_or(0),
            longest: lengths().max().unwrap_or(0),
            only_token_bytes: swaps.iter().all(|(real, _)| real.iter().all(is_token_byte)),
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
        while let Some(found) = self.find(matcher, bytes, from)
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

    /// The first value from `from` on. The matcher takes a step for every byte, so where all values are
    /// tokens it gets only the words that may be long enough. Which those are depends on no value.
    fn find(&self, matcher: &AhoCorasick, bytes: &[u8], mut from: usize) -> Option<Match> {
        if !self.only_token_bytes || self.shortest < 2 * PROBE_BYTES {
            return matcher.find(Input::new(bytes).range(from..));
        }
        // A value that starts before the next probe's stretch covers all of this probe.
        let stride = self.shortest - PROBE_BYTES + 1;
        loop {
            let end = from + self.shortest;
            let probe = bytes.get(end - PROBE_BYTES..end)?;
            if !probe
                .iter()
                .fold(true, |all, byte| all & is_token_byte(byte))
            {
                from += stride;
                continue;
            }
            let rest = bytes.get(end..)?.iter();
            let end = end + rest.take_while(|byte| is_token_byte(byte)).count();
            if let Some(found) = matcher.find(Input::new(bytes).range(from..end)) {
                return Some(found);
            }
            from = end;
        }
    }

    /// Where the last word of `bytes` starts, from `from` on, as far as a needle could span it.
    ///
    /// This must not depend on what the values are. If only a true start of one were held back, a
    /// guest that has a server send its guesses could read a value off the way that they arrive.
    fn open_tail(&self, bytes: &[u8], from: usize) -> usize {
        let first = from.max(bytes.len().saturating_sub(self.longest));
        let ends_word = |byte: &u8| {
            if self.only_token_bytes {
                !is_token_byte(byte)
            } else {
                byte.is_ascii_control()
            }
        };
        let tail = bytes.get(first..).unwrap_or_default();
        first + tail.iter().rposition(ends_word).map_or(0, |at| at + 1)
    }
}

/// What tokens and their encodings are made of. A password may hold anything but a control.
fn is_token_byte(byte: &u8) -> bool {
    // A table, since this is asked of bulk data and must not branch.
    static IS_TOKEN: [bool; 256] = {
        let (mut table, mut byte) = ([false; 256], 0_u8);
        while byte < 128 {
            let is_mark = matches!(
                byte,
                b'-' | b'_' | b'.' | b'+' | b'/' | b'=' | b'~' | b'%' | b':' | b'\\'
            );
            #[expect(clippy::indexing_slicing, reason = "this runs at compile time")]
            let entry = &mut table[byte as usize];
            *entry = is_mark || byte.is_ascii_alphanumeric();
            byte += 1;
        }
        table
    };
    IS_TOKEN.get(usize::from(*byte)) == Some(&true)
}

#[cfg(test)]
#[path = "scrub_test.rs"]
mod tests;
