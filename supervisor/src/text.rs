//! Converts errors and OS strings to text.

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStringExt;

use serde::{Deserialize, Serialize};

/// Returns an error's message followed by the messages of its causes, with `: ` between them.
pub fn causes(error: &dyn std::error::Error) -> String {
    let chain = std::iter::successors(Some(error), |error| error.source());
    let messages: Vec<String> = chain.map(ToString::to_string).collect();
    messages.join(": ")
}

/// A path or an argument in JSON: a string where it is UTF-8, and otherwise an array of bytes.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(untagged)]
pub enum OsText {
    /// Valid UTF-8.
    Text(String),
    /// Anything else.
    Bytes(Vec<u8>),
}

impl<T: AsRef<OsStr>> From<&T> for OsText {
    fn from(text: &T) -> Self {
        let text = text.as_ref();
        match text.to_str() {
            Some(utf8) => Self::Text(utf8.into()),
            None => Self::Bytes(text.as_encoded_bytes().to_vec()),
        }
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
pub mod os_path {
    use std::path::PathBuf;

    use serde::{Deserializer, Serializer};

    use super::*;

    /// Writes the path as an [`OsText`].
    pub fn serialize<S: Serializer>(path: &PathBuf, serializer: S) -> Result<S::Ok, S::Error> {
        OsText::from(path).serialize(serializer)
    }

    /// Reads the path from an [`OsText`].
    pub fn deserialize<'de, D: Deserializer<'de>>(deserializer: D) -> Result<PathBuf, D::Error> {
        Ok(OsString::from(OsText::deserialize(deserializer)?).into())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn non_utf8_round_trip() {
        let name = OsString::from_vec(b"caf\xe9".to_vec());
        let json = serde_json::to_string(&OsText::from(&name)).unwrap();
        assert_eq!(
            OsString::from(serde_json::from_str::<OsText>(&json).unwrap()),
            name
        );
    }
}
