//! The distribution's prebuilt kernel, downloaded and unpacked but not installed.

use std::fs;
use std::path::{Path, PathBuf};

use super::{Kernel, Modules, elf, open_apt};
use crate::cache::{self, Cache, Work};
use crate::error::At;
use crate::host::Tool;
use crate::host::sources::Family;
use crate::progress::Step;
use crate::{Error, Progress, Result, packages};

/// Holds `vmlinux` and `lib/modules/RELEASE`, and so is a root for `depmod`.
pub(super) const ENTRY: &str = "kernels/stock";

pub(super) fn obtain(cache: &Cache, progress: &dyn Progress) -> Result<Kernel> {
    let entry = cache.ensure(ENTRY, progress, |work, entry| fetch(work, entry, progress))?;
    let dir = cache::list(&entry.join("lib/modules"))?
        .pop()
        .ok_or_else(|| {
            Error::Unsupported(format!(
                "its modules are gone. Delete {} to fetch it again",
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

fn fetch(work: &Work, entry: &Path, progress: &dyn Progress) -> Result<()> {
    packages::require(packages::STOCK_KERNEL)?;
    let apt = open_apt(work, progress)?;
    let (flavour, parts): (_, &[_]) = match apt.distribution.family {
        Family::Debian => ("-cloud-amd64", &["linux-image-"]),
        Family::Ubuntu => ("-generic", &["linux-image-", "linux-modules-"]),
    };
    let release = apt.newest("linux-image-", flavour)? + flavour;

    let _step = Step::begin(progress, &format!("Fetching Linux {release}"), None);
    let unpacked = work.path("unpacked");
    parts
        .iter()
        .try_for_each(|part| apt.unpack(&format!("{part}{release}"), &unpacked))?;

    // Newer packages keep their modules under /usr.
    let modules = PathBuf::from("lib/modules").join(&release);
    let merged = unpacked.join("usr").join(&modules);
    cache::publish(
        &if merged.exists() {
            merged
        } else {
            unpacked.join(&modules)
        },
        &entry.join(&modules),
    )?;
    Tool::new("depmod")
        .args(["--config", "/dev/null", "--basedir"])
        .arg(entry)
        .arg(&release)
        .run()?;

    let image = unpacked.join(format!("boot/vmlinuz-{release}"));
    elf::extract(
        &fs::read(&image).at("read", &image)?,
        &image,
        &entry.join("vmlinux"),
    )
}
