//! A recipe's file, as it is written.

use std::collections::BTreeMap;
use std::path::Path;

use belljar_policy::{HostPattern, Rule};
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use super::{Error, settings};

/// A kept sandbox stores this, so a field may be added but not changed.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(super) struct Definition {
    pub command: Vec<String>,
    pub prompt: Vec<String>,
    pub version: Option<String>,
    /// The npm package whose tags, such as `latest`, name versions.
    pub releases: Option<String>,
    /// By the name of their directory in `/opt/belljar`.
    pub npm: BTreeMap<String, Package>,
    /// By the name of their script in `/usr/local/bin`.
    pub programs: BTreeMap<String, Vec<String>>,
    pub setup: Vec<String>,
    pub allow: Vec<Rule>,
    pub deny: Vec<Rule>,
    pub env: BTreeMap<String, String>,
    pub login: Option<Vec<Login>>,
    pub sign_in: Option<String>,
    pub long_lived: Option<String>,
    /// Where the host has a path instead, if the variable that this starts with is set.
    pub moved: BTreeMap<HomePath, String>,
    pub instructions: Vec<HomePath>,
    pub copy: Vec<HomePath>,
    pub settings: BTreeMap<HomePath, Settings>,
    pub history: Vec<HomePath>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Package {
    pub package: String,
    pub musl: Option<String>,
}

/// One way in which the user may have signed in.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Login {
    /// The secret's name, and so its variable in the guest. Without `file`, on the host too.
    pub name: String,
    pub hosts: Vec<HostPattern>,
    pub file: Option<HomePath>,
    pub field: Option<String>,
    pub expires: Option<String>,
    #[serde(default)]
    pub env: BTreeMap<String, String>,
    #[serde(default)]
    pub set: BTreeMap<HomePath, Map<String, Value>>,
}

/// How one of the user's JSON or TOML files is changed on its way to the guest.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(super) struct Settings {
    pub keep: Option<Vec<Pointer>>,
    pub drop: Vec<Pointer>,
    pub set: Map<String, Value>,
}

/// A path below the home directory, on the host and in the guest alike.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(try_from = "String")]
pub(super) struct HomePath(String);

impl HomePath {
    pub fn as_str(&self) -> &str {
        &self.0
    }

    /// Without its `~/`.
    pub fn relative(&self) -> &str {
        &self.0[2..]
    }
}

impl TryFrom<String> for HomePath {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        let is_name = |part| !matches!(part, "" | "." | "..");
        match text.trim_end_matches('/').strip_prefix("~/") {
            Some(rest) if rest.split('/').all(is_name) && !rest.contains(char::is_control) => {
                Ok(Self(format!("~/{rest}")))
            }
            _ => Err(format!(
                "`{text}` is not a path below the home directory. Start it with `~/`, and use no `..`"
            )),
        }
    }
}

/// A JSON pointer (RFC 6901) through objects.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(try_from = "String")]
pub(super) struct Pointer(String);

impl Pointer {
    pub fn keys(&self) -> impl Iterator<Item = String> {
        let keys = self.0.split('/').skip(1);
        keys.map(|key| key.replace("~1", "/").replace("~0", "~"))
    }
}

impl TryFrom<String> for Pointer {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        match text.starts_with('/') {
            true => Ok(Self(text)),
            false => Err(format!("`{text}` is not a JSON pointer. Write `/{text}`")),
        }
    }
}

impl Definition {
    pub fn parse(file: &Path, text: &str) -> Result<Self, Error> {
        toml::from_str(text).map_err(|error| {
            let start = error.span().map_or(0, |span| span.start);
            Error::Syntax {
                file: file.into(),
                line: text.bytes().take(start).filter(|&b| b == b'\n').count() + 1,
                message: error.message().into(),
            }
        })
    }

    pub fn logins(&self) -> &[Login] {
        self.login.as_deref().unwrap_or_default()
    }

    /// Lays the user's file over a built-in one. What is a set adds up, and the rest is replaced.
    pub fn overlay(&mut self, over: Self) {
        fn replace<T>(ours: &mut Vec<T>, theirs: Vec<T>) {
            if !theirs.is_empty() {
                *ours = theirs;
            }
        }
        replace(&mut self.command, over.command);
        replace(&mut self.prompt, over.prompt);
        replace(&mut self.instructions, over.instructions);
        self.version = over.version.or(self.version.take());
        self.releases = over.releases.or(self.releases.take());
        self.login = over.login.or(self.login.take());
        self.sign_in = over.sign_in.or(self.sign_in.take());
        self.long_lived = over.long_lived.or(self.long_lived.take());
        self.npm.extend(over.npm);
        self.programs.extend(over.programs);
        self.setup.extend(over.setup);
        self.allow.extend(over.allow);
        self.deny.extend(over.deny);
        self.env.extend(over.env);
        self.moved.extend(over.moved);
        self.copy.extend(over.copy);
        self.history.extend(over.history);
        self.history.sort();
        self.history.dedup();
        for (path, theirs) in over.settings {
            let ours = self.settings.entry(path).or_default();
            if let Some(keep) = theirs.keep {
                ours.keep.get_or_insert_default().extend(keep);
            }
            ours.drop.extend(theirs.drop);
            settings::merge(&mut ours.set, theirs.set);
        }
    }

    /// What the types cannot say. The error is the problem and its remedy.
    pub fn check(&self) -> Result<(), String> {
        let demand = |holds: bool, problem: String| holds.then_some(()).ok_or(problem);
        demand(
            !self.command.is_empty(),
            "it has no `command`. Give the agent's program and its arguments".into(),
        )?;
        demand(
            self.prompt.is_empty() || self.prompt.iter().any(|word| word.contains("{prompt}")),
            "its `prompt` has no {prompt} in it".into(),
        )?;
        for name in self.npm.keys().chain(self.programs.keys()) {
            demand(
                belljar_policy::presets::check_name(name).is_ok(),
                format!("`{name}` cannot name a file. Use lower-case letters, digits, `-` and `_`"),
            )?;
        }
        for (name, words) in &self.programs {
            demand(
                !words.is_empty() && words.iter().all(|word| !word.contains('\0')),
                format!("`programs.{name}` needs a program and its arguments"),
            )?;
        }
        let logins_env = self.logins().iter().flat_map(|login| login.env.keys());
        for name in self.env.keys().chain(logins_env) {
            demand(
                !name.is_empty() && !name.contains(['=', '\0']),
                format!("`{name}` cannot name a variable"),
            )?;
        }
        for place in self.moved.values() {
            demand(
                place.starts_with('$'),
                format!("`{place}`, under [moved], must start with a variable, as in $NAME/path"),
            )?;
        }
        let logins_files = self.logins().iter().flat_map(|login| login.set.keys());
        for path in self.settings.keys().chain(logins_files) {
            demand(
                settings::Format::of(path.as_str()).is_some(),
                format!("{} is not .json or .toml. List it in `copy`", path.0),
            )?;
        }
        self.check_apart()
    }

    /// A login's file is never copied, and nothing is copied to where the guest's history is.
    fn check_apart(&self) -> Result<(), String> {
        let holds = |outer: &HomePath, inner: &HomePath| Path::new(&inner.0).starts_with(&outer.0);
        let copied = || self.copy.iter().chain(&self.instructions);
        for file in self.logins().iter().filter_map(|login| login.file.as_ref()) {
            let whole = self.settings.iter().filter(|(_, how)| how.keep.is_none());
            let mut whole = copied().chain(whole.map(|(path, _)| path));
            if let Some(path) = whole.find(|path| holds(path, file)) {
                return Err(format!(
                    "it copies {}, and so the login in {}. Name only what the agent needs",
                    path.0, file.0
                ));
            }
        }
        for history in &self.history {
            let mut written = copied().chain(self.settings.keys());
            if let Some(path) = written.find(|path| holds(path, history) || holds(history, path)) {
                return Err(format!("{} overlaps the history in {}", path.0, history.0));
            }
        }
        Ok(())
    }
}
