//! The initramfs: the guest agent, and the modules without which it could not mount the root.

use std::fs::{self, File};
use std::io::Read;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};

use super::{Kernel, Modules};
use crate::cache::{self, Cache, Work};
use crate::compression::Compression;
use crate::digest::Digest;
use crate::error::At;
use crate::host::Tool;
use crate::{Result, Silent, packages};

/// Those that are built in are left out, and those that they need are added.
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

const DIRECTORY: usize = 0o040_755;
const PROGRAM: usize = 0o100_755;
const FILE: usize = 0o100_644;
const CHARACTER_DEVICE: usize = 0o020_600;
const CONSOLE: (usize, usize) = (5, 1);

pub(crate) fn obtain(
    cache: &Cache,
    kernel: &Kernel,
    agent: &[u8],
    agent_id: &str,
) -> Result<PathBuf> {
    let release = kernel.modules.as_ref().map(|modules| &modules.release);
    let key = Digest::of(format!("{agent_id:?} {release:?} {BOOT_MODULES:?}"));
    cache.ensure(
        &format!("initramfs/{}.cpio", key.short()),
        &Silent,
        |work, path| {
            let mut archive = Cpio::default();
            archive.add("dev", DIRECTORY, (0, 0), &[]);
            archive.add("dev/console", CHARACTER_DEVICE, CONSOLE, &[]);
            archive.add("init", PROGRAM, (0, 0), agent);
            if let Some(modules) = &kernel.modules {
                archive.add("modules", DIRECTORY, (0, 0), &[]);
                for (position, module) in load_order(modules, work)?.iter().enumerate() {
                    let name = module.file_prefix().unwrap_or_default().to_string_lossy();
                    let content = decompress(module).at("read", module)?;
                    archive.add(
                        &format!("modules/{position:03}-{name}.ko"),
                        FILE,
                        (0, 0),
                        &content,
                    );
                }
            }
            fs::write(path, archive.finish()).at("write", path)
        },
    )
}

/// `modprobe` knows soft dependencies too, such as the checksum that EROFS asks for by alias.
fn load_order(modules: &Modules, work: &Work) -> Result<Vec<PathBuf>> {
    packages::require(packages::STOCK_KERNEL)?;
    // It looks only under a root's `lib/modules`, and a kept sandbox has its tree elsewhere.
    let trees = work.path("lib/modules");
    cache::create_dirs(&trees)?;
    symlink(&modules.dir, trees.join(&modules.release)).at("write in", &trees)?;
    let plan = Tool::new("modprobe")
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
        .args(BOOT_MODULES)
        .run()?;
    let mut order = Vec::new();
    for line in plan.lines().filter_map(|line| line.strip_prefix("insmod ")) {
        // Options from the host's kernel command line may follow the path.
        let module = line
            .rsplit_once(&format!("/{}/", modules.release))
            .and_then(|(_, rest)| rest.split(' ').next());
        let module = modules.dir.join(module.unwrap_or(line));
        if !order.contains(&module) {
            order.push(module);
        }
    }
    Ok(order)
}

/// Under emulation the guest would take far longer over this than we do.
fn decompress(module: &Path) -> std::io::Result<Vec<u8>> {
    let file = File::open(module)?;
    let mut content = Vec::new();
    Compression::of_file(&file)?
        .decode(file)?
        .read_to_end(&mut content)?;
    Ok(content)
}

/// The `newc` format of Linux's `Documentation/driver-api/early-userspace/buffer-format.rst`.
#[derive(Default)]
struct Cpio {
    bytes: Vec<u8>,
    entries: usize,
}

impl Cpio {
    fn add(&mut self, name: &str, mode: usize, (major, minor): (usize, usize), content: &[u8]) {
        self.entries += 1;
        let (uid, gid, links, mtime, checksum) = (0, 0, 1, 0, 0);
        let fields = [
            self.entries,
            mode,
            uid,
            gid,
            links,
            mtime,
            content.len(),
            0,
            0,
            major,
            minor,
            name.len() + 1,
            checksum,
        ];
        let header = format!(
            "070701{}{name}\0",
            fields.map(|field| format!("{field:08x}")).concat()
        );
        for part in [header.as_bytes(), content] {
            self.bytes.extend_from_slice(part);
            self.bytes.resize(self.bytes.len().next_multiple_of(4), 0);
        }
    }

    fn finish(mut self) -> Vec<u8> {
        self.add("TRAILER!!!", 0, (0, 0), &[]);
        self.bytes
    }
}
