//! Masks the text of a file: replaces each secret value with a *placeholder*, a fake value of the
//! same shape and length. Also merges a guest's edit of such a text into the real one. This crate
//! does no I/O.
//!
//! | module | job |
//! |---|---|
//! | `formats` | splits a text into *entries*, each a key and the position of its value |
//! | `classify` | judges a key's name, and a value's looks |
//! | `scan` | finds URLs' credentials, private keys and well-known tokens in any text |
//! | `find` | combines those three into the positions of the secrets |
//! | `masked`, [`placeholder`] | write the masked text |
//! | `issued`, `credential` | recognise placeholders in files and in requests |
//! | `merge` | merges by key, and puts the real values back |
//!
//! A guest can write any of the texts, so nothing here may panic. No error or `Debug` output has a
//! value in it.

#![cfg_attr(
    not(test),
    deny(
        clippy::unwrap_used,
        clippy::expect_used,
        clippy::indexing_slicing,
        clippy::panic
    )
)]

mod classify;
mod credential;
mod find;
mod formats;
mod issued;
#[cfg(test)]
mod mask_test;
mod masked;
mod merge;
pub mod placeholder;
mod scan;

pub use belljar_policy::paths::Format;

pub use self::credential::{Credential, MaskedValues};
pub use self::formats::Unparsable;
pub use self::issued::Placeholders;
pub use self::masked::{Masked, secret_values};
pub use self::merge::{Merge, MergedText, Obstacle};

/// A range of bytes in a file's text.
type Span = std::ops::Range<usize>;

/// Returns the bytes of `text` in `span`, or none if that is out of range.
fn slice<'a>(text: &'a [u8], span: &Span) -> &'a [u8] {
    text.get(span.clone()).unwrap_or_default()
}

/// Returns `span` without the white space at its ends.
fn trim(text: &[u8], span: Span) -> Span {
    let bytes = slice(text, &span);
    let start = span.start + bytes.len() - bytes.trim_ascii_start().len();
    start..start + bytes.trim_ascii().len()
}

/// Returns the pattern as a `&Regex` that matches bytes, and is compiled on first use.
macro_rules! pattern {
    ($pattern:expr) => {{
        #[allow(clippy::expect_used, reason = "the tests compile every pattern")]
        static REGEX: std::sync::LazyLock<regex::bytes::Regex> = std::sync::LazyLock::new(|| {
            let mut builder = regex::bytes::RegexBuilder::new($pattern);
            builder.unicode(false).build().expect("a valid pattern")
        });
        &*REGEX
    }};
}
use pattern;
