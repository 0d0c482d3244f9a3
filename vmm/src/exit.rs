//! How a machine ended.

use std::fmt;
use std::process::ExitStatus;

/// How a machine ended.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Exit {
    /// The guest powered off, halted or reset. A kernel panic resets too, so this does not mean success.
    Stopped,
    /// [`Machine::kill`](crate::Machine::kill) ended it.
    Killed,
    /// One of its processes failed.
    Failed {
        /// Which one.
        process: &'static str,
        /// Its status, if that could be had.
        status: Option<ExitStatus>,
        /// The end of its standard error. The guest may have had a hand in it.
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
                let mut separator = ": ";
                for line in stderr_tail.lines() {
                    f.write_str(std::mem::replace(&mut separator, "; "))?;
                    line.chars().try_for_each(|c| match c.is_control() {
                        true => write!(f, "{}", c.escape_default()),
                        false => write!(f, "{c}"),
                    })?;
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

    #[test]
    fn last_words_are_shown_on_one_line_without_escape_sequences() {
        let exit = Exit::Failed {
            process: "QEMU",
            status: Some(ExitStatus::from_raw(1 << 8)),
            stderr_tail: "can't\n\x1b[2J".to_owned(),
        };
        let expected = r"QEMU failed (exit status: 1): can't; \u{1b}[2J";
        assert_eq!(exit.to_string(), expected);
    }
}
