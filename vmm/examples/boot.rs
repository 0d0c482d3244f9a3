//! Boots a kernel on the `kvm` back end with any initramfs, and prints the console once the guest
//! has ended. `cargo xtask bench` times it beside a bare Firecracker.
//!
//!     boot KERNEL INITRAMFS ROOT_DISK SCRATCH_DISK

use std::error::Error;
use std::ffi::c_long;
use std::io;
use std::path::PathBuf;

use belljar_vmm::{
    Backend, DirectoryGrant, Exit, FileServer, FileServerConfig, FuseReply, FuseRequest,
    MachineConfig,
};

/// A file server for a guest that never mounts the file system device.
struct NoFiles;

impl FileServer for NoFiles {
    fn grants(&self) -> Vec<DirectoryGrant<'_>> {
        Vec::new()
    }

    fn syscalls(&self) -> &[c_long] {
        &[]
    }

    fn handle(&self, _: &mut dyn FuseRequest, _: &mut dyn FuseReply) -> io::Result<()> {
        Err(io::Error::other("this example serves no files"))
    }
}

fn main() -> Result<(), Box<dyn Error>> {
    belljar_vmm::init(|_| Ok(Box::new(NoFiles)));
    let paths: Vec<PathBuf> = std::env::args_os().skip(1).map(Into::into).collect();
    let [kernel, initramfs, root_disk, scratch_disk] = <[PathBuf; 4]>::try_from(paths)
        .map_err(|_| "usage: boot KERNEL INITRAMFS ROOT_DISK SCRATCH_DISK")?;
    let state = tempfile::tempdir()?;
    let machine = belljar_vmm::launch(MachineConfig {
        backend: Backend::Kvm,
        kernel,
        kernel_patches_itself: false,
        initramfs,
        cpus: 1,
        memory_bytes: 256 << 20,
        root_disk,
        scratch_disk,
        disk_reserve_bytes: 0,
        socket_dir: state.path().join("sockets"),
        files: FileServerConfig::default(),
        jail: true,
        templates: None,
    })?;
    let exit = machine.wait();
    print!("{}", machine.console());
    match exit {
        Exit::Stopped => Ok(()),
        other => Err(other.to_string().into()),
    }
}
