//! Recognises the placeholders that guests have been given, in any text.

use std::collections::HashSet;

use aho_corasick::AhoCorasick;
use belljar_policy::paths::Format;

use crate::{Masked, secret_values};

const MAX_MARKERS: usize = 100_000;
/// The end of a placeholder is its random part.
const MAX_MARKER_BYTES: usize = 32;
/// A shorter marker could occur by chance, so it counts only as a whole value.
const MIN_SEARCHED_BYTES: usize = 8;

/// A set of placeholders. It keeps a *marker* for each, which is the end of its longest word.
#[derive(Default)]
pub struct Placeholders {
    markers: HashSet<Vec<u8>>,
    /// Built on first use, after each change.
    matcher: Option<AhoCorasick>,
}

fn marker(placeholder: &[u8]) -> &[u8] {
    let words = placeholder.split(|byte| byte.is_ascii_whitespace() || *byte == b'\\');
    let word = words.max_by_key(|word| word.len()).unwrap_or_default();
    word.rchunks(MAX_MARKER_BYTES).next().unwrap_or_default()
}

impl Placeholders {
    /// Returns the set that has the lines which [`add`](Self::add) returned.
    pub fn from_lines(lines: &[u8]) -> Self {
        let markers = lines.split(|&byte| byte == b'\n');
        let markers = markers.filter(|it| !it.is_empty()).take(MAX_MARKERS);
        Self {
            markers: markers.map(Into::into).collect(),
            matcher: None,
        }
    }

    /// Adds the placeholders of `masked`. Returns a line for each new one, to be stored.
    pub fn add(&mut self, masked: &Masked) -> Vec<u8> {
        let mut lines = Vec::new();
        for marker in masked.placeholders().map(marker) {
            let has_room = self.markers.len() < MAX_MARKERS;
            if has_room && !marker.is_empty() && self.markers.insert(marker.into()) {
                lines.extend(marker);
                lines.push(b'\n');
                self.matcher = None;
            }
        }
        lines
    }

    /// Returns whether `value` is one of the placeholders.
    pub fn contains(&self, value: &[u8]) -> bool {
        self.markers.contains(marker(value))
    }

    /// Returns whether `text`, a file of this format, has any of the placeholders.
    pub fn is_any_in(&mut self, format: Format, text: &[u8]) -> bool {
        if self.markers.is_empty() {
            return false;
        }
        if self.matcher.is_none() {
            let long = self.markers.iter();
            self.matcher = AhoCorasick::new(long.filter(|it| it.len() >= MIN_SEARCHED_BYTES)).ok();
        }
        // A text that cannot be parsed has only been searched.
        let values = secret_values(format, text).unwrap_or_default();
        self.matcher.as_ref().is_none_or(|it| it.is_match(text))
            || values.iter().any(|(_, value)| self.contains(value))
    }
}
