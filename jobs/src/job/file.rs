//! A job's file. All that can be wrong with it is found here, before anything starts.

use std::collections::BTreeMap;
use std::path::{self, Path, PathBuf};
use std::time::Duration;

use belljar_policy::{At, Document, Span};
use belljar_sandbox::recipe::Recipe;
use belljar_sandbox::{Dirs, config};
use serde::Deserialize;

use super::collect::Patterns;
use super::notify::Notify;
use super::source::Source;
use super::web::Endpoint;
use super::{Error, Result};

const MOST_RETRIES: u32 = 100;
const CHECKPOINT: Duration = Duration::from_secs(5 * 60);

/// The fields of [`Keys`].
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

/// A job, as its file describes it.
#[derive(Clone, Debug)]
pub struct Job {
    pub(super) name: String,
    pub(super) source: Source,
    pub(super) command: Vec<String>,
    pub(super) recipe: Option<Recipe>,
    pub(super) prompt: Option<String>,
    pub(super) collect: Patterns,
    pub(super) retries: u32,
    pub(super) checkpoint: Duration,
    pub(super) env: Vec<(String, String)>,
    pub(super) user: Option<String>,
    pub(super) notify: Notify,
    pub(super) document: Document,
}

impl Job {
    /// Reads and checks a job's file. Its paths are taken from its own directory.
    pub fn read(path: &Path) -> Result<Self> {
        Self::read_with(&Dirs::from_env()?, path)
    }

    /// As [`read`](Self::read), with belljar's own directories given.
    pub fn read_with(dirs: &Dirs, path: &Path) -> Result<Self> {
        let (document, keys): (_, Keys) =
            config::embedded::read(dirs, path, &KEYS).map_err(belljar_sandbox::Error::from)?;
        let file = Checker {
            path,
            dirs,
            document: &document,
        };
        let stem = path.file_stem().unwrap_or_default().to_string_lossy();
        let recipe = keys
            .recipe
            .as_ref()
            .map(|name| file.recipe(name))
            .transpose()?;
        Ok(Self {
            source: file.source(&keys)?,
            command: file.command(&keys, recipe.as_ref())?,
            retries: keys.retries.map_or(Ok(0), |count| file.retries(&count))?,
            notify: file.notify(keys.notify)?,
            collect: Patterns::new(&document, &keys.collect)?,
            env: check_variables(&document, keys.env)?,
            name: keys.name.unwrap_or_else(|| stem.into()),
            recipe,
            prompt: keys.prompt.map(|prompt| prompt.value),
            checkpoint: keys.checkpoint.map_or(CHECKPOINT, Span::duration),
            user: keys.user,
            document,
        })
    }
}

struct Checker<'a> {
    path: &'a Path,
    dirs: &'a Dirs,
    document: &'a Document,
}

impl Checker<'_> {
    fn refuse<T, U>(&self, at: &At<T>, message: impl Into<String>) -> Result<U> {
        Err(self.document.error_at(at, message).into())
    }

    fn source(&self, keys: &Keys) -> Result<Source> {
        match (&keys.repository, &keys.revision, &keys.directory) {
            (Some(_), _, Some(directory)) => {
                self.refuse(directory, "give `repository` or `directory`, not both")
            }
            (None, Some(revision), _) => self.refuse(revision, "`revision` needs a `repository`"),
            (None, None, Some(directory)) => self.directory(directory),
            (Some(repository), revision, None) => self.repository(repository, revision.as_ref()),
            (None, None, None) => Err(Error::Incomplete(
                self.path.into(),
                "names no source. Add `repository = \"URL\"`, or `directory = \".\"`",
            )),
        }
    }

    fn directory(&self, directory: &At<PathBuf>) -> Result<Source> {
        let path = host_path(self.dirs, self.path, &directory.value);
        match path.canonicalize() {
            Ok(path) if path.join(".git").is_file() => self.refuse(
                directory,
                "a linked worktree or a submodule cannot be copied. Name it as `repository`",
            ),
            Ok(path) if path.is_dir() => Ok(Source::Directory(path)),
            _ => self.refuse(directory, format!("there is no directory {path:?}")),
        }
    }

    fn repository(&self, repository: &At<String>, revision: Option<&At<String>>) -> Result<Source> {
        for word in revision.into_iter().chain([repository]) {
            if word.value.is_empty() || word.value.starts_with('-') || word.value.contains('\0') {
                return self.refuse(word, "this cannot be empty, start with `-` or hold a NUL");
            }
        }
        // Git's own rule: a colon before the first slash makes it remote.
        let first = repository.value.split('/').next().unwrap_or_default();
        let mut url = repository.value.clone();
        if !first.contains(':') {
            let path = host_path(self.dirs, self.path, Path::new(&url));
            let Ok(real) = path.canonicalize() else {
                return self.refuse(repository, format!("there is no repository at {path:?}"));
            };
            url = real.to_string_lossy().into();
        }
        let revision = revision.map(|revision| revision.value.clone());
        Ok(Source::Repository { url, revision })
    }

    /// A job is the same on every host, and leaves nothing for the next.
    fn recipe(&self, name: &At<String>) -> Result<Recipe> {
        match Recipe::load_from(self.dirs, &name.value) {
            Ok(recipe) => Ok(recipe.without_history().without_settings()),
            Err(error) => self.refuse(name, error.with_causes()),
        }
    }

    fn command(&self, keys: &Keys, recipe: Option<&Recipe>) -> Result<Vec<String>> {
        match (&keys.command, recipe, &keys.prompt) {
            (Some(_), _, Some(prompt)) => {
                self.refuse(prompt, "give `command` or `prompt`, not both")
            }
            (Some(command), _, None) => self.words(command),
            (None, Some(_), Some(prompt)) if prompt.value.trim().is_empty() => {
                self.refuse(prompt, "the prompt is empty")
            }
            (None, Some(recipe), Some(prompt)) => match recipe.prompt_command(&prompt.value) {
                Ok(words) => self.words(&words.into()),
                Err(error) => self.refuse(prompt, error.with_causes()),
            },
            (None, None, Some(prompt)) => {
                self.refuse(prompt, "`prompt` needs a `recipe`, such as \"claude\"")
            }
            (None, _, None) => Err(Error::Incomplete(
                self.path.into(),
                "has nothing to run. Add `command = [\"make\", \"test\"]`, or `recipe` and `prompt`",
            )),
        }
    }

    fn words(&self, command: &At<Vec<String>>) -> Result<Vec<String>> {
        match command.value.as_slice() {
            words if words.first().is_none_or(String::is_empty) => {
                self.refuse(command, "`command` names no program")
            }
            words if words.iter().any(|word| word.contains('\0')) => {
                self.refuse(command, "a command cannot hold a NUL")
            }
            words => Ok(words.to_vec()),
        }
    }

    fn retries(&self, count: &At<i64>) -> Result<u32> {
        match u32::try_from(count.value) {
            Ok(count @ ..=MOST_RETRIES) => Ok(count),
            _ => self.refuse(count, format!("`retries` is from 0 to {MOST_RETRIES}")),
        }
    }

    fn notify(&self, keys: NotifyKeys) -> Result<Notify> {
        let webhook = match (keys.webhook, keys.webhook_variable) {
            (webhook, None) => webhook,
            (Some(_), Some(name)) => {
                return self.refuse(&name, "give `webhook` or `webhook_variable`, not both");
            }
            (None, Some(name)) => match std::env::var(&name.value).map(Endpoint::try_from) {
                Ok(Ok(webhook)) => Some(webhook),
                Ok(Err(reason)) => return self.refuse(&name, reason),
                Err(_) => return self.refuse(&name, "this variable is not set on the host"),
            },
        };
        let command = keys.command.map(|command| self.words(&command));
        Ok(Notify {
            webhook,
            command: command.transpose()?.unwrap_or_default(),
            directory: host_path(self.dirs, self.path, Path::new(".")),
        })
    }
}

/// The absolute path that `named` means in `file`.
pub(crate) fn host_path(dirs: &Dirs, file: &Path, named: &Path) -> PathBuf {
    let mut directory = path::absolute(file).unwrap_or_else(|_| file.into());
    directory.pop();
    let path = named
        .strip_prefix("~")
        .map_or_else(|_| directory.join(named), |rest| dirs.home.join(rest));
    path.components().collect()
}

/// The variables of an `[env]` table.
pub(crate) fn check_variables(
    document: &Document,
    table: BTreeMap<String, At<String>>,
) -> Result<Vec<(String, String)>, belljar_policy::Error> {
    let check = |(name, value): (String, At<String>)| {
        if name.is_empty() || name.contains(['=', '\0']) || value.value.contains('\0') {
            let message = "a variable needs a name without `=`, and cannot hold a NUL";
            return Err(document.error_at(&value, message));
        }
        Ok((name, value.value))
    };
    table.into_iter().map(check).collect()
}
