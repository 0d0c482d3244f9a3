//! Reduces the spellings that a file system may take for one name to a single spelling.
//!
//! File systems differ in the details: ext4 and APFS use Unicode's case folding, FAT, NTFS and SMB
//! compare upper case, and some drop invisible characters or trailing dots. The fold here joins
//! every pair that any of them joins.

use std::borrow::Cow;
use std::ffi::OsString;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::Path;

use icu_normalizer::{ComposingNormalizerBorrowed, DecomposingNormalizerBorrowed};
use icu_properties::CodePointSetData;
use icu_properties::props::DefaultIgnorableCodePoint;

/// Which spellings are the same name.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) enum Fold {
    /// Those that differ only in Unicode normalisation. They look the same, so a rule for one
    /// always covers the other.
    #[default]
    Normalization,
    /// Also those that differ in case, invisible characters, or trailing dots and spaces.
    Case,
}

impl Fold {
    /// Folds the characters of a name or a pattern.
    pub(super) fn text(self, text: &str) -> Cow<'_, str> {
        let compose = ComposingNormalizerBorrowed::new_nfc();
        if self == Self::Normalization {
            return compose.normalize(text);
        }
        let invisible = CodePointSetData::new::<DefaultIgnorableCodePoint>();
        let folded = DecomposingNormalizerBorrowed::new_nfd()
            .normalize_iter(text.chars())
            .filter(|&c| !invisible.contains(c))
            // The round trip joins ẞ, ß and ss, and the two lower-case forms of S and of Σ.
            .flat_map(char::to_lowercase)
            .flat_map(char::to_uppercase)
            .flat_map(char::to_lowercase);
        compose.normalize_iter(folded).collect::<String>().into()
    }

    /// Folds one name. Bytes that are not UTF-8 stay as they are.
    pub(super) fn name(self, name: &[u8]) -> Cow<'_, [u8]> {
        if self.is_folded(name) {
            return name.into();
        }
        let mut folded = Vec::with_capacity(name.len());
        if name.is_ascii() {
            folded.extend(name.iter().map(u8::to_ascii_lowercase));
        } else {
            for chunk in name.utf8_chunks() {
                folded.extend(self.text(chunk.valid()).bytes());
                folded.extend(chunk.invalid());
            }
        }
        if self == Self::Case {
            match folded.iter().rposition(|byte| !b". ".contains(byte)) {
                Some(last) => folded.truncate(last + 1),
                // The result must stay a name, and never become `..` or nothing.
                None => return name.into(),
            }
        }
        folded.into()
    }

    /// Folds each name in `path`.
    pub(super) fn path(self, path: &Path) -> Cow<'_, Path> {
        let bytes = path.as_os_str().as_bytes();
        if self == Self::Normalization && bytes.is_ascii() {
            return path.into();
        }
        let names = path.iter().map(|name| self.name(name.as_bytes()));
        Cow::Owned(names.map(|it| OsString::from_vec(it.into())).collect())
    }

    /// Returns true if folding certainly leaves `name` as it is.
    fn is_folded(self, name: &[u8]) -> bool {
        name.is_ascii()
            && (self == Self::Normalization
                || !(name.iter().any(u8::is_ascii_uppercase)
                    || name.last().is_some_and(|last| b". ".contains(last))))
    }
}

/// Returns whether `name` has the form of a generated 8.3 name, such as `ENV~1` for `.env`. FAT,
/// NTFS and SMB accept one in place of the long name.
pub(super) fn is_short_name(name: &[u8]) -> bool {
    let mut parts = name.split(|&byte| byte == b'.');
    let stem = parts.next().unwrap_or_default();
    let extension = parts.next().unwrap_or_default();
    let Some(tilde @ 1..) = stem.iter().rposition(|&byte| byte == b'~') else {
        return false;
    };
    let suffix = &stem[tilde + 1..];
    // Samba ends its names with one letter or digit, and the others with a number.
    let is_generated = suffix.iter().all(u8::is_ascii_digit) || (tilde, suffix.len()) == (6, 1);
    is_generated
        && !suffix.is_empty()
        && stem.len() <= 8
        && extension.len() <= 3
        && parts.next().is_none()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn spellings() {
        let same = |fold: Fold, a: &str, b: &str| {
            fold.path(Path::new(a)).as_os_str() == fold.path(Path::new(b)).as_os_str()
        };
        assert!(same(Fold::Normalization, "cl\u{e9}/a", "cle\u{301}/a"));
        for (a, b) in [
            (".env", ".ENV"),
            ("a/.env", "A. /.env.."),
            (".git", ".g\u{200c}it"),
            ("hooks", "hooK\u{17f}"),
            ("key", "\u{212a}ey"),
            ("config", "con\u{fb01}g"),
            (".ssh", ".\u{1e9e}h"),
            ("cl\u{e9}", "CLE\u{301}"),
        ] {
            assert!(same(Fold::Case, a, b), "{b}");
            assert!(!same(Fold::Normalization, a, b), "{b}");
        }
        assert!(!same(Fold::Case, "cle", "cl\u{e9}"));
        assert_eq!(Fold::Case.name(b"A\xffB"), &b"a\xffb"[..]);
        assert_eq!(
            Fold::Case.name("..\u{200c}".as_bytes()),
            "..\u{200c}".as_bytes()
        );
    }

    #[test]
    fn short_names() {
        for name in ["env~1", "git~12", "key~1.pem", "_env3k~x"] {
            assert!(is_short_name(name.as_bytes()), "{name}");
        }
        for name in ["a~", "~1", "a~b", "a.txt~1", "longername~1", "a~1.json"] {
            assert!(!is_short_name(name.as_bytes()), "{name}");
        }
    }
}
