//! `belljar setup`: fetches in advance what the first run needs.

use anyhow::Result;
use belljar::images::{BASE, KernelChoice, Store};
use belljar::{Vmm, missing_packages, resolve_backend, upgrade_base, with_host_packages};
use clap::Args;

use super::store::short_id;
use crate::console::Console;
use crate::output;

#[derive(Args)]
pub struct Setup {
    /// Install host packages without asking
    #[arg(short, long)]
    yes: bool,
    /// The kernel to prepare: stock, or tuned, which is compiled on this host and boots faster
    #[arg(long)]
    kernel: Option<KernelChoice>,
}

impl Setup {
    /// Installs missing host packages if the user agrees, then fetches or builds the kernel and the
    /// base image, unless they are cached. Returns the exit code 0.
    pub fn run(self, store: &Store) -> Result<u8> {
        let kernel = self.kernel.unwrap_or_default();
        let console = Console::default().assume_yes(self.yes);
        with_host_packages(&console, || {
            store.require_packages(BASE, &kernel, missing_packages(resolve_backend(Vmm::Auto)))
        })?;

        let vmlinux = store.kernel(&kernel, &console)?.vmlinux;
        upgrade_base(store, &console);
        let image = store.image(BASE, &console)?;
        output::message(&format!(
            "ready, with the image {BASE} ({}) and the kernel {}",
            short_id(&image),
            vmlinux.display()
        ));
        Ok(0)
    }
}
