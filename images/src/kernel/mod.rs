//! Prepares the guest's kernel: the distribution's (stock), belljar's own build (tuned), or a file
//! that the user names.
//!
//! Every kernel ends up as an uncompressed ELF file with a PVH entry point. PVH is a boot protocol
//! in which the VMM jumps straight into the kernel, without firmware or a boot loader.

mod elf;
pub(crate) mod initramfs;
mod stock;
mod tuned;

#[cfg(test)]
mod kernel_test;

use std::convert::Infallible;
use std::fmt;
use std::path::PathBuf;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

use crate::cache::{Cache, WorkDir};
use crate::host::apt::Apt;
use crate::{Error, Progress, Result, packages};

/// Which kernel to boot.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum KernelChoice {
    /// `Tuned` if it is bundled with belljar or has been built, and otherwise `Stock`.
    #[default]
    Default,
    /// The distribution's prebuilt kernel, with its modules.
    Stock,
    /// belljar's own kernel, built with the options in `kernel-config/`.
    Tuned,
    /// An ELF kernel or a bzImage, with a PVH entry and every driver built in.
    Path(PathBuf),
}

impl FromStr for KernelChoice {
    type Err = Infallible;

    fn from_str(text: &str) -> Result<Self, Infallible> {
        Ok(match text {
            "default" => Self::Default,
            "stock" => Self::Stock,
            "tuned" => Self::Tuned,
            path => Self::Path(path.into()),
        })
    }
}

impl fmt::Display for KernelChoice {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Default => f.write_str("default"),
            Self::Stock => f.write_str("stock"),
            Self::Tuned => f.write_str("tuned"),
            Self::Path(path) => path.display().fmt(f),
        }
    }
}

/// A kernel that is ready to boot.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Kernel {
    /// An uncompressed ELF file with a PVH entry.
    pub vmlinux: PathBuf,
    /// The kernel's modules, if it has any.
    pub modules: Option<Modules>,
}

/// A kernel's module tree.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Modules {
    /// The kernel release, as `uname -r` prints it.
    pub release: String,
    /// The directory that the guest needs at `/lib/modules/RELEASE`. It includes `modules.dep`
    /// and `modules.alias`.
    pub dir: PathBuf,
}

/// Returns the chosen kernel, after fetching, building or unpacking it if it is not cached.
pub(crate) fn prepare(
    cache: &Cache,
    choice: &KernelChoice,
    progress: &dyn Progress,
) -> Result<Kernel> {
    let kernel_error = |which, source: Error| Error::Kernel {
        which,
        source: source.into(),
    };
    let vmlinux = match choice {
        KernelChoice::Default => {
            let (choice, _) = resolve_default(cache);
            return prepare(cache, &choice, progress);
        }
        KernelChoice::Stock => {
            return stock::prepare(cache, progress).map_err(|error| kernel_error("stock", error));
        }
        KernelChoice::Tuned => {
            tuned::prepare(cache, progress).map_err(|error| kernel_error("tuned", error))?
        }
        KernelChoice::Path(path) => elf::prepare(cache, path, progress)?,
    };
    Ok(Kernel {
        vmlinux,
        modules: None,
    })
}

/// Returns the kernel that [`KernelChoice::Default`] selects, and whether it is already on disk.
pub(crate) fn resolve_default(cache: &Cache) -> (KernelChoice, bool) {
    if tuned::find(cache).is_some() {
        (KernelChoice::Tuned, true)
    } else {
        (KernelChoice::Stock, cache.path(stock::CACHE_KEY).exists())
    }
}

/// Returns the host packages that are needed to prepare and boot the chosen kernel.
pub(crate) fn required_packages(cache: &Cache, choice: &KernelChoice) -> &'static [&'static str] {
    match choice {
        KernelChoice::Default => {
            let (choice, _) = resolve_default(cache);
            required_packages(cache, &choice)
        }
        KernelChoice::Stock => packages::STOCK_KERNEL,
        KernelChoice::Tuned if tuned::find(cache).is_none() => packages::TUNED_KERNEL,
        KernelChoice::Tuned | KernelChoice::Path(_) => &[],
    }
}

/// Like [`Apt::open`], but fails if the host has no suitable apt source.
fn open_apt(work: &WorkDir, progress: &dyn Progress) -> Result<Apt> {
    Apt::open(work, progress)?.ok_or_else(|| {
        Error::KernelUnavailable(
            "it comes from Debian's or Ubuntu's apt sources, and this host has neither".into(),
        )
    })
}
