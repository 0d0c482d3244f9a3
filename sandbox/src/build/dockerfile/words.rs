//! Splits and expands an instruction's words, with quotes, escapes and variables as in a shell.

use std::iter::Peekable;
use std::str::Chars;

use super::{MAX_FILE_BYTES, patterns};

/// How deep `${a:-${b:-…}}` may go.
const MAX_NESTING: usize = 16;
/// The limit on one expanded word. It is Linux's limit on an argument or a variable.
const MAX_WORD_BYTES: usize = 128 << 10;
/// The limit on all the values that are substituted in one Dockerfile.
const MAX_TOTAL_BYTES: usize = 16 << 20;

/// Returns the value of a variable, if it is set.
pub(in crate::build) type Lookup<'a> = &'a dyn Fn(&str) -> Option<String>;

/// Splits at the white space that is not quoted or escaped. The words keep their quotes.
pub(super) fn split(text: &str, escape: char) -> Vec<String> {
    let mut words = Vec::new();
    let mut rest = text.trim_start();
    while !rest.is_empty() {
        let (word, after) = split_first(rest, escape);
        words.push(word.into());
        rest = after;
    }
    words
}

/// Splits off the first word as [`split`] would, and the white space after it.
pub(super) fn split_first(text: &str, escape: char) -> (&str, &str) {
    let mut quote = None;
    let mut characters = text.char_indices();
    while let Some((offset, character)) = characters.next() {
        match (character, quote) {
            (_, None) if character.is_whitespace() => {
                let (word, rest) = text.split_at(offset);
                return (word, rest.trim_start());
            }
            ('"' | '\'', None) => quote = Some(character),
            (_, Some(open)) if character == open => quote = None,
            _ if character == escape && quote != Some('\'') => drop(characters.next()),
            _ => {}
        }
    }
    (text, "")
}

/// What kind of text is being expanded.
#[derive(Clone, Copy, PartialEq)]
enum Syntax {
    Word,
    /// Quotes are ordinary characters.
    HereDocument,
    /// Escapes are kept for the matcher.
    Pattern,
}

/// Expands the words of one Dockerfile.
#[derive(Debug)]
pub(in crate::build) struct Expander {
    escape: char,
    /// How much of `MAX_TOTAL_BYTES` is left for the values of variables.
    bytes_left: usize,
}

impl Expander {
    pub fn new(escape: char) -> Self {
        Self {
            escape,
            bytes_left: MAX_TOTAL_BYTES,
        }
    }

    /// Returns `word` without its quotes, and with its variables replaced. Fails if `word` is
    /// malformed or over a size limit, or if a `${NAME:?}` has no value.
    pub fn expand(&mut self, word: &str, lookup: Lookup) -> Result<String, String> {
        self.parse(word, Some(lookup), Syntax::Word)
    }

    /// Fails if `word` is malformed, whatever its variables hold.
    pub fn check(&mut self, word: &str) -> Result<(), String> {
        self.parse(word, None, Syntax::Word).map(drop)
    }

    /// Like [`expand`](Self::expand), for the text of a here-document, which keeps its quotes.
    pub fn expand_document(&mut self, text: &str, lookup: Lookup) -> Result<String, String> {
        self.parse(text, Some(lookup), Syntax::HereDocument)
    }

    /// Like [`check`](Self::check), for the text of a here-document.
    pub fn check_document(&mut self, text: &str) -> Result<(), String> {
        let checked = self.parse(text, None, Syntax::HereDocument).map(drop);
        checked
            .map_err(|reason| format!("{reason}. To copy the text as it is, quote the delimiter"))
    }

    /// Expands `word`. Without a `lookup`, every variable is unset and `${a:?}` does not fail.
    fn parse(
        &mut self,
        word: &str,
        lookup: Option<Lookup>,
        syntax: Syntax,
    ) -> Result<String, String> {
        let mut parser = WordParser {
            expander: self,
            rest: word.chars().peekable(),
            lookup,
            syntax,
        };
        parser.expand_until(None, 0)
    }
}

/// Parses one word. Without a `lookup`, it only checks the syntax.
struct WordParser<'a> {
    expander: &'a mut Expander,
    rest: Peekable<Chars<'a>>,
    lookup: Option<Lookup<'a>>,
    syntax: Syntax,
}

impl WordParser<'_> {
    /// Expands the text up to and including `end`, which is a quote or a brace, or else to the end
    /// of the word.
    fn expand_until(&mut self, end: Option<char>, depth: usize) -> Result<String, String> {
        if depth > MAX_NESTING {
            return Err(format!(
                "quotes and variables are nested over {MAX_NESTING} deep"
            ));
        }
        let escape = self.expander.escape;
        let is_document = self.syntax == Syntax::HereDocument;
        let max_bytes = if is_document {
            MAX_FILE_BYTES
        } else {
            MAX_WORD_BYTES
        };
        let mut text = String::new();
        loop {
            let next = self.rest.next();
            match (next, end) {
                _ if next == end => return Ok(text),
                (None, end) => {
                    return Err(format!("a closing {} is missing", end.unwrap_or_default()));
                }
                (Some(character), Some('\'')) => text.push(character),
                (Some('$'), _) => text += &self.expand_variable(depth)?,
                (Some(character), Some('"')) if character == escape => {
                    let escaped = self.rest.next_if(|next| ['"', '$', escape].contains(next));
                    text.push(escaped.unwrap_or(character));
                }
                (Some(character), Some('"')) => text.push(character),
                (Some('"' | '\''), _) if !is_document => {
                    text += &self.expand_until(next, depth + 1)?
                }
                (Some(character), _) if character == escape && self.syntax == Syntax::Pattern => {
                    text.push('\\');
                    text.extend(self.rest.next());
                }
                (Some(character), _) if character == escape => text.extend(self.rest.next()),
                (Some(character), _) => text.push(character),
            }
            if text.len() > max_bytes {
                return Err(format!("a word is over {} KiB", max_bytes >> 10));
            }
        }
    }

    /// Expands the variable reference that follows a `$`.
    fn expand_variable(&mut self, depth: usize) -> Result<String, String> {
        let is_braced = self.rest.next_if_eq(&'{').is_some();
        let in_name = |next: &char| next.is_alphanumeric() || *next == '_';
        let name: String = std::iter::from_fn(|| self.rest.next_if(in_name)).collect();
        let value = self.lookup.and_then(|lookup| lookup(&name));
        let left = self
            .expander
            .bytes_left
            .checked_sub(value.as_ref().map_or(0, String::len));
        self.expander.bytes_left =
            left.ok_or_else(|| format!("variables expand to over {} MiB", MAX_TOTAL_BYTES >> 20))?;
        match (is_braced, name.is_empty()) {
            (false, true) => return Ok("$".into()),
            (false, false) => return Ok(value.unwrap_or_default()),
            (true, true) => return Err("`${` is not followed by a name".into()),
            (true, false) => {}
        }

        let empty_is_unset = self.rest.next_if_eq(&':').is_some();
        let value = value.filter(|value| !(empty_is_unset && value.is_empty()));
        let operator = match self.rest.next() {
            Some('}') if !empty_is_unset => return Ok(value.unwrap_or_default()),
            Some(operator @ ('-' | '+' | '?')) => operator,
            Some(operator @ ('#' | '%' | '/')) if !empty_is_unset => {
                return self.apply_pattern(operator, &value.unwrap_or_default(), depth + 1);
            }
            None => return Err("a closing } is missing".into()),
            Some(other) => {
                return Err(format!(
                    "{other:?} is not supported in ${{{name}…}}. Use :-, :+, :?, #, % or /"
                ));
            }
        };
        let operand = self.expand_until(Some('}'), depth + 1)?;
        match (operator, value) {
            ('+', Some(_)) => Ok(operand),
            ('+', None) => Ok(String::new()),
            (_, Some(value)) => Ok(value),
            ('?', None) if self.lookup.is_some() => Err(format!("{name} is not set: {operand:?}")),
            (_, None) => Ok(operand),
        }
    }

    /// Reads the rest of a `${NAME#…}`, a `${NAME%…}` or a `${NAME/…/…}`, and applies it to `value`.
    fn apply_pattern(
        &mut self,
        operator: char,
        value: &str,
        depth: usize,
    ) -> Result<String, String> {
        let is_doubled = self.rest.next_if_eq(&operator).is_some();
        let outer = std::mem::replace(&mut self.syntax, Syntax::Pattern);
        let pattern = self.expand_until(Some(if operator == '/' { '/' } else { '}' }), depth)?;
        self.syntax = outer;
        match operator {
            '#' => patterns::trim_prefix(value, &pattern, is_doubled),
            '%' => patterns::trim_suffix(value, &pattern, is_doubled),
            _ => {
                let text = self.expand_until(Some('}'), depth)?;
                patterns::replace(value, &pattern, &text, is_doubled, MAX_WORD_BYTES)
            }
        }
    }
}
