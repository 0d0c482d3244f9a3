//! The words of an instruction: quotes, escapes and variables, as in a shell.

use std::iter::Peekable;
use std::str::Chars;

/// How deep `${a:-${b:-…}}` may go.
const MOST_NESTING: usize = 16;
/// The most that one word may become, which is Linux's limit on an argument or a variable.
const MOST_WORD_BYTES: usize = 128 << 10;
/// The most that all the variables of one Dockerfile may be replaced with.
const MOST_TOTAL_BYTES: usize = 16 << 20;

/// Gives the value of a variable that is set.
pub(in crate::build) type Lookup<'a> = &'a dyn Fn(&str) -> Option<String>;

/// Splits at the white space that is not quoted or escaped. The words keep their quotes.
pub(super) fn split(text: &str, escape: char) -> Vec<String> {
    let (mut words, mut word, mut quote) = (Vec::new(), String::new(), None);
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
    bytes_left: usize,
}

impl Expander {
    pub fn new(escape: char) -> Self {
        Self {
            escape,
            bytes_left: MOST_TOTAL_BYTES,
        }
    }

    /// `word` without its quotes, and with its variables replaced.
    pub fn expand(&mut self, word: &str, lookup: Lookup) -> Result<String, String> {
        self.read(word, Some(lookup))
    }

    /// Fails if `word` is malformed, whatever its variables hold.
    pub fn check(&mut self, word: &str) -> Result<(), String> {
        self.read(word, None).map(drop)
    }

    fn read(&mut self, word: &str, lookup: Option<Lookup>) -> Result<String, String> {
        let mut reader = Reader {
            expander: self,
            rest: word.chars().peekable(),
            lookup,
        };
        reader.until(None, 0)
    }
}

struct Reader<'a> {
    expander: &'a mut Expander,
    rest: Peekable<Chars<'a>>,
    lookup: Option<Lookup<'a>>,
}

impl Reader<'_> {
    /// Reads past `end`, which is a quote or a brace, or else to the end of the word.
    fn until(&mut self, end: Option<char>, depth: usize) -> Result<String, String> {
        if depth > MOST_NESTING {
            return Err(format!(
                "quotes and variables are nested over {MOST_NESTING} deep"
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
                (Some('$'), _) => text += &self.variable(depth)?,
                (Some(character), Some('"')) if character == escape => {
                    let escaped = self.rest.next_if(|next| ['"', '$', escape].contains(next));
                    text.push(escaped.unwrap_or(character));
                }
                (Some(character), Some('"')) => text.push(character),
                (Some('"' | '\''), _) => text += &self.until(next, depth + 1)?,
                (Some(character), _) if character == escape => text.extend(self.rest.next()),
                (Some(character), _) => text.push(character),
            }
            if text.len() > MOST_WORD_BYTES {
                return Err(format!("a word is over {} KiB", MOST_WORD_BYTES >> 10));
            }
        }
    }

    fn variable(&mut self, depth: usize) -> Result<String, String> {
        let is_braced = self.rest.next_if_eq(&'{').is_some();
        let in_name = |next: &char| next.is_alphanumeric() || *next == '_';
        let name: String = std::iter::from_fn(|| self.rest.next_if(in_name)).collect();
        let value = self.lookup.and_then(|lookup| lookup(&name));
        let left = self
            .expander
            .bytes_left
            .checked_sub(value.as_ref().map_or(0, String::len));
        self.expander.bytes_left =
            left.ok_or_else(|| format!("variables expand to over {} MiB", MOST_TOTAL_BYTES >> 20))?;
        match (is_braced, name.is_empty()) {
            (false, true) => return Ok("$".into()),
            (false, false) => return Ok(value.unwrap_or_default()),
            (true, true) => return Err("`${` is not followed by a name".into()),
            (true, false) => {}
        }
        let needs_text = self.rest.next_if_eq(&':').is_some();
        let value = value.filter(|value| !(needs_text && value.is_empty()));
        let operator = match self.rest.next() {
            Some('}') if !needs_text => return Ok(value.unwrap_or_default()),
            Some(operator @ ('-' | '+' | '?')) => operator,
            None => return Err("a closing } is missing".into()),
            Some(other) => {
                return Err(format!(
                    "{other:?} is not supported in ${{{name}…}}. Use :-, :+ or :?"
                ));
            }
        };
        let other = self.until(Some('}'), depth + 1)?;
        match (operator, value) {
            ('+', value) => Ok(value.map(|_| other).unwrap_or_default()),
            (_, Some(value)) => Ok(value),
            ('?', None) if self.lookup.is_some() => Err(format!("{name} is not set: {other:?}")),
            (_, None) => Ok(other),
        }
    }
}
