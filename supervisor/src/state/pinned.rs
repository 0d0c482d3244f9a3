//! A kept sandbox's own links to its image and kernel, which outlast any change to the cache.

use std::fs::{self, File};
use std::io;
use std::path::Path;

use belljar_images::ImageConfig;
use serde::{Deserialize, Serialize};

use crate::error::{Error, Result};
use crate::json;
use crate::spec::{Boot, KernelModules};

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
pub(crate) fn pin(boot: &Boot, sandbox: &Path) -> Result<()> {
    let dir = sandbox.join(DIRECTORY);
    fs::create_dir(&dir).map_err(Error::file("create", &dir))?;
    let modules = boot.modules.as_ref();
    let files = [(&boot.root_disk, ROOT), (&boot.vmlinux, KERNEL)];
    for (source, name) in files
        .into_iter()
        .chain(modules.map(|modules| (&modules.dir, MODULES)))
    {
        link_or_copy(source, &dir.join(name)).map_err(Error::file("keep a copy of", source))?;
    }
    let manifest = Manifest {
        image_id: boot.image_id.clone(),
        image_config: boot.image_config.clone(),
        modules_release: modules.map(|modules| modules.release.clone()),
        kernel_is_tuned: boot.kernel_is_tuned,
    };
    json::write(&dir.join(MANIFEST), &manifest)
}

/// What [`pin`] put in the sandbox's directory.
pub(crate) fn load(sandbox: &Path) -> Result<Boot> {
    let dir = sandbox.join(DIRECTORY);
    let manifest: Manifest = json::read(&dir.join(MANIFEST))?;
    let modules = manifest.modules_release.map(|release| KernelModules {
        release,
        dir: dir.join(MODULES),
    });
    Ok(Boot {
        image_id: manifest.image_id,
        root_disk: dir.join(ROOT),
        image_config: manifest.image_config,
        vmlinux: dir.join(KERNEL),
        modules,
        kernel_is_tuned: manifest.kernel_is_tuned,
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
