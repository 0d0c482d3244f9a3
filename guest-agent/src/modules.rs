//! Kernel modules, for kernels that have them.

use std::fs::{self, File};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use rustix::io::Errno;

/// `MODULE_INIT_COMPRESSED_FILE` in `linux/module.h`.
const COMPRESSED: i32 = 4;

/// Loads the modules that the boot needs, in the order of their names.
pub fn load_from_initramfs() -> Result<()> {
    let Ok(entries) = fs::read_dir("/modules") else {
        return Ok(());
    };
    let mut paths = entries
        .map(|entry| Ok(entry?.path()))
        .collect::<Result<Vec<PathBuf>>>()?;
    paths.sort();
    for path in paths {
        load(&path)?;
        fs::remove_file(path)?;
    }
    Ok(())
}

/// Makes this program the one that the kernel runs when it wants a module.
pub fn answer_requests() -> Result<()> {
    match fs::write("/proc/sys/kernel/modprobe", "/proc/1/exe") {
        Err(error) if error.kind() == std::io::ErrorKind::NotFound => Ok(()),
        result => result.context("become the kernel's modprobe"),
    }
}

/// Loads the modules that have this name or alias, after those that they depend on.
pub fn modprobe(name: &str) -> Result<()> {
    let tree = Path::new("/lib/modules").join(rustix::system::uname().release().to_str()?);
    let dependencies = fs::read_to_string(tree.join("modules.dep"))?;
    let aliases = fs::read_to_string(tree.join("modules.alias"))?;
    let files = load_order(name, &dependencies, &aliases);
    anyhow::ensure!(!files.is_empty(), "there is no module `{name}`");
    files
        .into_iter()
        .try_for_each(|file| load(&tree.join(file)))
}

fn load(path: &Path) -> Result<()> {
    let flags = if path.extension() == Some("ko".as_ref()) {
        0
    } else {
        COMPRESSED
    };
    match rustix::system::finit_module(File::open(path)?, c"", flags) {
        // A driver for hardware that this machine lacks, such as a faster checksum, is no loss.
        Ok(()) | Err(Errno::EXIST | Errno::NODEV) => Ok(()),
        Err(error) => Err(error).with_context(|| format!("load {}", path.display())),
    }
}

fn load_order<'a>(name: &str, dependencies: &'a str, aliases: &str) -> Vec<&'a str> {
    let aliased = aliases
        .lines()
        .filter_map(|line| line.strip_prefix("alias ")?.split_once(' '))
        .filter(|(alias, _)| same_name(alias, name))
        .map(|(_, module)| module);
    let wanted: Vec<&str> = aliased.chain([name]).collect();
    dependencies
        .lines()
        .filter_map(|line| line.split_once(':'))
        .filter(|(file, _)| {
            let stem = file
                .rsplit('/')
                .next()
                .and_then(|file| file.split('.').next());
            stem.is_some_and(|stem| wanted.iter().any(|module| same_name(module, stem)))
        })
        // `modules.dep` lists every dependency, direct or not, in the order of unloading.
        .flat_map(|(file, needs)| needs.split_whitespace().rev().chain([file]))
        .collect()
}

/// Module names treat `-` and `_` alike.
fn same_name(a: &str, b: &str) -> bool {
    a.len() == b.len() && a.split(['-', '_']).eq(b.split(['-', '_']))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_module_is_found_by_name_or_alias_and_follows_its_dependencies() {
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
