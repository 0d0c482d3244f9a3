//! Turns byte offsets in a file into lines, columns and quoted excerpts.

use std::ops::Range;

use annotate_snippets::{AnnotationKind, Group, Level, Renderer, Snippet};

use crate::error::ErrorKind;
use crate::{Error, Location};

/// The maximum size of a policy file or an environment file.
pub const MAX_FILE_BYTES: usize = 4_000_000;

/// The name and text of a file, with an index of its lines.
#[derive(Debug, PartialEq, Eq)]
pub(crate) struct Source {
    pub name: String,
    pub text: String,
    line_starts: Vec<usize>,
}

impl Source {
    /// Indexes `text`, without its byte order mark. Fails if the text is over [`MAX_FILE_BYTES`].
    pub fn new(name: &str, text: &str) -> Result<Self, Error> {
        if text.len() > MAX_FILE_BYTES {
            let message = format!("{name} is over the limit of 4 MB");
            return Err(Error::new(ErrorKind::FileTooLarge, message));
        }
        let text = text.strip_prefix('\u{feff}').unwrap_or(text);
        let after_newlines = text.match_indices('\n').map(|(offset, _)| offset + 1);
        Ok(Self {
            name: name.to_owned(),
            text: text.to_owned(),
            line_starts: [0].into_iter().chain(after_newlines).collect(),
        })
    }

    /// Returns the number of the line that contains a byte offset, counted from 1.
    pub fn line(&self, offset: usize) -> usize {
        self.line_starts.partition_point(|&start| start <= offset)
    }

    /// Creates an error with a location but no quoted line, for a file that may contain secrets.
    pub fn error_without_excerpt(
        &self,
        kind: ErrorKind,
        offset: usize,
        message: impl Into<String>,
    ) -> Error {
        let offset = self.text.floor_char_boundary(offset);
        let line = self.line(offset);
        let line_start = self.line_starts[line - 1];
        let location = Location {
            file: self.name.clone(),
            line,
            column: self.text[line_start..offset].chars().count() + 1,
        };
        Error {
            location: Some(location),
            ..Error::new(kind, message)
        }
    }

    /// Creates an error that quotes the line on which `span` starts, with the span underlined. A
    /// very long line is not quoted.
    pub fn error(&self, kind: ErrorKind, span: Range<usize>, message: impl Into<String>) -> Error {
        const MAX_QUOTED_LINE_BYTES: usize = 2000;
        let mut error = self.error_without_excerpt(kind, span.start, message);

        let line = self.line(span.start);
        let start = self.line_starts[line - 1];
        let text = self.text[start..].lines().next().unwrap_or_default();
        if text.len() <= MAX_QUOTED_LINE_BYTES {
            let in_line = |offset: usize| text.floor_char_boundary(offset.saturating_sub(start));
            let underline = AnnotationKind::Primary.span(in_line(span.start)..in_line(span.end));
            let snippet = Snippet::source(text).line_start(line).annotation(underline);
            let report = [Group::with_level(Level::ERROR).element(snippet)];
            error.excerpt = Some(Renderer::plain().render(&report));
        }
        error
    }
}
