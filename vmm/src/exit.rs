//! How a machine ended. A "machine" is one VM, together with the jailed child processes that run
//! it.

use std::fmt;
use std::process::ExitStatus;

/// How a machine ended.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Exit {
    /// The guest powered off, halted or reset. A kernel panic also resets, so this does not mean
    /// success.
    Stopped,
    /// [`Machine::kill`](crate::Machine::kill) was called.
    Killed,
    /// A child process failed.
    Failed {
        /// The name of the process.
        process: &'static str,
        /// The exit status, if it is known.
        status: Option<ExitStatus>,
        /// The end of the process's stderr, without log lines. The guest may control this text.
        stderr_tail: String,
    },
}

impl fmt::Display for Exit {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Stopped => f.write_str("the guest powered off or reset"),
            Self::Killed => f.write_str("the machine was killed"),
            Self::Failed {
                process,
                status,
                stderr_tail,
            } => {
                write!(f, "{process} failed")?;
                if let Some(status) = status {
                    write!(f, " ({status})")?;
                }
                for (index, line) in stderr_tail.lines().enumerate() {
                    f.write_str(if index == 0 { ": " } else { "; " })?;
                    for character in line.chars() {
                        if character.is_control() {
                            write!(f, "{}", character.escape_default())?;
                        } else {
                            write!(f, "{character}")?;
                        }
                    }
                }
                Ok(())
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use std::os::unix::process::ExitStatusExt;

    use super::*;

    /// The stderr tail is shown on one line, with its control characters escaped.
    #[test]
    fn stderr_is_escaped_on_one_line() {
        let exit = Exit::Failed {
            process: "QEMU",
            status: Some(ExitStatus::from_raw(1 << 8)),
            stderr_tail: "can't\n\x1b[2J".to_owned(),
        };
        let expected = r"QEMU failed (exit status: 1): can't; \u{1b}[2J";
        assert_eq!(exit.to_string(), expected);
    }
}
