//! Finds the positions of the secrets in a text.

use std::collections::{HashMap, HashSet};

use aho_corasick::{AhoCorasick, MatchKind};
use belljar_policy::paths::Format;

use crate::classify::{self, NameKind};
use crate::formats::{self, Entry, Unparsable};
use crate::scan::{self, Url, within};
use crate::{Span, pattern, slice, trim};

const MAX_SECRETS: usize = 10_000;
/// A shorter value can be guessed in no time, and its placeholder would match other text.
const MIN_SECRET_BYTES: usize = 4;
/// The limit on a value that is also searched for in the rest of its file.
const MAX_REPEATED_BYTES: usize = 512;

/// How a secret is written in its file.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Encoding {
    Plain,
    Backslashes,
    Percent,
    /// The lines of a private key.
    Block,
}

/// A secret in a text.
#[derive(Clone, Debug)]
pub(crate) struct Found {
    pub span: Span,
    /// The key that has the secret in its value. Without one, a name for the place.
    pub key: String,
    /// For a URL's secret, the host that would be sent it.
    pub host: String,
    pub encoding: Encoding,
    /// False if the secret is in a comment.
    pub is_active: bool,
}

/// Returns the secrets in `text`, in order and without overlaps. Leaves out a secret if `is_known`
/// is true for its key and value.
pub(crate) fn find(
    format: Format,
    text: &[u8],
    is_known: &dyn Fn(&str, &[u8]) -> bool,
) -> Result<Vec<Found>, Unparsable> {
    let entries = formats::parse(format, text)?;
    let mut finder = Finder {
        format,
        text,
        entries: &entries,
        found: Vec::new(),
        referenced: Vec::new(),
        local_passwords: HashSet::new(),
    };
    if format != Format::GitLog {
        for key in scan::private_keys(text).take(MAX_SECRETS + 1) {
            finder.add(key, "", Encoding::Block);
        }
    }
    if !matches!(format, Format::Pem | Format::Key) {
        for url in scan::urls(text) {
            finder.search_url(&url);
        }
    }
    finder.search_entries();
    finder.follow_references();

    let mut found = finder.take_sorted()?;
    found.retain(|secret| !is_known(&secret.key, slice(text, &secret.span)));
    finder.found = found;
    // A guest can add to a log, and would see whether its text is a repeat.
    if format != Format::GitLog {
        finder.add_repeats()?;
    }
    finder.take_sorted()
}

struct Finder<'a> {
    format: Format,
    text: &'a [u8],
    entries: &'a [Entry],
    found: Vec<Found>,
    /// The variables that secrets are made from, as `B` is in `PASSWORD=${B}`.
    referenced: Vec<&'a [u8]>,
    /// The passwords in URLs of the host's own loopback.
    local_passwords: HashSet<&'a [u8]>,
}

impl<'a> Finder<'a> {
    /// Whether the file is git's own, which is full of hashes and branch names that look random.
    fn is_git(&self) -> bool {
        matches!(self.format, Format::GitConfig | Format::GitLog)
    }

    fn entry_at(&self, offset: usize) -> Option<&'a Entry> {
        let before = self.entries.partition_point(|it| it.value.start <= offset);
        let entry = self.entries.get(before.checked_sub(1)?)?;
        (offset < entry.value.end).then_some(entry)
    }

    /// Adds the secret at `span`. `host` is that of its URL, or empty.
    fn add(&mut self, span: Span, host: &str, encoding: Encoding) {
        if span.len() < MIN_SECRET_BYTES || self.found.len() > 4 * MAX_SECRETS {
            return;
        }
        let entry = self.entry_at(span.start);
        // Git moves a URL when it renames a remote, so the host alone names its secret.
        let is_named_by_host = self.is_git() && !host.is_empty();
        let key = match entry.filter(|it| !it.key.is_empty() && !is_named_by_host) {
            Some(entry) => entry.key.clone(),
            None if !host.is_empty() => format!("{host}.token"),
            None if encoding == Encoding::Block => "private_key".into(),
            None => "token".into(),
        };
        let has_escapes = encoding == Encoding::Plain && entry.is_some_and(|it| it.has_escapes);
        self.found.push(Found {
            span,
            key,
            host: host.into(),
            encoding: if has_escapes {
                Encoding::Backslashes
            } else {
                encoding
            },
            is_active: entry.is_none_or(|it| it.is_active || it.key.is_empty()),
        });
    }

    /// Adds the value at `span`, apart from the references to variables and commands in it.
    fn add_literal_parts(&mut self, span: Span, host: &str, encoding: Encoding) {
        // MCP clients and template engines look these up, in files of any format.
        let lookup = pattern!(
            r"^(?:\$\{\w+(?::-)?\}|\$[A-Z]+_[A-Z_]+|\$?\{(?:env|file|input):[^{}]*\}|\{\{[^{}]*\}\}|<%=[^%]*%>)$"
        );
        let expands = matches!(
            self.format,
            Format::Dotenv | Format::Script | Format::Settings | Format::GitConfig
        );
        let reference = pattern!(
            r"^\$([A-Z_][A-Z0-9_]*)$|\$\{([A-Za-z_]\w*)(?::?[-=]([^}$]*)|:?\?[^}$]*)?\}|^\$\(.*\)$"
        );
        let value = slice(self.text, &span);
        if lookup.is_match(value) && !(expands && reference.is_match(value)) {
            return;
        }
        let mut start = span.start;
        let references = reference.captures_iter(value);
        for found in references.filter(|_| expands) {
            let whole = within(&span, found.get_match().range());
            self.add(start..whole.start, host, encoding);
            if let Some(default) = found.get(3) {
                self.add(within(&span, default.range()), host, encoding);
            }
            let name = found.get(1).or(found.get(2));
            self.referenced.extend(name.map(|name| name.as_bytes()));
            start = whole.end;
        }
        self.add(start..span.end, host, encoding);
    }

    fn search_url(&mut self, url: &Url) {
        let text = self.text;
        let host = slice(text, &url.host);
        if classify::is_loopback(host) && !self.is_git() {
            let passwords = url.credentials.iter().map(|span| slice(text, span));
            self.local_passwords.extend(passwords);
            return;
        }
        let host = String::from_utf8_lossy(host.get(..255).unwrap_or(host));
        let mut spans = url.credentials.clone();
        if slice(text, &url.rest).contains(&b'=') {
            spans.extend(scan::secret_pairs(text, &url.rest));
        }
        let entry = self.entry_at(url.whole.start);
        if !self.is_git() && entry.is_some_and(|it| !it.key.is_empty()) {
            spans.extend(scan::random_segments(text, url));
        }
        for span in spans {
            self.add_literal_parts(span, &host, Encoding::Percent);
        }
    }

    fn search_entries(&mut self) {
        let mut by_key: HashMap<String, Vec<&Entry>> = HashMap::new();
        for entry in self.entries.iter().filter(|entry| entry.is_active) {
            let same_key = by_key.entry(entry.key.to_ascii_uppercase()).or_default();
            same_key.push(entry);
        }
        for entry in self.entries {
            if !self.is_local_password(entry, &by_key) {
                self.search_value(entry, classify::name_kind(entry.name.as_bytes()));
            }
        }
        if !self.is_git() && !matches!(self.format, Format::Pem | Format::Key) {
            for token in scan::known_tokens(self.text) {
                self.add(token, "", Encoding::Plain);
            }
        }
    }

    /// Returns whether `entry` is the password of a server on the host's own loopback: `DB_PASSWORD`
    /// beside `DB_HOST=localhost`, or beside a URL of the loopback that has the same password.
    fn is_local_password(&self, entry: &Entry, by_key: &HashMap<String, Vec<&Entry>>) -> bool {
        let key = entry.key.to_ascii_uppercase();
        let mut endings = ["PASSWORD", "PASSWD", "PASS", "PWD"].into_iter();
        let prefix = endings.find_map(|ending| key.strip_suffix(ending));
        let Some(prefix) = prefix.filter(|prefix| entry.is_active && !prefix.is_empty()) else {
            return false;
        };
        let is_database = pattern!(r"DB|DATABASE|POSTGRES|^PG|MYSQL|MARIA|MONGO|REDIS|RABBIT");
        match by_key.get(&format!("{prefix}HOST")).map(Vec::as_slice) {
            Some([host]) => {
                classify::is_loopback(slice(self.text, &host.value))
                    && by_key.get(&key).is_some_and(|all| all.len() == 1)
            }
            Some(_) => false,
            None => {
                is_database.is_match(prefix.as_bytes())
                    && self
                        .local_passwords
                        .contains(slice(self.text, &entry.value))
            }
        }
    }

    /// Adds the secrets in the value of `entry`, whose key's name is of this `kind`.
    fn search_value(&mut self, entry: &Entry, kind: NameKind) {
        let text = self.text;
        let span = trim(text, entry.value.clone());
        let value = slice(text, &span);
        let name = entry.name.as_bytes();
        if pattern!(r"^[\w+:]+://[^\s;]*$").is_match(value) {
            return;
        }

        let is_named_secret = kind == NameKind::Secret
            && !classify::is_setting(name, value)
            && !pattern!(r"-{4,5} ?BEGIN ").is_match(value)
            && (!self.is_git() || is_git_secret(name));
        let is_guessed = !self.is_git() && kind != NameKind::Public;
        if is_named_secret || (is_guessed && classify::looks_like_password(value)) {
            return self.add_literal_parts(without_label(text, span), "", Encoding::Plain);
        }

        let mut parts = scan::secret_pairs(text, &span);
        let has_certificate = pattern!(r"-{4,5} ?BEGIN ").is_match(value);
        if is_guessed && !has_certificate {
            parts.extend(scan::random_runs(text, &span));
        }
        // Go's drivers take `user:password@tcp(host)/database`.
        let login = pattern!(r"^[\w.-]+:([^/\s]\S*)@(?:tcp\()?([\w.-]+)").captures(value);
        if let Some((password, host)) = login.and_then(|it| it.get(1).zip(it.get(2)))
            && !classify::is_loopback(host.as_bytes())
            && host.as_bytes() != b"sha256"
        {
            parts.push(within(&span, password.range()));
        }
        for part in parts {
            self.add_literal_parts(part, "", Encoding::Plain);
        }
    }

    /// Adds the values of the variables that secrets are made from.
    fn follow_references(&mut self) {
        let mut unvisited: HashMap<&[u8], Vec<&Entry>> = HashMap::new();
        for entry in self.entries.iter().filter(|_| !self.referenced.is_empty()) {
            unvisited
                .entry(entry.key.as_bytes())
                .or_default()
                .push(entry);
        }
        while let Some(name) = self.referenced.pop() {
            if classify::name_kind(name) != NameKind::Public {
                for entry in unvisited.remove(name).unwrap_or_default() {
                    self.search_value(entry, NameKind::Secret);
                }
            }
        }
    }

    /// Adds each other place where a secret's value occurs. A value that could be an ordinary word
    /// is left out, since masking that word would give the value away.
    fn add_repeats(&mut self) -> Result<(), Unparsable> {
        let text = self.text;
        let is_distinctive = |value: &&[u8]| {
            (12..=MAX_REPEATED_BYTES).contains(&value.len())
                && (value.iter().any(u8::is_ascii_digit) || classify::looks_random(value))
        };
        let values = self.found.iter().map(|secret| slice(text, &secret.span));
        let values: HashSet<_> = values.filter(is_distinctive).collect();
        if values.is_empty() {
            return Ok(());
        }
        let mut builder = AhoCorasick::builder();
        let matcher = builder.match_kind(MatchKind::LeftmostLongest).build(values);
        for repeat in matcher.map_err(|_| Unparsable::TooLarge)?.find_iter(text) {
            self.add(repeat.range(), "", Encoding::Plain);
        }
        Ok(())
    }

    /// Takes the secrets found so far, with those that overlap joined. Of two at one place, the
    /// first to be found gives the key and the encoding.
    fn take_sorted(&mut self) -> Result<Vec<Found>, Unparsable> {
        let mut found = std::mem::take(&mut self.found);
        if found.len() > 4 * MAX_SECRETS {
            return Err(Unparsable::TooLarge);
        }
        // A build in the guest would otherwise publish the placeholder.
        found.retain(|secret| {
            let entry = self.entry_at(secret.span.start);
            !entry.is_some_and(|it| it.is_active && classify::is_published(it.name.as_bytes()))
        });
        found.sort_by_key(|secret| secret.span.start);
        found.dedup_by(|next, kept| {
            let overlaps = next.span.start < kept.span.end;
            if overlaps {
                kept.span.end = kept.span.end.max(next.span.end);
            }
            overlaps
        });
        if found.len() > MAX_SECRETS {
            return Err(Unparsable::TooLarge);
        }
        Ok(found)
    }
}

/// Returns whether a setting of git's that is named like a secret is one, as `signingKey` is not.
fn is_git_secret(name: &[u8]) -> bool {
    pattern!(r"(?i)extraheader|pass(?:word)?$|token$|secret$|api.?key$").is_match(name)
}

/// Returns `span` without the parts of a value that a program needs in order to decode the rest,
/// such as `Bearer ` or `base64:`, and Base64's padding.
fn without_label(text: &[u8], span: Span) -> Span {
    let label = pattern!(r"(?i)^(?:(?:[\w-]+: +)?(?:basic|bearer|token) +|[\w-]+: +|base64:|0x)");
    let value = slice(text, &span);
    let start = label.find(value).map_or(0, |label| label.end());
    let padding = value.iter().rev().take_while(|&&byte| byte == b'=').count();
    within(&span, start..(value.len() - padding.min(2)).max(start))
}
