//! Finds and reads a project's `devcontainer.json`, as <https://containers.dev> specifies it.
//!
//! Reading runs nothing, and opens no file outside the project. What the file asks of the host is
//! listed in [`DevContainer::widenings`], and applies only once the user has trusted the file.

mod compose;
#[cfg(test)]
mod devcontainer_test;
mod error;
mod json;
mod mounts;
mod reader;
mod startup;
mod trust;
mod variables;

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};

use belljar_policy::Notice;
use belljar_supervisor::real_path;
use belljar_supervisor::spec::{Publish, Volume};

pub use self::error::Error;
pub(crate) use self::startup::METADATA_LABEL;
pub use self::variables::HostVariables;
use crate::Result;

const DIRECTORY: &str = ".devcontainer";
const FILE_NAME: &str = "devcontainer.json";

/// A `devcontainer.json`, with its variables replaced. Only `${containerEnv:NAME}` is left in the
/// values of the environment, since that needs the image.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct DevContainer {
    /// The file's absolute path.
    pub path: PathBuf,
    /// The Compose files that were read with it.
    pub compose_files: Vec<PathBuf>,
    /// The image's name in a registry. It is never a path, and is not set together with `build`.
    pub image: Option<String>,
    /// How to build the image.
    pub build: Option<Build>,
    /// `containerEnv`.
    pub container_env: BTreeMap<String, String>,
    /// `remoteEnv`, which overrides `container_env`.
    pub remote_env: BTreeMap<String, String>,
    /// `containerUser`.
    pub container_user: Option<String>,
    /// `remoteUser`, which overrides `container_user`.
    pub remote_user: Option<String>,
    /// The path at which the file's commands expect the project.
    pub project_folder: PathBuf,
    /// The directory in which commands start, relative to the project.
    pub workdir: PathBuf,
    /// `forwardPorts` and `appPort`. They need trust.
    pub ports: Vec<Publish>,
    /// The bind mounts. They need trust.
    pub mounts: Vec<Volume>,
    /// The commands that run in the guest, in order. `initializeCommand` is never among them.
    pub commands: Vec<LifecycleCommand>,
    /// The ids of the `features`, which belljar does not install.
    pub features: Vec<String>,
    /// A warning for each setting that belljar ignores.
    pub unsupported: Vec<Notice>,
    /// The settings that give the guest something of the host's, and so need trust.
    pub widenings: Vec<Notice>,
    workspace: PathBuf,
    /// A digest of the paths and the texts of all the files that were read, and of what they get of
    /// the host.
    digest: String,
}

/// The `build` object, with absolute paths.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Build {
    /// The Dockerfile.
    pub dockerfile: PathBuf,
    /// The directory that `COPY` reads.
    pub context: PathBuf,
    /// The stage to build.
    pub target: Option<String>,
    /// Values for `ARG`s.
    pub arguments: BTreeMap<String, String>,
    /// Whether the Dockerfile or the context is outside the project, which needs trust.
    pub leaves_project: bool,
}

/// One of the keys from `onCreateCommand` to `postStartCommand`.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct LifecycleCommand {
    /// The key.
    pub name: &'static str,
    /// The programs with their arguments. Several run at the same time.
    pub programs: Vec<Vec<String>>,
    /// Whether it runs at each start of a kept sandbox, and not only at the first.
    pub runs_at_each_start: bool,
}

impl DevContainer {
    /// Returns the files in the standard places of `project`, in the order of their precedence:
    /// `.devcontainer/devcontainer.json`, `.devcontainer.json` and
    /// `.devcontainer/*/devcontainer.json`.
    pub fn find(project: &Path) -> Vec<PathBuf> {
        // Most projects have no such directory.
        let entries = fs::read_dir(project.join(DIRECTORY)).into_iter().flatten();
        let mut nested: Vec<PathBuf> = entries
            .flatten()
            .map(|entry| entry.path().join(FILE_NAME))
            .collect();
        nested.sort();
        let mut paths = default_paths(project).to_vec();
        paths.extend(nested);
        paths.retain(|path| path.symlink_metadata().is_ok());
        paths
    }

    /// Returns the file that `given` stands for. `given` is relative to `workspace`, and is either
    /// the file, or a directory that has the file in it or in a standard place. Fails if there is
    /// none, or several of the same precedence.
    pub fn locate(workspace: &Path, given: &Path) -> Result<PathBuf> {
        let given: PathBuf = real_path(workspace).join(given).components().collect();
        if !given.is_dir() {
            return Ok(given);
        }
        let mut found = Self::find(&given);
        let inside = given.join(FILE_NAME);
        if found.is_empty() && inside.symlink_metadata().is_ok() {
            return Ok(inside);
        }
        match &found[..] {
            [] => Err(Error::NotFound(given).into()),
            [first, _, ..] if !default_paths(&given).contains(first) => {
                Err(Error::Ambiguous(found).into())
            }
            _ => Ok(found.swap_remove(0)),
        }
    }

    /// Reads the file at `path` for the project in `workspace`, as if the host had no variables.
    pub fn read(workspace: &Path, path: &Path) -> Result<Self> {
        Self::read_with(workspace, path, &|_| None)
    }

    /// Like [`read`](Self::read), with the values for `${localEnv:NAME}`. Show the result to the
    /// user before [`trust`](Self::trust), and give it to a guest only if it [is trusted](Self::is_trusted).
    pub fn read_with(workspace: &Path, path: &Path, variables: HostVariables) -> Result<Self> {
        let workspace = real_path(workspace);
        reader::read(&workspace, &workspace.join(path), variables)
    }

    /// Returns the guest's variables, given those of the image.
    pub fn environment(&self, image: BTreeMap<String, String>) -> BTreeMap<String, String> {
        let mut env = image;
        for added in [&self.container_env, &self.remote_env] {
            let earlier = env.clone();
            for (name, value) in added {
                let value = variables::with_container_env(value, |name| earlier.get(name).cloned());
                env.insert(name.clone(), value);
            }
        }
        env
    }
}

/// Returns the two places in which a project's main file can be.
fn default_paths(project: &Path) -> [PathBuf; 2] {
    [
        project.join(DIRECTORY).join(FILE_NAME),
        project.join(".devcontainer.json"),
    ]
}
