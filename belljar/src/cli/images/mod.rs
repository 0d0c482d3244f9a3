//! The commands that manage the image and kernel cache: `image` and `setup`.

mod build;
mod setup;
mod store;

use anyhow::Result;
use belljar::Dirs;
use belljar::images::Store;
use clap::Subcommand;
use tokio::task::block_in_place;

#[derive(Subcommand)]
pub enum Command {
    /// Pull, import, build, list and remove images
    #[command(subcommand)]
    Image(ImageCommand),
    /// Fetch what the first run needs: host packages, the base image and a kernel
    Setup(setup::Setup),
}

#[derive(Subcommand)]
pub enum ImageCommand {
    /// Build a Dockerfile and print the image's id. Each RUN step runs in a sandbox under the policy
    Build(Box<build::Build>),
    #[command(flatten)]
    Store(store::Command),
}

impl Command {
    /// Runs the subcommand, and returns the exit code.
    pub async fn run(self, dirs: &Dirs) -> Result<u8> {
        let store = || Store::open(&dirs.cache);
        match self {
            Self::Image(ImageCommand::Build(build)) => build.run(dirs).await,
            Self::Image(ImageCommand::Store(command)) => {
                block_in_place(|| command.run(dirs, &store()?))
            }
            Self::Setup(setup) => block_in_place(|| setup.run(&store()?)),
        }
    }
}
