//! Splits a Dockerfile into instructions, by removing comments, joining continued lines and
//! collecting here-documents.

use super::here_document::{self, HereDocument};
use super::{MAX_INSTRUCTIONS, Mistake, abridged};

/// One instruction's text.
pub(super) struct Line {
    /// The number of its first line.
    pub number: usize,
    pub text: String,
    pub documents: Vec<HereDocument>,
}

/// Returns the escape character and the instructions.
pub(super) fn join(text: &str) -> Result<(char, Vec<Line>), Mistake> {
    let text = text.strip_prefix('\u{feff}').unwrap_or(text);
    let escape = escape_character(text)?;
    if let Some((number, _)) = (1..).zip(text.lines()).find(|(_, it)| it.contains('\0')) {
        return Err(Mistake::new(
            number,
            "there is a NUL here. Save the file as UTF-8",
        ));
    }

    let mut instructions = Vec::new();
    let mut lines = (1..).zip(text.lines());
    while let Some((number, text)) = next_instruction(&mut lines, escape) {
        if instructions.len() == MAX_INSTRUCTIONS {
            let reason = format!("there are over {MAX_INSTRUCTIONS} instructions");
            return Err(Mistake::new(number, reason));
        }
        let documents = take_documents(&text, &mut lines, escape);
        instructions.push(Line {
            number,
            documents: documents.map_err(|reason| Mistake::new(number, reason))?,
            text,
        });
    }
    Ok((escape, instructions))
}

/// Takes the lines of one instruction, and returns the number of the first and their joined text.
fn next_instruction<'a>(
    lines: &mut impl Iterator<Item = (usize, &'a str)>,
    escape: char,
) -> Option<(usize, String)> {
    let mut first = None;
    let mut joined = String::new();
    // As in Docker, blank lines and comments do not end a continuation.
    let is_skipped = |line: &str| line.trim().is_empty() || line.trim_start().starts_with('#');
    for (number, line) in lines.filter(|(_, line)| !is_skipped(line)) {
        first.get_or_insert(number);
        match line.trim_end().strip_suffix(escape) {
            Some(start) if !start.ends_with(escape) => joined += start,
            _ => {
                joined += line;
                break;
            }
        }
    }
    let text = joined.trim();
    Some((first?, text.to_owned())).filter(|_| !text.is_empty())
}

/// Takes the lines of the here-documents that the instruction `text` opens.
fn take_documents<'a>(
    text: &str,
    lines: &mut (impl Iterator<Item = (usize, &'a str)> + Clone),
    escape: char,
) -> Result<Vec<HereDocument>, String> {
    let words = here_document::split(text, escape);
    let mut keywords = words.iter().map(|word| word.to_ascii_uppercase());
    let keyword = keywords.find(|word| word != "ONBUILD").unwrap_or_default();
    let mut documents = Vec::new();
    if !["ADD", "COPY", "RUN"].contains(&keyword.as_str()) {
        return Ok(documents);
    }
    for word in &words {
        let Some(mut document) = HereDocument::opened_by(word) else {
            continue;
        };
        let Some(length) = lines.clone().position(|(_, it)| document.is_ended_by(it)) else {
            // `$((1 << 2))` opens none.
            if text.contains("((") {
                break;
            }
            let name = abridged(&document.name);
            return Err(format!(
                "the here-document has no end. Add the line {name}, with no spaces around it"
            ));
        };
        let body = lines.by_ref().take(length);
        document.body = body.flat_map(|(_, line)| [line, "\n"]).collect();
        lines.next();
        documents.push(document);
    }
    Ok(documents)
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
