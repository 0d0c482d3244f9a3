//! Removes secrets from the settings and text that are copied to a guest.
//!
//! In settings, certain keys are known to hold secrets, and their values are removed. In a command
//! line or in instructions, a secret has to be recognised by its value, its label or its format.

use std::collections::BTreeSet;
use std::ops::Range;
use std::sync::LazyLock;

use regex::{Captures, Regex};
use serde_json::Value;

use super::settings::Table;

/// The text that replaces a secret.
pub(super) const REMOVED: &str = "REMOVED_BY_BELLJAR";
/// The shortest value that is searched for. A shorter one would match ordinary text.
const MIN_KNOWN_BYTES: usize = 8;

/// The keys of tables in which every value counts as a secret, in lower case and without `_`.
const SECRET_TABLES: [&str; 5] = [
    "env",
    "environment",
    "headers",
    "httpheaders",
    "queryparams",
];
/// The words that end the name of a secret, as regex alternatives.
const SECRET_SUFFIXES: &str = "token|secret|password|passwd|passphrase|pass|pwd|key|credentials?|auth\
    |authorization|cookie|bearer|pat";

fn regex(pattern: &str) -> Regex {
    Regex::new(pattern).expect("the patterns are fixed, and tested")
}

/// Matches `token=VALUE` and the like. The groups are the label, the separator, a quote and the
/// value.
static LABELLED_VALUE: LazyLock<Regex> = LazyLock::new(|| {
    regex(&format!(
        r#"([?&A-Za-z0-9_-]*(?i-u:{SECRET_SUFFIXES}))\\?["']?([ \t]*[:=][ \t]*|[ \t]+)(\\?["'])?(?:(?i-u:bearer|basic|token) +)?([^ \t\r\n"'`&;,<>\\]+)"#
    ))
});
/// Matches a password in a URL (group 1) or in curl's `--user` (group 2).
static PASSWORD: LazyLock<Regex> = LazyLock::new(|| {
    regex(
        r#"://[^/ \t\r\n:@]*:([^/ \t\r\n]+)@|curl(?: [^\r\n|;]*?)?(?: -u ?| --user[ =])["']?[^ \t\r\n:]+:([^ \t\r\n"']+)"#,
    )
});
/// Matches a PEM private key, or a token with a well-known prefix.
static KNOWN_FORMAT: LazyLock<Regex> = LazyLock::new(|| {
    regex(
        r"-----BEGIN [A-Z ]*PRIVATE KEY[A-Z ]*-----[A-Za-z0-9+/=:, \t\r\n\\-]{32,}-----|(?-u:\b)(?:sk-|[rs]k_live_|gh[opsru]_|github_pat_|glpat-|xox[a-z]-|npm_|hf_|pypi-|AIza|ya29\.|A[KS]IA|eyJ|hooks\.slack\.com/services/)[A-Za-z0-9_./-]{16,}",
    )
});
/// Matches a UUID or a long alphanumeric run (group 2), after any prefix that marks a digest (group
/// 1).
static RANDOM_RUN: LazyLock<Regex> = LazyLock::new(|| {
    regex(
        r"(@|#|sha256:|/nix/store/)?([0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}|[A-Za-z0-9]{20,})",
    )
});
/// Matches a value that only refers to a variable, such as `Bearer ${TOKEN}`.
static VARIABLE_REFERENCE: LazyLock<Regex> = LazyLock::new(|| {
    regex(r"^(?:(?:Bearer|Basic|token) )?\$(?:[A-Z_][A-Z0-9_]*|\{[A-Za-z_][A-Za-z0-9_]*\})$")
});

/// The kind of a text, which decides how readily a match counts as a secret.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum TextKind {
    /// A string in the settings, such as a hook's command or a server's URL.
    Setting,
    /// Instructions or a script, where most of what follows `token =` is prose or code.
    Prose,
}

/// Finds and removes secrets. It has no `Debug`, since it holds the values that it looks for.
#[derive(Default)]
pub(crate) struct Redactor {
    known: BTreeSet<String>,
}

impl Redactor {
    /// Adds `value` to the secrets that [`scrub`](Self::scrub) looks for, unless it would match
    /// ordinary text.
    pub fn add_secret(&mut self, value: &str) {
        let value = value.trim().trim_start_matches("Bearer ");
        let is_path = value.starts_with('/') && std::path::Path::new(value).exists();
        // A plain word, such as `postgres`, would be removed from every sentence.
        let is_word = value.len() < 16 && value.bytes().all(|byte| byte.is_ascii_alphabetic());
        if value.len() >= MIN_KNOWN_BYTES
            && !is_path
            && !is_word
            && !VARIABLE_REFERENCE.is_match(value)
        {
            self.known.insert(value.into());
        }
    }

    /// Adds `value` to the secrets if `name` looks like the name of one.
    pub fn add_if_secret_name(&mut self, name: &str, value: &str) {
        if is_secret_name(name) {
            self.add_secret(value);
        }
    }

    /// Removes the entries that hold secrets or fetch them, and adds their names to `removed`.
    /// The values under a secret's name or flag, and the secret-looking values in a table such as
    /// `env`, are remembered, so that [`scrub`](Self::scrub) removes them from other text too.
    pub(super) fn strip(&mut self, table: &mut Table, removed: &mut Vec<String>) {
        table.retain(|key, value| {
            let normalized = key.to_ascii_lowercase().replace('_', "");
            let keep = match value {
                Value::Object(block) if SECRET_TABLES.contains(&normalized.as_str()) => {
                    self.strip_secret_table(block, removed);
                    true
                }
                Value::Array(_) | Value::String(_)
                    if SECRET_TABLES.contains(&normalized.as_str()) =>
                {
                    false
                }
                // These hold the names of variables.
                _ if matches!(normalized.as_str(), "envkey" | "envhttpheaders") => true,
                Value::Object(_) if normalized == "credentials" => false,
                Value::Array(_) | Value::String(_) if normalized.ends_with("helper") => false,
                Value::String(text) if is_secret_name(key) => {
                    self.add_secret(text);
                    VARIABLE_REFERENCE.is_match(text)
                }
                Value::Array(items)
                    if is_secret_name(key) && items.iter().all(Value::is_string) =>
                {
                    let mut texts = items.iter().filter_map(Value::as_str);
                    for text in texts.clone() {
                        self.add_secret(text);
                    }
                    texts.all(|text| VARIABLE_REFERENCE.is_match(text))
                }
                // A number under a name such as `cost_per_token` is about a model's tokens.
                Value::Number(number) if is_secret_name(key) && !normalized.ends_with("token") => {
                    self.add_secret(&number.to_string());
                    false
                }
                _ => {
                    self.strip_value(value, removed);
                    true
                }
            };
            if !keep {
                removed.push(key.clone());
            }
            keep
        });
    }

    /// Empties a table such as `env`. Keeps references to variables, which is how a setting uses a
    /// secret's placeholder. Also keeps empty values, booleans and numbers of up to 7 digits, unless
    /// the name is a secret's.
    fn strip_secret_table(&mut self, block: &mut Table, removed: &mut Vec<String>) {
        block.retain(|name, value| {
            let text = value.as_str().map_or_else(|| value.to_string(), Into::into);
            let is_switch = matches!(text.as_str(), "" | "true" | "false")
                || (text.len() <= 7 && text.bytes().all(|byte| byte.is_ascii_digit()));
            let keep = VARIABLE_REFERENCE.is_match(&text) || (is_switch && !is_secret_name(name));
            if !keep {
                self.add_if_secret_name(name, &text);
                if RANDOM_RUN
                    .find(&text)
                    .is_some_and(|run| is_random(run.as_str()))
                {
                    self.add_secret(&text);
                }
                removed.push(name.clone());
            }
            keep
        });
    }

    /// Strips nested tables, and replaces the argument after a flag such as `--token` in a list.
    /// Such an argument is remembered as a secret, and its flag is added to `removed`.
    fn strip_value(&mut self, value: &mut Value, removed: &mut Vec<String>) {
        match value {
            Value::Object(table) => self.strip(table, removed),
            Value::Array(items) => {
                let mut previous_flag = None;
                for item in items {
                    let word = item.as_str().unwrap_or_default().to_owned();
                    let is_literal = item.is_string()
                        && !word.starts_with('-')
                        && !VARIABLE_REFERENCE.is_match(&word);
                    if let Some(flag) = previous_flag.take()
                        && is_literal
                    {
                        self.add_secret(&word);
                        removed.push(flag);
                        *item = REMOVED.into();
                    } else {
                        self.strip_value(item, removed);
                    }
                    if is_secret_flag(&word) {
                        previous_flag = Some(word);
                    }
                }
            }
            _ => {}
        }
    }

    /// Replaces each secret in `text` with [`REMOVED`], and returns whether there was one. A secret
    /// is a remembered value, a token of a known format, a password in a URL or a curl command, or
    /// a value after a label such as `token=`. In a setting, any long random-looking word counts
    /// too. In prose, a labelled value counts only if it is long and random-looking.
    pub fn scrub(&self, text: &mut String, kind: TextKind) -> bool {
        let mut found: Vec<Range<usize>> = Vec::new();
        for value in &self.known {
            found.extend(
                text.match_indices(value)
                    .map(|(at, _)| at..at + value.len()),
            );
        }
        let formatted = KNOWN_FORMAT
            .find_iter(text)
            .filter(|it| it.as_str().starts_with("-----") || count_digits(it.as_str()) > 0);
        found.extend(formatted.map(|it| it.range()));
        found.extend(
            PASSWORD
                .captures_iter(text)
                .filter_map(|it| password_range(&it)),
        );
        found.extend(labelled_values(text, kind));
        if kind == TextKind::Setting {
            // A run after `@`, `sha256:` and the like is a digest that pins a version.
            let runs = RANDOM_RUN
                .captures_iter(text)
                .filter(|it| it.get(1).is_none());
            let runs = runs.filter_map(|it| it.get(2));
            found.extend(
                runs.filter(|it| is_random(it.as_str()))
                    .map(|it| it.range()),
            );
        }

        found.retain(|range| text[range.clone()] != *REMOVED);
        found.sort_by_key(|range| range.start);
        let mut clean = String::new();
        let mut done = 0;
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

/// Returns the range of the password in a match of [`PASSWORD`], unless it is a variable or a
/// template.
fn password_range(found: &Captures) -> Option<Range<usize>> {
    let password = found.get(1).or(found.get(2))?;
    (!password.as_str().starts_with(['$', '<', '{'])).then(|| password.range())
}

/// Returns the ranges of the values in `text` that follow a secret's label and look like secrets. A
/// quoted value runs to its closing quote, if that is on the same line.
fn labelled_values(text: &str, kind: TextKind) -> Vec<Range<usize>> {
    let mut values = Vec::new();
    let mut position = 0;
    while let Some(found) = LABELLED_VALUE.captures_at(text, position) {
        let Some(mut value) = labelled_value(&found, kind) else {
            // The rejected value may itself be a label, as in `auth --password VALUE`.
            position = found.get_match().start() + found[1].len();
            continue;
        };
        if let Some(quote) = found.get(3)
            && let Some(length) = text[value.end..].find(quote.as_str())
            && !text[value.end..][..length].contains('\n')
        {
            value.end += length;
        }
        position = value.end;
        values.push(value);
    }
    values
}

/// Returns the range of the value in a match of [`LABELLED_VALUE`], if it looks like a secret.
fn labelled_value(found: &Captures, kind: TextKind) -> Option<Range<usize>> {
    let label = &found[1];
    let separator = &found[2];
    let value = found.get(4)?;
    let is_bearer = label.eq_ignore_ascii_case("bearer");
    let is_labelled = match separator.trim() {
        "" => is_bearer || is_secret_flag(label),
        _ => is_secret_name(label) || label.ends_with("?key") || label.ends_with("&key"),
    };
    let text = value.as_str();
    let is_literal =
        !text.starts_with(['$', '{', '-', '/', '~', '*']) && !text.contains(['(', '[']);
    let is_unlike_code = || {
        let is_quoted_or_unspaced = found.get(3).is_some() || !separator.contains(" =");
        is_quoted_or_unspaced && text.len() >= 12 && is_random(text)
    };
    (is_labelled && is_literal && (kind == TextKind::Setting || is_unlike_code()))
        .then(|| value.range())
}

fn count_digits(text: &str) -> usize {
    text.bytes().filter(u8::is_ascii_digit).count()
}

/// Whether `text` has a letter and at least two digits, as a generated token usually does.
fn is_random(text: &str) -> bool {
    count_digits(text) >= 2 && text.contains(|c: char| c.is_ascii_alphabetic())
}

/// Whether `word` is a flag such as `--token`, whose value is the next argument.
fn is_secret_flag(word: &str) -> bool {
    word.starts_with('-')
        && !word.starts_with("--no-")
        && !word.contains(['=', ' '])
        && (is_secret_name(word) || word == "--key")
}

/// Whether the last word of `name`, in snake, kebab or camel case, is one of [`SECRET_SUFFIXES`] or
/// ends in `token`, `secret`, `password` or `apikey`. The names `key` and `pwd` alone do not count,
/// since they have other meanings.
fn is_secret_name(name: &str) -> bool {
    static LABEL: LazyLock<Regex> = LazyLock::new(|| regex(&format!("^(?:{SECRET_SUFFIXES})$")));
    let name = name.trim_start_matches(|c: char| !c.is_ascii_alphanumeric());
    let pairs = name.as_bytes().windows(2).enumerate();
    let mut breaks = pairs.filter(|(_, pair)| {
        pair[0].is_ascii_punctuation()
            || (pair[0].is_ascii_lowercase() && pair[1].is_ascii_uppercase())
    });
    let start = breaks.next_back().map_or(0, |(at, _)| at + 1);
    let last = name[start..].to_ascii_lowercase();
    let has_joined_suffix = ["token", "secret", "password", "apikey"].map(|it| last.ends_with(it));
    has_joined_suffix.contains(&true)
        || (LABEL.is_match(&last) && (start > 0 || !matches!(&*last, "key" | "pwd")))
}

#[cfg(test)]
#[path = "redact_test.rs"]
mod tests;
