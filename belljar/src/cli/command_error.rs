//! The command line's own errors, as opposed to the library's.

use std::fmt;

/// A message with a stable code for `--json` output. Use it as an error or as `anyhow` context.
///
/// Commands without `--json` may use plain `anyhow` messages, whose code is `command_failed`.
#[derive(Debug)]
pub struct CommandError {
    /// Names the problem in lower snake case, and differs from every code of the library.
    pub code: &'static str,
    message: String,
}

impl CommandError {
    pub fn new(code: &'static str, message: impl Into<String>) -> Self {
        Self {
            code,
            message: message.into(),
        }
    }
}

impl fmt::Display for CommandError {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(&self.message)
    }
}

impl std::error::Error for CommandError {}
