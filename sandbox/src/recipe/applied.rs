//! A recipe as one sandbox uses it: with the login that the host has.
//!
//! A recipe says how to install, sign in and start a coding agent. Each of its logins is one way to
//! sign in: an API key in a variable, or a token in a file.

use std::ffi::OsString;
use std::path::{Path, PathBuf};

use belljar_policy::Policy;
use belljar_supervisor::directory_key;
use belljar_supervisor::spec::{FileTemplate, GUEST_HOME, Volume};
use belljar_supervisor::text::OsText;

use super::definition::Login;
use super::guest_files::GuestDirs;
use super::home::Home;
use super::{Recipe, guest_files, login};
use crate::event::Event;
use crate::host_info::HostInfo;
use crate::{Error, printable};

/// The directory of the coding agents' histories, in the state directory.
pub(crate) const HISTORY_DIR: &str = "history";

/// A recipe whose login has been added to a policy as a secret.
#[derive(Clone, Debug)]
pub(crate) struct AppliedRecipe {
    pub recipe: Recipe,
    /// The index of the recipe's login that is used.
    pub login: Option<usize>,
    /// The secret's name and the host's file for each of the recipe's logins, used or not.
    pub login_files: Vec<(String, PathBuf)>,
}

impl AppliedRecipe {
    /// Finds the first of the recipe's logins that the host has, and adds it to `policy` as a
    /// secret. If there is none, or it has expired, adds an error to `blockers`, which stop the
    /// start.
    pub fn new(
        recipe: Recipe,
        host: &HostInfo,
        policy: &mut Policy,
        blockers: &mut Vec<Error>,
    ) -> Self {
        let home = Home::new(host, &recipe.definition);
        let login =
            login::bind_first_available(&recipe, host, &home, policy).unwrap_or_else(|error| {
                blockers.push(error.into());
                None
            });
        let mut login_files = Vec::new();
        for login in recipe.definition.logins() {
            if let Some(file) = &login.file {
                login_files.push((login.name.clone(), home.host_path(file)));
            }
        }
        let applied = Self {
            recipe,
            login,
            login_files,
        };
        if let Some(login) = applied.chosen_login()
            && let Some(error) = login::expiry_error(&applied.recipe, login, policy)
        {
            blockers.push(error.into());
        }
        applied
    }

    /// Returns the login that is used, if there is one.
    pub(super) fn chosen_login(&self) -> Option<&Login> {
        self.recipe.definition.logins().get(self.login?)
    }

    /// Returns the command that starts the coding agent.
    pub fn default_command(&self) -> Vec<OsText> {
        self.recipe
            .command_words()
            .map(|word| OsText::from(&word))
            .collect()
    }

    /// Removes from `env` each variable that has the name of one of the recipe's logins, and
    /// returns an event for each.
    ///
    /// Only the chosen login is a secret of the policy, so the real value of any other would reach
    /// the guest.
    pub fn remove_keys(&self, env: &mut Vec<(OsText, OsText)>) -> Vec<Event> {
        let logins = self.recipe.definition.logins();
        let mut events = Vec::new();
        env.retain(|(name, _)| {
            let name = OsString::from(name.clone());
            let is_key = logins.iter().any(|login| name == *login.name);
            if is_key {
                events.push(Event::KeyNotPassed {
                    variable: printable(name),
                    agent: self.recipe.name.clone(),
                });
            }
            !is_key
        });
        events
    }

    /// Returns the events that say which login is used, and whether it will last for the run.
    pub fn login_events(&self, policy: &Policy, host: &HostInfo) -> Vec<Event> {
        match self.chosen_login() {
            Some(login) => login::events(&self.recipe, login, policy, host),
            None => Vec::new(),
        }
    }

    /// Returns the secret's name and the path of each login file that exists. These files hold
    /// refresh tokens, so none may be shared with a guest.
    pub fn existing_login_files(&self) -> impl Iterator<Item = (&str, &Path)> {
        let existing = self.login_files.iter().filter(|(_, path)| path.exists());
        existing.map(|(name, path)| (name.as_str(), path.as_path()))
    }

    /// Returns the guest's variables: the recipe's own, then those of the chosen login.
    pub fn variables(&self) -> impl Iterator<Item = (&String, &String)> {
        let of_login = self.chosen_login().into_iter().flat_map(|login| &login.env);
        self.recipe.definition.env.iter().chain(of_login)
    }

    /// Returns the volumes in which the coding agent keeps its history of `workspace`. Their
    /// sources are relative to the state directory.
    ///
    /// Guests write these directories and the host never reads them. Each is shared on its own, and
    /// no guest can reach its parent, so none can be turned into a link to another project's
    /// history.
    pub fn history_volumes(&self, workspace: &Path) -> Vec<Volume> {
        let key = directory_key(workspace);
        let parent = format!("{HISTORY_DIR}/{key}/{}", self.recipe.name);
        let mut volumes = Vec::new();
        for path in &self.recipe.definition.history {
            let name = path.relative().replace('%', "%25").replace('/', "%2F");
            volumes.push(Volume {
                source: Path::new(&parent).join(name),
                target: Path::new(GUEST_HOME).join(path.relative()),
                readonly: false,
            });
        }
        volumes
    }

    /// Returns the coding agent's scripts, instructions and settings. They are
    /// read afresh from the host, and their secrets are removed. What was left out is reported in
    /// `events`.
    pub fn guest_files(
        &self,
        dirs: &GuestDirs,
        policy: &Policy,
        host: &HostInfo,
        events: &mut Vec<Event>,
    ) -> Vec<FileTemplate> {
        guest_files::collect(self, dirs, policy, host, events)
    }
}
