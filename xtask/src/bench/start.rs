//! The time to start and end a sandbox, beside a bare boot or another start.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Result, ensure};

use super::place::Place;
use super::{Kit, Pair, ROUNDS};
use crate::process::{capture_stdout, run_checked};
use crate::setup::default_kernel_path;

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

pub fn emulated(kit: &Kit) -> Result<Pair> {
    let (place, kernel) = (Place::new(kit)?, default_kernel_path(&kit.belljar)?);
    let mut bare = Command::new("qemu-system-x86_64");
    bare.args(BARE_QEMU.split(' '))
        .args(["-kernel", &kernel, "-initrd"])
        .arg(initramfs(place.root.path(), POWER_OFF)?);
    bare.arg("-append")
        .arg(capture_stdout(&mut place.run("--vmm qemu -- cat /proc/cmdline"))?.trim());
    // QEMU exits with 0 after a panic too.
    let console = capture_stdout(&mut bare)?;
    ensure!(
        console.contains("Power down"),
        "the bare guest did not reach its init:\n{console}"
    );

    Pair::race(ROUNDS, &mut place.run("--vmm qemu -- true"), &mut bare)
}

pub fn from_template(kit: &Kit) -> Result<Pair> {
    let place = Place::new(kit)?;
    let mut cold = place.run("--vmm kvm --no-template -- true");
    Pair::race(5, &mut place.run("--vmm kvm -- true"), &mut cold)
}

pub fn huge(kit: &Kit) -> Result<Pair> {
    let [many, few] = [Place::new(kit)?, Place::new(kit)?];
    for (place, files) in [(&many, 500_000), (&few, 5)] {
        (0..files).try_for_each(|number| place.write(&format!("{}/{number}", number / 500), ""))?;
    }
    many.host("sync")?;
    Pair::race(ROUNDS, &mut many.run("-- true"), &mut few.run("-- true"))
}

pub fn initramfs(scratch: &Path, command: u32) -> Result<PathBuf> {
    fs::write(scratch.join("init.s"), format!("COMMAND = {command}{INIT}"))?;
    let script = "cc -static -nostdlib -o init init.s && echo init | cpio --create --quiet --format=newc >init.cpio";
    run_checked(Command::new("sh").args(["-c", script]).current_dir(scratch))?;
    Ok(scratch.join("init.cpio"))
}
