//! Explains to the user why a guest ended unasked.

use crate::printable;

const SHOWN_LINES: usize = 12;
const SHOWN_COLUMNS: usize = 200;

/// Kernel messages that name a cause, with what the user can do about it. The first match counts.
const CAUSES: [(&str, &str); 5] = [
    (
        "Out of memory",
        "It ran out of memory. Give it more with --memory",
    ),
    (
        "deadlocked on memory",
        "It ran out of memory. Give it more with --memory",
    ),
    (
        "Initramfs unpacking failed",
        "It has too little memory to boot. Give it more with --memory",
    ),
    ("Kernel panic", "Its kernel panicked"),
    ("reboot: ", "It was shut down from inside"),
];

/// `what` happened, the cause if the console shows one, and the console's last lines.
pub(super) fn explain(what: &str, console: &str) -> String {
    let cause = CAUSES.iter().find(|(sign, _)| console.contains(sign));
    let mut text = format!(
        "{what}. {}.",
        cause.map_or("`belljar doctor` checks this host", |(_, cause)| cause)
    );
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
        text.push_str(" The guest's console said:");
    }
    for line in lines
        .iter()
        .take(reason)
        .skip(reason.saturating_sub(SHOWN_LINES))
    {
        text.push_str("\n  ");
        text.extend(printable(line).chars().take(SHOWN_COLUMNS));
    }
    text
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_panic_is_named_and_the_console_cannot_drive_the_terminal() {
        let text = explain(
            "the guest died",
            "\x1b[2Jhello\r\nKernel panic - not syncing: boom\r\nRAX: 0\r\n",
        );
        let expected = "the guest died. Its kernel panicked. The guest's console said:\n  \\u{1b}[2Jhello\n  Kernel panic - not syncing: boom";
        assert_eq!(text, expected);
    }
}
