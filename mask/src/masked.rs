//! A text with its secrets replaced.

use std::collections::HashMap;

use belljar_policy::paths::Format;

use crate::find::{Encoding, Found, find};
use crate::formats::Unparsable;
use crate::placeholder::{self, ALPHANUMERIC, SeededRandom};
use crate::{Credential, slice};

/// A file's real text and its masked text, which have the same length. It has no `Debug`.
pub struct Masked {
    pub(crate) format: Format,
    pub(crate) real: Vec<u8>,
    pub(crate) text: Vec<u8>,
    pub(crate) secrets: Vec<Found>,
}

/// Returns the key and the value of each secret in `text`.
pub fn secret_values(format: Format, text: &[u8]) -> Result<Vec<(String, &[u8])>, Unparsable> {
    let found = find(format, text, &|_, _| false)?.into_iter();
    Ok(found.map(|it| (it.key, slice(text, &it.span))).collect())
}

impl Masked {
    /// Masks `real`, apart from the values for which `is_known`, given the key too, returns true.
    ///
    /// A placeholder depends on `seed`, which should differ for each file, on the key, and on the
    /// value's shape. It does not depend on the value, so it cannot confirm a guess. Equal values
    /// get the same placeholder, except in one of git's logs, to which a guest can add its guesses.
    pub fn new(
        format: Format,
        real: Vec<u8>,
        seed: &[u8],
        is_known: impl Fn(&str, &[u8]) -> bool,
    ) -> Result<Self, Unparsable> {
        let secrets = find(format, &real, &is_known)?;
        let mut text = real.clone();
        let mut placeholders = HashMap::new();
        let mut counts: HashMap<&str, usize> = HashMap::new();
        for secret in &secrets {
            let value = slice(&real, &secret.span);
            if format == Format::GitLog {
                placeholders.clear();
            }
            let placeholder = placeholders.entry(value).or_insert_with(|| {
                let count = counts.entry(&secret.key).or_default();
                *count += 1;
                let mut random = SeededRandom::new(seed, &format!("{count} {}", secret.key));
                let is_padded = real.get(secret.span.end) == Some(&b'=');
                placeholder_for(value, secret.encoding, is_padded, &mut random)
            });
            for (byte, fake) in text.iter_mut().skip(secret.span.start).zip(placeholder) {
                *byte = *fake;
            }
        }
        Ok(Self {
            format,
            real,
            text,
            secrets,
        })
    }

    /// Returns `text` as a file in which nothing is masked.
    pub fn left_alone(format: Format, text: Vec<u8>) -> Self {
        Self {
            format,
            real: text.clone(),
            text,
            secrets: Vec::new(),
        }
    }

    /// Returns the format in which the text was parsed.
    pub fn format(&self) -> Format {
        self.format
    }

    /// Returns the text that the guest sees.
    pub fn text(&self) -> &[u8] {
        &self.text
    }

    /// Returns the text with its real values.
    pub fn real_text(&self) -> &[u8] {
        &self.real
    }

    /// Returns whether any value is masked.
    pub fn has_secrets(&self) -> bool {
        !self.secrets.is_empty()
    }

    /// Returns the placeholder of each secret, as it is written in the text.
    pub fn placeholders(&self) -> impl Iterator<Item = &[u8]> {
        self.secrets.iter().map(|it| slice(&self.text, &it.span))
    }

    /// Returns the masked values that fit in a header, and are not commented out.
    pub fn credentials(&self) -> impl Iterator<Item = Credential> {
        let active = self.secrets.iter().filter(|secret| secret.is_active);
        active.filter_map(|secret| {
            let written = str::from_utf8(slice(&self.real, &secret.span)).ok()?;
            let value = match secret.encoding {
                Encoding::Block => return None,
                Encoding::Plain => written.into(),
                Encoding::Percent => {
                    let decoded = percent_encoding::percent_decode_str(written).decode_utf8();
                    decoded.ok()?.into()
                }
                Encoding::Backslashes => serde_json::from_str(&format!("\"{written}\""))
                    .unwrap_or_else(|_| written.to_owned()),
            };
            let placeholder = str::from_utf8(slice(&self.text, &secret.span)).ok()?;
            (!value.contains(char::is_control)).then(|| Credential {
                name: variable_name(&secret.key),
                placeholder: placeholder.into(),
                value,
            })
        })
    }
}

/// Spells `key` as a variable's name: `npm_example_com_authToken` for
/// `//npm.example.com/:_authToken`.
fn variable_name(key: &str) -> String {
    let name = if key.chars().all(|c| c.is_ascii_alphanumeric() || c == '_') {
        key.to_owned()
    } else {
        let words = key.split(|c: char| !c.is_ascii_alphanumeric());
        Vec::from_iter(words.filter(|word| !word.is_empty())).join("_")
    };
    if name.starts_with(|c: char| !c.is_ascii_digit()) {
        name
    } else {
        format!("_{name}")
    }
}

/// Returns a placeholder of the length of `value`, which is valid inside any quotes. `is_padded`
/// says that Base64's padding follows.
fn placeholder_for(
    value: &[u8],
    encoding: Encoding,
    is_padded: bool,
    random: &mut SeededRandom,
) -> Vec<u8> {
    let is_number = value.iter().all(u8::is_ascii_digit);
    let is_one_line = encoding != Encoding::Block && !value.iter().any(u8::is_ascii_control);
    let mut fake = match str::from_utf8(value) {
        Ok(_) if is_number => random.text(b"123456789", value.len()),
        Ok(token) if is_one_line => placeholder::generate(token, random),
        _ => String::new(),
    };
    if fake.len() == value.len() {
        if is_padded && !is_number {
            // `A` leaves no stray bits for a strict decoder to refuse.
            fake.pop();
            fake.push('A');
        }
        return fake.into();
    }

    let mut fake = random.text(ALPHANUMERIC, value.len()).into_bytes();
    let layout = match encoding {
        Encoding::Block => crate::pattern!(r#"\\+[nr]|[\s="'#,;]"#),
        _ => crate::pattern!(r"[\r\n]"),
    };
    for kept in layout.find_iter(value) {
        for (byte, real) in fake.iter_mut().skip(kept.start()).zip(kept.as_bytes()) {
            *byte = *real;
        }
    }
    fake
}
