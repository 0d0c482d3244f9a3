//! What both a sandbox and a build step need before they can boot: a kernel, and a back end (KVM,
//! QEMU or Firecracker) to run the guest's CPUs.

use belljar_images::{Image, Kernel, KernelChoice, Store};
use belljar_supervisor::spec::{Boot, MachineSpec};
use tracing::debug;

use crate::Result;
use crate::event::{Reporter, with_host_packages};
use crate::host_info::missing_packages;

/// A kernel in the cache.
pub(crate) struct FetchedKernel {
    kernel: Kernel,
    /// Whether the kernel was built from belljar's own configuration.
    is_tuned: bool,
}

impl FetchedKernel {
    /// Returns the files to boot `image` with this kernel.
    pub fn with_image(self, image: Image) -> Boot {
        Boot::new(image, self.kernel, self.is_tuned)
    }
}

/// Returns the kernel that `choice` means, and downloads or builds it if it is not cached. Installs
/// the host packages that this needs, if the reporter agrees.
pub(crate) fn fetch_kernel(
    store: &Store,
    choice: &KernelChoice,
    reporter: &dyn Reporter,
) -> Result<FetchedKernel> {
    let kernel = with_host_packages(reporter, || store.kernel(choice, reporter))?;
    let is_users_file = matches!(choice, KernelChoice::Path(_));
    Ok(FetchedKernel {
        is_tuned: !is_users_file && kernel.modules.is_none(),
        kernel,
    })
}

/// Fails if the back end cannot run on this host. Checks nothing while the back end's packages are
/// missing. Call it before any slow download.
pub(crate) fn probe_backend(machine: &MachineSpec) -> Result<()> {
    // Missing packages are installed with the image's, if the user agrees.
    if missing_packages(machine.backend).is_empty() {
        let found = machine.backend.probe(!machine.options.no_jail)?;
        debug!(backend = %machine.backend, found, "the back end is usable");
    }
    Ok(())
}
