//! Splits and expands an instruction's words, with quotes, escapes and variables as in a shell.

use std::iter::Peekable;
use std::str::Chars;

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
    let mut word = String::new();
    let mut quote = None;
    let mut characters = text.chars();
    while let Some(character) = characters.next() {
        if character.is_whitespace() && quote.is_none() {
            words.push(std::mem::take(&mut word));
            continue;
        }
        word.push(character);
        match (character, quote) {
            ('"' | '\'', None) => quote = Some(character),
            (_, Some(open)) if character == open => quote = None,
            _ if character == escape && quote != Some('\'') => word.extend(characters.next()),
            _ => {}
        }
    }
    words.push(word);
    words.retain(|word| !word.is_empty());
    words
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
        self.parse(word, Some(lookup))
    }

    /// Fails if `word` is malformed, whatever its variables hold.
    pub fn check(&mut self, word: &str) -> Result<(), String> {
        self.parse(word, None).map(drop)
    }

    /// Expands `word`. Without a `lookup`, every variable is unset and `${a:?}` does not fail.
    fn parse(&mut self, word: &str, lookup: Option<Lookup>) -> Result<String, String> {
        let mut parser = WordParser {
            expander: self,
            rest: word.chars().peekable(),
            lookup,
        };
        parser.expand_until(None, 0)
    }
}

/// Parses one word. Without a `lookup`, it only checks the syntax.
struct WordParser<'a> {
    expander: &'a mut Expander,
    rest: Peekable<Chars<'a>>,
    lookup: Option<Lookup<'a>>,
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
                (Some('"' | '\''), _) => text += &self.expand_until(next, depth + 1)?,
                (Some(character), _) if character == escape => text.extend(self.rest.next()),
                (Some(character), _) => text.push(character),
            }
            if text.len() > MAX_WORD_BYTES {
                return Err(format!("a word is over {} KiB", MAX_WORD_BYTES >> 10));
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
            None => return Err("a closing } is missing".into()),
            Some(other) => {
                return Err(format!(
                    "{other:?} is not supported in ${{{name}…}}. Use :-, :+ or :?"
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
}
