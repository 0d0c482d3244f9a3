//! Collects the files that a guest gets for its coding agent: scripts, instructions, settings, and
//! skills (directories of instructions for one task).
//!
//! The coding agent's recipe lists these files. A late value in one is a value that the supervisor
//! fills in during the start: the sandbox's name, or the placeholder that the guest gets in place
//! of a secret.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::{fs, io};

use belljar_policy::{Policy, SecretSource};
use belljar_supervisor::spec::{FileTemplate, LateValue, Volume};
use serde_json::Value;
use tracing::{debug, warn};

use super::definition::HomePath;
use super::home::{Home, writable_shares};
use super::redact::{Redactor, TextKind};
use super::settings::{self, Format, Table};
use super::{AppliedRecipe, PROGRAMS_DIR, Recipe, login};
use crate::event::Event;
use crate::host_info::HostInfo;
use crate::printable;

/// The text that tells the coding agent about its sandbox.
const GUIDE: &str = include_str!("guide.md");

const MAX_FILE_BYTES: u64 = 1 << 20;
/// Claude Code's settings grow with every project, though little of them is copied.
const MAX_SETTINGS_BYTES: u64 = 16 << 20;
/// All files are sent to the guest in one message, of at most 16 MiB.
const MAX_TOTAL_BYTES: usize = 8 << 20;
const MAX_ENTRIES: usize = 4000;
const MAX_DEPTH: usize = 16;
/// Claude Code identifies an approved key by this many characters at its end.
const PLACEHOLDER_SUFFIX_LEN: usize = 20;

/// The directories of the sandbox that gets the files.
pub(crate) struct GuestDirs<'a> {
    pub workspace: &'a Path,
    pub workdir: &'a Path,
    /// The user's volumes, with absolute sources.
    pub volumes: &'a [Volume],
}

/// Returns the coding agent's files: the user's own without their secrets, the guide, and the
/// recipe's settings and wrapper scripts. Adds events about what was left out.
pub(super) fn collect(
    applied: &AppliedRecipe,
    dirs: &GuestDirs,
    policy: &Policy,
    host: &HostInfo,
    events: &mut Vec<Event>,
) -> Vec<FileTemplate> {
    let recipe = &applied.recipe;
    // An optional secret that the host lacks gets no placeholder, so its login's files are left
    // out.
    let login = applied.chosen_login().and_then(|login| {
        let secret = policy.secrets.get(&login.name)?;
        (!secret.optional || login::is_on_host(secret, host)).then_some((login, secret))
    });
    let variables = Variables {
        workspace: dirs.workspace,
        workdir: dirs.workdir,
        secret: login.map(|(login, _)| login.name.as_str()),
        login: login.and_then(|(_, secret)| login::read_secret_json(secret)),
    };
    let expand = |text: &str| variables.expand(text);

    let mut copier = Copier::new(applied, policy, host);
    copier.home.new_shares = writable_shares(dirs.workspace, dirs.volumes);
    if recipe.copies_settings {
        copier.copy_all(&expand);
        copier.add_events(events);
    }
    let Copier {
        mut texts,
        mut tables,
        ..
    } = copier;
    let definition = &recipe.definition;

    // The guide is appended to the first instructions file that the user has. If the user has none,
    // the guide gets the last path that the recipe lists.
    let instructions = definition.instructions.iter().map(HomePath::as_str);
    let present = instructions.clone().find(|path| texts.contains_key(*path));
    if let Some(path) = present.or(instructions.clone().next_back()) {
        let text = texts.entry(path.into()).or_default();
        if !text.is_empty() {
            text.push_str("\n\n");
        }
        text.push_str(&expand(GUIDE));
    }

    let sets = definition.settings.iter().map(|(path, it)| (path, &it.set));
    for (path, set) in sets.chain(login.into_iter().flat_map(|(login, _)| &login.set)) {
        if !set.is_empty() {
            let table = tables.entry(path.as_str().into()).or_default();
            settings::merge(table, settings::expand_table(set, &expand));
        }
    }
    for (path, table) in tables {
        let Some(text) = Format::of(&path).and_then(|format| format.render(&table)) else {
            warn!(
                path,
                "cannot encode the settings, so the guest does not get them"
            );
            continue;
        };
        texts.insert(path, text);
    }

    for (name, words) in &definition.programs {
        // Quoting fails only on a NUL, which `Definition::check` has ruled out.
        if let Ok(command) = shlex::try_join(words.iter().map(String::as_str)) {
            let script = format!("#!/bin/sh\nexec {command} \"$@\"\n");
            texts.insert(format!("{PROGRAMS_DIR}/{name}"), script);
        }
    }

    let mut files = Vec::new();
    for (path, text) in texts {
        let mut values = variables.late_values();
        values.retain(|value| text.contains(&value.marker()));
        files.push(FileTemplate { path, text, values });
    }
    files
}

/// The values of the variables in braces, such as `{workspace}`, that a recipe can use.
struct Variables<'a> {
    workspace: &'a Path,
    workdir: &'a Path,
    /// The name of the login's secret.
    secret: Option<&'a str>,
    /// The contents of the login's file.
    login: Option<Value>,
}

impl Variables<'_> {
    /// Returns the values that only the supervisor can fill in.
    fn late_values(&self) -> Vec<LateValue> {
        let names = ["name", "placeholder", "placeholder_end"].into_iter();
        names.filter_map(|name| self.late_value(name)).collect()
    }

    /// Returns the late value that the variable `name` stands for. A placeholder needs a login.
    fn late_value(&self, name: &str) -> Option<LateValue> {
        match name {
            "name" => Some(LateValue::SandboxName),
            "placeholder" => Some(LateValue::Placeholder(self.secret?.into())),
            "placeholder_end" => Some(LateValue::PlaceholderSuffix {
                secret: self.secret?.into(),
                length: PLACEHOLDER_SUFFIX_LEN,
            }),
            _ => None,
        }
    }

    /// Replaces the variables in `template`, and leaves unknown names in braces as they are. It
    /// makes one pass, so braces in a directory's name are not expanded.
    fn expand(&self, template: &str) -> String {
        let mut pieces = template.split('{');
        let mut text = pieces.next().unwrap_or_default().to_owned();
        for piece in pieces {
            let reference = piece.split_once('}');
            match reference.and_then(|(name, rest)| Some((self.value(name)?, rest))) {
                Some((value, rest)) => text.extend([&value, rest]),
                None => text.extend(["{", piece]),
            }
        }
        text
    }

    /// Returns the value of the variable `name`, or `None` if there is no such variable. A late
    /// value gives its marker, and `login:POINTER` gives a string from the login's file. Either is
    /// empty if the login lacks it.
    fn value(&self, name: &str) -> Option<String> {
        let path = |path: &Path| PathBuf::from_iter(path).to_string_lossy().into_owned();
        Some(match name {
            "workspace" => path(self.workspace),
            "workdir" => path(self.workdir),
            "name" | "placeholder" | "placeholder_end" => self
                .late_value(name)
                .map_or_else(String::new, |value| value.marker()),
            _ => {
                let pointer = name.strip_prefix("login:")?;
                let json = self.login.as_ref();
                let text = json.and_then(|json| login::text_at(json, pointer));
                text.unwrap_or_default().into()
            }
        })
    }
}

/// Reads the user's own files into memory, by their paths in the guest. It writes no file.
struct Copier<'a> {
    recipe: &'a Recipe,
    home: Home<'a>,
    redactor: Redactor,
    texts: BTreeMap<String, String>,
    tables: BTreeMap<String, Table>,
    bytes: usize,
    entries: usize,
    /// The names of the files and settings that were removed as possible secrets.
    removed: Vec<String>,
    /// The files that could not be copied, each with the cause.
    skipped: Vec<(String, String)>,
}

impl<'a> Copier<'a> {
    /// Returns a copier that knows the secrets in the host's variables and login files.
    fn new(applied: &'a AppliedRecipe, policy: &Policy, host: &'a HostInfo) -> Self {
        let recipe = &applied.recipe;
        let mut redactor = Redactor::default();
        for (name, value) in &host.env {
            redactor.add_if_secret_name(&name.to_string_lossy(), &value.to_string_lossy());
        }
        for secret in policy.secrets.values() {
            if let SecretSource::Variable(name) = &secret.source {
                redactor.add_secret(host.var(name).unwrap_or_default());
            }
        }
        for (_, path) in applied.existing_login_files() {
            if let Some(Value::Object(mut table)) = login::read_json(path) {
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

    /// Reads the settings, instructions and other files that the recipe names, and removes their
    /// secrets.
    fn copy_all(&mut self, expand: &dyn Fn(&str) -> String) {
        let definition = &self.recipe.definition;
        for (path, rules) in &definition.settings {
            let read = self
                .home
                .read(&self.home.host_path(path), MAX_SETTINGS_BYTES);
            let select = |table| settings::select(table, rules, expand);
            let added = read.and_then(|text| self.add_table(path.as_str(), &text, select));
            self.record_failure(path.as_str(), added);
        }
        for path in definition.instructions.iter().chain(&definition.copy) {
            self.copy(path.as_str(), &self.home.host_path(path), 0);
        }

        // Text is scrubbed last, so that a secret which was found in one file is removed from all.
        let replacements = definition.copy.iter().map(|path| {
            let on_host = self.home.host_path(path).to_string_lossy().into_owned();
            (on_host, format!("${{HOME}}/{}", path.relative()))
        });
        let replacements: Vec<_> = replacements.collect();
        for (path, table) in &mut self.tables {
            let mut found = false;
            settings::for_each_string(table, &mut |text| {
                // The guest's home is elsewhere, and a hook names its script by an absolute path.
                for (on_host, in_guest) in &replacements {
                    *text = text.replace(on_host, in_guest);
                }
                found |= self.redactor.scrub(text, TextKind::Setting);
            });
            if found {
                self.removed.push(format!("part of {path}"));
            }
        }
        for (path, text) in &mut self.texts {
            if self.redactor.scrub(text, TextKind::Prose) {
                self.removed.push(format!("part of {path}"));
            }
        }
    }

    /// Collects the file or directory `on_host` as the guest's `path`. A failure is recorded in
    /// `skipped`, unless the file is merely missing.
    fn copy(&mut self, path: &str, on_host: &Path, depth: usize) {
        let copied = self.home.resolve(on_host).and_then(|real| {
            if real.is_dir() {
                self.copy_directory(path, &real, depth)
            } else {
                self.copy_file(path, &real)
            }
        });
        self.record_failure(path, copied);
    }

    /// Copies a directory's entries, except those that are ignored or usually hold credentials.
    /// Fails at the limit on depth or on the number of entries.
    fn copy_directory(&mut self, path: &str, real: &Path, depth: usize) -> io::Result<()> {
        if depth == MAX_DEPTH {
            return Err(io::Error::other("it is nested too deeply"));
        }
        let mut names = Vec::new();
        for entry in fs::read_dir(real)?.take(MAX_ENTRIES + 1) {
            match entry.map(|entry| entry.file_name().into_string()) {
                Ok(Ok(name)) => names.push(name),
                Ok(Err(name)) => debug!(path, ?name, "skipping a name that is not UTF-8"),
                Err(error) => warn!(%error, path, "cannot read a directory entry"),
            }
        }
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
            } else if !is_ignored(&name) {
                self.copy(&path, &real.join(name), depth + 1);
            }
        }
        Ok(())
    }

    /// Copies a file. One that looks like settings with MCP servers or variables is parsed, so that
    /// those can be stripped.
    fn copy_file(&mut self, path: &str, real: &Path) -> io::Result<()> {
        let text = self.home.read(real, MAX_FILE_BYTES)?;
        let markers = ["mcpServers", "mcp_servers", "\"env\"", "\"headers\""];
        if Format::of(path).is_some() && markers.iter().any(|marker| text.contains(marker)) {
            return self.add_table(path, &text, |table| table);
        }
        self.count_bytes(path.len() + text.len())?;
        self.texts.insert(path.into(), text);
        Ok(())
    }

    /// Parses a settings file, and keeps what `select` returns of it, without its secrets.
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
        self.count_bytes(path.len() + format.render(&table).ok_or_else(invalid)?.len())?;
        self.tables.insert(path.into(), table);
        Ok(())
    }

    /// Adds `bytes` to the total. Fails if that would exceed the limit.
    fn count_bytes(&mut self, bytes: usize) -> io::Result<()> {
        if self.bytes + bytes > MAX_TOTAL_BYTES {
            let problem = format!("only {} MiB are copied in all", MAX_TOTAL_BYTES >> 20);
            return Err(io::Error::other(problem));
        }
        self.bytes += bytes;
        Ok(())
    }

    /// Records why `path` could not be copied, unless it merely does not exist.
    fn record_failure(&mut self, path: &str, outcome: io::Result<()>) {
        match outcome {
            Err(error) if error.kind() != io::ErrorKind::NotFound => {
                debug!(%error, path, "cannot copy a coding agent's file");
                let cause = printable(error.to_string());
                self.skipped.push((printable(path), cause));
            }
            _ => {}
        }
    }

    /// Adds an event for the possible secrets, and one for the files that could not be copied.
    fn add_events(&mut self, events: &mut Vec<Event>) {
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

/// Whether a file or directory of this name usually holds credentials.
fn holds_credentials(name: &str) -> bool {
    let name = name.to_ascii_lowercase();
    let (stem, extension) = name.rsplit_once('.').unwrap_or((&name, ""));
    let is_data = matches!(extension, "json" | "toml" | "txt" | "yaml" | "yml");
    let stems = [
        "auth",
        "credentials",
        "oauth_creds",
        "secrets",
        "token",
        "tokens",
    ];
    matches!(extension, "env" | "key" | "netrc" | "npmrc" | "pem" | "ssh")
        || name.starts_with(".env.")
        || ["id_ecdsa", "id_ed25519", "id_rsa"].contains(&name.as_str())
        || (is_data && stems.contains(&stem.trim_start_matches('.')))
}

/// Whether `name` is a dotfile, such as `.git`, or a directory that is large or built for the host.
fn is_ignored(name: &str) -> bool {
    name.starts_with('.') || matches!(name, "__pycache__" | "node_modules" | "venv")
}
