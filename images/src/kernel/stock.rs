//! Downloads and unpacks the stock kernel, which is the distribution's prebuilt one, without
//! installing it on the host.

use std::fs;
use std::path::{Path, PathBuf};

use super::{Kernel, Modules, elf, open_apt};
use crate::cache::{self, Cache, WorkDir};
use crate::error::IoContext;
use crate::host::HostCommand;
use crate::host::sources::Family;
use crate::progress::ProgressStep;
use crate::{Error, Progress, Result, packages};

/// The kernel's path in the cache. It is a directory with `vmlinux` and `lib/modules/RELEASE`, so
/// `depmod` can use it as its base directory.
pub(super) const CACHE_KEY: &str = "kernels/stock";

/// Returns the stock kernel, after fetching it if it is not cached. A cached kernel is used even if
/// the distribution has a newer one.
pub(super) fn prepare(cache: &Cache, progress: &dyn Progress) -> Result<Kernel> {
    let entry = cache.get_or_create(CACHE_KEY, progress, |work, entry| {
        fetch(work, entry, progress)
    })?;
    let dir = cache::list_dir(&entry.join("lib/modules"))?
        .pop()
        .ok_or_else(|| {
            Error::KernelUnavailable(format!(
                "its modules are missing. Delete {} to fetch it again",
                entry.display()
            ))
        })?;
    let release = dir
        .file_name()
        .unwrap_or_default()
        .to_string_lossy()
        .into_owned();
    Ok(Kernel {
        vmlinux: entry.join("vmlinux"),
        modules: Some(Modules { release, dir }),
    })
}

/// Downloads the newest kernel, and writes `vmlinux` and the modules into the new directory
/// `entry`.
fn fetch(work: &WorkDir, entry: &Path, progress: &dyn Progress) -> Result<()> {
    packages::require(packages::STOCK_KERNEL)?;
    let apt = open_apt(work, progress)?;
    let (flavour, package_prefixes): (_, &[_]) = match apt.distribution.family {
        Family::Debian => ("-cloud-amd64", &["linux-image-"]),
        Family::Ubuntu => ("-generic", &["linux-image-", "linux-modules-"]),
    };
    let release = apt.newest_kernel_version("linux-image-", flavour)? + flavour;

    let _step = ProgressStep::begin(progress, &format!("Fetching Linux {release}"), None);
    let unpacked = work.path("unpacked");
    for prefix in package_prefixes {
        apt.download_and_unpack(&format!("{prefix}{release}"), &unpacked)?;
    }

    // Newer packages keep their modules under /usr.
    let modules = PathBuf::from("lib/modules").join(&release);
    let mut unpacked_modules = unpacked.join("usr").join(&modules);
    if !unpacked_modules.exists() {
        unpacked_modules = unpacked.join(&modules);
    }
    cache::publish(&unpacked_modules, &entry.join(&modules))?;
    HostCommand::new("depmod")
        .args(["--config", "/dev/null", "--basedir"])
        .arg(entry)
        .arg(&release)
        .run()?;

    let bzimage_path = unpacked.join(format!("boot/vmlinuz-{release}"));
    let bzimage = fs::read(&bzimage_path).context("read", &bzimage_path)?;
    elf::extract_from_bzimage(&bzimage, &bzimage_path, &entry.join("vmlinux"))
}
