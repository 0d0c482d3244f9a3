//! The process that enters QEMU's jail and then executes QEMU.

use std::convert::Infallible;
use std::ffi::OsString;
use std::fs::File;
use std::os::fd::AsFd;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::Command;

use serde::{Deserialize, Serialize};
use tracing::debug;

use super::{Sockets, tsc};
use crate::backend::{GuestConfig, KERNEL_ARGUMENTS};
use crate::error::{Context, Error};
use crate::jail::Jail;
use crate::process::child::Setup;
use crate::virtio::{block, fs};

/// Returns the kernel's command line under emulation. This sleeps for 3 ms, to measure the
/// frequency of the host's time stamp counter. It is public so that benchmarks can boot a plain
/// QEMU in the same way.
pub fn emulated_cmdline() -> String {
    // A guest that calibrates its clocks against emulated timers can hang forever.
    let kilohertz = tsc::kilohertz();
    format!("{KERNEL_ARGUMENTS} tsc_early_khz={kilohertz} tsc=reliable no_timer_check")
}

/// The configuration of the process that becomes QEMU.
#[derive(Serialize, Deserialize)]
pub struct QemuProcess {
    pub(super) program: OsString,
    pub(super) guest: GuestConfig,
    pub(super) sockets: Sockets,
    pub(super) has_fs: bool,
}

impl QemuProcess {
    /// Enters the jail, and replaces this process with QEMU. Returns only on failure.
    pub(in crate::backend) fn run(self, setup: Setup) -> Result<Infallible, Error> {
        let mut command = Command::new(&self.program);
        for (option, value) in self.options()? {
            command.arg(option).args(value);
        }
        command.stdin(File::open("/dev/null").context("open /dev/null")?);
        let boot_files = [self.guest.kernel.as_fd(), self.guest.initramfs.as_fd()];
        let _confined = setup.enter_jail(&Jail::for_qemu(Path::new(&self.program), &boot_files))?;
        // belljar builds this command line, and nothing in it comes from the user's command.
        debug!(?command, "executing QEMU");
        Err(command.exec()).context("run QEMU")
    }

    /// Returns QEMU's options, each with its value. Keeps the descriptors that they name open
    /// across `exec`.
    fn options(&self) -> Result<Vec<(&'static str, Option<String>)>, Error> {
        let GuestConfig {
            cpus, memory_mib, ..
        } = self.guest;
        let threads = if self.guest.kernel_patches_itself {
            "single"
        } else {
            "multi"
        };

        let mut options = vec![
            ("-nodefaults", None),
            ("-no-user-config", None),
            ("-no-reboot", None),
        ];
        let mut add = |option, value: &str| options.push((option, Some(value.to_owned())));
        add("-display", "none");
        add("-machine", "microvm,acpi=on,memory-backend=ram");
        add("-accel", &format!("tcg,thread={threads}"));
        // Five-level paging only makes each emulated page walk longer.
        add("-cpu", "max,la57=off");
        add("-smp", &cpus.to_string());
        add("-m", &format!("{memory_mib}M"));
        add(
            "-object",
            &format!("memory-backend-memfd,id=ram,size={memory_mib}M,share=on"),
        );
        add("-kernel", &self.guest.kernel.inherited_path()?);
        add("-initrd", &self.guest.initramfs.inherited_path()?);
        add("-append", &emulated_cmdline());
        add("-chardev", "stdio,id=console,signal=off");
        add("-serial", "chardev:console");
        add("-global", "virtio-mmio.force-legacy=false");

        let disk = format!(
            "vhost-user-blk,num-queues=1,queue-size={}",
            block::QUEUE_SIZE
        );
        let files = format!(
            "vhost-user-fs-device,tag={},queue-size={}",
            fs::TAG,
            fs::QUEUE_SIZE
        );
        let mut devices = vec![
            ("root", disk.as_str(), &self.sockets.root_disk),
            ("scratch", disk.as_str(), &self.sockets.scratch_disk),
            ("vsock", "vhost-user-vsock-device", &self.sockets.vsock),
        ];
        if self.has_fs {
            devices.push(("files", files.as_str(), &self.sockets.fs));
        }
        for (id, device, socket) in devices {
            add(
                "-chardev",
                &format!("socket,id={id},fd={}", socket.inherit()?),
            );
            add("-device", &format!("{device},chardev={id}"));
        }
        add("-device", "virtio-rng-device");
        add("-device", "virtio-balloon-device,free-page-reporting=on");
        Ok(options)
    }
}
