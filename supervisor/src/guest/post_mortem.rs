//! Searches the output of a guest's console for the reason why the guest ended unexpectedly.

use belljar_logging::printable;

use crate::error::{Death, DeathCause};

const MAX_LINES: usize = 12;
const MAX_COLUMNS: usize = 200;

/// Kernel messages that show a cause, each with its description. The first match wins.
const CAUSES: [(&str, DeathCause, &str); 5] = [
    (
        "Out of memory",
        DeathCause::OutOfMemory,
        "It ran out of memory",
    ),
    (
        "deadlocked on memory",
        DeathCause::OutOfMemory,
        "It ran out of memory",
    ),
    (
        "Initramfs unpacking failed",
        DeathCause::OutOfMemory,
        "It has too little memory to boot",
    ),
    (
        "Kernel panic",
        DeathCause::KernelPanic,
        "Its kernel panicked",
    ),
    (
        "reboot: ",
        DeathCause::PoweredOff,
        "It was shut down from inside",
    ),
];

/// Describes a guest's death: the `problem` that the host saw, the cause if the console shows one,
/// and the console's last lines.
pub(super) fn explain(problem: &str, console: &str) -> Death {
    let found = CAUSES.iter().find(|(text, ..)| console.contains(text));
    let (cause, mut message) = match found {
        Some((_, cause, description)) => (*cause, format!("{problem}. {description}")),
        None => (DeathCause::Unknown, problem.to_owned()),
    };

    let mut lines = Vec::new();
    for line in console.lines().map(str::trim_end) {
        if !line.is_empty() {
            lines.push(line);
        }
        // Pages of registers follow a panic's reason.
        if line.contains("Kernel panic") {
            break;
        }
    }

    if !lines.is_empty() {
        message.push_str("\nThe guest's console said:");
    }
    for line in lines.iter().skip(lines.len().saturating_sub(MAX_LINES)) {
        message.push_str("\n  ");
        message.extend(printable(line).chars().take(MAX_COLUMNS));
    }
    Death { cause, message }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The panic is named, the registers are left out, and control characters are escaped.
    #[test]
    fn kernel_panic() {
        let death = explain(
            "the guest died",
            "\x1b[2Jhello\r\nKernel panic - not syncing: boom\r\nRAX: 0\r\n",
        );
        let expected = "the guest died. Its kernel panicked\nThe guest's console said:\n  \\u{1b}[2Jhello\n  Kernel panic - not syncing: boom";
        assert_eq!(death.message, expected);
        assert_eq!(death.cause, DeathCause::KernelPanic);
    }
}
