//! Merges a guest's edit of a masked text into the host's real text.
//!
//! The merge works on masked texts, and puts the real values back last. A value goes back only
//! where the result would be masked again. Otherwise a guest could move a placeholder into a
//! comment, and read the real value there once the edit is applied.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::time::{Duration, Instant};

use aho_corasick::{AhoCorasick, MatchKind};
use similar::{Algorithm, DiffTag};

use crate::find::{Found, find};
use crate::{Masked, Span, formats, slice};

/// After this long, the search for the shortest diff returns a longer one.
const DIFF_TIMEOUT: Duration = Duration::from_secs(1);

/// The result of a merge.
pub enum Merge {
    /// The guest's edit keeps every real value, and conflicts with no edit of the host's.
    Clean(MergedText),
    /// The text is the guest's version, for a user who insists on it.
    NeedsForce(Obstacle, MergedText),
    /// The guest's version has this key's placeholder where the real value would not be masked.
    Refused(String),
}

/// Why an edit is not merged unless the user insists.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Obstacle {
    /// The edit removes, replaces or moves the real value of this key.
    DropsValue(String),
    /// The host has changed this key too.
    SameKey(String),
    /// The host has changed the same lines.
    SameLines,
}

/// A merged text in its two forms. It has no `Debug`.
pub struct MergedText {
    /// The text to write to the host's file.
    pub real: Vec<u8>,
    /// The same text with placeholders, to show to anyone.
    pub shown: Vec<u8>,
}

/// A text with real values put back, and the host's secrets that it lacks.
struct Restored<'a> {
    text: MergedText,
    missing: Vec<&'a Found>,
}

impl Masked {
    /// Merges the guest's edit into this text, the host's. `base` is the masked text that the guest
    /// started from. `is_placeholder` recognises the placeholders of any of the project's files.
    pub fn merge(
        &self,
        base: &[u8],
        guest: &[u8],
        is_placeholder: impl Fn(&[u8]) -> bool,
    ) -> Merge {
        let (obstacle, edited) = match self.merge_masked(base, guest) {
            Ok(merged) => {
                let restored = self.restore(&merged, true);
                match restored.missing.first() {
                    None => return Merge::Clean(restored.text),
                    Some(secret) => (Obstacle::DropsValue(secret.key.clone()), merged),
                }
            }
            Err(obstacle) => (obstacle, guest.to_vec()),
        };

        let edited = self.with_own_placeholders(edited, is_placeholder);
        let restored = self.restore(&edited, false);
        let remaining = self.occurrences(&restored.text.real);
        let remaining: HashSet<_> = remaining.iter().map(|it| slice(&edited, it)).collect();
        let mut missing = restored.missing.iter();
        match missing.find(|secret| remaining.contains(slice(&self.text, &secret.span))) {
            Some(secret) => Merge::Refused(secret.key.clone()),
            None => Merge::NeedsForce(obstacle, restored.text),
        }
    }

    /// Merges the changes that the host and the guest have made to `base`, all in masked texts.
    fn merge_masked(&self, base: &[u8], guest: &[u8]) -> Result<Vec<u8>, Obstacle> {
        if base == self.text || guest == self.text {
            return Ok(guest.to_vec());
        }
        let values = |text| self.values_by_key(text).ok_or(Obstacle::SameLines);
        let before = values(base)?;
        let on_host = values(&self.text)?;
        let edited = values(guest)?;
        let mut expected = on_host.clone();
        for key in before.keys().chain(edited.keys()) {
            let [old, hosts, new] = [&before, &on_host, &edited].map(|values| values.get(key));
            if new == old {
                continue;
            }
            if hosts != old && hosts != new {
                return Err(Obstacle::SameKey(key.clone()));
            }
            match new {
                Some(new) => expected.insert(key.clone(), new.clone()),
                None => expected.remove(key),
            };
        }
        let merged = merge_lines(base, &self.text, guest).ok_or(Obstacle::SameLines)?;
        if self.values_by_key(&merged) != Some(expected) {
            return Err(Obstacle::SameLines);
        }
        Ok(merged)
    }

    fn values_by_key<'a>(&self, text: &'a [u8]) -> Option<BTreeMap<String, Vec<&'a [u8]>>> {
        let mut values: BTreeMap<_, Vec<_>> = BTreeMap::new();
        let entries = formats::parse(self.format, text).ok()?;
        for entry in entries.into_iter().filter(|entry| entry.is_active) {
            let value = slice(text, &entry.value);
            values.entry(entry.key).or_default().push(value);
        }
        Some(values)
    }

    /// Returns the places in `text` that have one of this file's placeholders.
    fn occurrences(&self, text: &[u8]) -> Vec<Span> {
        let mut builder = AhoCorasick::builder();
        let builder = builder.match_kind(MatchKind::LeftmostLongest);
        // Without a matcher no value is put back, which counts as dropping them all.
        let matcher = builder.build(self.placeholders()).ok();
        let found = matcher.iter().flat_map(|matcher| matcher.find_iter(text));
        found.map(|found| found.range()).collect()
    }

    /// Puts the real values into `shown`, wherever the result would mask them. If `same_key` is
    /// true, a value goes back only under its own key and, in a URL, for its own host.
    fn restore(&self, shown: &[u8], same_key: bool) -> Restored<'_> {
        let real_of = |secret: &Found| slice(&self.real, &secret.span);
        let by_placeholder: HashMap<_, _> = self.placeholders().zip(&self.secrets).collect();
        let place = |secret: &Found, value| {
            let key = same_key.then(|| (secret.key.clone(), secret.host.clone()));
            (key, value)
        };
        let own_places: HashSet<_> = self
            .secrets
            .iter()
            .map(|it| place(it, real_of(it)))
            .collect();

        // Taking one value out again can change how the text around it is parsed, so the second
        // round checks the rest. If that has to take out more, none goes back.
        let mut spans = self.occurrences(shown);
        for _ in 0..2 {
            let mut real = shown.to_vec();
            let mut values = HashMap::new();
            for span in &spans {
                let secret = by_placeholder.get(slice(shown, span));
                let value = secret.map_or(&[][..], |secret| real_of(secret));
                real.splice(span.clone(), value.iter().copied());
                values.insert(span.clone(), value);
            }
            let found = find(self.format, &real, &|_, _| false).unwrap_or_default();
            let mut kept = HashSet::new();
            let mut masked = Vec::new();
            for secret in &found {
                let place = values.get(&secret.span).map(|&value| place(secret, value));
                if let Some(place) = place.filter(|place| own_places.contains(place)) {
                    kept.insert(place);
                    masked.push(secret.span.clone());
                }
            }
            if masked == spans {
                // A value is not lost while any of its places has it.
                let kept: HashSet<_> = kept.into_iter().map(|(_, value)| value).collect();
                let is_missing = |secret: &&Found| !kept.contains(real_of(secret));
                let shown = shown.to_vec();
                let mut missing: Vec<_> = self.secrets.iter().filter(is_missing).collect();
                missing.extend(self.replaced_by_placeholder(&real, &found));
                return Restored {
                    text: MergedText { real, shown },
                    missing,
                };
            }
            spans = masked;
        }
        Restored {
            text: MergedText {
                real: shown.to_vec(),
                shown: shown.to_vec(),
            },
            missing: self.secrets.iter().collect(),
        }
    }

    /// Returns the secrets whose key is still in `merged`, but with one of this file's placeholders
    /// for its value. `found` are the secrets of `merged`.
    fn replaced_by_placeholder(&self, merged: &[u8], found: &[Found]) -> Vec<&Found> {
        let placeholders: HashSet<_> = self.placeholders().collect();
        let is_placeholder = |it: &&Found| placeholders.contains(slice(merged, &it.span));
        let keys: HashSet<_> = found
            .iter()
            .filter(is_placeholder)
            .map(|it| &it.key)
            .collect();
        self.secrets
            .iter()
            .filter(|it| keys.contains(&it.key))
            .collect()
    }

    /// Where `text` gives a masked key an outdated placeholder or another file's, puts in the key's
    /// own. The key then keeps its real value.
    fn with_own_placeholders(
        &self,
        text: Vec<u8>,
        is_placeholder: impl Fn(&[u8]) -> bool,
    ) -> Vec<u8> {
        let own: HashSet<_> = self.placeholders().collect();
        let secrets = self.secrets.iter().zip(self.placeholders());
        let by_key: HashMap<_, _> = secrets
            .map(|(it, fake)| ((&it.key, it.is_active), fake))
            .collect();
        let mut result = Vec::new();
        let mut copied = 0;
        for secret in find(self.format, &text, &|_, _| false).unwrap_or_default() {
            let value = slice(&text, &secret.span);
            if let Some(placeholder) = by_key.get(&(&secret.key, secret.is_active))
                && !own.contains(value)
                && is_placeholder(value)
            {
                result.extend(slice(&text, &(copied..secret.span.start)));
                result.extend(*placeholder);
                copied = secret.span.end;
            }
        }
        result.extend(slice(&text, &(copied..text.len())));
        result
    }
}

/// One side's changes to the lines of the base.
#[derive(Default)]
struct LineEdits<'a> {
    removed: HashSet<usize>,
    /// The lines that are inserted before each line of the base.
    inserted: HashMap<usize, Vec<&'a [u8]>>,
}

/// Merges three versions line by line. Lines that both sides add at one place are all kept, with
/// the host's first. Returns `None` if both sides replace one line, with different lines.
fn merge_lines(base: &[u8], host: &[u8], guest: &[u8]) -> Option<Vec<u8>> {
    let [base, host, guest] = [base, host, guest].map(|text| {
        let needs_newline = text.last().is_some_and(|&byte| byte != b'\n');
        [text, if needs_newline { b"\n" } else { b"" }].concat()
    });
    let [base, host, guest] = [&base, &host, &guest]
        .map(|text| Vec::from_iter(text.split_inclusive(|&byte| byte == b'\n')));
    let [host, guest] = [&host, &guest].map(|side| {
        let deadline = Some(Instant::now() + DIFF_TIMEOUT);
        let mut edits = LineEdits::default();
        for op in similar::capture_diff_slices_deadline(Algorithm::Myers, &base, side, deadline) {
            let (tag, old, new) = op.as_tag_tuple();
            if tag != DiffTag::Equal {
                // Pair the old lines with the new ones, so that neighbours do not conflict.
                for (index, line) in side.iter().take(new.end).skip(new.start).enumerate() {
                    let before = (old.start + index).min(old.end);
                    edits.inserted.entry(before).or_default().push(*line);
                }
                edits.removed.extend(old);
            }
        }
        edits
    });

    let mut merged = Vec::new();
    for index in 0..=base.len() {
        let [hosts, guests] = [&host, &guest].map(|side| side.inserted.get(&index));
        let [host_removed, guest_removed] = [&host, &guest].map(|it| it.removed.contains(&index));
        if host_removed && guest_removed && hosts != guests {
            return None;
        }
        // What replaces a line comes after what the other side inserts before that line.
        let mut sides = [hosts, guests.filter(|_| guests != hosts)];
        if host_removed {
            sides.reverse();
        }
        merged.extend(sides.into_iter().flatten().flatten().copied());
        if !host_removed && !guest_removed {
            merged.extend(base.get(index));
        }
    }
    Some(merged.concat())
}
