//! The time to start and end a sandbox, beside a bare boot of the same kernel.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Result, ensure};

use super::{Pair, ROUNDS};
use crate::cargo::check;
use crate::lab::output;

/// The commands of `reboot(2)`. Firecracker's machine can only be reset.
const POWER_OFF: u32 = 0x4321_fedc;
pub const RESTART: u32 = 0x0123_4567;

/// An init that only calls `reboot(MAGIC1, MAGIC2, COMMAND)`.
const INIT: &str = "
.globl _start
_start:
    mov $169, %eax
    mov $0xfee1dead, %edi
    mov $0x28121969, %esi
    mov $COMMAND, %edx
    syscall
";

/// The same machine as the `qemu` back end makes by default, but with none of its devices.
const BARE_QEMU: &str = "-nodefaults -no-user-config -no-reboot -display none -serial stdio \
    -machine microvm,acpi=on -accel tcg -cpu max,la57=off -smp 1 -m 2048M";

pub fn emulated(belljar: &Path) -> Result<Pair> {
    let scratch = belljar.with_file_name("bench");
    fs::create_dir_all(&scratch)?;
    let run = |command: &[&str]| {
        let mut run = Command::new(belljar);
        run.args(["run", "-q", "--vmm", "qemu", "--kernel", "tuned", "--"])
            .args(command);
        // The user's own policy and sandboxes stay out of it.
        run.current_dir(scratch.join("workspace"))
            .env("XDG_STATE_HOME", &scratch)
            .env("XDG_CONFIG_HOME", &scratch);
        run
    };
    fs::create_dir_all(scratch.join("workspace"))?;

    let kernel = super::kernel(belljar)?;
    let mut bare = Command::new("qemu-system-x86_64");
    bare.args(BARE_QEMU.split(' '))
        .args(["-kernel", &kernel, "-initrd"])
        .arg(initramfs(&scratch, POWER_OFF)?);
    bare.arg("-append")
        .arg(output(&mut run(&["cat", "/proc/cmdline"]))?.trim());
    // QEMU exits with 0 after a panic too.
    let console = output(&mut bare)?;
    ensure!(
        console.contains("Power down"),
        "the bare guest did not reach its init:\n{console}"
    );

    Pair::race(ROUNDS, &mut run(&["true"]), &mut bare)
}

pub fn initramfs(scratch: &Path, command: u32) -> Result<PathBuf> {
    fs::write(scratch.join("init.s"), format!("COMMAND = {command}{INIT}"))?;
    let script = "cc -static -nostdlib -o init init.s && echo init | cpio --create --quiet --format=newc >init.cpio";
    check(Command::new("sh").args(["-c", script]).current_dir(scratch))?;
    Ok(scratch.join("init.cpio"))
}
