//! The code that all importers share. [`Reader`] walks a file, builds the [`Document`], and makes
//! sure that every key appears in the report.
//!
//! The importers convert other sandbox tools' policy files. The report is a list of [`Finding`]s,
//! which tell the user what became of each key.

use serde::de::DeserializeOwned;

use super::{Context, Finding, Format, Outcome};
use crate::error::ErrorKind;
use crate::syntax::{Node, Source, Value, spelling_hint};
use crate::{At, Document, Error, Hosts, Rule};

/// A value in the file, with the name that the report uses for it.
#[derive(Clone)]
pub(super) struct Field<'a> {
    pub name: String,
    /// The node that errors and reports point at: the value's key, or the value itself in a list.
    anchor: &'a Node,
    pub node: &'a Node,
}

impl<'a> Field<'a> {
    /// Returns the field for the whole file. Its name is empty.
    pub fn root(node: &'a Node) -> Self {
        Self {
            name: String::new(),
            anchor: node,
            node,
        }
    }

    /// Returns `value` with this field's position.
    pub fn at<T>(&self, value: T) -> At<T> {
        At {
            value,
            span: Some(self.anchor.span.clone()),
        }
    }

    /// Returns whether the value is null, false, empty, `"none"` or `"deny"`.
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

/// How an importer handles a key that it knows. Each string is the reason that the user is shown.
#[derive(Clone, Copy)]
pub(super) enum KeyAction {
    /// The importer parses the key, and reports on it itself.
    Parse,
    /// The VM already behaves as the key asks.
    AlreadyTrue(&'static str),
    /// The key grants something that belljar does not. Unless it is off, it is dropped with a
    /// warning.
    DroppedGrant(&'static str),
    /// The key neither grants nor restricts anything.
    Unrelated(&'static str),
    /// The key is a restriction that belljar cannot enforce. Unless it is off, the import fails.
    Unenforceable(&'static str),
}

/// The fields of a table whose action is [`KeyAction::Parse`].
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

/// The state of one import.
pub(super) struct Reader<'a> {
    source: &'a Source,
    pub context: Context<'a>,
    pub format: Format,
    pub document: Document,
    /// Each finding, with the byte offset of its key.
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

    /// Returns the document, and the findings in the file's order.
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

    /// Deserializes the field's value.
    pub fn read<T: DeserializeOwned>(&self, field: &Field<'_>) -> Result<T, Error> {
        field.node.read(self.source)
    }

    /// Deserializes a Boolean field, if it is present.
    pub fn read_bool(&self, field: Option<&Field<'_>>) -> Result<Option<bool>, Error> {
        field.map(|field| self.read(field)).transpose()
    }

    /// Reads a string that must be one of `keywords`.
    pub fn read_keyword(
        &self,
        field: &Field<'_>,
        keywords: &[&'static str],
    ) -> Result<&'static str, Error> {
        let text: String = self.read(field)?;
        let found = keywords.iter().find(|keyword| **keyword == text).copied();
        found.ok_or_else(|| {
            self.source.error(
                ErrorKind::InvalidSetting,
                field.node.span.clone(),
                format!("unknown value `{text}`: {}", spelling_hint(&text, keywords)),
            )
        })
    }

    /// Returns the items of a list, or none if the list is absent. Adds an empty list to the
    /// report, and fails if the value is not a list.
    pub fn items<'n>(&mut self, list: Option<&Field<'n>>) -> Result<Vec<Field<'n>>, Error> {
        let Some(list) = list else {
            return Ok(Vec::new());
        };
        let Value::Array(items) = &list.node.value else {
            return Err(self.error(list, "expected a list, in [brackets]"));
        };
        if items.is_empty() {
            self.report_already_true(list, "the list is empty");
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
                anchor: node,
                node,
            }
        });
        Ok(named.collect())
    }

    /// Returns the non-null entries of a table whose keys the user chooses, or none if the table is
    /// absent. Fails if the value is not a table.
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
        let named = given.filter_map(|(anchor, node)| {
            let key = anchor.as_str()?;
            let is_bare = key
                .chars()
                .all(|c| c.is_alphanumeric() || "_-$".contains(c));
            let name = if is_bare {
                format!("{}{dot}{key}", table.name)
            } else {
                format!("{}{dot}{key:?}", table.name)
            };
            Some((key, Field { name, anchor, node }))
        });
        Ok(named.collect())
    }

    /// Applies the action in `keys` to each key of a table, and returns the fields to parse. Every
    /// other key is added to the report. An absent table counts as empty.
    ///
    /// The table has only sandbox settings, so an unknown key may matter, and gets a warning. Fails
    /// on a restriction that belljar cannot enforce, and on some unknown keys: see
    /// [`Self::handle_unknown_key`].
    pub fn table<'n>(
        &mut self,
        table: Option<&Field<'n>>,
        keys: &[(&str, KeyAction)],
    ) -> Result<Table<'n>, Error> {
        self.read_table(table, keys, false)
    }

    /// Like [`Self::table`], for a table that also has the tool's other settings. An unknown key
    /// gets no warning.
    pub fn mixed_table<'n>(
        &mut self,
        table: Option<&Field<'n>>,
        keys: &[(&str, KeyAction)],
    ) -> Result<Table<'n>, Error> {
        self.read_table(table, keys, true)
    }

    /// Does the work of [`Self::table`] and, with `has_other_settings`, of [`Self::mixed_table`].
    fn read_table<'n>(
        &mut self,
        table: Option<&Field<'n>>,
        keys: &[(&str, KeyAction)],
        has_other_settings: bool,
    ) -> Result<Table<'n>, Error> {
        let mut to_parse = Vec::new();
        for (key, field) in self.entries(table)? {
            let known = keys.iter().find(|(name, _)| *name == key);
            match known.map(|&(_, action)| action) {
                Some(KeyAction::Parse) => to_parse.push((key, field)),
                Some(KeyAction::AlreadyTrue(reason)) => self.report_already_true(&field, reason),
                Some(KeyAction::DroppedGrant(_) | KeyAction::Unenforceable(_))
                    if field.is_off() =>
                {
                    self.report_already_true(&field, "it is off here too")
                }
                Some(KeyAction::DroppedGrant(reason)) => self.report_dropped(&field, reason),
                Some(KeyAction::Unrelated(reason)) => self.report_unrelated(&field, reason),
                Some(KeyAction::Unenforceable(reason)) => {
                    return Err(self.unenforceable_error(&field, reason));
                }
                None => self.handle_unknown_key(key, &field, keys, has_other_settings)?,
            }
        }
        Ok(Table(to_parse))
    }

    /// Reports an unknown key and goes on, because the imported tools gain new keys every month.
    /// Fails instead if the key looks like a typo of a known key, since a typo would lose a
    /// restriction that its author relies on. In an MXC file, also fails on any unknown key in a
    /// table that has only sandbox settings.
    fn handle_unknown_key(
        &mut self,
        key: &str,
        field: &Field<'_>,
        keys: &[(&str, KeyAction)],
        has_other_settings: bool,
    ) -> Result<(), Error> {
        let names: Vec<&str> = keys.iter().map(|&(name, _)| name).collect();
        let is_typo_of = |known: &&str| {
            let max_edits = if known.len() < 10 { 1 } else { 2 };
            key.len().abs_diff(known.len()) <= max_edits
                && strsim::osa_distance(&key.to_lowercase(), &known.to_lowercase()) <= max_edits
        };
        // MXC refuses unknown keys itself.
        if names.iter().any(is_typo_of) || (self.format == Format::Mxc && !has_other_settings) {
            let message = format!("unknown key `{key}`: {}", spelling_hint(key, &names));
            return Err(self.source.error(
                ErrorKind::UnknownKey,
                field.anchor.span.clone(),
                message,
            ));
        }
        if has_other_settings {
            self.report_unrelated(field, "it is not about the sandbox");
        } else {
            self.report_dropped(
                field,
                "belljar does not know this key; if it restricts something, that is not enforced",
            );
        }
        Ok(())
    }

    /// Adds a finding for `field` to the report.
    pub fn report_outcome(
        &mut self,
        field: &Field<'_>,
        outcome: Outcome,
        warning: bool,
        reason: impl Into<String>,
    ) {
        let offset = field.anchor.span.start;
        let line = self.source.line(offset);
        let key = field.name.clone();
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

    /// Reports that `field` was converted to the rule that `result` describes.
    pub fn report_carried_over(&mut self, field: &Field<'_>, result: impl Into<String>) {
        self.report_outcome(field, Outcome::CarriedOver, false, result);
    }

    /// Reports that `field` needs no rule.
    pub fn report_already_true(&mut self, field: &Field<'_>, reason: impl Into<String>) {
        self.report_outcome(field, Outcome::AlreadyTrue, false, reason);
    }

    /// Reports, with a warning, that `field` was left out.
    pub fn report_dropped(&mut self, field: &Field<'_>, reason: impl Into<String>) {
        self.report_outcome(field, Outcome::Dropped, true, reason);
    }

    /// Reports, without a warning, that `field` was left out because it has no effect.
    pub fn report_unrelated(&mut self, field: &Field<'_>, reason: impl Into<String>) {
        self.report_outcome(field, Outcome::Dropped, false, reason);
    }

    /// Creates an error that says that `field` is invalid.
    pub fn error(&self, field: &Field<'_>, message: impl std::fmt::Display) -> Error {
        let message = format!("{}: {message}", field.name);
        self.source.error(
            ErrorKind::InvalidSetting,
            field.anchor.span.clone(),
            message,
        )
    }

    /// Creates an error that says that belljar cannot enforce the restriction in `field`.
    pub fn unenforceable_error(&self, field: &Field<'_>, reason: impl std::fmt::Display) -> Error {
        let message = format!(
            "{}: belljar cannot enforce this restriction: {reason}",
            field.name
        );
        self.source
            .error(ErrorKind::Unenforceable, field.anchor.span.clone(), message)
    }

    /// Adds an allow rule to the document and reports it. A rule for `localhost` or a loopback
    /// address is reported as dropped instead, because the guest has its own loopback.
    pub fn allow(&mut self, field: &Field<'_>, rule: Rule) {
        let is_loopback = |name: &crate::HostName| {
            name.as_str() == "localhost" || name.ip().is_some_and(|ip| ip.is_loopback())
        };
        if rule.host.exact().is_some_and(is_loopback) {
            return self.report_dropped(
                field,
                "the guest has its own loopback; open one of the host's ports with --host-port",
            );
        }
        if matches!(rule.host.hosts, Hosts::Range(_)) {
            let result = format!(
                "allow {rule}, but only for direct connections to public addresses: a host name needs its own rule"
            );
            self.report_outcome(field, Outcome::CarriedOver, true, result);
        } else {
            self.report_carried_over(field, format!("allow {rule}"));
        }
        self.document.allow(field.at(rule));
    }

    /// Adds a deny rule to the document and reports it.
    pub fn deny(&mut self, field: &Field<'_>, rule: Rule) {
        self.report_carried_over(field, format!("deny {rule}"));
        self.document.network.deny.push(field.at(rule));
    }
}
