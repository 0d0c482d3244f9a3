//! The time to start and end a sandbox, beside a bare boot of the same kernel.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};
use serde_json::Value;

use super::Row;
use crate::cargo::check;

/// An init that only powers off: `reboot(MAGIC1, MAGIC2, LINUX_REBOOT_CMD_POWER_OFF)`.
const INIT: &str = "
.globl _start
_start:
    mov $169, %eax
    mov $0xfee1dead, %edi
    mov $0x28121969, %esi
    mov $0x4321fedc, %edx
    syscall
";

/// The same machine as the `qemu` back end makes by default, but with none of its devices.
const BARE_QEMU: &str = "-nodefaults -no-user-config -no-reboot -display none -serial stdio \
    -machine microvm,acpi=on -accel tcg -cpu max,la57=off -smp 1 -m 2048M";

pub fn emulated(belljar: &Path) -> Result<Row> {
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

    let diagnosis: Value =
        serde_json::from_str(&output(Command::new(belljar).args(["doctor", "--json"]))?)?;
    let kernel = diagnosis["kernel_path"]
        .as_str()
        .context("doctor names no kernel")?;
    let mut bare = Command::new("qemu-system-x86_64");
    bare.args(BARE_QEMU.split(' '))
        .args(["-kernel", kernel, "-initrd"])
        .arg(initramfs(&scratch)?);
    bare.arg("-append")
        .arg(output(&mut run(&["cat", "/proc/cmdline"]))?.trim());
    // QEMU exits with 0 after a panic too.
    let console = output(&mut bare)?;
    ensure!(
        console.contains("Power down"),
        "the bare guest did not reach its init:\n{console}"
    );

    Row::race(
        "`belljar run -- true`, emulated, beside a bare QEMU boot",
        2.0,
        &mut run(&["true"]),
        &mut bare,
    )
}

fn initramfs(scratch: &Path) -> Result<PathBuf> {
    fs::write(scratch.join("init.s"), INIT)?;
    let script = "cc -static -nostdlib -o init init.s && echo init | cpio --create --quiet --format=newc >init.cpio";
    check(Command::new("sh").args(["-c", script]).current_dir(scratch))?;
    Ok(scratch.join("init.cpio"))
}

fn output(command: &mut Command) -> Result<String> {
    let output = command
        .output()
        .with_context(|| format!("cannot run {:?}", command.get_program()))?;
    ensure!(
        output.status.success(),
        "{command:?} failed: {}",
        String::from_utf8_lossy(&output.stderr)
    );
    Ok(String::from_utf8(output.stdout)?)
}
