//! Compares git config files key by key, and edits them without disturbing their layout.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::fmt;
use std::ops::Range;

use super::syntax::{self, Item};

/// A setting's value. `None` stands for a name without `=`, which git reads as true.
pub(crate) type Value = Option<Vec<u8>>;

/// A section header: `[name]` or `[name "sub"]`.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub(crate) struct Section {
    /// In lower case.
    pub(crate) name: String,
    pub(crate) sub: Option<Vec<u8>>,
}

/// The full name of a setting, such as `remote.origin.url`.
#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub(crate) struct Key {
    pub(crate) section: Section,
    /// In lower case.
    pub(crate) name: String,
}

impl Key {
    /// Returns whether this key is `section.name`, with no subsection.
    pub(crate) fn is_named(&self, section: &str, name: &str) -> bool {
        self.section.name == section && self.section.sub.is_none() && self.name == name
    }
}

impl fmt::Display for Key {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}.", self.section.name)?;
        if let Some(sub) = &self.section.sub {
            write!(f, "{}.", sub.escape_ascii())?;
        }
        f.write_str(&self.name)
    }
}

/// A change to one key. It replaces all of the key's values, and removes the key if `values` is
/// empty.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Edit {
    pub(crate) key: Key,
    pub(crate) values: Vec<Value>,
}

/// A section header and the settings up to the next header. The ranges are offsets in the text.
#[derive(Clone, Debug, Default)]
struct Block {
    section: Section,
    header: Range<usize>,
    settings: Vec<(Key, Range<usize>)>,
}

/// A parsed config file, with its original text.
#[derive(Clone, Debug, Default)]
pub(crate) struct Config {
    text: Vec<u8>,
    blocks: Vec<Block>,
    values: BTreeMap<Key, Vec<Value>>,
    comments: Vec<Vec<u8>>,
}

impl Config {
    /// Parses a config file. Returns `None` if git would reject it too, or if it exceeds the
    /// parser's limits.
    pub(crate) fn parse(text: &[u8]) -> Option<Self> {
        let items = syntax::parse(text)?;
        let mut config = Self {
            text: text.to_vec(),
            ..Self::default()
        };
        for item in items {
            config.add(item);
        }
        Some(config)
    }

    /// Records a parsed item. A setting before the first header gets a section with an empty name.
    fn add(&mut self, item: Item) {
        match item {
            Item::Comment(comment) => self.comments.push(comment),
            Item::Header(section, header) => self.blocks.push(Block {
                section,
                header,
                settings: Vec::new(),
            }),
            Item::Setting(name, value, span) => {
                if self.blocks.is_empty() {
                    self.blocks.push(Block::default());
                }
                if let Some(block) = self.blocks.last_mut() {
                    let section = block.section.clone();
                    let key = Key { section, name };
                    self.values.entry(key.clone()).or_default().push(value);
                    block.settings.push((key, span));
                }
            }
        }
    }

    pub(crate) fn text(&self) -> &[u8] {
        &self.text
    }

    pub(crate) fn comments(&self) -> &[Vec<u8>] {
        &self.comments
    }

    /// Returns every key and value. A key with several values appears once for each. Skips settings
    /// that have no `=`.
    pub(crate) fn settings(&self) -> impl Iterator<Item = (&Key, &[u8])> {
        self.values.iter().flat_map(|(key, values)| {
            let values = values.iter().flatten();
            values.map(move |value| (key, value.as_slice()))
        })
    }

    /// Returns every key in the sections called `name`, with any subsection.
    pub(crate) fn keys_in<'a>(&'a self, name: &'a str) -> impl Iterator<Item = &'a Key> {
        let first = Key {
            section: Section {
                name: name.into(),
                sub: None,
            },
            name: String::new(),
        };
        let keys = self.values.range(first..).map(|(key, _)| key);
        keys.take_while(move |key| key.section.name == name)
    }

    /// Returns whether `remote.NAME.url` is set.
    pub(crate) fn has_remote(&self, name: &[u8]) -> bool {
        let section = Section {
            name: "remote".into(),
            sub: Some(name.into()),
        };
        let name = "url".into();
        self.values.contains_key(&Key { section, name })
    }

    /// Returns the last value of `section.name`, which is the one that git uses. Skips settings
    /// that have no `=`.
    pub(crate) fn last(&self, section: &str, name: &str) -> Option<&[u8]> {
        let matching = self
            .settings()
            .filter(|(key, _)| key.is_named(section, name));
        matching.last().map(|(_, value)| value)
    }

    /// Returns the values of `key` in file order, or an empty slice if the key is not set.
    pub(crate) fn values(&self, key: &Key) -> &[Value] {
        self.values.get(key).map_or(&[], Vec::as_slice)
    }

    /// Returns the edits that turn `base` into this config, in file order. The removals come last.
    pub(crate) fn edits_since(&self, base: &Self) -> Vec<Edit> {
        let mut seen = HashSet::new();
        let blocks = self.blocks.iter().chain(&base.blocks);
        blocks
            .flat_map(|block| &block.settings)
            .filter(|(key, _)| seen.insert(key) && self.values(key) != base.values(key))
            .map(|(key, _)| Edit {
                key: key.clone(),
                values: self.values(key).to_vec(),
            })
            .collect()
    }

    /// Returns whether this config has changed the key of `edit` since `base`, to a different value
    /// than `edit` sets.
    pub(crate) fn conflicts_with(&self, edit: &Edit, base: &Self) -> bool {
        let current = self.values(&edit.key);
        current != base.values(&edit.key) && current != edit.values
    }

    /// Returns this config with `edits` applied, and all other text unchanged. Returns `None` if
    /// the result would not parse to exactly the requested settings.
    pub(crate) fn edited(&self, edits: &[Edit]) -> Option<Self> {
        let by_key: HashMap<_, _> = edits.iter().map(|edit| (&edit.key, edit)).collect();
        let mut added: HashMap<&Section, Vec<&Edit>> = HashMap::new();
        for edit in edits.iter().filter(|e| !self.values.contains_key(&e.key)) {
            added.entry(&edit.key.section).or_default().push(edit);
        }

        // Rewrite the existing sections. A section that loses all of its settings loses its header.
        let mut written = HashSet::new();
        let mut out = Vec::new();
        // The offset up to which the original text has been copied or skipped.
        let mut copied = 0;
        for block in &self.blocks {
            let new = added.remove(&block.section).unwrap_or_default();
            let removed = |key| by_key.get(key).is_some_and(|edit| edit.values.is_empty());
            let emptied = block.settings.iter().all(|(key, _)| removed(key));
            out.extend(self.text.get(copied..block.header.start)?);
            if !(emptied && new.is_empty()) || block.settings.is_empty() {
                out.extend(self.text.get(block.header.clone())?);
            }
            copied = block.header.end;
            for (key, span) in &block.settings {
                out.extend(self.text.get(copied..span.start)?);
                match by_key.get(key) {
                    Some(edit) if written.insert(key) => write_setting(&mut out, edit),
                    Some(_) => {}
                    None => out.extend(self.text.get(span.clone())?),
                }
                copied = span.end;
            }
            for edit in new {
                write_setting(&mut out, edit);
            }
        }
        out.extend(self.text.get(copied..)?);

        // Append the new sections.
        for edit in edits {
            if let Some(new) = added.remove(&edit.key.section) {
                write_header(&mut out, &edit.key.section);
                for edit in new {
                    write_setting(&mut out, edit);
                }
            }
        }

        // Parse the result, to check that the edits and nothing else took effect.
        let result = Self::parse(&out)?;
        let has_all_edits = edits.iter().all(|e| result.values(&e.key) == e.values);
        let changed = result.edits_since(self);
        let has_only_edits = changed.iter().all(|e| by_key.contains_key(&e.key));
        (has_all_edits && has_only_edits).then_some(result)
    }
}

/// Appends a newline, unless `out` is empty or already ends with one.
fn start_line(out: &mut Vec<u8>) {
    if out.last().is_some_and(|&byte| byte != b'\n') {
        out.push(b'\n');
    }
}

pub(super) fn write_header(out: &mut Vec<u8>, section: &Section) {
    start_line(out);
    out.push(b'[');
    out.extend(section.name.bytes());
    if let Some(sub) = &section.sub {
        out.push(b' ');
        write_escaped(out, sub, true);
    }
    out.extend(b"]\n");
}

/// Appends one line for each value of `edit`.
pub(super) fn write_setting(out: &mut Vec<u8>, edit: &Edit) {
    for value in &edit.values {
        start_line(out);
        out.push(b'\t');
        out.extend(edit.key.name.bytes());
        if let Some(value) = value {
            let special = |byte: &u8| b"#;".contains(byte) || byte.is_ascii_control();
            let quoted = value.trim_ascii() != value || value.iter().any(special);
            out.extend(b" = ");
            write_escaped(out, value, quoted);
        }
        out.push(b'\n');
    }
}

/// Appends `text` with git's escapes, in double quotes if `quoted` is true.
fn write_escaped(out: &mut Vec<u8>, text: &[u8], quoted: bool) {
    if quoted {
        out.push(b'"');
    }
    for &byte in text {
        match byte {
            b'\n' => out.extend(b"\\n"),
            b'"' | b'\\' => out.extend([b'\\', byte]),
            _ => out.push(byte),
        }
    }
    if quoted {
        out.push(b'"');
    }
}
