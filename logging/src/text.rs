//! Turns events and untrusted text into single lines that are safe to print.

use std::ffi::OsStr;
use std::fmt::{self, Write};

use tracing::Event;
use tracing::field::{Field, Visit};

/// The maximum length of an event's message and fields, after escaping.
pub(crate) const MAX_TEXT_BYTES: usize = 2048;
/// Ends a text that was cut at [`MAX_TEXT_BYTES`].
const CUT_MARK: &str = "[...]";

/// Returns `text` with every character escaped that a terminal would act on rather than show.
pub fn printable(text: impl AsRef<OsStr>) -> String {
    let mut escaped = String::new();
    for character in text.as_ref().to_string_lossy().chars() {
        push_escaped(&mut escaped, character);
    }
    escaped
}

/// Appends `character`, escaped if it is not printable. Quotes and backslashes stay as they are, so
/// that escaping a text twice changes nothing.
fn push_escaped(text: &mut String, character: char) {
    match character {
        '"' | '\'' | '\\' => text.push(character),
        _ => text.extend(character.escape_debug()),
    }
}

/// Returns whether `target` is a module of belljar.
///
/// Events of other crates are never recorded, because HTTP and TLS libraries log headers.
pub(crate) fn is_belljar_target(target: &str) -> bool {
    target.starts_with("belljar")
}

/// Returns the message and the fields of `event`, escaped and cut to [`MAX_TEXT_BYTES`].
pub(crate) fn event_text(event: &Event<'_>) -> String {
    let mut text = BoundedText::default();
    event.record(&mut text);
    text.into_string()
}

/// A string that escapes what is written to it, and drops whatever exceeds [`MAX_TEXT_BYTES`].
#[derive(Default)]
pub(crate) struct BoundedText {
    text: String,
    is_cut: bool,
}

impl BoundedText {
    pub(crate) fn append(&mut self, text: fmt::Arguments<'_>) {
        // An error means that the text is full, or that a value could not format itself. The part
        // that was written is still worth logging.
        _ = self.write_fmt(text);
    }

    /// Returns the text, followed by [`CUT_MARK`] if some was dropped.
    pub(crate) fn into_string(mut self) -> String {
        if self.is_cut {
            self.text.push_str(CUT_MARK);
        }
        self.text
    }
}

impl Write for BoundedText {
    fn write_str(&mut self, text: &str) -> fmt::Result {
        for character in text.chars() {
            if self.text.len() >= MAX_TEXT_BYTES {
                self.is_cut = true;
                return Err(fmt::Error);
            }
            push_escaped(&mut self.text, character);
        }
        Ok(())
    }
}

impl Visit for BoundedText {
    fn record_debug(&mut self, field: &Field, value: &dyn fmt::Debug) {
        if !self.text.is_empty() {
            self.append(format_args!(" "));
        }
        if field.name() != "message" {
            self.append(format_args!("{}=", field.name()));
        }
        self.append(format_args!("{value:?}"));
    }

    fn record_error(&mut self, field: &Field, error: &(dyn std::error::Error + 'static)) {
        self.record_debug(field, &format_args!("{error}"));
        let mut next = error.source();
        while let Some(cause) = next {
            self.append(format_args!(": {cause}"));
            next = cause.source();
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Escape sequences and direction marks become visible, and ordinary text is kept.
    #[test]
    fn escapes_control_characters() {
        assert_eq!(
            printable("a\x1b]52;c\x07\u{9b}\u{202e}\n"),
            r"a\u{1b}]52;c\u{7}\u{9b}\u{202e}\n"
        );
        assert_eq!(printable(r#"it's "grüße" 日本"#), r#"it's "grüße" 日本"#);
    }

    /// A child's line is escaped by the child, by the forwarder and by the log.
    #[test]
    fn escaping_twice_changes_nothing() {
        let once = printable("a\x1b\n\\\u{202e}");
        assert_eq!(printable(&once), once);
    }

    #[test]
    fn limit_applies_after_escaping() {
        let mut text = BoundedText::default();
        text.append(format_args!("{}", "\x1b".repeat(MAX_TEXT_BYTES)));
        let text = text.into_string();
        assert!(text.len() < MAX_TEXT_BYTES + 16);
        assert!(text.ends_with(r"\u{1b}[...]"));
    }
}
