//! What the user asked for, before any file is read or any default is chosen.
//!
//! A recipe says how to install, sign in and start a coding agent. A kept sandbox stays after its
//! run, with its disk, and can be started again.

mod stored;

use std::path::PathBuf;

use belljar_policy::{Document, Policy};
use belljar_supervisor::Name;
use belljar_supervisor::spec::{MachineOptions, NetworkOptions, Volume};
use belljar_supervisor::text::OsText;

pub(crate) use self::stored::StoredRequest;
use crate::recipe::{AppliedRecipe, Recipe};

/// The input of `plan()`. A `Builder` fills it in.
#[derive(Clone, Debug, Default)]
pub(crate) struct Request {
    pub lifetime: Lifetime,
    /// The default, an empty path, stands for the project around `start_dir`, or else for the
    /// current directory.
    pub workspace: PathBuf,
    /// The directory that the user is in, as an absolute path that may have symlinks.
    pub start_dir: Option<PathBuf>,
    pub no_git_config: bool,
    /// A second path in the guest for the workspace.
    pub workspace_alias: Option<PathBuf>,
    pub policy: PolicySource,
    pub recipe: Option<RecipeSource>,
    /// A `devcontainer.json` or a directory that has one, relative to the workspace.
    pub dev_container: Option<PathBuf>,
    pub command: Vec<OsText>,
    pub env: Vec<(OsText, OsText)>,
    pub workdir: Option<OsText>,
    pub user: Option<String>,
    pub docker: bool,
    pub machine: MachineOptions,
    pub review: bool,
    pub no_undo: bool,
    pub no_download_caches: bool,
    /// The directory of which the workspace is a masked copy.
    pub masked_source: Option<PathBuf>,
    /// A relative source is taken from the workspace.
    pub volumes: Vec<Volume>,
    pub network: NetworkOptions,
}

/// Whether the sandbox is new, and whether it outlasts its command.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) enum Lifetime {
    /// A new sandbox, whose disk is deleted at its end.
    #[default]
    Temporary,
    /// A new sandbox that is kept, under this name or a random one.
    Kept(Option<Name>),
    /// This kept sandbox, started again.
    Existing(Name),
}

/// Where a request's policy comes from.
#[derive(Clone, Debug)]
pub(crate) enum PolicySource {
    /// A policy that is already resolved.
    Given(Box<Policy>),
    /// The policy files that apply in the workspace.
    Files(Box<PolicyFiles>),
}

impl Default for PolicySource {
    fn default() -> Self {
        Self::Given(Box::default())
    }
}

/// The layers of policy that go on top of the system's, the user's and the project's files.
#[derive(Clone, Debug, Default)]
pub struct PolicyFiles {
    /// Further policy files, in any supported format, from the weakest to the strongest.
    pub files: Vec<PathBuf>,
    /// The strongest layer, which the command line makes of its flags.
    pub flags: Document,
    /// Other files that the request was read from. The guest's changes to them are held, which
    /// means that they reach the host only when the user applies them. So a guest cannot decide
    /// what the next run gets.
    pub held: Vec<PathBuf>,
}

/// A request's recipe.
#[derive(Clone, Debug)]
pub(crate) enum RecipeSource {
    /// A recipe whose hosts and login are still to be added to the policy.
    New(Recipe),
    /// A kept sandbox's recipe, which its stored policy already includes.
    Applied(AppliedRecipe),
}
