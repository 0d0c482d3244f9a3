//! Reads a job's file, and checks all of it before anything starts.
//!
//! The file is TOML. It can name a *recipe*, which says how to install, sign in and start a coding
//! agent.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::time::Duration;

use belljar_sandbox::policy::{At, Document, Span};
use belljar_sandbox::recipe::Recipe;
use belljar_sandbox::{Diagnostic, Dirs, config};
use serde::Deserialize;

use super::collect::Patterns;
use super::notify::Notify;
use super::source::Source;
use super::{Error, Job, Result};
use crate::file_values::{parse_env, resolve_path};
use crate::http::Endpoint;

const MAX_RETRIES: u32 = 100;
const DEFAULT_CHECKPOINT_INTERVAL: Duration = Duration::from_secs(5 * 60);

/// The names of the fields of [`Keys`]. Every other top-level key belongs to the policy.
const KEYS: [&str; 13] = [
    "name",
    "repository",
    "revision",
    "directory",
    "command",
    "recipe",
    "prompt",
    "collect",
    "retries",
    "checkpoint",
    "env",
    "user",
    "notify",
];

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct Keys {
    name: Option<String>,
    repository: Option<At<String>>,
    revision: Option<At<String>>,
    directory: Option<At<PathBuf>>,
    command: Option<At<Vec<String>>>,
    recipe: Option<At<String>>,
    prompt: Option<At<String>>,
    collect: Vec<At<String>>,
    retries: Option<At<i64>>,
    checkpoint: Option<Span>,
    env: BTreeMap<String, At<String>>,
    user: Option<String>,
    notify: NotifyKeys,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields, expecting = "a table")]
struct NotifyKeys {
    webhook: Option<Endpoint>,
    webhook_variable: Option<At<String>>,
    command: Option<At<Vec<String>>>,
}

/// Reads and checks the job's file at `path`.
pub(super) fn read(dirs: &Dirs, path: &Path) -> Result<Job> {
    let (document, keys): (_, Keys) =
        config::embedded::read(dirs, path, &KEYS).map_err(belljar_sandbox::Error::from)?;
    let validator = Validator {
        path,
        dirs,
        document: &document,
    };
    let file_stem = path.file_stem().unwrap_or_default().to_string_lossy();
    let recipe = match &keys.recipe {
        Some(name) => Some(validator.recipe(name)?),
        None => None,
    };
    Ok(Job {
        source: validator.source(&keys)?,
        command: validator.command(&keys, recipe.as_ref())?,
        retries: keys
            .retries
            .map_or(Ok(0), |count| validator.retries(&count))?,
        notify: validator.notify(keys.notify)?,
        collect: Patterns::new(&document, &keys.collect)?,
        env: parse_env(&document, keys.env)?,
        name: keys.name.unwrap_or_else(|| file_stem.into()),
        recipe,
        prompt: keys.prompt.map(|prompt| prompt.value),
        checkpoint_interval: keys
            .checkpoint
            .map_or(DEFAULT_CHECKPOINT_INTERVAL, Span::duration),
        user: keys.user,
        document,
    })
}

/// Converts the file's keys into a job's fields. Each method checks the keys of one field.
struct Validator<'a> {
    path: &'a Path,
    dirs: &'a Dirs,
    document: &'a Document,
}

impl Validator<'_> {
    /// Fails with `message`, at the position of `at` in the file.
    fn invalid<T, U>(&self, at: &At<T>, message: impl Into<String>) -> Result<U> {
        Err(self.document.error_at(at, message).into())
    }

    /// Puts the position of `at` before a recipe's error. The error keeps its code and details.
    fn recipe_error<T>(&self, at: &At<T>, error: &belljar_sandbox::Error) -> Error {
        let mut report = error.report();
        report.message = self.document.error_at(at, report.message).to_string();
        report.details = report.details.with("job_file", self.path.display());
        Error::Recipe(Box::new(report))
    }

    /// Returns the job's source. Fails unless exactly one of `repository` and `directory` is given.
    fn source(&self, keys: &Keys) -> Result<Source> {
        match (&keys.repository, &keys.revision, &keys.directory) {
            (Some(_), _, Some(directory)) => {
                self.invalid(directory, "give `repository` or `directory`, not both")
            }
            (None, Some(revision), _) => self.invalid(revision, "`revision` needs a `repository`"),
            (None, None, Some(directory)) => self.directory(directory),
            (Some(repository), revision, None) => self.repository(repository, revision.as_ref()),
            (None, None, None) => Err(Error::NoSource(self.path.into())),
        }
    }

    /// Returns the source for a `directory` key, with a canonical path. Fails unless that is a
    /// directory, and if its `.git` is a file, which points to a repository outside the copy.
    fn directory(&self, directory: &At<PathBuf>) -> Result<Source> {
        let path = resolve_path(self.dirs, self.path, &directory.value);
        match path.canonicalize() {
            Ok(path) if path.join(".git").is_file() => self.invalid(
                directory,
                "a linked worktree or a submodule cannot be copied. Name it as `repository`",
            ),
            Ok(path) if path.is_dir() => Ok(Source::Directory(path)),
            _ => self.invalid(directory, format!("there is no directory {path:?}")),
        }
    }

    /// Returns the source for a `repository` key. A local path must exist, and is made canonical.
    /// Fails for a name or a revision that git could mistake for an option.
    fn repository(&self, repository: &At<String>, revision: Option<&At<String>>) -> Result<Source> {
        for word in revision.into_iter().chain([repository]) {
            if word.value.is_empty() || word.value.starts_with('-') || word.value.contains('\0') {
                return self.invalid(word, "this cannot be empty, start with `-` or hold a NUL");
            }
        }
        // Git treats a name as a remote URL if it has a colon before its first slash.
        let first = repository.value.split('/').next().unwrap_or_default();
        let mut url = repository.value.clone();
        if !first.contains(':') {
            let path = resolve_path(self.dirs, self.path, Path::new(&url));
            let Ok(real) = path.canonicalize() else {
                return self.invalid(repository, format!("there is no repository at {path:?}"));
            };
            url = real.to_string_lossy().into();
        }
        let revision = revision.map(|revision| revision.value.clone());
        Ok(Source::Repository { url, revision })
    }

    /// Loads the recipe without the user's history and settings, so that the job is the same on
    /// every host, and leaves nothing behind for the next job.
    fn recipe(&self, name: &At<String>) -> Result<Recipe> {
        match Recipe::load_from(self.dirs, &name.value) {
            Ok(recipe) => Ok(recipe.without_history().without_settings()),
            Err(error) => Err(self.recipe_error(name, &error)),
        }
    }

    /// Returns `command`, or else the recipe's command for `prompt`.
    fn command(&self, keys: &Keys, recipe: Option<&Recipe>) -> Result<Vec<String>> {
        match (&keys.command, recipe, &keys.prompt) {
            (Some(_), _, Some(prompt)) => {
                self.invalid(prompt, "give `command` or `prompt`, not both")
            }
            (Some(command), _, None) => self.command_line(command),
            (None, Some(_), Some(prompt)) if prompt.value.trim().is_empty() => {
                self.invalid(prompt, "the prompt is empty")
            }
            (None, Some(recipe), Some(prompt)) => match recipe.prompt_command(&prompt.value) {
                Ok(words) => self.command_line(&words.into()),
                Err(error) => Err(self.recipe_error(prompt, &error)),
            },
            (None, None, Some(prompt)) => {
                self.invalid(prompt, "`prompt` needs a `recipe`, such as \"claude\"")
            }
            (None, _, None) => Err(Error::NothingToRun(self.path.into())),
        }
    }

    /// Fails unless `command` names a program and can be passed to `exec`.
    fn command_line(&self, command: &At<Vec<String>>) -> Result<Vec<String>> {
        match command.value.as_slice() {
            words if words.first().is_none_or(String::is_empty) => {
                self.invalid(command, "`command` names no program")
            }
            words if words.iter().any(|word| word.contains('\0')) => {
                self.invalid(command, "a command cannot hold a NUL")
            }
            words => Ok(words.to_vec()),
        }
    }

    /// Returns `count`. Fails unless it is from 0 to [`MAX_RETRIES`].
    fn retries(&self, count: &At<i64>) -> Result<u32> {
        match u32::try_from(count.value) {
            Ok(count @ ..=MAX_RETRIES) => Ok(count),
            _ => self.invalid(count, format!("`retries` is from 0 to {MAX_RETRIES}")),
        }
    }

    /// Converts the `[notify]` table. With `webhook_variable`, reads the URL from the host's
    /// environment now, and fails if that variable is not set.
    fn notify(&self, keys: NotifyKeys) -> Result<Notify> {
        let webhook = match (keys.webhook, keys.webhook_variable) {
            (webhook, None) => webhook,
            (Some(_), Some(name)) => {
                return self.invalid(&name, "give `webhook` or `webhook_variable`, not both");
            }
            (None, Some(name)) => {
                let Ok(url) = std::env::var(&name.value) else {
                    return self.invalid(&name, "this variable is not set on the host");
                };
                match Endpoint::try_from(url) {
                    Ok(webhook) => Some(webhook),
                    Err(reason) => return self.invalid(&name, reason),
                }
            }
        };
        let command = keys.command.map(|command| self.command_line(&command));
        Ok(Notify {
            webhook,
            command: command.transpose()?.unwrap_or_default(),
            directory: resolve_path(self.dirs, self.path, Path::new(".")),
        })
    }
}
