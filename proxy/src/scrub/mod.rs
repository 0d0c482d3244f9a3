//! Scrubs responses: swaps secrets' real values out of what a server sends back.
//!
//! A server may echo a credential, in an error message for example, and the guest must not see it.
//! So [`Redactions`] remembers every real value that the proxy has handled, and searches for each
//! in its usual encodings (`encodings`). It replaces each with a substitute, made from the
//! placeholder (the fake value that the guest has for the secret). Three rules shape the code:
//!
//! - A substitute has the same length as the value that it replaces. So the lengths that HTTP, gRPC
//!   and WebSocket state stay correct, and nothing has to be buffered to fix them.
//! - A value can be split between two chunks, so the end of each chunk is held back until the next
//!   arrives (`stream`). How much is held back never depends on a value's content.
//! - A response that cannot be searched, such as one with an unknown compression, is not forwarded.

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
use tracing::warn;

use crate::lock;
pub(crate) use body::{prepare_request, scrub_response};
pub(crate) use encodings::encodings;
pub(crate) use websocket::WebSocketScrubber;

/// The limit on remembered values for one secret. The guest can make a secret rotate faster, and
/// must not get an old value forgotten that way. So a value is forgotten only after
/// [`MIN_UNUSED_TIME`], and until then new values are refused.
const MAX_VALUES: usize = 512;
const MIN_UNUSED_TIME: Duration = Duration::from_hours(6);
/// The limit on remembered `Basic` credentials. A forgotten one is still scrubbed, because the
/// Base64 encodings of the secret inside it still match.
const MAX_CREDENTIALS: usize = 16;
/// Up to this total pattern length the matcher is a DFA, its fastest form. Above it, a DFA would
/// take megabytes.
const MAX_DFA_BYTES: usize = 4096;
/// The size of a probe in [`Patterns::find`]. In random data, this many bytes are all token bytes
/// once in 170 tries.
const PROBE_BYTES: usize = 4;

/// Every real value that the proxy has handled, with its substitute.
#[derive(Default)]
pub(crate) struct Redactions(Mutex<State>);

#[derive(Default)]
struct State {
    values: Vec<Replacement>,
    credentials: VecDeque<Replacement>,
    patterns: Arc<Patterns>,
}

/// A real value, and the text of the same length that replaces it.
struct Replacement {
    /// The secret's name.
    secret: String,
    real: String,
    substitute: String,
    last_used: Instant,
}

impl Replacement {
    /// Makes the substitute by repeating or cutting `placeholder` to the length of `real`.
    fn new(secret: &str, real: &str, placeholder: &str) -> Self {
        let substitute = placeholder.chars().cycle().take(real.len()).collect();
        Self {
            secret: secret.to_owned(),
            real: real.to_owned(),
            substitute,
            last_used: Instant::now(),
        }
    }
}

impl Redactions {
    /// Registers `real`, a value of the secret called `secret`, to be replaced by `placeholder`.
    /// Call this before sending `real` anywhere. If the secret has too many values, this forgets
    /// those that are long unused. Returns false if there is still no room, and then `real` must
    /// not be sent.
    #[must_use]
    pub fn add(&self, secret: &str, real: &str, placeholder: &str) -> bool {
        let mut state = lock(&self.0);
        if let Some(known) = state.values.iter_mut().find(|swap| swap.real == real) {
            known.last_used = Instant::now();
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
                .retain(|swap| swap.secret != secret || swap.last_used.elapsed() < MIN_UNUSED_TIME);
        }
        if is_full(&state) {
            return false;
        }
        state
            .values
            .push(Replacement::new(secret, real, placeholder));
        state.rebuild();
        true
    }

    /// Registers the Base64 of the `Basic` credentials that were `sent` to a server, so that an
    /// echo of it becomes the guest's `original`. Only the newest [`MAX_CREDENTIALS`] are
    /// remembered.
    pub fn add_basic(&self, sent: &str, original: &str) {
        let mut state = lock(&self.0);
        if state.credentials.iter().all(|swap| swap.real != sent) {
            state
                .credentials
                .push_front(Replacement::new("", sent, original));
            state.credentials.truncate(MAX_CREDENTIALS);
            state.rebuild();
        }
    }

    /// Returns the current matcher, which does not see values that are added later.
    fn patterns(&self) -> Arc<Patterns> {
        Arc::clone(&lock(&self.0).patterns)
    }

    /// Returns `bytes` with the real values swapped out. `bytes` must be complete, and not a chunk
    /// of a stream.
    pub fn apply(&self, bytes: &[u8]) -> Vec<u8> {
        let mut bytes = bytes.to_vec();
        self.patterns().swap(&mut bytes, true);
        bytes
    }

    /// Returns `text` with the real values swapped out.
    pub fn apply_to_text(&self, text: &str) -> String {
        String::from_utf8_lossy(&self.apply(text.as_bytes())).into_owned()
    }
}

impl State {
    /// Rebuilds the matcher after a value was added.
    fn rebuild(&mut self) {
        let values = self.values.iter().flat_map(|swap| {
            encodings(&swap.real)
                .into_iter()
                .zip(encodings(&swap.substitute))
        });
        let credentials = self
            .credentials
            .iter()
            .map(|swap| (swap.real.clone().into(), swap.substitute.clone().into()));
        self.patterns = Arc::new(Patterns::new(values.chain(credentials)));
    }
}

/// A matcher for all values in all encodings.
struct Patterns {
    /// Each pattern in lower case, with its substitute.
    swaps: Vec<(Vec<u8>, Vec<u8>)>,
    shortest: usize,
    longest: usize,
    /// Whether every pattern consists of token bytes only.
    only_token_bytes: bool,
    /// `None` if the matcher could not be built.
    matcher: Option<AhoCorasick>,
}

impl Default for Patterns {
    fn default() -> Self {
        Self::new(std::iter::empty())
    }
}

impl Patterns {
    /// Builds the matcher from pairs of a real value and its substitute. Each substitute is
    /// repeated or cut to its value's length.
    fn new(swaps: impl Iterator<Item = (Vec<u8>, Vec<u8>)>) -> Self {
        let fit = |(real, substitute): (Vec<u8>, Vec<u8>)| {
            let substitute = substitute.into_iter().cycle().take(real.len()).collect();
            (real.to_ascii_lowercase(), substitute)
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
        if matcher.is_err() {
            warn!("cannot build the matcher for secrets, so responses will be blanked");
        }
        Self {
            shortest: lengths().min().unwrap_or(0),
            longest: lengths().max().unwrap_or(0),
            only_token_bytes: swaps.iter().all(|(real, _)| real.iter().all(is_token_byte)),
            matcher: matcher.ok(),
            swaps,
        }
    }

    /// Replaces the values in `bytes`, and returns how many leading bytes are safe to forward.
    /// Unless `complete` is set, that excludes a tail which more bytes could turn into a value. If
    /// the matcher could not be built, overwrites all of `bytes` with `*`.
    fn swap(&self, bytes: &mut [u8], complete: bool) -> usize {
        let Some(matcher) = &self.matcher else {
            // Building the matcher fails only with gigabytes of secrets. Without it, no byte may
            // pass.
            bytes.fill(b'*');
            return bytes.len();
        };

        let mut safe_len = if complete {
            bytes.len()
        } else {
            self.tail_start(bytes, 0)
        };
        let mut from = 0;
        while let Some(found) = self.find(matcher, bytes, from)
            && found.start() < safe_len
            && let Some((_, substitute)) = self.swaps.get(found.pattern().as_usize())
            && let Some(matched) = bytes.get_mut(found.range())
        {
            matched.copy_from_slice(substitute);
            from = found.end();
            if from > safe_len {
                safe_len = self.tail_start(bytes, from);
            }
        }
        safe_len
    }

    /// Returns the first match at or after `from`.
    ///
    /// The matcher takes a step for every byte. So if all values consist of token bytes (see
    /// [`is_token_byte`]), this probes a few bytes at intervals, and runs the matcher only on words
    /// (runs of token bytes) that may be long enough. The choice of words does not depend on the
    /// values' content.
    fn find(&self, matcher: &AhoCorasick, bytes: &[u8], mut from: usize) -> Option<Match> {
        if !self.only_token_bytes || self.shortest < 2 * PROBE_BYTES {
            return matcher.find(Input::new(bytes).range(from..));
        }
        // Any value that starts within the next `stride` bytes covers the whole probe.
        let stride = self.shortest - PROBE_BYTES + 1;
        loop {
            let end = from + self.shortest;
            let probe = bytes.get(end - PROBE_BYTES..end)?;
            // `fold` with `&` avoids a branch for each byte.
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

    /// Returns the offset of the tail to hold back: the last word of `bytes`, but not before `from`
    /// and no longer than the longest pattern.
    ///
    /// This must not depend on the values' content. If only a true prefix of a value were held
    /// back, a guest could have a server echo its guesses, and learn the value from how they
    /// arrive.
    fn tail_start(&self, bytes: &[u8], from: usize) -> usize {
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

/// Returns whether `byte` can occur in a token or its encodings. A password, by contrast, may hold
/// anything but a control character.
fn is_token_byte(byte: &u8) -> bool {
    // This is a table because it runs on bulk data, and must not branch.
    static IS_TOKEN: [bool; 256] = {
        let mut table = [false; 256];
        let mut byte = 0_u8;
        while byte < 128 {
            let is_punctuation = matches!(
                byte,
                b'-' | b'_' | b'.' | b'+' | b'/' | b'=' | b'~' | b'%' | b':' | b'\\'
            );
            #[expect(clippy::indexing_slicing, reason = "this runs at compile time")]
            let entry = &mut table[byte as usize];
            *entry = is_punctuation || byte.is_ascii_alphanumeric();
            byte += 1;
        }
        table
    };
    IS_TOKEN.get(usize::from(*byte)) == Some(&true)
}

#[cfg(test)]
#[path = "scrub_test.rs"]
mod tests;
