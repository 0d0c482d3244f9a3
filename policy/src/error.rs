//! The errors for invalid policies and values.

use std::fmt;

use crate::printable::Printable;

/// A single value, such as a host, a size or a path, that cannot be parsed.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
pub struct ValueError(String);

impl ValueError {
    /// Builds the message "`text` is not `expected`: `reason`". The text may come from a guest, so
    /// it is truncated and escaped.
    pub(crate) fn new(text: &str, expected: &str, reason: impl fmt::Display) -> Self {
        const MAX_SHOWN_BYTES: usize = 120;
        let (shown, rest) = text.split_at(text.floor_char_boundary(MAX_SHOWN_BYTES));
        let ellipsis = if rest.is_empty() { "" } else { "..." };
        Self(format!(
            "`{}{ellipsis}` is not {expected}: {reason}",
            Printable(shown)
        ))
    }

    /// Returns a stable code that names the problem.
    pub fn code(&self) -> &'static str {
        "policy_value_invalid"
    }
}

/// A position in a file.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Location {
    /// The file's name.
    pub file: String,
    /// The line, counted from 1.
    pub line: usize,
    /// The column in characters, counted from 1.
    pub column: usize,
}

/// The kind of problem that an [`Error`] reports. Each kind has its own [`Error::code`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum ErrorKind {
    /// A file is larger than `MAX_FILE_BYTES`.
    FileTooLarge,
    /// A file is not valid TOML or JSON.
    InvalidSyntax,
    /// A JSON file is in none of the formats that can be imported.
    UnknownFormat,
    /// A file has a key that its format does not define.
    UnknownKey,
    /// A key is missing, is in the wrong file, or has an invalid value.
    InvalidSetting,
    /// An imported file has a restriction that belljar cannot enforce.
    Unenforceable,
    /// A policy names a preset (a named set of network rules) that does not exist.
    PresetNotFound,
    /// A preset file contains something other than network rules.
    InvalidPreset,
    /// The system policy forbids the requested network mode.
    ModeForbidden,
    /// A layer redefines a secret that the system policy defines.
    SecretLocked,
    /// An `--env-file` is malformed.
    InvalidEnvFile,
}

/// An invalid policy or environment file. Displays as `file:line:column: message`, followed by the
/// quoted line. The position and the quoted line are each left out if the error has none.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub struct Error {
    pub(crate) kind: ErrorKind,
    pub(crate) message: String,
    pub(crate) location: Option<Location>,
    /// The offending line, with the error underlined.
    pub(crate) excerpt: Option<String>,
}

impl Error {
    /// Creates an error that has no location.
    pub(crate) fn new(kind: ErrorKind, message: impl Into<String>) -> Self {
        Self {
            kind,
            message: message.into(),
            location: None,
            excerpt: None,
        }
    }

    /// Returns a stable code that names the problem, such as `policy_key_unknown`.
    pub fn code(&self) -> &'static str {
        match self.kind {
            ErrorKind::FileTooLarge => "policy_file_too_large",
            ErrorKind::InvalidSyntax => "policy_syntax_invalid",
            ErrorKind::UnknownFormat => "policy_format_unknown",
            ErrorKind::UnknownKey => "policy_key_unknown",
            ErrorKind::InvalidSetting => "policy_setting_invalid",
            ErrorKind::Unenforceable => "policy_restriction_unenforceable",
            ErrorKind::PresetNotFound => "policy_preset_not_found",
            ErrorKind::InvalidPreset => "policy_preset_invalid",
            ErrorKind::ModeForbidden => "policy_mode_forbidden",
            ErrorKind::SecretLocked => "policy_secret_locked",
            ErrorKind::InvalidEnvFile => "env_file_invalid",
        }
    }

    /// Returns the cause and the suggested fix, without the location.
    pub fn message(&self) -> &str {
        &self.message
    }

    /// Returns the position of the error, if the error is in a file.
    pub fn location(&self) -> Option<&Location> {
        self.location.as_ref()
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if let Some(Location { file, line, column }) = &self.location {
            write!(f, "{}:{line}:{column}: ", Printable(file))?;
        }
        write!(f, "{}", Printable(&self.message))?;
        for line in self.excerpt.iter().flat_map(|excerpt| excerpt.lines()) {
            write!(f, "\n{}", Printable(line))?;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use crate::testing::{document, import_from};
    use crate::{Document, Layers, MAX_FILE_BYTES, Policy, Size, env_file, paths, presets};

    #[test]
    fn parse_error_codes() {
        let too_large = "#".repeat(MAX_FILE_BYTES + 1);
        for (text, code) in [
            (too_large.as_str(), "policy_file_too_large"),
            ("[network", "policy_syntax_invalid"),
            ("{\"sandbox\"}", "policy_syntax_invalid"),
            ("{}", "policy_format_unknown"),
            ("network.alow = []", "policy_key_unknown"),
            (r#"{"sandbox": {"netwrk": {}}}"#, "policy_key_unknown"),
            ("resources.memory = 'much'", "policy_setting_invalid"),
            ("resources.cpus = 0", "policy_setting_invalid"),
            (
                r#"{"sandbox": {"network": {"httpProxyPort": 8080}}}"#,
                "policy_restriction_unenforceable",
            ),
        ] {
            let error = import_from("/etc", text).unwrap_err();
            assert_eq!(error.code(), code, "{error}");
        }

        let error = Document::parse_with::<serde_json::Value>("job", "a = 1", &[]).unwrap_err();
        assert_eq!(error.code(), "policy_key_unknown");
        let error = presets::parse("preset", "setup = ['make']").unwrap_err();
        assert_eq!(error.code(), "policy_preset_invalid");
        let error = env_file::parse(".env", "=1").unwrap_err();
        assert_eq!(error.code(), "env_file_invalid");
        let error = "much".parse::<Size>().unwrap_err();
        assert_eq!(error.code(), "policy_value_invalid");
        let error = paths::check_pattern("../a").unwrap_err();
        assert_eq!(error.code(), "file_pattern_invalid");
    }

    #[test]
    fn resolve_error_codes() {
        let system = "network.mode = 'enforce'\nsecrets.T.hosts = ['a.test']";
        for (flags, code) in [
            ("network.presets = ['nothing']", "policy_preset_not_found"),
            ("network.mode = 'ask'", "policy_mode_forbidden"),
            ("secrets.T.hosts = ['b.test']", "policy_secret_locked"),
            ("[ceiling]", "policy_setting_invalid"),
        ] {
            let layers = Layers {
                machine: Some(document(system)),
                flags: document(flags),
                ..Layers::default()
            };
            let error = Policy::resolve(&layers).unwrap_err();
            assert_eq!(error.code(), code, "{error}");
        }
    }
}
