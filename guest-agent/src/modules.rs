//! Loads kernel modules, both at boot and on the kernel's request. Only the distribution's kernel
//! has modules: belljar's own "tuned" kernel is built without them.

use std::fs::{self, File};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use rustix::io::Errno;
use tracing::warn;

/// `MODULE_INIT_COMPRESSED_FILE` in `linux/module.h`.
const COMPRESSED: i32 = 4;

/// Loads each module in the initramfs's `/modules`, in the order of the file names, and deletes its
/// file to free the memory. One whose name begins with `optional-` may fail to load.
pub fn load_from_initramfs() -> Result<()> {
    // The directory is missing if the kernel has no modules.
    let Ok(entries) = fs::read_dir("/modules") else {
        return Ok(());
    };
    let mut paths = entries
        .map(|entry| Ok(entry?.path()))
        .collect::<Result<Vec<PathBuf>>>()?;
    paths.sort();
    for path in paths {
        match load(&path) {
            Err(error) if path.to_string_lossy().starts_with("/modules/optional-") => {
                warn!(error = %format_args!("{error:#}"), "going on without a module");
            }
            result => result?,
        }
        fs::remove_file(path)?;
    }
    Ok(())
}

/// Tells the kernel to run this binary when it needs a module. Does nothing on a kernel without
/// module support.
pub fn register_as_modprobe() -> Result<()> {
    match fs::write("/proc/sys/kernel/modprobe", "/proc/1/exe") {
        Err(error) if error.kind() == std::io::ErrorKind::NotFound => Ok(()),
        result => result.context("register as the kernel's modprobe"),
    }
}

/// Loads the modules that have this name or alias, each after its dependencies. Fails if there is
/// none. Aliases with wildcards are not matched.
pub fn modprobe(name: &str) -> Result<()> {
    let directory = Path::new("/lib/modules").join(rustix::system::uname().release().to_str()?);
    let dependencies = fs::read_to_string(directory.join("modules.dep"))?;
    let aliases = fs::read_to_string(directory.join("modules.alias"))?;
    let files = load_order(name, &dependencies, &aliases);
    anyhow::ensure!(!files.is_empty(), "there is no module `{name}`");
    for file in files {
        load(&directory.join(file))?;
    }
    Ok(())
}

/// Loads one module file, which may be compressed. Also succeeds if the module is already loaded,
/// or finds no hardware.
fn load(path: &Path) -> Result<()> {
    let flags = if path.extension() == Some("ko".as_ref()) {
        0
    } else {
        COMPRESSED
    };
    match rustix::system::finit_module(File::open(path)?, c"", flags) {
        // `ENODEV` comes from an optional driver for hardware that the VM lacks, such as a faster
        // checksum.
        Ok(()) | Err(Errno::EXIST | Errno::NODEV) => Ok(()),
        Err(error) => Err(error).with_context(|| format!("load {}", path.display())),
    }
}

/// Returns the files to load, in order, for the module name or alias `name`.
///
/// `dependencies` is the text of `modules.dep`, and `aliases` is the text of `modules.alias`.
fn load_order<'a>(name: &str, dependencies: &'a str, aliases: &str) -> Vec<&'a str> {
    let mut wanted = vec![name];
    for line in aliases.lines() {
        if let Some(definition) = line.strip_prefix("alias ")
            && let Some((alias, module)) = definition.split_once(' ')
            && same_name(alias, name)
        {
            wanted.push(module);
        }
    }

    let mut files = Vec::new();
    for line in dependencies.lines() {
        if let Some((file, needed)) = line.split_once(':')
            && wanted
                .iter()
                .any(|module| same_name(module, module_name(file)))
        {
            // `modules.dep` lists every dependency, direct or not, in the order of unloading.
            files.extend(needed.split_whitespace().rev());
            files.push(file);
        }
    }
    files
}

/// Returns the module's name for a path such as `kernel/fs/xfs.ko.xz`.
fn module_name(path: &str) -> &str {
    let file_name = path.rsplit_once('/').map_or(path, |(_, name)| name);
    file_name
        .split_once('.')
        .map_or(file_name, |(stem, _)| stem)
}

/// Compares two module names, in which `-` and `_` are equivalent.
fn same_name(a: &str, b: &str) -> bool {
    a.len() == b.len() && a.split(['-', '_']).eq(b.split(['-', '_']))
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A module is found by its name or an alias, and is loaded after its dependencies.
    #[test]
    fn module_load_order() {
        let dependencies = "k/kvm-amd.ko.xz: k/kvm.ko.xz k/irqbypass.ko.xz\nk/xfs.ko.xz:\n";
        let order = |name| load_order(name, dependencies, "alias fs-xfs xfs\n");
        assert_eq!(
            order("kvm_amd"),
            ["k/irqbypass.ko.xz", "k/kvm.ko.xz", "k/kvm-amd.ko.xz"]
        );
        assert_eq!(order("fs-xfs"), ["k/xfs.ko.xz"]);
        assert!(order("kvm-intel").is_empty());
    }
}
