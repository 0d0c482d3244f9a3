//! The files that a guest gets for its agent: scripts, instructions, skills and settings.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::{fs, io};

use belljar_policy::{Policy, SecretSource};
use belljar_supervisor::spec::{FileTemplate, LateValue};
use serde_json::Value;

use super::definition::HomePath;
use super::home::Home;
use super::redact::{Redactor, Text};
use super::settings::{self, Format, Table};
use super::{AppliedRecipe, PROGRAMS, Recipe, git, login};
use crate::event::Event;
use crate::host_info::HostInfo;
use crate::printable;

const GUIDE: &str = include_str!("guide.md");

const MAX_FILE_BYTES: u64 = 1 << 20;
/// Claude Code's settings grow with every project, though little of them is kept.
const MAX_SETTINGS_BYTES: u64 = 16 << 20;
/// All files travel in one message, of at most 16 MiB.
const MAX_TOTAL_BYTES: usize = 8 << 20;
const MAX_ENTRIES: usize = 4000;
const MAX_DEPTH: usize = 16;
/// Claude Code knows an approved key by this many characters at its end.
const PLACEHOLDER_END: usize = 20;

/// See [`AppliedRecipe::guest_files`].
pub(super) fn collect(
    applied: &AppliedRecipe,
    workspace: &Path,
    workdir: &Path,
    policy: &Policy,
    host: &HostInfo,
    events: &mut Vec<Event>,
) -> Vec<FileTemplate> {
    let recipe = &applied.recipe;
    // An optional secret that the host lacks gets no placeholder, so its login's files are left out.
    let login = applied.chosen_login().and_then(|login| {
        let secret = policy.secrets.get(&login.name)?;
        (!secret.optional || login::is_on_host(secret, host)).then_some((login, secret))
    });
    let blanks = Blanks {
        workspace,
        workdir,
        secret: login.map(|(login, _)| login.name.as_str()),
        login: login.and_then(|(_, secret)| login::document(secret)),
    };
    let fill = |text: &str| blanks.fill(text);

    let mut copier = Copier::new(applied, policy, host);
    if recipe.copies_settings {
        copier.gather(&fill);
        copier.report(events);
    }
    let Copier {
        mut texts,
        mut tables,
        ..
    } = copier;
    let definition = &recipe.definition;
    let instructions = definition.instructions.iter().map(HomePath::as_str);
    let present = instructions.clone().find(|path| texts.contains_key(*path));
    if let Some(path) = present.or(instructions.clone().next_back()) {
        let text = texts.entry(path.into()).or_default();
        text.extend([if text.is_empty() { "" } else { "\n\n" }, &fill(GUIDE)]);
    }
    let sets = definition.settings.iter().map(|(path, it)| (path, &it.set));
    for (path, set) in sets.chain(login.into_iter().flat_map(|(login, _)| &login.set)) {
        if !set.is_empty() {
            let table = tables.entry(path.as_str().into()).or_default();
            settings::merge(table, settings::filled(set, &fill));
        }
    }
    texts.extend(tables.into_iter().filter_map(|(path, table)| {
        let text = Format::of(&path)?.render(&table)?;
        Some((path, text))
    }));
    texts.extend(definition.programs.iter().filter_map(|(name, words)| {
        let command = shlex::try_join(words.iter().map(String::as_str)).ok()?;
        let script = format!("#!/bin/sh\nexec {command} \"$@\"\n");
        Some((format!("{PROGRAMS}/{name}"), script))
    }));
    let mut files = Vec::new();
    for (path, text) in texts {
        let mut values = blanks.late_values();
        values.retain(|value| text.contains(&value.marker()));
        files.push(FileTemplate { path, text, values });
    }
    if recipe.copies_settings {
        files.extend(git::identity(&host.dirs, workspace));
    }
    files
}

/// What the names in braces stand for.
struct Blanks<'a> {
    workspace: &'a Path,
    workdir: &'a Path,
    /// The name of the login's secret.
    secret: Option<&'a str>,
    /// The contents of the login's file.
    login: Option<Value>,
}

impl Blanks<'_> {
    /// Returns the values that only the supervisor can fill in.
    fn late_values(&self) -> Vec<LateValue> {
        let names = ["name", "placeholder", "placeholder_end"].into_iter();
        names.filter_map(|name| self.late_value(name)).collect()
    }

    fn late_value(&self, name: &str) -> Option<LateValue> {
        match name {
            "name" => Some(LateValue::SandboxName),
            "placeholder" => Some(LateValue::Placeholder(self.secret?.into())),
            "placeholder_end" => Some(LateValue::PlaceholderSuffix {
                secret: self.secret?.into(),
                length: PLACEHOLDER_END,
            }),
            _ => None,
        }
    }

    /// In one pass, so that braces in a directory's name stay as they are.
    fn fill(&self, template: &str) -> String {
        let mut pieces = template.split('{');
        let mut text = pieces.next().unwrap_or_default().to_owned();
        for piece in pieces {
            let blank = piece.split_once('}');
            match blank.and_then(|(name, rest)| Some((self.value(name)?, rest))) {
                Some((value, rest)) => text.extend([&value, rest]),
                None => text.extend(["{", piece]),
            }
        }
        text
    }

    fn value(&self, name: &str) -> Option<String> {
        let path = |path: &Path| PathBuf::from_iter(path).to_string_lossy().into_owned();
        Some(match name {
            "workspace" => path(self.workspace),
            "workdir" => path(self.workdir),
            "name" | "placeholder" | "placeholder_end" => self
                .late_value(name)
                .map_or_else(String::new, |value| value.marker()),
            _ => {
                let (pointer, json) = (name.strip_prefix("login:")?, self.login.as_ref());
                let text = json.and_then(|json| login::text_at(json, pointer));
                text.unwrap_or_default().into()
            }
        })
    }
}

/// Collects the user's own files, by their paths in the guest.
struct Copier<'a> {
    recipe: &'a Recipe,
    home: Home<'a>,
    redactor: Redactor,
    texts: BTreeMap<String, String>,
    tables: BTreeMap<String, Table>,
    bytes: usize,
    entries: usize,
    /// The names of what was taken out, and the files that were left out with their reasons.
    removed: Vec<String>,
    skipped: Vec<(String, String)>,
}

impl<'a> Copier<'a> {
    fn new(applied: &'a AppliedRecipe, policy: &Policy, host: &'a HostInfo) -> Self {
        let recipe = &applied.recipe;
        let mut redactor = Redactor::default();
        for (name, value) in &host.env {
            redactor.learn_named(&name.to_string_lossy(), &value.to_string_lossy());
        }
        for secret in policy.secrets.values() {
            if let SecretSource::Variable(name) = &secret.source {
                redactor.learn(host.var(name).unwrap_or_default());
            }
        }
        for (_, path) in applied.existing_login_files() {
            if let Some(Value::Object(mut table)) = login::read(path) {
                redactor.strip(&mut table, &mut Vec::new());
            }
        }
        Self {
            recipe,
            home: Home::new(host, &recipe.definition),
            redactor,
            texts: BTreeMap::new(),
            tables: BTreeMap::new(),
            bytes: 0,
            entries: 0,
            removed: Vec::new(),
            skipped: Vec::new(),
        }
    }

    fn gather(&mut self, fill: &dyn Fn(&str) -> String) {
        let definition = &self.recipe.definition;
        for (path, how) in &definition.settings {
            let read = self.home.read(&self.home.on_host(path), MAX_SETTINGS_BYTES);
            let select = |table| settings::select(table, how, fill);
            let added = read.and_then(|text| self.add_table(path.as_str(), &text, select));
            self.note(path.as_str(), added);
        }
        for path in definition.instructions.iter().chain(&definition.copy) {
            self.copy(path.as_str(), &self.home.on_host(path), 0);
        }
        // Last, so that a value which is a secret in one file is known in all of them.
        let places = definition.copy.iter().map(|path| {
            let on_host = self.home.on_host(path).to_string_lossy().into_owned();
            (on_host, format!("${{HOME}}/{}", path.relative()))
        });
        let places: Vec<_> = places.collect();
        for (path, table) in &mut self.tables {
            let mut found = false;
            settings::each_string(table, &mut |text| {
                // The guest's home is elsewhere, and a hook names its script by a whole path.
                for (on_host, in_guest) in &places {
                    *text = text.replace(on_host, in_guest);
                }
                found |= self.redactor.scrub(text, Text::Setting);
            });
            self.removed
                .extend(found.then(|| format!("part of {path}")));
        }
        for (path, text) in &mut self.texts {
            let found = self.redactor.scrub(text, Text::Prose);
            self.removed
                .extend(found.then(|| format!("part of {path}")));
        }
    }

    fn copy(&mut self, path: &str, on_host: &Path, depth: usize) {
        let copied = self
            .home
            .resolve(on_host)
            .and_then(|real| match real.is_dir() {
                true => self.copy_directory(path, &real, depth),
                false => self.copy_file(path, &real),
            });
        self.note(path, copied);
    }

    fn copy_directory(&mut self, path: &str, real: &Path, depth: usize) -> io::Result<()> {
        if depth == MAX_DEPTH {
            return Err(io::Error::other("it is nested too deeply"));
        }
        let entries = fs::read_dir(real)?.take(MAX_ENTRIES + 1);
        let names = entries.filter_map(|entry| entry.ok()?.file_name().into_string().ok());
        let mut names: Vec<_> = names.collect();
        names.sort();
        for name in names {
            self.entries += 1;
            if self.entries > MAX_ENTRIES {
                let problem = format!("only {MAX_ENTRIES} files are copied in all");
                return Err(io::Error::other(problem));
            }
            let path = format!("{path}/{name}");
            if holds_credentials(&name) {
                self.removed.push(path);
            } else if !is_clutter(&name) {
                self.copy(&path, &real.join(name), depth + 1);
            }
        }
        Ok(())
    }

    fn copy_file(&mut self, path: &str, real: &Path) -> io::Result<()> {
        let text = self.home.read(real, MAX_FILE_BYTES)?;
        let signs = ["mcpServers", "mcp_servers", "\"env\"", "\"headers\""];
        if Format::of(path).is_some() && signs.iter().any(|sign| text.contains(sign)) {
            return self.add_table(path, &text, |table| table);
        }
        self.spend(path.len() + text.len())?;
        self.texts.insert(path.into(), text);
        Ok(())
    }

    fn add_table(
        &mut self,
        path: &str,
        text: &str,
        select: impl FnOnce(Table) -> Table,
    ) -> io::Result<()> {
        let invalid = || io::Error::other("it is not a valid table of settings");
        let format = Format::of(path).ok_or_else(invalid)?;
        let mut table = select(format.parse(text).ok_or_else(invalid)?);
        self.redactor.strip(&mut table, &mut self.removed);
        self.spend(path.len() + format.render(&table).ok_or_else(invalid)?.len())?;
        self.tables.insert(path.into(), table);
        Ok(())
    }

    fn spend(&mut self, bytes: usize) -> io::Result<()> {
        if self.bytes + bytes > MAX_TOTAL_BYTES {
            let problem = format!("only {} MiB are copied in all", MAX_TOTAL_BYTES >> 20);
            return Err(io::Error::other(problem));
        }
        self.bytes += bytes;
        Ok(())
    }

    fn note(&mut self, path: &str, outcome: io::Result<()>) {
        match outcome {
            Err(error) if error.kind() != io::ErrorKind::NotFound => {
                let cause = printable(error.to_string());
                self.skipped.push((printable(path), cause));
            }
            _ => {}
        }
    }

    /// Adds an event for the possible secrets, and one for the files that could not be copied.
    fn report(&mut self, events: &mut Vec<Event>) {
        self.removed.sort();
        self.removed.dedup();
        if !self.removed.is_empty() {
            let names = self.removed.iter().map(printable).collect();
            events.push(Event::SecretsNotCopied(names));
        }
        if !self.skipped.is_empty() {
            events.push(Event::FilesNotCopied(self.skipped.clone()));
        }
    }
}

fn holds_credentials(name: &str) -> bool {
    let name = name.to_ascii_lowercase();
    let (stem, ending) = name.rsplit_once('.').unwrap_or((&name, ""));
    let is_data = matches!(ending, "json" | "toml" | "txt" | "yaml" | "yml");
    let stems = [
        "auth",
        "credentials",
        "oauth_creds",
        "secrets",
        "token",
        "tokens",
    ];
    matches!(ending, "env" | "key" | "netrc" | "npmrc" | "pem" | "ssh")
        || name.starts_with(".env.")
        || ["id_ecdsa", "id_ed25519", "id_rsa"].contains(&name.as_str())
        || (is_data && stems.contains(&stem.trim_start_matches('.')))
}

/// Hidden files, such as `.git`, and what is large or built for the host.
fn is_clutter(name: &str) -> bool {
    name.starts_with('.') || matches!(name, "__pycache__" | "node_modules" | "venv")
}
