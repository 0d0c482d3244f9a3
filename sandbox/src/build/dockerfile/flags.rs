//! The `--NAME=VALUE` words at the start of an instruction.

use super::{Expander, abridged, words};

/// The flags of one instruction that have not been taken yet.
pub(super) struct Flags<'a> {
    keyword: &'a str,
    escape: char,
    /// Each name with its value, which still has its quotes and variables.
    pairs: Vec<(&'a str, Option<&'a str>)>,
}

impl<'a> Flags<'a> {
    /// Splits the text after `keyword` into its flags and the rest.
    pub fn split(keyword: &'a str, mut text: &'a str, escape: char) -> (Self, &'a str) {
        let mut pairs = Vec::new();
        while let Some(flag) = text.strip_prefix("--") {
            let (flag, rest) = words::split_first(flag, escape);
            text = rest;
            match flag.split_once('=') {
                Some((name, value)) => pairs.push((name, Some(value))),
                // `--` ends the flags.
                None if flag.is_empty() => break,
                None => pairs.push((flag, None)),
            }
        }
        let flags = Self {
            keyword,
            escape,
            pairs,
        };
        (flags, text)
    }

    /// Takes the values of a flag that may be repeated.
    pub fn all(&mut self, name: &str) -> Result<Vec<String>, String> {
        let check = |value: Option<&str>| match value {
            None | Some("") => Err(format!("{} --{name} needs =VALUE", self.keyword)),
            Some(value) => Expander::new(self.escape)
                .check(value)
                .map(|()| value.into()),
        };
        let taken = self.pairs.extract_if(.., |(other, _)| *other == name);
        taken.map(|(_, value)| check(value)).collect()
    }

    /// Takes the value of a flag that may be given once.
    pub fn value(&mut self, name: &str) -> Result<Option<String>, String> {
        let mut values = self.all(name)?;
        if values.len() > 1 {
            return Err(format!("{} --{name} is given twice", self.keyword));
        }
        Ok(values.pop())
    }

    /// Takes a flag whose value must be one of `choices`.
    pub fn choice(&mut self, name: &str, choices: &[&str]) -> Result<Option<String>, String> {
        let value = self.value(name)?;
        let value = value.map(|it| it.replace(['"', '\''], "").to_ascii_lowercase());
        match value {
            Some(value) if !choices.contains(&value.as_str()) => Err(format!(
                "{} --{name} must be {}",
                self.keyword,
                choices.join(" or ")
            )),
            _ => Ok(value),
        }
    }

    /// Takes `--NAME`, `--NAME=true` or `--NAME=false`.
    pub fn switch(&mut self, name: &str) -> Result<Option<bool>, String> {
        for (_, value) in self.pairs.iter_mut().filter(|(other, _)| *other == name) {
            value.get_or_insert("true");
        }
        let value = self.choice(name, &["true", "false"])?;
        Ok(value.map(|value| value == "true"))
    }

    /// Fails if a flag is left.
    pub fn finish(self) -> Result<(), String> {
        match self.pairs.first() {
            Some((name, _)) => Err(format!(
                "{} --{} is not supported",
                self.keyword,
                abridged(name)
            )),
            None => Ok(()),
        }
    }
}
