//! A file's text, and the line and column of a place in it.

use std::ops::Range;

use annotate_snippets::{AnnotationKind, Group, Level, Renderer, Snippet};

use crate::{Error, Location};

/// The largest policy or environment file that is read.
pub const MAX_FILE_BYTES: usize = 4_000_000;

#[derive(Debug, PartialEq, Eq)]
pub(crate) struct Source {
    pub name: String,
    pub text: String,
    line_starts: Vec<usize>,
}

impl Source {
    pub fn new(name: &str, text: &str) -> Result<Self, Error> {
        if text.len() > MAX_FILE_BYTES {
            return Err(Error::new(format!("{name} is over the limit of 4 MB")));
        }
        let text = text.strip_prefix('\u{feff}').unwrap_or(text);
        let after_newlines = text.match_indices('\n').map(|(at, _)| at + 1);
        Ok(Self {
            name: name.to_owned(),
            text: text.to_owned(),
            line_starts: [0].into_iter().chain(after_newlines).collect(),
        })
    }

    /// The line that holds a byte offset, counted from 1.
    pub fn line(&self, offset: usize) -> usize {
        self.line_starts.partition_point(|&start| start <= offset)
    }

    /// An error that names a place but quotes nothing, for a file that holds secrets.
    pub fn discreet_error(&self, offset: usize, message: impl Into<String>) -> Error {
        let offset = self.text.floor_char_boundary(offset);
        let line = self.line(offset);
        let column = self.text[self.line_starts[line - 1]..offset]
            .chars()
            .count()
            + 1;
        let location = Some(Location {
            file: self.name.clone(),
            line,
            column,
        });
        Error {
            location,
            ..Error::new(message)
        }
    }

    /// An error that quotes the line on which `span` starts.
    pub fn error(&self, span: Range<usize>, message: impl Into<String>) -> Error {
        const LONGEST_QUOTED_LINE: usize = 2000;
        let mut error = self.discreet_error(span.start, message);
        let line = self.line(span.start);
        let start = self.line_starts[line - 1];
        let text = self.text[start..].lines().next().unwrap_or_default();
        if text.len() <= LONGEST_QUOTED_LINE {
            let within = |offset: usize| text.floor_char_boundary(offset.saturating_sub(start));
            let mark = AnnotationKind::Primary.span(within(span.start)..within(span.end));
            let snippet = Snippet::source(text).line_start(line).annotation(mark);
            let report = [Group::with_level(Level::ERROR).element(snippet)];
            error.excerpt = Some(Renderer::plain().render(&report));
        }
        error
    }
}
