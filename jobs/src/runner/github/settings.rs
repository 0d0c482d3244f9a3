//! The `[github]` table of a runner's file.

use std::path::{Path, PathBuf};

use belljar_sandbox::policy::{At, Document, Error};
use serde::Deserialize;

use crate::http::Endpoint;

const GITHUB_COM_API: &str = "https://api.github.com";
/// Where the official image has the runner program.
const DEFAULT_PROGRAM: &str = "/home/runner/run.sh";
const MAX_SLOTS: i64 = 1000;
const MAX_LABELS: usize = 100;
/// With the two suffixes, a runner's name stays within GitHub's 64 characters.
const MAX_NAME_LENGTH: usize = 40;

/// The table as it is written.
#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields, expecting = "a table")]
pub(crate) struct Keys {
    repository: Option<At<String>>,
    organization: Option<At<String>>,
    api: Option<Endpoint>,
    slots: Option<At<i64>>,
    labels: Option<At<Vec<String>>>,
    group: Option<u32>,
    pull: Option<bool>,
    name: Option<At<String>>,
    command: Option<At<Vec<String>>>,
    token_variable: Option<String>,
    token_file: Option<PathBuf>,
    app: Option<AppKeys>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields, expecting = "a table")]
struct AppKeys {
    id: u64,
    key_file: PathBuf,
    #[serde(default)]
    installation: Option<u64>,
}

/// The table after validation, with its defaults filled in.
#[derive(Clone, Debug)]
pub(crate) struct Settings {
    pub api: Endpoint,
    /// Whether `api` is github.com's, and not that of a GitHub Enterprise Server.
    pub is_github_com: bool,
    /// `repos/OWNER/NAME` or `orgs/NAME`.
    pub target: String,
    /// How many runners exist at the same time.
    pub slots: usize,
    pub labels: Vec<String>,
    /// The ID of the runner group.
    pub group: u32,
    /// Whether the image is pulled again every day.
    pub pull: bool,
    /// The first part of each runner's name.
    pub name: String,
    /// The runner program in the guest, with its arguments.
    pub command: Vec<String>,
    pub login: Login,
}

/// Where the host's credentials for GitHub come from.
#[derive(Clone, Debug)]
pub(crate) enum Login {
    /// A token in this environment variable.
    Variable(String),
    /// A token in this file.
    File(PathBuf),
    /// A GitHub App, which gets its tokens with a private key.
    App {
        id: u64,
        key_file: PathBuf,
        installation: Option<u64>,
    },
}

impl Settings {
    /// Validates `table`. `resolve_path` makes a path from the runner's file absolute.
    pub fn new(
        document: &Document,
        table: At<Keys>,
        resolve_path: impl Fn(&Path) -> PathBuf,
    ) -> Result<Self, Error> {
        let keys = &table.value;
        let table_error = |message| document.error_at(&table, message);
        let target = match (&keys.repository, &keys.organization) {
            (Some(name), None) if is_repository(&name.value) => format!("repos/{}", name.value),
            (Some(name), None) => return Err(document.error_at(name, "write it as OWNER/NAME")),
            (None, Some(name)) if is_valid_name(&name.value) => format!("orgs/{}", name.value),
            (None, Some(name)) => return Err(document.error_at(name, "give its name alone")),
            _ => return Err(table_error("give one of `repository` and `organization`")),
        };
        let login = match (&keys.token_variable, &keys.token_file, &keys.app) {
            (name, None, None) => Login::Variable(name.as_deref().unwrap_or("GITHUB_TOKEN").into()),
            (None, Some(path), None) => Login::File(resolve_path(path)),
            (None, None, Some(app)) => Login::App {
                id: app.id,
                key_file: resolve_path(&app.key_file),
                installation: app.installation,
            },
            _ => {
                return Err(table_error(
                    "give only one of `token_variable`, `token_file` and `app`",
                ));
            }
        };
        let github_com =
            Endpoint::try_from(GITHUB_COM_API.to_owned()).map_err(|_| table_error("no API"))?;
        let api = keys.api.clone().unwrap_or_else(|| github_com.clone());

        let slots = validated(
            document,
            &keys.slots,
            "`slots` is from 1 to 1000",
            |slots| (1..=MAX_SLOTS).contains(slots),
        )?;
        let labels = validated(document, &keys.labels, "give 1 to 100 labels", |labels| {
            (1..=MAX_LABELS).contains(&labels.len()) && labels.iter().all(|l| !l.is_empty())
        })?;
        let requirement = "a name has up to 40 letters, digits, dots, hyphens and underscores";
        let name = validated(document, &keys.name, requirement, |name| {
            is_valid_name(name) && name.len() <= MAX_NAME_LENGTH
        })?;
        let command = validated(document, &keys.command, "this names no program", |words| {
            words.first().is_some_and(|program| !program.is_empty())
        })?;
        Ok(Self {
            is_github_com: api.0 == github_com.0,
            api,
            target,
            slots: slots.and_then(|slots| slots.try_into().ok()).unwrap_or(1),
            labels: labels.unwrap_or_else(|| vec!["self-hosted".into(), "belljar".into()]),
            pull: keys.pull.unwrap_or(document.image.is_none()),
            group: keys.group.unwrap_or(1),
            name: name.unwrap_or_else(|| "belljar".into()),
            command: command.unwrap_or_else(|| vec![DEFAULT_PROGRAM.into()]),
            login,
        })
    }
}

/// Returns the value of an optional key. Fails with the message `requirement` unless `is_valid`.
fn validated<T: Clone>(
    document: &Document,
    key: &Option<At<T>>,
    requirement: &str,
    is_valid: impl Fn(&T) -> bool,
) -> Result<Option<T>, Error> {
    match key {
        Some(key) if !is_valid(&key.value) => Err(document.error_at(key, requirement)),
        key => Ok(key.as_ref().map(|key| key.value.clone())),
    }
}

/// Returns whether `text` is `OWNER/NAME`, and so is safe in a URL's path.
pub(super) fn is_repository(text: &str) -> bool {
    text.split_once('/')
        .is_some_and(|(owner, name)| is_valid_name(owner) && is_valid_name(name))
}

/// Returns whether `text` is a name that GitHub allows, and is safe as one segment of a path.
fn is_valid_name(text: &str) -> bool {
    let is_allowed = |byte: u8| byte.is_ascii_alphanumeric() || b"._-".contains(&byte);
    text.bytes().all(is_allowed) && !matches!(text, "" | "." | "..")
}
