//! The flags that describe a sandbox, and their conversion to a [`Builder`].

mod files;
mod machine;
mod network;
mod policy;
mod process;
mod project;

use std::path::PathBuf;

use anyhow::{Context, Result};
use belljar::policy::Document;
use belljar::{Builder, Dirs, PolicyFiles, Sandbox};
use clap::Args;

use self::files::FileFlags;
pub use self::machine::MachineFlags;
pub use self::network::NetworkFlags;
pub use self::policy::{PolicyFlags, RecipeFlag};
pub use self::process::ProcessFlags;
use self::project::ProjectFlags;

/// The flags of `run`, which `policy show` and `policy check` take too.
#[derive(Args)]
pub struct SandboxFlags {
    #[command(flatten, next_help_heading = "Network")]
    network: NetworkFlags,
    #[command(flatten, next_help_heading = "Files")]
    files: FileFlags,
    #[command(flatten, next_help_heading = "Project")]
    project: ProjectFlags,
    #[command(flatten, next_help_heading = "Policy")]
    pub policy: PolicyFlags,
    #[command(flatten, next_help_heading = "Command")]
    process: ProcessFlags,
    #[command(flatten, next_help_heading = "Image")]
    image: ImageFlags,
    #[command(flatten, next_help_heading = "Machine")]
    machine: MachineFlags,
}

#[derive(Args)]
struct ImageFlags {
    /// The image to run: a registry reference, oci:DIR, or the path of a tar file [default: base]
    #[arg(long, value_name = "REF")]
    image: Option<String>,
    /// Take the image, user, variables, ports and create commands from the project's devcontainer.json
    #[arg(long, value_name = "PATH", require_equals = true)]
    devcontainer: Option<Option<PathBuf>>,
    /// Add a toolchain: node, python, rust, go, java or cc, with an optional version, as in python@3.12
    #[arg(long, value_name = "NAME[@VERSION]", value_delimiter = ',')]
    tool: Vec<String>,
    /// Run a Docker engine in the guest. The same policy applies to its containers
    #[arg(long)]
    docker: bool,
}

impl SandboxFlags {
    /// Returns the flags that correspond to policy keys, as a document like that of a policy file.
    pub fn to_policy(&self) -> Result<Document> {
        let mut document = Document::default();
        document.image = self.image.image.clone().map(Into::into);
        for tool in &self.image.tool {
            document.tools.push(tool.trim().to_owned().into());
        }
        if self.image.docker {
            document.docker = Some(true.into());
        }
        self.machine.add_to_policy(&mut document);
        self.network.add_to_policy(&mut document)?;
        self.files.add_to_policy(&mut document)?;
        self.project.add_to_policy(&mut document);
        self.policy.add_to_policy(&mut document);
        Ok(document)
    }

    /// Whether the user has named tools, or an image, a dev container or a policy file that may have them.
    pub fn chooses_tools(&self) -> bool {
        !self.image.tool.is_empty()
            || self.image.image.is_some()
            || self.image.devcontainer.is_some()
            || !self.policy.files.is_empty()
    }

    /// Returns a builder for a sandbox in the current directory. Reads the env files now.
    pub fn builder(&self, dirs: &Dirs) -> Result<Builder> {
        let policy = PolicyFiles {
            files: self.policy.files.clone(),
            flags: self.to_policy()?,
            // Hold writes to the env files. Otherwise a guest could add a name without a value, and
            // get the host's value of that variable in the next run.
            held: self.process.env_file.clone(),
        };
        let mut builder = Sandbox::builder()
            .dirs(dirs.clone())
            .policy_files(policy)
            .machine(self.machine.options());
        for (name, value) in self.process.variables()? {
            builder = builder.env(name, value);
        }
        if let Some(directory) = &self.process.workdir {
            builder = builder.workdir(directory);
        }
        if let Some(user) = &self.process.user {
            builder = builder.user(user);
        }
        if let Some(path) = &self.image.devcontainer {
            builder = builder.dev_container(dev_container_path(path)?);
        }
        builder = self.files.apply(self.project.apply(builder))?;
        Ok(self.network.apply(builder))
    }
}

/// Returns the path that `--devcontainer` gives, from the current directory. Without one, returns
/// the relative path of the workspace itself.
pub fn dev_container_path(value: &Option<PathBuf>) -> Result<PathBuf> {
    match value {
        Some(path) => std::path::absolute(path).context("--devcontainer"),
        None => Ok(".".into()),
    }
}
