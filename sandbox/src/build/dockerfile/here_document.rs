//! Here-documents: the lines from an instruction with `<<NAME` up to a line that is only `NAME`.

use super::words;

/// One here-document of a `RUN`, a `COPY` or an `ADD`.
#[derive(Clone, Debug, PartialEq)]
pub(in crate::build) struct HereDocument {
    /// The delimiter, without its quotes.
    pub name: String,
    /// Whether variables are replaced, which a quoted delimiter prevents.
    pub expands: bool,
    /// The lines as they were written, each with a line feed.
    pub(super) body: String,
    /// Whether it was opened with `<<-`.
    strips_tabs: bool,
}

impl HereDocument {
    /// Returns the empty here-document that `word` opens, if it has the form `[N]<<[-]NAME`.
    pub(super) fn opened_by(word: &str) -> Option<Self> {
        let rest = word
            .trim_start_matches(|it: char| it.is_ascii_digit())
            .strip_prefix("<<")?;
        let delimiter = rest.strip_prefix('-').unwrap_or(rest).trim_start();
        let name = delimiter.replace(['"', '\'', '\\'], "");
        if name.is_empty() || name.contains('<') {
            return None;
        }
        Some(Self {
            expands: !delimiter.contains(['"', '\'']),
            name,
            body: String::new(),
            strips_tabs: rest.starts_with('-'),
        })
    }

    /// Whether `line` ends this here-document.
    pub(super) fn is_ended_by(&self, line: &str) -> bool {
        self.stripped(line) == self.name
    }

    /// Returns the text, without the leading tabs that `<<-` removes.
    pub fn content(&self) -> String {
        let lines = self.body.split_inclusive('\n');
        lines.map(|line| self.stripped(line)).collect()
    }

    fn stripped<'a>(&self, line: &'a str) -> &'a str {
        if self.strips_tabs {
            line.trim_start_matches('\t')
        } else {
            line
        }
    }
}

/// Splits `text` into words, of which `<< NAME` is one.
pub(super) fn split(text: &str, escape: char) -> Vec<String> {
    let mut joined: Vec<String> = Vec::new();
    for word in words::split(text, escape) {
        let is_operator = |last: &&mut String| {
            let rest = last.trim_start_matches(|it: char| it.is_ascii_digit());
            matches!(rest, "<<" | "<<-")
        };
        match joined.last_mut().filter(is_operator) {
            Some(last) => *last = format!("{last} {word}"),
            None => joined.push(word),
        }
    }
    joined
}

/// Returns `text` followed by each of `documents`, as a shell reads them.
pub(super) fn append_to(text: &str, documents: &[HereDocument]) -> String {
    let mut whole = text.to_owned();
    for document in documents {
        whole.extend(["\n", &document.body, &document.name]);
    }
    whole
}
