//! A kept sandbox's own links to its image and kernel, which outlast any change to the cache.

use std::fs::{self, File};
use std::io;
use std::path::Path;

use belljar_images::{Image, ImageConfig, Kernel, Modules};
use serde::{Deserialize, Serialize};

use super::assets::Boot;
use crate::state::json;
use crate::{Error, Result};

const DIRECTORY: &str = "pinned";
const MANIFEST: &str = "pinned.json";
const ROOT: &str = "root.erofs";
const KERNEL: &str = "vmlinux";
const MODULES: &str = "modules";

#[derive(Serialize, Deserialize)]
struct Manifest {
    image_id: String,
    image_config: ImageConfig,
    modules_release: Option<String>,
    kernel_is_tuned: bool,
}

/// Pins `boot` in the sandbox's directory.
pub(super) fn pin(boot: &Boot, sandbox: &Path) -> Result<()> {
    let dir = sandbox.join(DIRECTORY);
    fs::create_dir(&dir).map_err(Error::file("create", &dir))?;
    let modules = boot.kernel.modules.as_ref();
    let files = [(&boot.image.erofs, ROOT), (&boot.kernel.vmlinux, KERNEL)];
    for (source, name) in files
        .into_iter()
        .chain(modules.map(|modules| (&modules.dir, MODULES)))
    {
        link_or_copy(source, &dir.join(name)).map_err(Error::file("keep a copy of", source))?;
    }
    let manifest = Manifest {
        image_id: boot.image.id.clone(),
        image_config: boot.image.config.clone(),
        modules_release: modules.map(|modules| modules.release.clone()),
        kernel_is_tuned: boot.is_tuned,
    };
    json::write(&dir.join(MANIFEST), &manifest)
}

/// What [`pin`] put in the sandbox's directory.
pub(super) fn load(sandbox: &Path) -> Result<Boot> {
    let dir = sandbox.join(DIRECTORY);
    let manifest: Manifest = json::read(&dir.join(MANIFEST))?;
    let modules = manifest.modules_release.map(|release| Modules {
        release,
        dir: dir.join(MODULES),
    });
    Ok(Boot {
        image: Image {
            id: manifest.image_id,
            erofs: dir.join(ROOT),
            config: manifest.image_config,
        },
        kernel: Kernel {
            vmlinux: dir.join(KERNEL),
            modules,
        },
        is_tuned: manifest.kernel_is_tuned,
    })
}

/// Hard links cost nothing, but do not cross file systems.
fn link_or_copy(source: &Path, target: &Path) -> io::Result<()> {
    if source.is_dir() {
        fs::create_dir(target)?;
        return fs::read_dir(source)?.try_for_each(|entry| {
            let name = entry?.file_name();
            link_or_copy(&source.join(&name), &target.join(&name))
        });
    }
    fs::hard_link(source, target).or_else(|_| {
        fs::copy(source, target)?;
        File::open(target)?.sync_all()
    })
}
