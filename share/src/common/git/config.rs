//! Git's config files, compared by key and edited in place.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::fmt;
use std::ops::Range;

use super::syntax::{self, Item};

/// A value, or none for a name that stands alone, which means true.
pub(crate) type Value = Option<Vec<u8>>;

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub(crate) struct Section {
    /// In lower case.
    pub(crate) name: String,
    pub(crate) sub: Option<Vec<u8>>,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub(crate) struct Key {
    pub(crate) section: Section,
    /// In lower case.
    pub(crate) name: String,
}

impl Key {
    pub(crate) fn is(&self, section: &str, name: &str) -> bool {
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

/// All the values that a key is to have. With none it is removed.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Edit {
    pub(crate) key: Key,
    pub(crate) values: Vec<Value>,
}

/// A section's header, and the settings up to the next one.
#[derive(Clone, Debug, Default)]
struct Block {
    section: Section,
    header: Range<usize>,
    settings: Vec<(Key, Range<usize>)>,
}

#[derive(Clone, Debug, Default)]
pub(crate) struct Config {
    text: Vec<u8>,
    blocks: Vec<Block>,
    values: BTreeMap<Key, Vec<Value>>,
    comments: Vec<Vec<u8>>,
}

impl Config {
    /// Returns `None` for what git would refuse too.
    pub(crate) fn parse(text: &[u8]) -> Option<Self> {
        syntax::parse(text).map(|items| {
            let mut config = Self {
                text: text.to_vec(),
                ..Self::default()
            };
            items.into_iter().for_each(|item| config.add(item));
            config
        })
    }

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

    /// Every key with each of its values.
    pub(crate) fn settings(&self) -> impl Iterator<Item = (&Key, &[u8])> {
        self.values.iter().flat_map(|(key, values)| {
            let values = values.iter().flatten();
            values.map(move |value| (key, value.as_slice()))
        })
    }

    /// Every key in a section called `name`, whatever its subsection.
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

    pub(crate) fn has_remote(&self, name: &[u8]) -> bool {
        let section = Section {
            name: "remote".into(),
            sub: Some(name.into()),
        };
        let name = "url".into();
        self.values.contains_key(&Key { section, name })
    }

    /// The value that counts, for a key without a subsection.
    pub(crate) fn last(&self, section: &str, name: &str) -> Option<&[u8]> {
        let matching = self.settings().filter(|(key, _)| key.is(section, name));
        matching.last().map(|(_, value)| value)
    }

    pub(crate) fn values(&self, key: &Key) -> &[Value] {
        self.values.get(key).map_or(&[], Vec::as_slice)
    }

    /// What turns `base` into this, in the order of the file.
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

    /// Whether this has its own, different change to the key that `edit` changes in `base`.
    pub(crate) fn conflicts_with(&self, edit: &Edit, base: &Self) -> bool {
        let ours = self.values(&edit.key);
        ours != base.values(&edit.key) && ours != edit.values
    }

    /// This file with `edits` made, and all else left as it is written.
    pub(crate) fn edited(&self, edits: &[Edit]) -> Option<Self> {
        let by_key: HashMap<_, _> = edits.iter().map(|edit| (&edit.key, edit)).collect();
        let mut added: HashMap<&Section, Vec<&Edit>> = HashMap::new();
        for edit in edits.iter().filter(|e| !self.values.contains_key(&e.key)) {
            added.entry(&edit.key.section).or_default().push(edit);
        }
        let mut written = HashSet::new();
        let (mut out, mut copied) = (Vec::new(), 0);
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
            new.iter().for_each(|edit| write_setting(&mut out, edit));
        }
        out.extend(self.text.get(copied..)?);
        for edit in edits {
            if let Some(new) = added.remove(&edit.key.section) {
                write_header(&mut out, &edit.key.section);
                new.iter().for_each(|edit| write_setting(&mut out, edit));
            }
        }

        // Whatever the layout did, the result must mean exactly what was asked.
        let result = Self::parse(&out)?;
        let asked = edits.iter().all(|e| result.values(&e.key) == e.values);
        let changed = result.edits_since(self);
        (asked && changed.iter().all(|e| by_key.contains_key(&e.key))).then_some(result)
    }
}

fn start_line(out: &mut Vec<u8>) {
    if out.last().is_some_and(|&byte| byte != b'\n') {
        out.push(b'\n');
    }
}

fn write_header(out: &mut Vec<u8>, section: &Section) {
    start_line(out);
    out.push(b'[');
    out.extend(section.name.bytes());
    if let Some(sub) = &section.sub {
        out.push(b' ');
        write_text(out, sub, true);
    }
    out.extend(b"]\n");
}

fn write_setting(out: &mut Vec<u8>, edit: &Edit) {
    for value in &edit.values {
        start_line(out);
        out.push(b'\t');
        out.extend(edit.key.name.bytes());
        if let Some(value) = value {
            let special = |byte: &u8| b"#;".contains(byte) || byte.is_ascii_control();
            let quoted = value.trim_ascii() != value || value.iter().any(special);
            out.extend(b" = ");
            write_text(out, value, quoted);
        }
        out.push(b'\n');
    }
}

fn write_text(out: &mut Vec<u8>, text: &[u8], quoted: bool) {
    out.extend(quoted.then_some(b'"'));
    for &byte in text {
        match byte {
            b'\n' => out.extend(b"\\n"),
            b'"' | b'\\' => out.extend([b'\\', byte]),
            _ => out.push(byte),
        }
    }
    out.extend(quoted.then_some(b'"'));
}
