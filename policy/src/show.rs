//! Writes a policy as a policy file, with the origin of each rule beside it.

use std::collections::BTreeSet;
use std::fmt::{self, Write};

use serde::Serialize;

use crate::paths::{Disposition, FileRule};
use crate::printable::Printable;
use crate::{Origin, Policy, Rule, SecretKind, SecretSource, SecretSpec, Sourced};

/// Comments line up at this column, unless a line is longer.
const COMMENT_COLUMN: usize = 44;

impl Policy {
    /// This policy as a file that decides the same when it is read back. Presets are spelled out.
    /// The ceiling is in comments, since only the machine's file may hold one.
    pub fn to_toml(&self) -> String {
        let mut file = File::default();
        file.value("image", self.image.as_ref(), self.origins.get("image"));
        file.list("setup", self.numbered("setup", &self.setup));
        file.value(
            "docker",
            self.docker.then_some(true),
            self.origins.get("docker"),
        );

        file.table("resources", None);
        let origin = |key| self.origins.get(&format!("resources.{key}"));
        file.value("cpus", self.resources.cpus, origin("cpus"));
        file.value("memory", self.resources.memory, origin("memory"));
        file.value("disk", self.resources.disk, origin("disk"));
        file.value("timeout", self.resources.timeout, origin("timeout"));

        file.table("files", None);
        for disposition in [
            Disposition::Hide,
            Disposition::Readonly,
            Disposition::Local,
            Disposition::Hold,
            Disposition::Share,
        ] {
            let rules = self.file_rules(disposition).into_iter();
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
        file.list("allow", sourced(&self.network.allow));
        file.list("deny", sourced(&self.network.deny));
        file.list("tunnel", sourced(&self.network.tunnel));

        for (name, secret) in &self.secrets {
            file.secret(name, secret);
        }
        file.table("decoys", None);
        file.list("files", self.numbered("decoys.files", &self.decoys));

        let mut ceiling = File::default();
        ceiling.table("ceiling", None);
        ceiling.list("forbid", sourced(&self.ceiling.forbid));
        match &self.ceiling.allow {
            Some(allow) if allow.value.is_empty() => {
                ceiling.value("allow", Some::<[Rule; 0]>([]), Some(&allow.origin))
            }
            allow => ceiling.list(
                "allow",
                sourced(allow.as_ref().map_or(&[], |allow| &allow.value)),
            ),
        }
        if !ceiling.text.is_empty() {
            file.text
                .push_str("\n# On this machine, whatever is allowed above:\n");
            file.text
                .extend(ceiling.text.lines().map(|line| format!("# {line}\n")));
        }
        file.text
    }

    /// The network's rules alone, as a preset's file.
    pub fn to_preset(&self) -> String {
        let mut file = File::default();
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

    /// A `!pattern` takes back only its own file's patterns, but in one list it takes back all that
    /// come before it. So the files that have one go first.
    fn file_rules(&self, disposition: Disposition) -> Vec<&FileRule> {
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

    fn numbered<'a>(
        &'a self,
        key: &'a str,
        items: &'a [String],
    ) -> impl Iterator<Item = (&'a String, Option<&'a Origin>)> {
        items
            .iter()
            .enumerate()
            .map(move |(number, item)| (item, self.origins.get(&format!("{key}.{number}"))))
    }
}

fn sourced<T>(items: &[Sourced<T>]) -> impl Iterator<Item = (&T, Option<&Origin>)> {
    items.iter().map(|item| (&item.value, Some(&item.origin)))
}

#[derive(Default)]
struct File<'a> {
    text: String,
    /// A table's header, which is written only if something follows it.
    header: Option<(String, Option<&'a Origin>)>,
}

impl<'a> File<'a> {
    fn table(&mut self, name: &str, origin: Option<&'a Origin>) {
        self.header = Some((format!("[{name}]"), origin));
    }

    fn line(&mut self, line: &str, origin: Option<&Origin>) {
        if let Some((header, origin)) = self.header.take() {
            if !self.text.is_empty() {
                self.text.push('\n');
            }
            self.line(&header, origin);
        }
        self.text += &match origin {
            Some(origin) => format!("{line:COMMENT_COLUMN$} # {origin}\n"),
            None => format!("{line}\n"),
        };
    }

    fn value(&mut self, key: &str, value: Option<impl Serialize>, origin: Option<&Origin>) {
        if let Some(value) = value {
            self.line(&format!("{key} = {}", Inline(value)), origin);
        }
    }

    fn list<'o>(
        &mut self,
        key: &str,
        items: impl Iterator<Item = (impl Serialize, Option<&'o Origin>)>,
    ) {
        let mut items = items.peekable();
        if items.peek().is_some() {
            self.line(&format!("{key} = ["), None);
            items.for_each(|(item, origin)| self.line(&format!("  {},", Inline(item)), origin));
            self.line("]", None);
        }
    }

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
            SecretSource::Variable(variable) => {
                self.value("variable", (variable != name).then_some(variable), None)
            }
            SecretSource::File(path) => self.value("file", Some(path.to_string_lossy()), None),
            SecretSource::Command(words) => self.value("command", Some(words), None),
        }
        self.value("field", field.as_ref(), None);
        self.value("optional", optional.then_some(true), None);
        self.value("hosts", Some(hosts), None);
        self.value(
            "other_credentials",
            Some(other_credentials).filter(|paths| !paths.is_empty()),
            None,
        );
        self.value(
            "kind",
            Some(kind).filter(|&&kind| kind != SecretKind::default()),
            None,
        );
        self.value("guest_file", guest_file.as_ref(), None);
    }
}

/// A TOML value on one line. The `toml` crate leaves in C1 controls and direction marks, which
/// would let a project's file act on the terminal or hide part of a rule.
struct Inline<T>(T);

impl<T: Serialize> fmt::Display for Inline<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write_value(&toml::Value::try_from(&self.0).map_err(|_| fmt::Error)?, f)
    }
}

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
