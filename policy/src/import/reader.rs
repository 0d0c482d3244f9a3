//! What all importers share: walking a file so that no key goes unreported.

use serde::de::DeserializeOwned;

use super::{Context, Finding, Format, Outcome};
use crate::error::ErrorKind;
use crate::syntax::{Node, Source, Value, expected_one_of};
use crate::{At, Document, Error, Hosts, Rule};

/// A value in the file, and the name under which it is reported.
#[derive(Clone)]
pub(super) struct Field<'a> {
    pub name: String,
    /// Its key, or the value itself in a list.
    place: &'a Node,
    pub node: &'a Node,
}

impl<'a> Field<'a> {
    pub fn root(node: &'a Node) -> Self {
        Self {
            name: String::new(),
            place: node,
            node,
        }
    }

    /// `value`, placed at this field.
    pub fn at<T>(&self, value: T) -> At<T> {
        At {
            value,
            span: Some(self.place.span.clone()),
        }
    }

    /// Whether the value asks for nothing.
    pub fn is_off(&self) -> bool {
        match &self.node.value {
            Value::Null | Value::Bool(false) => true,
            Value::String(text) => ["", "none", "deny"].contains(&text.as_str()),
            Value::Array(items) => items.is_empty(),
            Value::Table(entries) => entries.is_empty(),
            _ => false,
        }
    }
}

/// What an importer does with a key that it knows. Each but the first carries its reason.
#[derive(Clone, Copy)]
pub(super) enum Fate {
    /// The importer reads it, and reports on it.
    Read,
    /// A VM gives this anyway.
    Holds(&'static str),
    /// Unless it is off, it grants something that is not carried over.
    Grant(&'static str),
    /// It neither grants nor restricts.
    Unrelated(&'static str),
    /// Unless it is off, it restricts in a way that belljar cannot.
    Unenforceable(&'static str),
}

/// The keys of a table whose fate is [`Fate::Read`].
#[derive(Default)]
pub(super) struct Table<'a>(Vec<(&'a str, Field<'a>)>);

impl<'a> Table<'a> {
    pub fn get(&self, key: &str) -> Option<&Field<'a>> {
        self.0
            .iter()
            .find(|(name, _)| *name == key)
            .map(|(_, field)| field)
    }
}

pub(super) struct Reader<'a> {
    source: &'a Source,
    pub context: Context<'a>,
    pub format: Format,
    pub document: Document,
    report: Vec<(usize, Finding)>,
}

impl<'a> Reader<'a> {
    pub fn new(source: &'a Source, context: Context<'a>, format: Format) -> Self {
        Self {
            source,
            context,
            format,
            document: Document::default(),
            report: Vec::new(),
        }
    }

    pub fn finish(mut self) -> (Document, Vec<Finding>) {
        self.report.sort_by_key(|&(offset, _)| offset);
        (
            self.document,
            self.report
                .into_iter()
                .map(|(_, finding)| finding)
                .collect(),
        )
    }

    pub fn read<T: DeserializeOwned>(&self, field: &Field<'_>) -> Result<T, Error> {
        field.node.read(self.source)
    }

    pub fn flag(&self, field: Option<&Field<'_>>) -> Result<Option<bool>, Error> {
        field.map(|field| self.read(field)).transpose()
    }

    /// Reads a string that must be one of `words`.
    pub fn word(&self, field: &Field<'_>, words: &[&'static str]) -> Result<&'static str, Error> {
        let text: String = self.read(field)?;
        let found = words.iter().find(|word| **word == text).copied();
        found.ok_or_else(|| {
            self.source.error(
                ErrorKind::InvalidSetting,
                field.node.span.clone(),
                format!("unknown value `{text}`: {}", expected_one_of(&text, words)),
            )
        })
    }

    /// The entries of a list, if there is one. An empty list is reported here.
    pub fn items<'n>(&mut self, list: Option<&Field<'n>>) -> Result<Vec<Field<'n>>, Error> {
        let Some(list) = list else {
            return Ok(Vec::new());
        };
        let Value::Array(items) = &list.node.value else {
            return Err(self.error(list, "expected a list, in [brackets]"));
        };
        if items.is_empty() {
            self.holds(list, "the list is empty");
        }
        let named = items.iter().enumerate().map(|(position, node)| {
            let label = [Some(node), node.get("path"), node.get("name")]
                .into_iter()
                .flatten()
                .find_map(Node::as_str);
            let name = match label {
                Some(label) => format!("{} {label:?}", list.name),
                None => format!("{}[{position}]", list.name),
            };
            Field {
                name,
                place: node,
                node,
            }
        });
        Ok(named.collect())
    }

    /// The entries of a table whose keys the user chooses, if there is one.
    pub fn entries<'n>(
        &self,
        table: Option<&Field<'n>>,
    ) -> Result<Vec<(&'n str, Field<'n>)>, Error> {
        let Some(table) = table else {
            return Ok(Vec::new());
        };
        let Value::Table(entries) = &table.node.value else {
            return Err(self.error(table, "expected a table of keys and values"));
        };
        let dot = if table.name.is_empty() { "" } else { "." };
        let given = entries
            .iter()
            .filter(|(_, node)| !matches!(node.value, Value::Null));
        let named = given.filter_map(|(place, node)| {
            let key = place.as_str()?;
            let is_bare = key
                .chars()
                .all(|c| c.is_alphanumeric() || "_-$".contains(c));
            let name = if is_bare {
                format!("{}{dot}{key}", table.name)
            } else {
                format!("{}{dot}{key:?}", table.name)
            };
            Some((key, Field { name, place, node }))
        });
        Ok(named.collect())
    }

    /// Opens a table that is all about the sandbox, so that an unknown key may matter.
    pub fn table<'n>(
        &mut self,
        table: Option<&Field<'n>>,
        keys: &[(&str, Fate)],
    ) -> Result<Table<'n>, Error> {
        self.open(table, keys, false)
    }

    /// Opens a table that also holds the tool's other settings.
    pub fn settings<'n>(
        &mut self,
        table: Option<&Field<'n>>,
        keys: &[(&str, Fate)],
    ) -> Result<Table<'n>, Error> {
        self.open(table, keys, true)
    }

    fn open<'n>(
        &mut self,
        table: Option<&Field<'n>>,
        keys: &[(&str, Fate)],
        has_others: bool,
    ) -> Result<Table<'n>, Error> {
        let mut to_read = Vec::new();
        for (key, field) in self.entries(table)? {
            match keys
                .iter()
                .find(|(known, _)| *known == key)
                .map(|&(_, fate)| fate)
            {
                Some(Fate::Read) => to_read.push((key, field)),
                Some(Fate::Holds(reason)) => self.holds(&field, reason),
                Some(Fate::Grant(_) | Fate::Unenforceable(_)) if field.is_off() => {
                    self.holds(&field, "it is off here too")
                }
                Some(Fate::Grant(reason)) => self.dropped(&field, reason),
                Some(Fate::Unrelated(reason)) => self.unrelated(&field, reason),
                Some(Fate::Unenforceable(reason)) => return Err(self.unenforceable(&field, reason)),
                None => self.unknown(key, &field, keys, has_others)?,
            }
        }
        Ok(Table(to_read))
    }

    /// These tools gain keys every month, so an unknown one is only reported. A slip of the
    /// keyboard is different: it would lose a restriction that its author relies on.
    fn unknown(
        &mut self,
        key: &str,
        field: &Field<'_>,
        keys: &[(&str, Fate)],
        has_others: bool,
    ) -> Result<(), Error> {
        let names: Vec<&str> = keys.iter().map(|&(name, _)| name).collect();
        let is_slip = |known: &&str| {
            let slips = if known.len() < 10 { 1 } else { 2 };
            key.len().abs_diff(known.len()) <= slips
                && strsim::osa_distance(&key.to_lowercase(), &known.to_lowercase()) <= slips
        };
        // MXC refuses unknown keys itself.
        if names.iter().any(is_slip) || (self.format == Format::Mxc && !has_others) {
            let message = format!("unknown key `{key}`: {}", expected_one_of(key, &names));
            return Err(self.source.error(
                ErrorKind::UnknownKey,
                field.place.span.clone(),
                message,
            ));
        }
        if has_others {
            self.unrelated(field, "it is not about the sandbox");
        } else {
            self.dropped(
                field,
                "belljar does not know this key; if it restricts something, that is not enforced",
            );
        }
        Ok(())
    }

    pub fn note(
        &mut self,
        field: &Field<'_>,
        outcome: Outcome,
        warning: bool,
        reason: impl Into<String>,
    ) {
        let offset = field.place.span.start;
        let (line, key) = (self.source.line(offset), field.name.clone());
        self.report.push((
            offset,
            Finding {
                line,
                key,
                outcome,
                reason: reason.into(),
                warning,
            },
        ));
    }

    pub fn carried(&mut self, field: &Field<'_>, result: impl Into<String>) {
        self.note(field, Outcome::CarriedOver, false, result);
    }

    pub fn holds(&mut self, field: &Field<'_>, reason: impl Into<String>) {
        self.note(field, Outcome::AlreadyTrue, false, reason);
    }

    pub fn dropped(&mut self, field: &Field<'_>, reason: impl Into<String>) {
        self.note(field, Outcome::Dropped, true, reason);
    }

    pub fn unrelated(&mut self, field: &Field<'_>, reason: impl Into<String>) {
        self.note(field, Outcome::Dropped, false, reason);
    }

    /// Creates an error that says that `field` is invalid.
    pub fn error(&self, field: &Field<'_>, message: impl std::fmt::Display) -> Error {
        let message = format!("{}: {message}", field.name);
        self.source
            .error(ErrorKind::InvalidSetting, field.place.span.clone(), message)
    }

    /// Creates an error that says that belljar cannot enforce the restriction in `field`.
    pub fn unenforceable(&self, field: &Field<'_>, reason: impl std::fmt::Display) -> Error {
        let message = format!(
            "{}: belljar cannot enforce this restriction: {reason}",
            field.name
        );
        self.source
            .error(ErrorKind::Unenforceable, field.place.span.clone(), message)
    }

    /// Carries over a grant of network access.
    pub fn allow(&mut self, field: &Field<'_>, rule: Rule) {
        let is_loopback = |name: &crate::HostName| {
            name.as_str() == "localhost" || name.ip().is_some_and(|ip| ip.is_loopback())
        };
        if rule.host.exact().is_some_and(is_loopback) {
            return self.dropped(
                field,
                "the guest has its own loopback; open one of the host's ports with --host-port",
            );
        }
        if matches!(rule.host.hosts, Hosts::Range(_)) {
            let result = format!(
                "allow {rule}, but only for public addresses that are dialled as such: allow names by name"
            );
            self.note(field, Outcome::CarriedOver, true, result);
        } else {
            self.carried(field, format!("allow {rule}"));
        }
        self.document.allow(field.at(rule));
    }

    /// Carries over a denial of network access.
    pub fn deny(&mut self, field: &Field<'_>, rule: Rule) {
        self.carried(field, format!("deny {rule}"));
        self.document.network.deny.push(field.at(rule));
    }
}
