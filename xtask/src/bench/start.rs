//! The time to start and stop a sandbox, compared with a bare boot or another kind of start.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Result, ensure};

use super::bench_dir::BenchDir;
use super::{Comparison, Programs, ROUNDS};
use crate::process::{capture_stdout, run_checked};
use crate::setup::default_kernel_path;

/// The `reboot(2)` command to power off.
const POWER_OFF: u32 = 0x4321_fedc;
/// The `reboot(2)` command to restart. A Firecracker guest cannot power off, so it uses this one.
pub const RESTART: u32 = 0x0123_4567;

/// An init that only calls `reboot(MAGIC1, MAGIC2, COMMAND)`.
const INIT_ASSEMBLY: &str = "
.globl _start
_start:
    mov $169, %eax
    mov $0xfee1dead, %edi
    mov $0x28121969, %esi
    mov $COMMAND, %edx
    syscall
";

/// The VM that the `qemu` back end creates by default, without any of its devices.
const BARE_QEMU_ARGS: &str = "-nodefaults -no-user-config -no-reboot -display none -serial stdio \
    -machine microvm,acpi=on -accel tcg -cpu max,la57=off -smp 1 -m 2048M";

/// Compares `belljar run -- true` on QEMU with a bare QEMU boot of the same kernel.
pub fn emulated(programs: &Programs) -> Result<Comparison> {
    let dir = BenchDir::new(programs)?;
    let kernel = default_kernel_path(&programs.belljar)?;
    let mut bare = Command::new("qemu-system-x86_64");
    bare.args(BARE_QEMU_ARGS.split(' '))
        .args(["-kernel", &kernel, "-initrd"])
        .arg(initramfs(dir.root.path(), POWER_OFF)?);
    bare.arg("-append")
        .arg(capture_stdout(&mut dir.belljar_run("--vmm qemu -- cat /proc/cmdline"))?.trim());
    // QEMU also exits with 0 after a kernel panic, so check the console.
    let console = capture_stdout(&mut bare)?;
    ensure!(
        console.contains("Power down"),
        "the bare guest did not reach its init:\n{console}"
    );

    Comparison::time_commands(
        ROUNDS,
        &mut dir.belljar_run("--vmm qemu -- true"),
        &mut bare,
    )
}

/// Compares a start from a template, which is a snapshot of a booted guest, with a full boot.
pub fn from_template(programs: &Programs) -> Result<Comparison> {
    let dir = BenchDir::new(programs)?;
    let mut cold = dir.belljar_run("--vmm kvm --no-template -- true");
    Comparison::time_commands(5, &mut dir.belljar_run("--vmm kvm -- true"), &mut cold)
}

/// Compares a start in a workspace of 500,000 files with a start in a workspace of 5.
pub fn huge(programs: &Programs) -> Result<Comparison> {
    let many = BenchDir::new(programs)?;
    let few = BenchDir::new(programs)?;
    for (dir, files) in [(&many, 500_000), (&few, 5)] {
        for number in 0..files {
            dir.write(&format!("{}/{number}", number / 500), "")?;
        }
    }
    many.run_on_host("sync")?;
    Comparison::time_commands(
        ROUNDS,
        &mut many.belljar_run("-- true"),
        &mut few.belljar_run("-- true"),
    )
}

/// Compares a start with three tools with a start with none. The warm-up round makes their layers.
pub fn with_tools(programs: &Programs) -> Result<Comparison> {
    let dir = BenchDir::new(programs)?;
    Comparison::time_commands(
        ROUNDS,
        &mut dir.belljar_run("--tool node,python,rust -- true"),
        &mut dir.belljar_run("-- true"),
    )
}

/// Builds an initramfs in `scratch` whose init calls `reboot(2)` with `command`. Returns its path.
pub fn initramfs(scratch: &Path, command: u32) -> Result<PathBuf> {
    fs::write(
        scratch.join("init.s"),
        format!("COMMAND = {command}{INIT_ASSEMBLY}"),
    )?;
    let script = "cc -static -nostdlib -o init init.s && echo init | cpio --create --quiet --format=newc >init.cpio";
    run_checked(Command::new("sh").args(["-c", script]).current_dir(scratch))?;
    Ok(scratch.join("init.cpio"))
}
