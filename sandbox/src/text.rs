//! Text that is not ours: how it is printed, and how it is stored.

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStringExt;

use serde::{Deserialize, Serialize};

/// `text` with everything escaped that a terminal would act on rather than show.
pub fn printable(text: impl AsRef<OsStr>) -> String {
    let mut shown = String::new();
    for character in text.as_ref().to_string_lossy().chars() {
        match character {
            '"' | '\'' | '\\' => shown.push(character),
            _ => shown.extend(character.escape_debug()),
        }
    }
    shown
}

/// An error's message and all of its causes, on one line.
pub(crate) fn causes(error: &dyn std::error::Error) -> String {
    let causes = std::iter::successors(Some(error), |error| error.source());
    Vec::from_iter(causes.map(ToString::to_string)).join(": ")
}

/// A path or an argument in JSON: a string where it is UTF-8, and otherwise an array of bytes.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(untagged)]
pub(crate) enum OsText {
    Text(String),
    Bytes(Vec<u8>),
}

impl<T: AsRef<OsStr>> From<&T> for OsText {
    fn from(text: &T) -> Self {
        let text = text.as_ref();
        text.to_str().map_or_else(
            || Self::Bytes(text.as_encoded_bytes().to_vec()),
            |text| Self::Text(text.into()),
        )
    }
}

impl From<OsText> for OsString {
    fn from(text: OsText) -> Self {
        match text {
            OsText::Text(text) => text.into(),
            OsText::Bytes(bytes) => Self::from_vec(bytes),
        }
    }
}

/// For `#[serde(with)]` on a path that may not be UTF-8.
pub(crate) mod os_path {
    use std::path::PathBuf;

    use serde::{Deserializer, Serializer};

    use super::*;

    pub fn serialize<S: Serializer>(path: &PathBuf, serializer: S) -> Result<S::Ok, S::Error> {
        OsText::from(path).serialize(serializer)
    }

    pub fn deserialize<'de, D: Deserializer<'de>>(deserializer: D) -> Result<PathBuf, D::Error> {
        Ok(OsString::from(OsText::deserialize(deserializer)?).into())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn escapes_and_direction_marks_are_shown_and_ordinary_text_is_kept() {
        assert_eq!(
            printable("a\x1b]52;c\x07\u{9b}\u{202e}\n"),
            r"a\u{1b}]52;c\u{7}\u{9b}\u{202e}\n"
        );
        assert_eq!(printable(r#"it's "grüße" 日本"#), r#"it's "grüße" 日本"#);
    }

    #[test]
    fn bytes_that_are_not_utf8_survive_json() {
        let name = OsString::from_vec(b"caf\xe9".to_vec());
        let json = serde_json::to_string(&OsText::from(&name)).unwrap();
        assert_eq!(
            OsString::from(serde_json::from_str::<OsText>(&json).unwrap()),
            name
        );
    }
}
