//! The flags of every command that starts a VM.

use belljar::images::KernelChoice;
use belljar::policy::{Document, Size, Span};
use belljar::{MachineOptions, Vmm};
use clap::Args;

#[derive(Args)]
pub struct MachineFlags {
    /// The guest's kernel: stock, tuned, or a path [default: tuned if it has been built, else stock]
    #[arg(long)]
    kernel: Option<KernelChoice>,
    /// The back end: auto, kvm, qemu or firecracker
    #[arg(long, default_value = "auto")]
    vmm: Vmm,
    /// The number of virtual CPUs [default: up to 4, or 1 under emulation]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..))]
    cpus: Option<u32>,
    /// The size of the guest's memory [default: 2G]
    #[arg(long, value_name = "SIZE")]
    memory: Option<Size>,
    /// The size of the guest's own disk [default: 20G]
    #[arg(long, value_name = "SIZE")]
    disk: Option<Size>,
    /// Stop the command after this long, such as 30m, and exit with 124
    #[arg(long, value_name = "TIME")]
    timeout: Option<Span>,
    /// Run the machine process (the VMM) without its jail, for a host that has no Landlock
    #[arg(long)]
    no_jail: bool,
    /// Boot the guest instead of restoring a template, so that it shares no memory with other guests
    #[arg(long)]
    no_template: bool,
}

impl MachineFlags {
    /// Adds the flags that correspond to policy keys to `document`.
    pub fn add_to_policy(&self, document: &mut Document) {
        document.resources.cpus = self.cpus.map(Into::into);
        document.resources.memory = self.memory.map(Into::into);
        document.resources.disk = self.disk.map(Into::into);
        document.resources.timeout = self.timeout.map(Into::into);
    }

    /// Returns the options from the flags that have no policy key.
    pub fn options(&self) -> MachineOptions {
        let mut options = MachineOptions::default();
        options.vmm = self.vmm;
        options.kernel = self.kernel.clone().unwrap_or_default();
        options.no_jail = self.no_jail;
        options.no_template = self.no_template;
        options
    }
}
