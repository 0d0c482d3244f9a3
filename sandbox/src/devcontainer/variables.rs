//! Replaces the variables in the values of a `devcontainer.json` and of a Compose file.

use std::path::Path;
use std::sync::LazyLock;

use regex::{Captures, Regex};

/// Returns the value of one of the host's variables, if the file may have it.
pub type HostVariables<'a> = &'a dyn Fn(&str) -> Option<String>;

/// Linux's limit on one argument or variable. Nothing more is substituted into a longer value.
const MAX_VALUE_BYTES: usize = 128 << 10;

/// `${KIND}`, `${KIND:NAME}` or `${KIND:NAME:DEFAULT}`.
static REFERENCE: LazyLock<Regex> =
    LazyLock::new(|| compile(r"\$\{([A-Za-z]+)(?::([^:}]*)(?::([^}]*))?)?\}"));
/// `$$`, `$NAME`, `${NAME}` or `${NAME:-DEFAULT}` and its kin.
static COMPOSE_REFERENCE: LazyLock<Regex> =
    LazyLock::new(|| compile(r"\$\$|\$(\w+)|\$\{(\w+)(?:(:?)([-+?])([^}]*))?\}"));

fn compile(pattern: &str) -> Regex {
    Regex::new(pattern).expect("the pattern is valid")
}

/// Replaces each match of `regex` for which `value` has a text.
fn replace(
    regex: &Regex,
    text: &str,
    mut value: impl FnMut(&Captures) -> Option<String>,
) -> String {
    let mut added = 0;
    let replaced = regex.replace_all(text, |found: &Captures| {
        let new = if added > MAX_VALUE_BYTES {
            None
        } else {
            value(found)
        };
        added += new.as_ref().map_or(0, String::len);
        new.unwrap_or_else(|| found[0].into())
    });
    replaced.into_owned()
}

fn group<'a>(found: &Captures<'a>, index: usize) -> &'a str {
    found.get(index).map_or("", |it| it.as_str())
}

/// Replaces `${localEnv:NAME}`, the folders and the id. Anything else stays, since it may be meant
/// for a shell.
pub(super) fn substitute(
    text: &str,
    local_folder: &Path,
    container_folder: &Path,
    mut host: impl FnMut(&str) -> Option<String>,
) -> String {
    let whole = |path: &Path| path.to_string_lossy().into();
    let name = |path: &Path| path.file_name().unwrap_or_default().display().to_string();
    replace(&REFERENCE, text, |found| {
        Some(match (group(found, 1), group(found, 2)) {
            ("localEnv" | "env", variable) if !variable.is_empty() => {
                host(variable).unwrap_or_else(|| group(found, 3).into())
            }
            ("localWorkspaceFolder", "") => whole(local_folder),
            ("localWorkspaceFolderBasename", "") => name(local_folder),
            ("containerWorkspaceFolder", "") => whole(container_folder),
            ("containerWorkspaceFolderBasename", "") => name(container_folder),
            ("devcontainerId", "") => belljar_supervisor::directory_key(local_folder),
            _ => return None,
        })
    })
}

/// Replaces `${containerEnv:NAME}` and `${containerEnv:NAME:DEFAULT}`.
pub(super) fn with_container_env(text: &str, lookup: impl Fn(&str) -> Option<String>) -> String {
    replace(&REFERENCE, text, |found| {
        (group(found, 1) == "containerEnv")
            .then(|| lookup(group(found, 2)).unwrap_or_else(|| group(found, 3).into()))
    })
}

/// Turns each `${containerEnv:NAME}` in a script into a variable of the shell.
pub(super) fn for_shell(script: &str) -> String {
    replace(&REFERENCE, script, |found| {
        (group(found, 1) == "containerEnv")
            .then(|| format!("${{{}-{}}}", group(found, 2), group(found, 3)))
    })
}

/// Replaces the variables in a value of a Compose file, which are all the host's.
pub(super) fn interpolate(text: &str, mut host: impl FnMut(&str) -> Option<String>) -> String {
    replace(&COMPOSE_REFERENCE, text, |found| {
        let Some(name) = found.get(1).or(found.get(2)) else {
            return Some("$".into());
        };
        let empty_is_unset = group(found, 3) == ":";
        let value = host(name.as_str()).filter(|value| !(empty_is_unset && value.is_empty()));
        Some(match (group(found, 4), value) {
            ("+", Some(_)) | ("-", None) => group(found, 5).into(),
            (_, value) => value.unwrap_or_default(),
        })
    })
}
