//! Splits a Dockerfile into instructions, by removing comments and joining continued lines.

use super::Mistake;

/// Returns the escape character, and each instruction's text with the number of its first line.
pub(super) fn join(text: &str) -> Result<(char, Vec<(usize, String)>), Mistake> {
    let text = text.strip_prefix('\u{feff}').unwrap_or(text);
    let escape = escape_character(text)?;
    let mut lines = Vec::new();
    let mut unfinished = None;
    for (number, line) in (1..).zip(text.lines()) {
        if line.contains('\0') {
            return Err(Mistake::new(
                number,
                "there is a NUL here. Save the file as UTF-8",
            ));
        }
        // As in Docker, blank lines and comments do not end a continuation.
        if line.trim().is_empty() || line.trim_start().starts_with('#') {
            continue;
        }
        let (_, joined) = unfinished.get_or_insert_with(|| (number, String::new()));
        match line.trim_end().strip_suffix(escape) {
            Some(start) => *joined += start,
            None => {
                *joined += line;
                lines.extend(unfinished.take());
            }
        }
    }
    lines.extend(unfinished.filter(|(_, joined)| !joined.trim().is_empty()));
    Ok((escape, lines))
}

/// Returns the escape character that the parser directives set. Those are the comments of the form
/// `# name=value` at the very top.
fn escape_character(text: &str) -> Result<char, Mistake> {
    let directives = text
        .lines()
        .map_while(|line| line.trim().strip_prefix('#')?.split_once('='));
    for (number, (name, value)) in (1..).zip(directives) {
        match (name.trim().to_ascii_lowercase().as_str(), value.trim()) {
            ("escape", "\\") => break,
            ("escape", "`") => return Ok('`'),
            ("escape", _) => {
                return Err(Mistake::new(number, "the escape character must be \\ or `"));
            }
            ("syntax" | "check", _) => {}
            _ => break,
        }
    }
    Ok('\\')
}
