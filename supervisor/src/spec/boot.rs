//! The files that a guest boots from.

use std::path::PathBuf;

use belljar_images::{Image, ImageConfig, Kernel, Modules};
use serde::{Deserialize, Serialize};

use crate::text::os_path;

/// The paths of an image and a kernel that exist on the host.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Boot {
    /// The image's id.
    pub image_id: String,
    /// The image's root file system, in EROFS.
    #[serde(with = "os_path")]
    pub root_disk: PathBuf,
    /// The image's default user, environment and command.
    pub image_config: ImageConfig,
    /// The kernel, as an uncompressed ELF file.
    #[serde(with = "os_path")]
    pub vmlinux: PathBuf,
    /// The kernel's modules, if it has any.
    pub modules: Option<KernelModules>,
    /// Whether the kernel was built from belljar's own configuration.
    pub kernel_is_tuned: bool,
}

/// A kernel's module tree.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct KernelModules {
    /// What `uname -r` prints.
    pub release: String,
    /// The directory that the guest gets as `/lib/modules/RELEASE`.
    #[serde(with = "os_path")]
    pub dir: PathBuf,
}

impl Boot {
    /// Combines an image and a kernel from the cache.
    pub fn new(image: Image, kernel: Kernel, kernel_is_tuned: bool) -> Self {
        Self {
            image_id: image.id,
            root_disk: image.erofs,
            image_config: image.config,
            vmlinux: kernel.vmlinux,
            modules: kernel
                .modules
                .map(|Modules { release, dir }| KernelModules { release, dir }),
            kernel_is_tuned,
        }
    }

    /// Returns the kernel in the form that the image store takes.
    pub(crate) fn kernel(&self) -> Kernel {
        let modules = self.modules.clone();
        Kernel {
            vmlinux: self.vmlinux.clone(),
            modules: modules.map(|KernelModules { release, dir }| Modules { release, dir }),
        }
    }

    /// Returns whether the kernel is belljar's own build (tuned) or the distribution's (stock), and
    /// not a file that the user named. Of these, only the stock kernel has modules.
    pub(crate) fn kernel_is_known(&self) -> bool {
        self.kernel_is_tuned || self.modules.is_some()
    }
}
