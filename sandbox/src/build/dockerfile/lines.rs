//! Turns a Dockerfile's text into its instructions' lines: no comments, and continuations joined.

use super::Mistake;

/// The escape character, and each instruction's text with the number of its first line.
pub(super) fn read(text: &str) -> Result<(char, Vec<(usize, String)>), Mistake> {
    let text = text.strip_prefix('\u{feff}').unwrap_or(text);
    let escape = escape_character(text)?;
    let (mut lines, mut open) = (Vec::new(), None);
    for (number, line) in (1..).zip(text.lines()) {
        if line.contains('\0') {
            return Err(Mistake::new(
                number,
                "there is a NUL here. Save the file as UTF-8",
            ));
        }
        // As in Docker, these do not end a continuation.
        if line.trim().is_empty() || line.trim_start().starts_with('#') {
            continue;
        }
        let (_, joined) = open.get_or_insert_with(|| (number, String::new()));
        match line.trim_end().strip_suffix(escape) {
            Some(start) => *joined += start,
            None => {
                *joined += line;
                lines.extend(open.take());
            }
        }
    }
    lines.extend(open.filter(|(_, joined)| !joined.trim().is_empty()));
    Ok((escape, lines))
}

/// Reads the parser directives, which are the comments of the form `# name=value` at the very top.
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
