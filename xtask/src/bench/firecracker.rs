//! Our own VMM beside Firecracker. Every guest boots, with one CPU, 256 MiB and the tuned kernel.

use std::fs::{self, File};
use std::path::Path;
use std::process::Command;

use anyhow::{Result, ensure};
use serde_json::json;

use super::Kit;
use super::place::Place;
use super::samples::{Pair, time};
use super::shell::{Shell, mebibytes};
use crate::process::capture_stdout;
use crate::setup::default_kernel_path;

/// Fewer than elsewhere, since a boot in the lab takes seconds.
const ROUNDS: usize = 5;
const GUEST_MIB: u32 = 256;

/// `belljar run`. The first of `words` is the back end.
fn run_on(place: &Place<'_>, words: &str) -> Command {
    place.run(&format!(
        "--no-template --cpus 1 --memory {GUEST_MIB}M --vmm {words}"
    ))
}

/// Times `script` in a running sandbox on each back end.
fn race(place: &Place<'_>, script: &str) -> Result<Pair> {
    let mut ours = Shell::start(run_on(place, "kvm"))?;
    let mut peer = Shell::start(run_on(place, "firecracker"))?;
    let turn = |shell: &mut Shell| {
        // Nothing of the workspace stays in the guest's cache, but the tools are read again.
        shell.run("echo 3 >/proc/sys/vm/drop_caches; dd --version; grep --version")?;
        time(|| shell.run(script))
    };
    Pair::by_turns(ROUNDS, || turn(&mut ours), || turn(&mut peer))
}

pub fn boot(kit: &Kit) -> Result<Pair> {
    let place = Place::new(kit)?;
    let directory = place.root.path();
    let (firecracker, kernel) = (kit.firecracker()?, default_kernel_path(&kit.belljar)?);
    let cmdline = capture_stdout(&mut run_on(&place, "firecracker -- cat /proc/cmdline"))?;
    // Firecracker adds these itself.
    let words = cmdline.split_whitespace();
    let words: Vec<_> = words
        .filter(|word| !word.starts_with("virtio_mmio."))
        .collect();
    let drive = |name: &str| -> Result<_> {
        File::create(directory.join(name))?.set_len(1 << 20)?;
        Ok(json!({"drive_id": name, "path_on_host": name, "is_root_device": false}))
    };
    let config = json!({
        "boot-source": {
            "kernel_image_path": kernel,
            "initrd_path": kit.initramfs,
            "boot_args": words.join(" "),
        },
        "machine-config": {"vcpu_count": 1, "mem_size_mib": GUEST_MIB},
        "drives": [drive("root")?, drive("scratch")?],
        "vsock": {"guest_cid": 3, "uds_path": "vsock"},
        "entropy": {},
        "balloon": {"amount_mib": 0, "deflate_on_oom": false, "free_page_reporting": true},
    });
    fs::write(directory.join("config.json"), config.to_string())?;

    let mut ours = Command::new(&kit.boot);
    ours.arg(&kernel)
        .arg(&kit.initramfs)
        .args(["root", "scratch"]);
    let mut peer = Command::new(firecracker);
    peer.args([
        "--no-api",
        "--config-file",
        "config.json",
        "--level",
        "Error",
    ]);
    let turn = |vmm: &mut Command| {
        // Firecracker leaves its socket behind, and will not start while it is there.
        let _ = fs::remove_file(directory.join("vsock"));
        time(|| {
            // Both exit with 0 after a panic too.
            let console = capture_stdout(vmm.current_dir(directory))?;
            let reached_init = console.contains("reboot: Restarting system");
            ensure!(reached_init, "the guest did not reach its init:\n{console}");
            Ok(())
        })
    };
    Pair::by_turns(ROUNDS, || turn(&mut ours), || turn(&mut peer))
}

pub fn memory(kit: &Kit) -> Result<Pair> {
    let place = Place::new(kit)?;
    // One sandbox at a time, or the two would split the pages of our program between them.
    let turn = |vmm, program: &Path| {
        let (shell, program) = (Shell::start(run_on(&place, vmm))?, program.canonicalize()?);
        let runs_it = |process: &u32| {
            fs::read_link(format!("/proc/{process}/exe")).is_ok_and(|path| path == program)
        };
        let processes: Vec<_> = shell.processes()?.into_iter().filter(runs_it).collect();
        ensure!(!processes.is_empty(), "no process runs {program:?}");
        let own = |process| mebibytes(process, GUEST_MIB << 10);
        processes.into_iter().map(own).sum()
    };
    // The figure hardly varies, so one round is enough.
    Pair::by_turns(
        1,
        || turn("kvm", &kit.belljar),
        || turn("firecracker", kit.firecracker()?),
    )
}

pub fn run(kit: &Kit) -> Result<Pair> {
    let place = Place::new(kit)?;
    let [mut ours, mut peer] =
        ["kvm -- true", "firecracker -- true"].map(|words| run_on(&place, words));
    Pair::race(ROUNDS, &mut ours, &mut peer)
}

pub fn write(kit: &Kit) -> Result<Pair> {
    race(
        &Place::new(kit)?,
        "dd if=/dev/zero of=large bs=1M count=16 status=none",
    )
}

pub fn read(kit: &Kit) -> Result<Pair> {
    let place = Place::new(kit)?;
    place.write("large", vec![1; 16 << 20])?;
    race(&place, "dd if=large bs=1M status=none")
}

pub fn small_files(kit: &Kit) -> Result<Pair> {
    let place = Place::new(kit)?;
    (0..100).try_for_each(|number| place.write(&number.to_string(), [b'x'; 2000]))?;
    race(&place, "grep -rc x .")
}
