//! Recipes: how a coding agent is installed, signed in, set up and started in a sandbox.
//!
//! ```no_run
//! # async fn example() -> belljar_sandbox::Result<()> {
//! use belljar_sandbox::{Sandbox, recipe::Recipe};
//!
//! let recipe = Recipe::load("claude")?;
//! let command = recipe.prompt_command("Make the tests pass")?;
//! let sandbox = Sandbox::builder().recipe(recipe).command(command).start().await?;
//! let output = sandbox.spawn_main(None).await?.output().await?;
//! # Ok(())
//! # }
//! ```

mod applied;
mod catalog;
mod definition;
mod error;
mod guest_files;
mod home;
mod install;
mod login;
#[cfg(test)]
mod recipe_test;
mod redact;
mod settings;

use std::ffi::{OsStr, OsString};
use std::path::Path;

use belljar_policy::{NetworkRules, Notice, NoticeKind, Origin, Policy, Rule, Sourced, Verdict};
use serde::{Deserialize, Serialize};

pub(crate) use self::applied::{AppliedRecipe, HISTORY_DIR};
use self::definition::Definition;
pub use self::error::Error;
pub(crate) use self::guest_files::GuestDirs;
pub(crate) use self::home::Home;
pub(crate) use self::install::Archive;
pub use self::login::rough_duration;
pub(crate) use self::redact::{Redactor, TextKind};
use crate::event::Reporter;
use crate::{Dirs, Result};

/// Where the scripts for a recipe's `programs` go.
const PROGRAMS_DIR: &str = "/usr/local/bin";

/// How to run one coding agent: a built-in recipe, the user's file of that name, or both merged.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Recipe {
    name: String,
    definition: Definition,
    pub(crate) copies_settings: bool,
}

impl Recipe {
    /// Reads the recipe `NAME`, or `NAME@VERSION` for another version of its coding agent. Fails if
    /// the recipe is unknown or invalid.
    pub fn load(name: &str) -> Result<Self> {
        Self::load_from(&Dirs::from_env()?, name)
    }

    /// As [`load`](Self::load), with the user's recipes taken from `dirs`.
    pub fn load_from(dirs: &Dirs, name: &str) -> Result<Self> {
        let (name, version) = match name.split_once('@') {
            Some((name, version)) => (name, Some(version)),
            None => (name, None),
        };
        let mut recipe = Self {
            name: name.into(),
            definition: catalog::find(dirs, name)?,
            copies_settings: true,
        };
        if let Some(version) = version
            && recipe.definition.version.replace(version.into()).is_none()
        {
            return Err(recipe.invalid("it has no `version` to replace").into());
        }
        let definition = &recipe.definition;
        definition
            .check()
            .and_then(|()| install::check(definition))
            .and_then(|()| definition.logins().iter().try_for_each(login::check))
            .map_err(|problem| recipe.invalid(problem))?;
        Ok(recipe)
    }

    /// Returns the recipe's name.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// Returns the command that starts the coding agent with its permission prompts off, followed
    /// by `arguments`.
    pub fn command(&self, arguments: impl IntoIterator<Item = impl AsRef<OsStr>>) -> Vec<OsString> {
        let arguments = arguments.into_iter().map(|word| word.as_ref().to_owned());
        self.command_words()
            .map(OsString::from)
            .chain(arguments)
            .collect()
    }

    /// Returns the command that makes the coding agent work on `prompt` without a terminal, and
    /// then exit. Fails if the recipe has no `prompt`.
    pub fn prompt_command(&self, prompt: &str) -> Result<Vec<String>> {
        if self.definition.prompt.is_empty() {
            let problem = "it has no `prompt`, so it cannot run unattended";
            return Err(self.invalid(problem).into());
        }
        let arguments = self.definition.prompt.iter();
        let arguments = arguments.map(|word| word.replace("{prompt}", prompt));
        Ok(self.command_words().chain(arguments).collect())
    }

    /// Returns the coding agent's arguments that resume its last session, if the recipe has any.
    pub fn resume_arguments(&self) -> &[String] {
        &self.definition.resume
    }

    /// Turns off the coding agent's history, so that one run cannot affect the next.
    #[must_use]
    pub fn without_history(mut self) -> Self {
        self.definition.history.clear();
        self
    }

    /// Turns off the copying of the user's instructions, skills, settings and git configuration.
    #[must_use]
    pub fn without_settings(mut self) -> Self {
        self.copies_settings = false;
        self
    }

    /// Returns an archive for each of the recipe's npm packages, in the variant that `image` needs,
    /// and downloads those that are not cached. Choosing the variant may pull `image`.
    pub(crate) fn fetch(
        &self,
        dirs: &Dirs,
        workspace: &Path,
        image: Option<&str>,
        reporter: &dyn Reporter,
    ) -> Result<Vec<Archive>> {
        let installer = install::Installer {
            dirs,
            workspace,
            image,
            reporter,
        };
        installer.fetch_archives(&self.definition)
    }

    /// Returns the commands that root runs once, after the packages have been added.
    pub(crate) fn setup_commands(&self) -> &[String] {
        &self.definition.setup
    }

    /// Returns the command. One of the recipe's `programs` gets its full path, so that it does not
    /// depend on the image's `PATH`.
    fn command_words(&self) -> impl Iterator<Item = String> {
        let mut words = self.definition.command.clone();
        if let Some(program) = words.first_mut()
            && self.definition.programs.contains_key(program)
        {
            *program = format!("{PROGRAMS_DIR}/{program}");
        }
        words.into_iter()
    }

    /// Adds the recipe's network rules to `policy`, and returns a warning for each of the recipe's
    /// hosts that is still denied. A rule for a whole host is skipped if the user has limited that
    /// host to some methods or paths.
    pub(crate) fn add_rules(&self, policy: &mut Policy) -> Vec<Notice> {
        let origin = self.origin();
        let sourced = |rule: &Rule| Sourced {
            value: rule.clone(),
            origin: origin.clone(),
        };
        let network = &mut policy.network;
        // Allow rules add up, so a rule for a whole host would lift the user's limits on its
        // methods and paths.
        let is_narrowed_by_user = |rule: &Rule| {
            let mut narrowed = network.allow.iter().filter(|it| it.value.is_narrowed());
            !rule.is_narrowed() && narrowed.any(|it| it.value.host == rule.host)
        };
        let allows = self.definition.allow.iter();
        let allows: Vec<_> = allows
            .filter(|it| !is_narrowed_by_user(it))
            .map(sourced)
            .collect();
        network.allow.extend(allows);
        network
            .deny
            .extend(self.definition.deny.iter().map(sourced));

        let rules = NetworkRules::new(policy);
        let bound = policy.secrets.values().filter(|it| it.origin == origin);
        let allowed = self.definition.allow.iter().map(|rule| &rule.host);
        let hosts = bound.flat_map(|secret| &secret.hosts).chain(allowed);
        let closed = hosts.filter_map(|pattern| match rules.connect(pattern.exact()?, 443) {
            Verdict::Deny(rule) => Some(format!("{pattern} is still denied ({})", rule.origin)),
            _ => None,
        });
        closed
            .map(|text| Notice::new(NoticeKind::Warning, &origin, text))
            .collect()
    }

    /// Returns the origin of the rules and the secret that the recipe adds to a policy.
    fn origin(&self) -> Origin {
        Origin::recipe(&self.name)
    }

    /// Returns the error that says that this recipe has `problem`.
    fn invalid(&self, problem: impl Into<String>) -> Error {
        Error::Invalid {
            name: self.name.clone(),
            problem: problem.into(),
        }
    }
}
