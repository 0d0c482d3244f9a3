//! The request (what the user asked for) as a kept sandbox stores it, in `options.json`. A kept
//! sandbox is one that stays after its run, and can be started again.
//!
//! Every later release must read this format, so a field can be added but not renamed or removed.
//! The policy is stored resolved, so later edits to the user's and the project's policy files do
//! not change the sandbox.

use std::ffi::OsString;
use std::path::{Component, PathBuf};

use belljar_policy::{Policy, Rule};
use belljar_supervisor::spec::{MachineOptions, NetworkOptions, Volume};
use belljar_supervisor::text::{OsText, os_path};
use belljar_supervisor::{Name, Relocation};
use serde::{Deserialize, Serialize};

use super::{Lifetime, PolicySource, RecipeSource, Request};
use crate::recipe::{AppliedRecipe, Recipe};

/// The contents of `options.json`.
#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct StoredRequest {
    #[serde(with = "os_path")]
    workspace: PathBuf,
    start_dir: Option<OsText>,
    no_git_config: bool,
    policy: Policy,
    command: Vec<OsText>,
    env: Vec<(OsText, OsText)>,
    workdir: Option<OsText>,
    user: Option<String>,
    #[serde(flatten)]
    machine: MachineOptions,
    files: StoredFiles,
    network: NetworkOptions,
    recipe: StoredRecipe,
    docker: bool,
}

#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
struct StoredFiles {
    volumes: Vec<Volume>,
    review: bool,
    no_undo: bool,
    /// Without them, the sandbox has its caches on its own disk, and nothing may hide those.
    download_caches: bool,
    workspace_alias: Option<PathBuf>,
}

/// The fields of an [`AppliedRecipe`], if there is an `agent`.
#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
struct StoredRecipe {
    agent: Option<Recipe>,
    login: Option<usize>,
    login_files: Vec<(String, PathBuf)>,
}

impl StoredRequest {
    /// Converts `request`, with its resolved policy and its recipe, to the stored form. The caller
    /// must have removed all secrets from the request's variables.
    pub fn new(request: Request, policy: Policy, recipe: Option<AppliedRecipe>) -> Self {
        let recipe = recipe.map(|applied| StoredRecipe {
            agent: Some(applied.recipe),
            login: applied.login,
            login_files: applied.login_files,
        });
        Self {
            workspace: request.workspace,
            start_dir: request.start_dir.as_ref().map(OsText::from),
            no_git_config: request.no_git_config,
            policy,
            command: request.command,
            env: request.env,
            workdir: request.workdir,
            user: request.user,
            machine: request.machine,
            files: StoredFiles {
                volumes: request.volumes,
                review: request.review,
                no_undo: request.no_undo,
                download_caches: !request.no_download_caches,
                workspace_alias: request.workspace_alias,
            },
            network: request.network,
            recipe: recipe.unwrap_or_default(),
            docker: request.docker,
        }
    }

    /// Returns the request with the paths that it has after `relocation`, or `None` if that moves
    /// none of its shares.
    pub fn relocated(mut self, relocation: &Relocation) -> Option<Self> {
        let mut has_moved = false;
        for volume in &mut self.files.volumes {
            // A source may be relative to the old workspace, which is no longer there to resolve it.
            let mut source = PathBuf::new();
            for component in self.workspace.join(&volume.source).components() {
                match component {
                    Component::ParentDir => drop(source.pop()),
                    other => source.push(other),
                }
            }
            volume.source = relocation.new_path(&source);
            volume.target = relocation.new_path(&volume.target);
            has_moved |= volume.source != source;
        }
        let workdir = self.workdir.map(|dir| PathBuf::from(OsString::from(dir)));
        self.workdir = workdir.map(|dir| OsText::from(&relocation.new_path(&dir)));
        let workspace = relocation.new_path(&self.workspace);
        has_moved |= workspace != self.workspace;
        self.workspace = workspace;
        has_moved.then_some(self)
    }

    /// Removes an allow rule from the policy, and returns whether it was there.
    pub fn remove_allow(&mut self, rule: &Rule) -> bool {
        let rules = &mut self.policy.network.allow;
        let count = rules.len();
        rules.retain(|other| other.value != *rule);
        rules.len() < count
    }

    /// Returns the request that starts the kept sandbox `name` again.
    pub fn into_request(self, name: Name) -> Request {
        let recipe = self.recipe.agent.map(|recipe| AppliedRecipe {
            recipe,
            login: self.recipe.login,
            login_files: self.recipe.login_files,
        });
        Request {
            lifetime: Lifetime::Existing(name),
            workspace: self.workspace,
            start_dir: self.start_dir.map(|dir| OsString::from(dir).into()),
            no_git_config: self.no_git_config,
            policy: PolicySource::Given(Box::new(self.policy)),
            recipe: recipe.map(RecipeSource::Applied),
            command: self.command,
            env: self.env,
            workdir: self.workdir,
            user: self.user,
            docker: self.docker,
            machine: self.machine,
            review: self.files.review,
            no_undo: self.files.no_undo,
            no_download_caches: !self.files.download_caches,
            masked_source: None,
            dev_container: None,
            workspace_alias: self.files.workspace_alias,
            volumes: self.files.volumes,
            network: self.network,
        }
    }
}
