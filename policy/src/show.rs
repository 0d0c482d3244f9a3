//! Prints a policy as a policy file, with each rule's origin in a comment beside it.

use std::collections::BTreeSet;
use std::fmt::{self, Write};

use serde::Serialize;

use crate::names::is_variable_name;
use crate::paths::{Disposition, FileRule};
use crate::printable::Printable;
use crate::{Origin, Policy, Rule, SecretKind, SecretSource, SecretSpec, Sourced};

/// Comments line up at this column, unless a line is longer.
const COMMENT_COLUMN: usize = 44;

impl Policy {
    /// Returns a policy file that gives the same decisions as this policy. Each preset (a named set
    /// of rules) is written out as its rules. The system policy's limits (the ceiling) are written
    /// as comments, because no other file may contain them.
    pub fn to_toml(&self) -> String {
        let mut file = TomlWriter::default();
        file.value("image", self.image.as_ref(), self.origins.get("image"));
        file.list("tools", self.with_indexed_origins("tools", &self.tools));
        file.list("setup", self.with_indexed_origins("setup", &self.setup));
        file.value(
            "docker",
            self.docker.then_some(true),
            self.origins.get("docker"),
        );
        file.value(
            "sign_commits",
            self.sign_commits.then_some(true),
            self.origins.get("sign_commits"),
        );
        file.list("volumes", with_origins(&self.volumes));

        file.table("env", None);
        for (name, setting) in &self.env {
            let key = if is_variable_name(name) {
                name.clone()
            } else {
                InlineValue(name).to_string()
            };
            file.value(&key, Some(&setting.value), Some(&setting.origin));
        }

        file.table("resources", None);
        let origin = |key| self.origins.get(&format!("resources.{key}"));
        file.value("cpus", self.resources.cpus, origin("cpus"));
        file.value("memory", self.resources.memory, origin("memory"));
        file.value("disk", self.resources.disk, origin("disk"));
        file.value("timeout", self.resources.timeout, origin("timeout"));

        file.table("files", None);
        file.value(
            "review",
            self.review.then_some(true),
            self.origins.get("files.review"),
        );
        for disposition in [
            Disposition::Hide,
            Disposition::Readonly,
            Disposition::Local,
            Disposition::Hold,
            Disposition::Share,
            Disposition::Mask,
            Disposition::Unmask,
        ] {
            let rules = self.sorted_file_rules(disposition).into_iter();
            file.list(
                &disposition.to_string(),
                rules.map(|rule| (&rule.pattern, Some(&rule.origin))),
            );
        }

        file.table("network", None);
        file.value(
            "mode",
            Some(self.network.mode),
            self.origins.get("network.mode"),
        );
        file.list("allow", with_origins(&self.network.allow));
        file.list("deny", with_origins(&self.network.deny));
        file.list("tunnel", with_origins(&self.network.tunnel));
        file.list("publish", with_origins(&self.network.publish));
        file.list("host_ports", with_origins(&self.network.host_ports));

        for (name, secret) in &self.secrets {
            file.secret(name, secret);
        }
        file.table("decoys", None);
        file.list(
            "files",
            self.with_indexed_origins("decoys.files", &self.decoys),
        );

        file.text + &self.ceiling_as_comments()
    }

    /// Returns the `[ceiling]` table as comment lines, or an empty string if there is no ceiling.
    fn ceiling_as_comments(&self) -> String {
        let mut ceiling = TomlWriter::default();
        ceiling.table("ceiling", None);
        ceiling.list("forbid", with_origins(&self.ceiling.forbid));
        match &self.ceiling.allow {
            Some(allow) if allow.value.is_empty() => {
                ceiling.value("allow", Some::<[Rule; 0]>([]), Some(&allow.origin))
            }
            Some(allow) => ceiling.list("allow", with_origins(&allow.value)),
            None => {}
        }
        if ceiling.text.is_empty() {
            return String::new();
        }

        let mut text = String::from("\n# The system policy also sets these limits:\n");
        text.extend(ceiling.text.lines().map(|line| format!("# {line}\n")));
        text
    }

    /// Returns a preset file that has only this policy's `allow`, `deny` and `tunnel` lists,
    /// without origins.
    pub fn to_preset(&self) -> String {
        let mut file = TomlWriter::default();
        file.table("network", None);
        file.list(
            "allow",
            self.network.allow.iter().map(|rule| (&rule.value, None)),
        );
        file.list(
            "deny",
            self.network.deny.iter().map(|rule| (&rule.value, None)),
        );
        file.list(
            "tunnel",
            self.network.tunnel.iter().map(|host| (&host.value, None)),
        );
        file.text
    }

    /// Returns the file rules for `disposition`, in the order in which they must be printed.
    ///
    /// A `!pattern` negates only the patterns of its own file, but in one printed list it would
    /// negate all earlier patterns. So the files that have a negation come first.
    fn sorted_file_rules(&self, disposition: Disposition) -> Vec<&FileRule> {
        let mut rules: Vec<_> = self
            .files
            .iter()
            .filter(|rule| rule.disposition == disposition)
            .collect();
        let negations = rules.iter().filter(|rule| rule.pattern.starts_with('!'));
        let negating: BTreeSet<_> = negations
            .map(|rule| (rule.origin.layer, &rule.origin.file))
            .collect();
        rules.sort_by_key(|rule| !negating.contains(&(rule.origin.layer, &rule.origin.file)));
        rules
    }

    /// Pairs each item with the origin that `origins` stores under `KEY.INDEX`.
    fn with_indexed_origins<'a>(
        &'a self,
        key: &'a str,
        items: &'a [String],
    ) -> impl Iterator<Item = (&'a String, Option<&'a Origin>)> {
        items
            .iter()
            .enumerate()
            .map(move |(index, item)| (item, self.origins.get(&format!("{key}.{index}"))))
    }
}

/// Pairs each value with its origin, in the form that [`TomlWriter::list`] takes.
fn with_origins<T>(items: &[Sourced<T>]) -> impl Iterator<Item = (&T, Option<&Origin>)> {
    items.iter().map(|item| (&item.value, Some(&item.origin)))
}

/// Builds the text of a TOML file, and leaves out empty tables, lists and values.
#[derive(Default)]
struct TomlWriter<'a> {
    text: String,
    /// The current table's header, which is written only when the table gets its first line.
    pending_header: Option<(String, Option<&'a Origin>)>,
}

impl<'a> TomlWriter<'a> {
    /// Starts a new table. Its header is written only when a line follows.
    fn table(&mut self, name: &str, origin: Option<&'a Origin>) {
        self.pending_header = Some((format!("[{name}]"), origin));
    }

    /// Writes one line, with `origin` as its comment. Writes the table's header first if that is
    /// pending.
    fn line(&mut self, line: &str, origin: Option<&Origin>) {
        if let Some((pending_header, origin)) = self.pending_header.take() {
            if !self.text.is_empty() {
                self.text.push('\n');
            }
            self.line(&pending_header, origin);
        }
        self.text += &match origin {
            Some(origin) => format!("{line:COMMENT_COLUMN$} # {origin}\n"),
            None => format!("{line}\n"),
        };
    }

    /// Writes `key = value`, unless the value is `None`.
    fn value(&mut self, key: &str, value: Option<impl Serialize>, origin: Option<&Origin>) {
        if let Some(value) = value {
            self.line(&format!("{key} = {}", InlineValue(value)), origin);
        }
    }

    /// Writes a list with one item on each line, unless the list is empty.
    fn list<'o>(
        &mut self,
        key: &str,
        items: impl Iterator<Item = (impl Serialize, Option<&'o Origin>)>,
    ) {
        let mut items = items.peekable();
        if items.peek().is_some() {
            self.line(&format!("{key} = ["), None);
            for (item, origin) in items {
                self.line(&format!("  {},", InlineValue(item)), origin);
            }
            self.line("]", None);
        }
    }

    /// Writes a `[secrets.NAME]` table, without the keys that have their default value.
    fn secret(&mut self, name: &str, secret: &'a SecretSpec) {
        let SecretSpec {
            source,
            field,
            optional,
            hosts,
            other_credentials,
            kind,
            guest_file,
            origin,
        } = secret;
        self.table(&format!("secrets.{name}"), Some(origin));
        match source {
            SecretSource::Variable(variable) if variable == name => {}
            SecretSource::Variable(variable) => self.value("variable", Some(variable), None),
            SecretSource::File(path) => self.value("file", Some(path.to_string_lossy()), None),
            SecretSource::Command(words) => self.value("command", Some(words), None),
        }
        self.value("field", field.as_ref(), None);
        self.value("optional", optional.then_some(true), None);
        self.value("hosts", Some(hosts), None);
        if !other_credentials.is_empty() {
            self.value("other_credentials", Some(other_credentials), None);
        }
        if *kind != SecretKind::default() {
            self.value("kind", Some(kind), None);
        }
        self.value("guest_file", guest_file.as_ref(), None);
    }
}

/// Displays a TOML value on one line. The `toml` crate does not escape C1 controls and direction
/// marks, with which a project's file could send commands to the terminal or hide part of a rule.
pub struct InlineValue<T>(pub T);

impl<T: Serialize> fmt::Display for InlineValue<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write_value(&toml::Value::try_from(&self.0).map_err(|_| fmt::Error)?, f)
    }
}

/// Writes `value` as TOML on one line, and escapes every character that is unsafe for a terminal.
fn write_value(value: &toml::Value, f: &mut fmt::Formatter<'_>) -> fmt::Result {
    let separator = |position| if position == 0 { "" } else { ", " };
    match value {
        toml::Value::String(text) => {
            f.write_char('"')?;
            for c in text.chars() {
                match c {
                    '"' | '\\' | '\n' | '\t' => write!(f, "{}", c.escape_debug())?,
                    _ if Printable::is_safe(c) => f.write_char(c)?,
                    _ => write!(f, "\\U{:08X}", u32::from(c))?,
                }
            }
            f.write_char('"')
        }
        toml::Value::Array(items) => {
            f.write_char('[')?;
            for (position, item) in items.iter().enumerate() {
                f.write_str(separator(position))?;
                write_value(item, f)?;
            }
            f.write_char(']')
        }
        toml::Value::Table(table) => {
            f.write_str("{ ")?;
            for (position, (key, item)) in table.iter().enumerate() {
                write!(f, "{}{key} = ", separator(position))?;
                write_value(item, f)?;
            }
            f.write_str(" }")
        }
        other => write!(f, "{other}"),
    }
}
