//! The commands that fill and empty the cache.

use anyhow::Result;
use belljar::images::{BASE, KernelChoice, Store};
use belljar::{Dirs, Vmm, with_host_packages};
use clap::Subcommand;

use crate::console::Console;

#[derive(Subcommand)]
pub enum Command {
    /// Fetch what a first run would: host packages, the base image and a kernel
    Setup {
        /// Install host packages without asking
        #[arg(short, long)]
        yes: bool,
        /// stock, or tuned, which is compiled here and boots faster
        #[arg(long)]
        kernel: Option<KernelChoice>,
    },
}

impl Command {
    pub async fn run(self) -> Result<u8> {
        let Self::Setup { yes, kernel } = self;
        let (console, store) = (
            Console::default().install_unasked(yes),
            Store::open(&Dirs::from_env()?.cache)?,
        );
        let kernel = kernel.unwrap_or(KernelChoice::Default);
        tokio::task::block_in_place(|| {
            with_host_packages(&console, || {
                store.require_packages(BASE, &kernel, Vmm::Auto.host_packages())
            })?;
            with_host_packages(&console, || store.image(BASE, &console))?;
            with_host_packages(&console, || store.kernel(&kernel, &console))?;
            Ok(0)
        })
    }
}
