//! Builds the initramfs: the archive that Linux unpacks into memory at boot, before it runs
//! `/init`.
//!
//! | path | content |
//! |---|---|
//! | `/init` | the guest agent, belljar's program that runs as PID 1 |
//! | `/dev/console` | the device that Linux opens as stdin, stdout and stderr of `/init` |
//! | `/modules/NNN-NAME.ko` | the modules that the guest agent needs to boot, numbered in load order |
//! | `/modules/optional-NNN-NAME.ko` | those that it can do without |
//!
//! Nothing in it is specific to a sandbox, so one cached file serves each pair of guest agent and
//! kernel release.
//!
//! The format is uncompressed cpio, in the `newc` variant that Linux describes in
//! `Documentation/driver-api/early-userspace/buffer-format.rst`. Each entry is the magic number
//! `070701`, 13 fields of 8 hexadecimal digits, the name with a NUL, and the content. The name and
//! the content are each padded to a multiple of 4 bytes. An entry named `TRAILER!!!` ends the
//! archive.

use std::fs::{self, File};
use std::io::{self, Read};
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};

use super::{Kernel, Modules};
use crate::cache::{self, Cache, WorkDir};
use crate::compression::Compression;
use crate::digest::Digest;
use crate::error::IoContext;
use crate::host::HostCommand;
use crate::{NoProgress, Result, packages};

/// The modules that a guest needs to boot. The archive omits those that are built into the kernel,
/// and adds their dependencies. This list is part of the cache key.
const BOOT_MODULES: [&str; 10] = [
    "virtio_mmio",
    "virtio_blk",
    "vmw_vsock_virtio_transport",
    "virtiofs",
    "virtio_rng",
    "virtio_balloon",
    "vmgenid",
    "erofs",
    "overlay",
    "ext4",
];

/// The modules that a guest uses from its boot if the kernel has them. This list is part of the
/// cache key too.
const OPTIONAL_MODULES: [&str; 1] = ["dummy"];

const DIRECTORY_MODE: usize = 0o040_755;
const PROGRAM_MODE: usize = 0o100_755;
const FILE_MODE: usize = 0o100_644;
const CHARACTER_DEVICE_MODE: usize = 0o020_600;

/// A device's major and minor numbers.
type DeviceNumber = (usize, usize);
const CONSOLE_DEVICE: DeviceNumber = (5, 1);
const NO_DEVICE: DeviceNumber = (0, 0);

/// Returns the path of the initramfs for `kernel` and the guest agent `agent`, after building it if
/// it is not cached. `agent_id` represents the guest agent in the cache key.
pub(crate) fn prepare(
    cache: &Cache,
    kernel: &Kernel,
    agent: &[u8],
    agent_id: &str,
) -> Result<PathBuf> {
    let release = kernel.modules.as_ref().map(|modules| &modules.release);
    let mut inputs = format!("{agent_id:?} {release:?} {BOOT_MODULES:?}");
    if kernel.modules.is_some() {
        inputs += &format!(" {OPTIONAL_MODULES:?}");
    }
    let digest = Digest::of(inputs);
    let key = format!("initramfs/{}.cpio", digest.short());
    cache.get_or_create(&key, &NoProgress, |work, path| {
        fs::write(path, build_archive(kernel, agent, work)?).context("write", path)
    })
}

/// Returns the bytes of the initramfs. If the kernel has modules, runs `modprobe` in `work` to
/// choose them.
fn build_archive(kernel: &Kernel, agent: &[u8], work: &WorkDir) -> Result<Vec<u8>> {
    let mut archive = CpioWriter::default();
    archive.add("dev", DIRECTORY_MODE, NO_DEVICE, &[]);
    archive.add("dev/console", CHARACTER_DEVICE_MODE, CONSOLE_DEVICE, &[]);
    archive.add("init", PROGRAM_MODE, NO_DEVICE, agent);

    if let Some(modules) = &kernel.modules {
        archive.add("modules", DIRECTORY_MODE, NO_DEVICE, &[]);
        link_modules(modules, work)?;
        let mut add = |prefix: &str, names: &[&str]| -> Result<()> {
            for (position, module) in load_order(modules, names, work)?.iter().enumerate() {
                let name = module.file_prefix().unwrap_or_default().to_string_lossy();
                let path = format!("modules/{prefix}{position:03}-{name}.ko");
                let content = read_decompressed(module).context("read", module)?;
                archive.add(&path, FILE_MODE, NO_DEVICE, &content);
            }
            Ok(())
        };
        add("", &BOOT_MODULES)?;
        for name in OPTIONAL_MODULES {
            if let Err(error) = add("optional-", &[name]) {
                tracing::debug!(%error, name, "the guest boots without an optional module");
            }
        }
    }
    Ok(archive.finish())
}

/// Creates a symlink to the modules in `work`. `modprobe` looks only in `ROOT/lib/modules`, but
/// `modules.dir` may be elsewhere: a sandbox that is kept between runs stores its own modules.
fn link_modules(modules: &Modules, work: &WorkDir) -> Result<()> {
    let lib_modules = work.path("lib/modules");
    cache::create_dirs(&lib_modules)?;
    symlink(&modules.dir, lib_modules.join(&modules.release)).context("write in", &lib_modules)
}

/// Returns the files of the modules `names` and their dependencies, with each dependency first.
///
/// This runs `modprobe` on the link in `work`. It also knows soft dependencies, such as the
/// checksum module that EROFS requests by alias.
fn load_order(modules: &Modules, names: &[&str], work: &WorkDir) -> Result<Vec<PathBuf>> {
    packages::require(packages::STOCK_KERNEL)?;
    let commands = HostCommand::new("modprobe")
        .args([
            "--show-depends",
            "--config",
            "/dev/null",
            "--set-version",
            &modules.release,
            "--dirname",
        ])
        .arg(work.dir())
        .arg("--all")
        .args(names)
        .run()?;

    let release_dir = format!("/{}/", modules.release);
    let mut order = Vec::new();
    for line in commands
        .lines()
        .filter_map(|line| line.strip_prefix("insmod "))
    {
        // Options from the host's kernel command line may follow the path.
        let path = match line.rsplit_once(&release_dir) {
            Some((_, rest)) => rest.split(' ').next().unwrap_or(rest),
            None => line,
        };
        let module = modules.dir.join(path);
        if !order.contains(&module) {
            order.push(module);
        }
    }
    Ok(order)
}

/// Reads a module and decompresses it. An emulated guest would take far longer to do that itself.
fn read_decompressed(module: &Path) -> io::Result<Vec<u8>> {
    let file = File::open(module)?;
    let mut content = Vec::new();
    Compression::detect_file(&file)?
        .decode(file)?
        .read_to_end(&mut content)?;
    Ok(content)
}

/// Writes a `newc` cpio archive in memory. Root owns every entry.
#[derive(Default)]
struct CpioWriter {
    bytes: Vec<u8>,
    entry_count: usize,
}

impl CpioWriter {
    /// Appends an entry. `mode` includes the file type bits.
    fn add(&mut self, name: &str, mode: usize, (major, minor): DeviceNumber, content: &[u8]) {
        self.entry_count += 1;
        let fields = [
            self.entry_count, // inode number
            mode,
            0, // uid
            0, // gid
            1, // link count
            0, // mtime
            content.len(),
            0, // major number of the device that holds the file
            0, // minor number of that device
            major,
            minor,
            name.len() + 1,
            0, // checksum, which `newc` does not use
        ];
        let fields = fields.map(|field| format!("{field:08x}")).concat();
        let header = format!("070701{fields}{name}\0");

        for part in [header.as_bytes(), content] {
            self.bytes.extend_from_slice(part);
            self.bytes.resize(self.bytes.len().next_multiple_of(4), 0);
        }
    }

    /// Appends the end marker, and returns the archive.
    fn finish(mut self) -> Vec<u8> {
        self.add("TRAILER!!!", 0, NO_DEVICE, &[]);
        self.bytes
    }
}
