//! A sandbox's own hard links to its image and kernel. With them it can be started again, whatever
//! has been removed from the cache or replaced in it.

use std::fs::{self, File};
use std::io;
use std::path::Path;

use belljar_images::ImageConfig;
use serde::{Deserialize, Serialize};
use tracing::debug;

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

/// Links or copies the files of `boot` into the sandbox's directory, with a manifest.
pub(crate) fn pin(boot: &Boot, sandbox: &Path) -> Result<()> {
    let dir = sandbox.join(DIRECTORY);
    fs::create_dir(&dir).map_err(Error::file("create", &dir))?;

    let modules = boot.modules.as_ref();
    let mut files = vec![(&boot.root_disk, ROOT), (&boot.vmlinux, KERNEL)];
    if let Some(modules) = modules {
        files.push((&modules.dir, MODULES));
    }
    for (source, name) in files {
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

/// Returns the files that [`pin`] put in the sandbox's directory.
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

/// Hard-links a file or a tree. Copies each file that cannot be linked, as across file systems.
fn link_or_copy(source: &Path, target: &Path) -> io::Result<()> {
    if source.is_dir() {
        fs::create_dir(target)?;
        for entry in fs::read_dir(source)? {
            let name = entry?.file_name();
            link_or_copy(&source.join(&name), &target.join(&name))?;
        }
    } else if let Err(error) = fs::hard_link(source, target) {
        debug!(%error, ?source, "cannot link a file; copying it");
        fs::copy(source, target)?;
        File::open(target)?.sync_all()?;
    }
    Ok(())
}
