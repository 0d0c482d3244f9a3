//! Guest kernels: the distribution's, our own, or a file that the user names.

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

use crate::cache::{Cache, Work};
use crate::host::apt::Apt;
use crate::{Error, Progress, Result, packages};

/// Which kernel to boot.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum KernelChoice {
    /// `Tuned` if it came with the program or has been built, and otherwise `Stock`.
    #[default]
    Default,
    /// The distribution's prebuilt kernel, with its modules.
    Stock,
    /// Built from the fragments in `kernel-config/`.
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
    /// Its modules, if it has any.
    pub modules: Option<Modules>,
}

/// A kernel's module tree.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Modules {
    /// What `uname -r` prints.
    pub release: String,
    /// What belongs at `/lib/modules/RELEASE`, with `modules.dep` and `modules.alias`.
    pub dir: PathBuf,
}

pub(crate) fn obtain(
    cache: &Cache,
    choice: &KernelChoice,
    progress: &dyn Progress,
) -> Result<Kernel> {
    let context = |which| {
        move |source: Error| Error::Kernel {
            which,
            source: source.into(),
        }
    };
    let alone = |vmlinux| Kernel {
        vmlinux,
        modules: None,
    };
    match choice {
        KernelChoice::Default => obtain(cache, &default(cache).0, progress),
        KernelChoice::Stock => stock::obtain(cache, progress).map_err(context("stock")),
        KernelChoice::Tuned => tuned::obtain(cache, progress)
            .map(alone)
            .map_err(context("tuned")),
        KernelChoice::Path(path) => elf::obtain(cache, path, progress).map(alone),
    }
}

pub(crate) fn default(cache: &Cache) -> (KernelChoice, bool) {
    match tuned::find(cache).is_some() {
        true => (KernelChoice::Tuned, true),
        false => (KernelChoice::Stock, cache.path(stock::ENTRY).exists()),
    }
}

pub(crate) fn host_packages(cache: &Cache, choice: &KernelChoice) -> &'static [&'static str] {
    match choice {
        KernelChoice::Default => host_packages(cache, &default(cache).0),
        KernelChoice::Stock => packages::STOCK_KERNEL,
        KernelChoice::Tuned if tuned::find(cache).is_none() => packages::TUNED_KERNEL,
        KernelChoice::Tuned | KernelChoice::Path(_) => &[],
    }
}

fn open_apt(work: &Work, progress: &dyn Progress) -> Result<Apt> {
    Apt::open(work, progress)?.ok_or_else(|| {
        Error::Unsupported("it comes from Debian's or Ubuntu's apt sources, and this host has neither. Pass --kernel PATH".into())
    })
}
