//! The flags that describe a sandbox, and how they become a request.

mod files;
mod machine;
mod network;
mod policy;
mod process;

use anyhow::Result;
use belljar::policy::Document;
use belljar::{Builder, Dirs, PolicyFiles, Sandbox};
use clap::Args;

use self::files::FileFlags;
pub use self::machine::MachineFlags;
pub use self::network::NetworkFlags;
pub use self::policy::{PolicyFlags, RecipeFlag};
pub use self::process::ProcessFlags;

/// The flags of `run`, which `policy show` and `policy check` take too.
#[derive(Args)]
pub struct SandboxFlags {
    #[command(flatten, next_help_heading = "Network")]
    network: NetworkFlags,
    #[command(flatten, next_help_heading = "Files")]
    files: FileFlags,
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
    /// A registry reference, oci:DIR, or the path of a tar [default: base]
    #[arg(long, value_name = "REF")]
    image: Option<String>,
    /// Give the guest a Docker engine of its own, whose containers are under the same rules
    #[arg(long)]
    docker: bool,
}

impl SandboxFlags {
    /// The layer of policy that the flags make.
    pub fn document(&self) -> Result<Document> {
        let mut document = Document::default();
        document.image = self.image.image.clone().map(Into::into);
        document.docker = self.image.docker.then(|| true.into());
        self.machine.write(&mut document);
        self.network.write(&mut document)?;
        self.files.write(&mut document)?;
        self.policy.write(&mut document)?;
        Ok(document)
    }

    /// Returns the request for a sandbox in the current directory.
    pub fn builder(&self, dirs: &Dirs) -> Result<Builder> {
        let policy = PolicyFiles {
            files: self.policy.files.clone(),
            flags: self.document()?,
            // A guest that added a bare name to one would get that variable of the host next time.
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
        Ok(self.network.apply(self.files.apply(builder)?))
    }
}
