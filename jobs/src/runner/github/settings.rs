//! The `[github]` table of a runner's file.

use std::path::{Path, PathBuf};

use belljar_policy::{At, Document, Error};
use serde::Deserialize;

use crate::job::web::Endpoint;

const PUBLIC_API: &str = "https://api.github.com";
/// Where the official image has the runner program.
const PROGRAM: &str = "/home/runner/run.sh";
const MOST_SLOTS: i64 = 1000;
const MOST_LABELS: usize = 100;
/// With the two suffixes, a runner's name stays within GitHub's 64 characters.
const LONGEST_NAME: usize = 40;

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

#[derive(Clone, Debug)]
pub(crate) struct Settings {
    pub api: Endpoint,
    /// Whether that is github.com's.
    pub is_public: bool,
    /// `repos/OWNER/NAME` or `orgs/NAME`.
    pub target: String,
    pub slots: usize,
    pub labels: Vec<String>,
    pub group: u32,
    /// Whether the image is pulled again every day.
    pub pull: bool,
    pub name: String,
    pub command: Vec<String>,
    pub login: Login,
}

/// Where the host finds what it signs in with.
#[derive(Clone, Debug)]
pub(crate) enum Login {
    Variable(String),
    File(PathBuf),
    App {
        id: u64,
        key_file: PathBuf,
        installation: Option<u64>,
    },
}

impl Settings {
    pub fn new(
        document: &Document,
        table: At<Keys>,
        on_host: impl Fn(&Path) -> PathBuf,
    ) -> Result<Self, Error> {
        let keys = &table.value;
        let mistake = |message| document.error_at(&table, message);
        let target = match (&keys.repository, &keys.organization) {
            (Some(name), None) if is_repository(&name.value) => format!("repos/{}", name.value),
            (Some(name), None) => return Err(document.error_at(name, "write it as OWNER/NAME")),
            (None, Some(name)) if is_word(&name.value) => format!("orgs/{}", name.value),
            (None, Some(name)) => return Err(document.error_at(name, "give its name alone")),
            _ => return Err(mistake("give one of `repository` and `organization`")),
        };
        let login = match (&keys.token_variable, &keys.token_file, &keys.app) {
            (name, None, None) => Login::Variable(name.as_deref().unwrap_or("GITHUB_TOKEN").into()),
            (None, Some(path), None) => Login::File(on_host(path)),
            (None, None, Some(app)) => Login::App {
                id: app.id,
                key_file: on_host(&app.key_file),
                installation: app.installation,
            },
            _ => {
                return Err(mistake(
                    "give only one of `token_variable`, `token_file` and `app`",
                ));
            }
        };
        let public = Endpoint::try_from(PUBLIC_API.to_owned()).map_err(|_| mistake("no API"))?;
        let api = keys.api.clone().unwrap_or_else(|| public.clone());

        let slots = checked(
            document,
            &keys.slots,
            "`slots` is from 1 to 1000",
            |slots| (1..=MOST_SLOTS).contains(slots),
        )?;
        let labels = checked(document, &keys.labels, "give 1 to 100 labels", |labels| {
            (1..=MOST_LABELS).contains(&labels.len()) && labels.iter().all(|l| !l.is_empty())
        })?;
        let rule = "a name has up to 40 letters, digits, dots, hyphens and underscores";
        let name = checked(document, &keys.name, rule, |name| {
            is_word(name) && name.len() <= LONGEST_NAME
        })?;
        let command = checked(document, &keys.command, "this names no program", |words| {
            words.first().is_some_and(|program| !program.is_empty())
        })?;
        Ok(Self {
            is_public: api.0 == public.0,
            api,
            target,
            slots: slots.and_then(|slots| slots.try_into().ok()).unwrap_or(1),
            labels: labels.unwrap_or_else(|| vec!["self-hosted".into(), "belljar".into()]),
            pull: keys.pull.unwrap_or(document.image.is_none()),
            group: keys.group.unwrap_or(1),
            name: name.unwrap_or_else(|| "belljar".into()),
            command: command.unwrap_or_else(|| vec![PROGRAM.into()]),
            login,
        })
    }
}

fn checked<T: Clone>(
    document: &Document,
    given: &Option<At<T>>,
    rule: &str,
    holds: impl Fn(&T) -> bool,
) -> Result<Option<T>, Error> {
    match given {
        Some(given) if !holds(&given.value) => Err(document.error_at(given, rule)),
        given => Ok(given.as_ref().map(|given| given.value.clone())),
    }
}

/// Whether `text` is `OWNER/NAME`, and so is safe in a URL's path.
pub(super) fn is_repository(text: &str) -> bool {
    text.split_once('/')
        .is_some_and(|(owner, name)| is_word(owner) && is_word(name))
}

fn is_word(text: &str) -> bool {
    let is_plain = |byte: u8| byte.is_ascii_alphanumeric() || b"._-".contains(&byte);
    text.bytes().all(is_plain) && !matches!(text, "" | "." | "..")
}
