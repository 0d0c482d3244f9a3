//! A git config file as a plain list of settings, in the order in which git reads them.

use super::config::{Edit, Key, Section, write_header, write_setting};
use super::syntax::{self, Item};

/// One line of a git config file, with its section.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct GitSetting {
    /// The section's name, in lower case.
    pub section: String,
    /// The subsection, as in `[remote "origin"]`.
    pub subsection: Option<Vec<u8>>,
    /// The setting's name, in lower case.
    pub name: String,
    /// `None` stands for a name without `=`, which git reads as true.
    pub value: Option<Vec<u8>>,
}

impl GitSetting {
    /// Returns the setting `key`, such as `remote.origin.url`.
    pub fn new(key: &[u8], value: impl Into<Vec<u8>>) -> Self {
        let lower = |name: &[u8]| String::from_utf8_lossy(name).to_ascii_lowercase();
        let mut parts = key.splitn(2, |&byte| byte == b'.');
        let section = lower(parts.next().unwrap_or_default());
        let rest = parts.next().unwrap_or_default();
        let mut parts = rest.rsplitn(2, |&byte| byte == b'.');
        Self {
            section,
            name: lower(parts.next().unwrap_or_default()),
            subsection: parts.next().map(<[u8]>::to_vec),
            value: Some(value.into()),
        }
    }

    /// Parses a config file, without following its includes. Returns `None` if git would reject it
    /// too, or if it exceeds the parser's limits.
    pub fn parse(text: &[u8]) -> Option<Vec<Self>> {
        let mut section = Section::default();
        let mut settings = Vec::new();
        for item in syntax::parse(text)? {
            match item {
                Item::Header(header, _) => section = header,
                Item::Setting(name, value, _) => settings.push(Self {
                    section: section.name.clone(),
                    subsection: section.sub.clone(),
                    name,
                    value,
                }),
                Item::Comment(_) => {}
            }
        }
        Some(settings)
    }

    /// Returns the text of a config file with `settings`.
    pub fn render(settings: &[Self]) -> Vec<u8> {
        let mut text = Vec::new();
        let mut current = None;
        for setting in settings {
            let section = Section {
                name: setting.section.clone(),
                sub: setting.subsection.clone(),
            };
            if current.as_ref() != Some(&section) {
                write_header(&mut text, &section);
                current = Some(section.clone());
            }
            let name = setting.name.clone();
            let edit = Edit {
                key: Key { section, name },
                values: vec![setting.value.clone()],
            };
            write_setting(&mut text, &edit);
        }
        text
    }

    /// Returns the key with `*` for its subsection, such as `remote.*.url`.
    pub fn pattern(&self) -> String {
        let subsection = if self.subsection.is_some() { ".*" } else { "" };
        format!("{}{subsection}.{}", self.section, self.name)
    }

    /// Returns the value, which is empty for a name without `=`.
    pub fn bytes(&self) -> &[u8] {
        self.value.as_deref().unwrap_or_default()
    }

    /// Returns the value as git reads a boolean, if it is one of git's words for that.
    pub fn boolean(&self) -> Option<bool> {
        let Some(value) = &self.value else {
            return Some(true);
        };
        match value.to_ascii_lowercase().as_slice() {
            b"true" | b"yes" | b"on" | b"1" => Some(true),
            b"false" | b"no" | b"off" | b"0" | b"" => Some(false),
            _ => None,
        }
    }

    /// Returns the same key with another value.
    #[must_use]
    pub fn with_value(&self, value: impl Into<Vec<u8>>) -> Self {
        Self {
            value: Some(value.into()),
            ..self.clone()
        }
    }
}
