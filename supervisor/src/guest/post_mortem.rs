//! Explains to the user why a guest ended unasked.

use belljar_logging::printable;

use crate::error::{Death, DeathCause};

const SHOWN_LINES: usize = 12;
const SHOWN_COLUMNS: usize = 200;

/// Kernel messages that show a cause, each with its description. The first match counts.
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

/// Describes a death: `what` happened, the cause if the console shows one, and the console's last
/// lines.
pub(super) fn explain(what: &str, console: &str) -> Death {
    let found = CAUSES.iter().find(|(sign, ..)| console.contains(sign));
    let (cause, mut text) = match found {
        Some((_, cause, description)) => (*cause, format!("{what}. {description}")),
        None => (DeathCause::Unknown, what.to_owned()),
    };
    let lines: Vec<&str> = console
        .lines()
        .map(str::trim_end)
        .filter(|line| !line.is_empty())
        .collect();
    // A panic's reason comes before pages of registers.
    let reason = lines
        .iter()
        .position(|line| line.contains("Kernel panic"))
        .map_or(lines.len(), |at| at + 1);
    if reason > 0 {
        text.push_str("\nThe guest's console said:");
    }
    for line in lines
        .iter()
        .take(reason)
        .skip(reason.saturating_sub(SHOWN_LINES))
    {
        text.push_str("\n  ");
        text.extend(printable(line).chars().take(SHOWN_COLUMNS));
    }
    Death {
        cause,
        message: text,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_panic_is_named_and_the_console_cannot_drive_the_terminal() {
        let death = explain(
            "the guest died",
            "\x1b[2Jhello\r\nKernel panic - not syncing: boom\r\nRAX: 0\r\n",
        );
        let expected = "the guest died. Its kernel panicked\nThe guest's console said:\n  \\u{1b}[2Jhello\n  Kernel panic - not syncing: boom";
        assert_eq!(death.message, expected);
        assert_eq!(death.cause, DeathCause::KernelPanic);
    }
}
