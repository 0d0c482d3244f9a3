//! The format of a recipe's file, which says how to install, sign in and start a coding agent.
//! docs/agents.md describes each key.

use std::collections::BTreeMap;
use std::path::Path;

use belljar_policy::{HostPattern, Rule};
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use super::{Error, settings};

/// A recipe's file. A kept sandbox stores this, so a field may be added but not renamed.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(super) struct Definition {
    pub command: Vec<String>,
    pub prompt: Vec<String>,
    /// The arguments that resume the last session, for messages.
    pub resume: Vec<String>,
    pub version: Option<String>,
    /// The npm package whose tags, such as `latest`, name versions.
    pub releases: Option<String>,
    /// The packages to install, by the name of their directory in `/opt/belljar`.
    pub npm: BTreeMap<String, Package>,
    /// The commands that get a wrapper script, by the script's name in `/usr/local/bin`.
    pub programs: BTreeMap<String, Vec<String>>,
    pub setup: Vec<String>,
    pub allow: Vec<Rule>,
    pub deny: Vec<Rule>,
    pub env: BTreeMap<String, String>,
    pub login: Option<Vec<Login>>,
    /// How to sign in on the host, for messages.
    pub sign_in: Option<String>,
    /// How to get a credential that does not expire, for messages.
    pub long_lived: Option<String>,
    /// Paths that a host variable can relocate, each with its place in the form `$VARIABLE/rest`.
    /// An entry applies only if its variable is set.
    pub moved: BTreeMap<HomePath, String>,
    pub instructions: Vec<HomePath>,
    pub copy: Vec<HomePath>,
    pub settings: BTreeMap<HomePath, Settings>,
    pub history: Vec<HomePath>,
}

/// An npm package, as `name@version`.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Package {
    pub package: String,
    /// The package to install instead in an image that uses musl.
    pub musl: Option<String>,
}

/// One way in which the user may have signed in.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Login {
    /// The secret's name, which is its variable in the guest. Without `file`, the value comes from
    /// the host's variable of this name.
    pub name: String,
    pub hosts: Vec<HostPattern>,
    pub file: Option<HomePath>,
    /// The JSON pointer to the token in `file`.
    pub field: Option<String>,
    /// The JSON pointer to the token's expiry. Without it, the token is read as a JWT.
    pub expires: Option<String>,
    #[serde(default)]
    pub env: BTreeMap<String, String>,
    /// The settings that the guest gets with this login, by file.
    #[serde(default)]
    pub set: BTreeMap<HomePath, Map<String, Value>>,
}

/// How one of the user's JSON or TOML files is changed when it is copied to the guest.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(super) struct Settings {
    /// The only settings to copy. `None` copies all.
    pub keep: Option<Vec<Pointer>>,
    /// The settings to leave out.
    pub drop: Vec<Pointer>,
    /// The settings to add or override.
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

    /// Returns the path without its `~/`.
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
    /// Returns the pointer's keys, unescaped.
    pub fn keys(&self) -> impl Iterator<Item = String> {
        let keys = self.0.split('/').skip(1);
        keys.map(|key| key.replace("~1", "/").replace("~0", "~"))
    }
}

impl TryFrom<String> for Pointer {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        if !text.starts_with('/') {
            return Err(format!("`{text}` is not a JSON pointer. Write `/{text}`"));
        }
        Ok(Self(text))
    }
}

impl Definition {
    /// Parses a recipe's TOML. `file` only names the recipe in an error.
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

    /// Merges the user's file `over` into a built-in recipe. Maps and most lists are extended, and
    /// the command, the prompt, the instructions, the logins and single values are replaced.
    pub fn overlay(&mut self, over: Self) {
        fn replace_unless_empty<T>(ours: &mut Vec<T>, theirs: Vec<T>) {
            if !theirs.is_empty() {
                *ours = theirs;
            }
        }
        replace_unless_empty(&mut self.command, over.command);
        replace_unless_empty(&mut self.prompt, over.prompt);
        replace_unless_empty(&mut self.resume, over.resume);
        replace_unless_empty(&mut self.instructions, over.instructions);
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

    /// Checks what deserializing does not. The error states the problem and how to correct it.
    pub fn check(&self) -> Result<(), String> {
        let require =
            |is_valid: bool, problem: String| if is_valid { Ok(()) } else { Err(problem) };
        require(
            !self.command.is_empty(),
            "it has no `command`. Give the agent's program and its arguments".into(),
        )?;
        require(
            self.prompt.is_empty() || self.prompt.iter().any(|word| word.contains("{prompt}")),
            "its `prompt` has no {prompt} in it".into(),
        )?;
        for name in self.npm.keys().chain(self.programs.keys()) {
            require(
                belljar_policy::presets::check_name(name).is_ok(),
                format!("`{name}` cannot name a file. Use lower-case letters, digits, `-` and `_`"),
            )?;
        }
        for (name, words) in &self.programs {
            require(
                !words.is_empty() && words.iter().all(|word| !word.contains('\0')),
                format!("`programs.{name}` needs a program and its arguments"),
            )?;
        }
        let logins_env = self.logins().iter().flat_map(|login| login.env.keys());
        for name in self.env.keys().chain(logins_env) {
            require(
                !name.is_empty() && !name.contains(['=', '\0']),
                format!("`{name}` cannot name a variable"),
            )?;
        }
        for place in self.moved.values() {
            require(
                place.starts_with('$'),
                format!("`{place}`, under [moved], must start with a variable, as in $NAME/path"),
            )?;
        }
        let logins_files = self.logins().iter().flat_map(|login| login.set.keys());
        for path in self.settings.keys().chain(logins_files) {
            require(
                settings::Format::of(path.as_str()).is_some(),
                format!("{} is not .json or .toml. List it in `copy`", path.0),
            )?;
        }
        self.check_overlaps()
    }

    /// Fails if a login's file would be copied, or a copied path overlaps a history directory.
    fn check_overlaps(&self) -> Result<(), String> {
        let contains =
            |outer: &HomePath, inner: &HomePath| Path::new(&inner.0).starts_with(&outer.0);
        let copied = || self.copy.iter().chain(&self.instructions);
        for file in self.logins().iter().filter_map(|login| login.file.as_ref()) {
            let whole = self.settings.iter().filter(|(_, how)| how.keep.is_none());
            let mut whole = copied().chain(whole.map(|(path, _)| path));
            if let Some(path) = whole.find(|path| contains(path, file)) {
                return Err(format!(
                    "it copies {}, and so the login in {}. Name only what the agent needs",
                    path.0, file.0
                ));
            }
        }
        for history in &self.history {
            let mut written = copied().chain(self.settings.keys());
            if let Some(path) =
                written.find(|path| contains(path, history) || contains(history, path))
            {
                return Err(format!("{} overlaps the history in {}", path.0, history.0));
            }
        }
        Ok(())
    }
}
