//! Takes the secrets out of settings and text on their way to a guest.
//!
//! In settings the places for secrets are known, and whatever stands there goes. In a command line or
//! a skill a secret can only be recognised: by its value, its label or its shape.

use std::collections::BTreeSet;
use std::ops::Range;
use std::sync::LazyLock;

use regex::{Captures, Regex};
use serde_json::Value;

use super::settings::Table;

/// What stands in the place of a secret within a text.
pub(super) const REMOVED: &str = "REMOVED_BY_BELLJAR";
/// A shorter value would match ordinary text.
const MIN_KNOWN_BYTES: usize = 8;

/// The tables whose every value is taken for a secret, in lower case and without `_`.
const BLOCKS: [&str; 5] = [
    "env",
    "environment",
    "headers",
    "httpheaders",
    "queryparams",
];
/// How the name of a secret ends.
const LABELS: &str = "token|secret|password|passwd|passphrase|pass|pwd|key|credentials?|auth\
    |authorization|cookie|bearer|pat";

fn regex(pattern: &str) -> Regex {
    Regex::new(pattern).expect("the patterns are fixed, and tested")
}

static LABELLED: LazyLock<Regex> = LazyLock::new(|| {
    regex(&format!(
        r#"([?&A-Za-z0-9_-]*(?i-u:{LABELS}))\\?["']?([ \t]*[:=][ \t]*|[ \t]+)(\\?["'])?(?:(?i-u:bearer|basic|token) +)?([^ \t\r\n"'`&;,<>\\]+)"#
    ))
});
static PASSWORD: LazyLock<Regex> = LazyLock::new(|| {
    regex(
        r#"://[^/ \t\r\n:@]*:([^/ \t\r\n]+)@|curl(?: [^\r\n|;]*?)?(?: -u ?| --user[ =])["']?[^ \t\r\n:]+:([^ \t\r\n"']+)"#,
    )
});
static SHAPED: LazyLock<Regex> = LazyLock::new(|| {
    regex(
        r"-----BEGIN [A-Z ]*PRIVATE KEY[A-Z ]*-----[A-Za-z0-9+/=:, \t\r\n\\-]{32,}-----|(?-u:\b)(?:sk-|[rs]k_live_|gh[opsru]_|github_pat_|glpat-|xox[a-z]-|npm_|hf_|pypi-|AIza|ya29\.|A[KS]IA|eyJ|hooks\.slack\.com/services/)[A-Za-z0-9_./-]{16,}",
    )
});
static RANDOM: LazyLock<Regex> = LazyLock::new(|| {
    regex(
        r"(@|#|sha256:|/nix/store/)?([0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}|[A-Za-z0-9]{20,})",
    )
});
static REFERENCE: LazyLock<Regex> = LazyLock::new(|| {
    regex(r"^(?:(?:Bearer|Basic|token) )?\$(?:[A-Z_][A-Z0-9_]*|\{[A-Za-z_][A-Za-z0-9_]*\})$")
});

/// What a text is, and so how much doubt it gets the benefit of.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Text {
    /// A string in the settings, such as a hook's command or a server's URL.
    Setting,
    /// Instructions or a script, where most of what follows `token =` is prose or code.
    Prose,
}

/// It has no `Debug`, since it holds the values that it looks for.
#[derive(Default)]
pub(super) struct Redactor {
    known: BTreeSet<String>,
}

impl Redactor {
    /// Takes `value` for a secret wherever it appears.
    pub fn learn(&mut self, value: &str) {
        let value = value.trim().trim_start_matches("Bearer ");
        let is_path = value.starts_with('/') && std::path::Path::new(value).exists();
        // A plain word, such as `postgres`, would be taken out of every sentence.
        let is_word = value.len() < 16 && value.bytes().all(|byte| byte.is_ascii_alphabetic());
        if value.len() >= MIN_KNOWN_BYTES && !is_path && !is_word && !REFERENCE.is_match(value) {
            self.known.insert(value.into());
        }
    }

    /// Likewise, if its name says that it is one.
    pub fn learn_named(&mut self, name: &str, value: &str) {
        if is_secret_name(name) {
            self.learn(value);
        }
    }

    /// Removes the entries that hold secrets or fetch them, and adds their names to `removed`.
    pub fn strip(&mut self, table: &mut Table, removed: &mut Vec<String>) {
        table.retain(|key, value| {
            let plain = key.to_ascii_lowercase().replace('_', "");
            let keep = match value {
                Value::Object(block) if BLOCKS.contains(&plain.as_str()) => {
                    self.strip_block(block, removed);
                    true
                }
                Value::Array(_) | Value::String(_) if BLOCKS.contains(&plain.as_str()) => false,
                // These hold the names of variables.
                _ if matches!(plain.as_str(), "envkey" | "envhttpheaders") => true,
                Value::Object(_) if plain == "credentials" => false,
                Value::Array(_) | Value::String(_) if plain.ends_with("helper") => false,
                Value::String(text) if is_secret_name(key) => {
                    self.learn(text);
                    REFERENCE.is_match(text)
                }
                _ => {
                    self.strip_within(value, removed);
                    true
                }
            };
            if !keep {
                removed.push(key.clone());
            }
            keep
        });
    }

    /// Spares what only names a variable, since that is how a bound secret is used, and switches.
    fn strip_block(&mut self, block: &mut Table, removed: &mut Vec<String>) {
        block.retain(|name, value| {
            let text = value.as_str().map_or_else(|| value.to_string(), Into::into);
            let is_switch = matches!(text.as_str(), "" | "true" | "false")
                || (text.len() <= 7 && text.bytes().all(|byte| byte.is_ascii_digit()));
            let keep = REFERENCE.is_match(&text) || (is_switch && !is_secret_name(name));
            if !keep {
                self.learn_named(name, &text);
                if RANDOM
                    .find(&text)
                    .is_some_and(|run| is_random(run.as_str()))
                {
                    self.learn(&text);
                }
                removed.push(name.clone());
            }
            keep
        });
    }

    fn strip_within(&mut self, value: &mut Value, removed: &mut Vec<String>) {
        match value {
            Value::Object(table) => self.strip(table, removed),
            Value::Array(items) => {
                let mut flag = None;
                for item in items {
                    let word = item.as_str().unwrap_or_default().to_owned();
                    let is_value = item.is_string() && !word.starts_with('-');
                    match flag
                        .take()
                        .filter(|_| is_value && !REFERENCE.is_match(&word))
                    {
                        Some(flag) => {
                            self.learn(&word);
                            removed.push(flag);
                            *item = REMOVED.into();
                        }
                        None => self.strip_within(item, removed),
                    }
                    flag = Some(word).filter(|it| is_secret_flag(it));
                }
            }
            _ => {}
        }
    }

    /// Replaces each secret in `text`, and says whether there was one.
    pub fn scrub(&self, text: &mut String, kind: Text) -> bool {
        let mut found: Vec<Range<usize>> = Vec::new();
        for value in &self.known {
            found.extend(
                text.match_indices(value)
                    .map(|(at, _)| at..at + value.len()),
            );
        }
        let shaped = SHAPED
            .find_iter(text)
            .filter(|it| it.as_str().starts_with("-----") || digits(it.as_str()) > 0);
        found.extend(shaped.map(|it| it.range()));
        found.extend(PASSWORD.captures_iter(text).filter_map(|it| password(&it)));
        let labelled = LABELLED.captures_iter(text);
        found.extend(labelled.filter_map(|it| labelled_value(&it, kind)));
        if kind == Text::Setting {
            // What follows `@` and the like pins a version.
            let runs = RANDOM.captures_iter(text).filter(|it| it.get(1).is_none());
            let runs = runs.filter_map(|it| it.get(2));
            found.extend(
                runs.filter(|it| is_random(it.as_str()))
                    .map(|it| it.range()),
            );
        }
        found.retain(|range| text[range.clone()] != *REMOVED);
        found.sort_by_key(|range| range.start);
        let (mut clean, mut done) = (String::new(), 0);
        for range in &found {
            if range.start >= done {
                clean.extend([&text[done..range.start], REMOVED]);
            }
            done = done.max(range.end);
        }
        *text = clean + &text[done..];
        !found.is_empty()
    }
}

fn password(found: &Captures) -> Option<Range<usize>> {
    let password = found.get(1).or(found.get(2))?;
    (!password.as_str().starts_with(['$', '<', '{'])).then(|| password.range())
}

fn labelled_value(found: &Captures, kind: Text) -> Option<Range<usize>> {
    let (label, separator, value) = (&found[1], &found[2], found.get(4)?);
    let is_bearer = label.eq_ignore_ascii_case("bearer");
    let is_labelled = match separator.trim() {
        "" => is_bearer || is_secret_flag(label),
        _ => is_secret_name(label) || label.ends_with("?key") || label.ends_with("&key"),
    };
    let text = value.as_str();
    let is_literal =
        !text.starts_with(['$', '{', '-', '/', '~', '*']) && !text.contains(['(', '[']);
    let is_unlike_code = || {
        let is_set_off = found.get(3).is_some() || !separator.contains(" =");
        is_set_off && text.len() >= 12 && is_random(text)
    };
    (is_labelled && is_literal && (kind == Text::Setting || is_unlike_code()))
        .then(|| value.range())
}

fn digits(text: &str) -> usize {
    text.bytes().filter(u8::is_ascii_digit).count()
}

fn is_random(text: &str) -> bool {
    digits(text) >= 2 && text.contains(|c: char| c.is_ascii_alphabetic())
}

fn is_secret_flag(word: &str) -> bool {
    word.starts_with('-')
        && !word.starts_with("--no-")
        && !word.contains(['=', ' '])
        && (is_secret_name(word) || word == "--key")
}

/// Whether the last word of `name` is one of the labels. `key` alone means too many things.
fn is_secret_name(name: &str) -> bool {
    static LABEL: LazyLock<Regex> = LazyLock::new(|| regex(&format!("^(?:{LABELS})$")));
    let name = name.trim_start_matches(|c: char| !c.is_ascii_alphanumeric());
    let pairs = name.as_bytes().windows(2).enumerate();
    let mut breaks = pairs.filter(|(_, pair)| {
        pair[0].is_ascii_punctuation()
            || (pair[0].is_ascii_lowercase() && pair[1].is_ascii_uppercase())
    });
    let start = breaks.next_back().map_or(0, |(at, _)| at + 1);
    let last = name[start..].to_ascii_lowercase();
    let is_run_on = ["token", "secret", "password", "apikey"].map(|it| last.ends_with(it));
    is_run_on.contains(&true)
        || (LABEL.is_match(&last) && (start > 0 || !matches!(&*last, "key" | "pwd")))
}

#[cfg(test)]
#[path = "redact_test.rs"]
mod tests;
