//! Compares our VMM with Firecracker. Every guest boots from scratch, with one CPU, 256 MiB and the
//! tuned kernel.

use std::fs::{self, File};
use std::path::Path;
use std::process::Command;

use anyhow::{Result, ensure};
use serde_json::json;

use super::Programs;
use super::bench_dir::BenchDir;
use super::samples::{Comparison, time};
use super::shell::{Shell, memory_mib};
use crate::process::capture_stdout;
use crate::setup::default_kernel_path;

/// Fewer rounds than other benchmarks have, because a boot takes seconds in the lab, which is the
/// emulated host that stands in for a host without KVM.
const ROUNDS: usize = 5;
const GUEST_MIB: u32 = 256;

/// Returns a `belljar run` command. The first of `words` names the back end.
fn run_command_for(dir: &BenchDir<'_>, words: &str) -> Command {
    dir.belljar_run(&format!(
        "--no-template --cpus 1 --memory {GUEST_MIB}M --vmm {words}"
    ))
}

/// Times `script` in a running sandbox on each back end. The guest's page cache is dropped before
/// each sample.
fn compare_script(dir: &BenchDir<'_>, script: &str) -> Result<Comparison> {
    let mut ours = Shell::start(run_command_for(dir, "kvm"))?;
    let mut baseline = Shell::start(run_command_for(dir, "firecracker"))?;
    let sample = |shell: &mut Shell| {
        // Drop the guest's page cache, then load the tools again so that loading them is not
        // timed.
        shell.run("echo 3 >/proc/sys/vm/drop_caches; dd --version; grep --version")?;
        time(|| shell.run(script))
    };
    Comparison::interleaved(ROUNDS, || sample(&mut ours), || sample(&mut baseline))
}

/// Times a boot to init and the exit, on each VMM without a sandbox.
pub fn boot(programs: &Programs) -> Result<Comparison> {
    let dir = BenchDir::new(programs)?;
    let directory = dir.root.path();
    let firecracker = programs.firecracker()?;
    let kernel = default_kernel_path(&programs.belljar)?;
    let cmdline = capture_stdout(&mut run_command_for(
        &dir,
        "firecracker -- cat /proc/cmdline",
    ))?;
    // Firecracker adds the `virtio_mmio` arguments itself.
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
            "initrd_path": programs.initramfs,
            "boot_args": words.join(" "),
        },
        "machine-config": {"vcpu_count": 1, "mem_size_mib": GUEST_MIB},
        "drives": [drive("root")?, drive("scratch")?],
        "vsock": {"guest_cid": 3, "uds_path": "vsock"},
        "entropy": {},
        "balloon": {"amount_mib": 0, "deflate_on_oom": false, "free_page_reporting": true},
    });
    fs::write(directory.join("config.json"), config.to_string())?;

    let mut ours = Command::new(&programs.boot);
    ours.arg(&kernel)
        .arg(&programs.initramfs)
        .args(["root", "scratch"]);
    let mut baseline = Command::new(firecracker);
    baseline.args([
        "--no-api",
        "--config-file",
        "config.json",
        "--level",
        "Error",
    ]);
    let sample = |vmm: &mut Command| {
        // Firecracker leaves its socket behind, and does not start while the socket exists. There
        // is none to remove in the first round.
        let _ = fs::remove_file(directory.join("vsock"));
        time(|| {
            // Both VMMs also exit with 0 after a kernel panic, so check the console.
            let console = capture_stdout(vmm.current_dir(directory))?;
            let reached_init = console.contains("reboot: Restarting system");
            ensure!(reached_init, "the guest did not reach its init:\n{console}");
            Ok(())
        })
    };
    Comparison::interleaved(ROUNDS, || sample(&mut ours), || sample(&mut baseline))
}

/// Measures the memory of each VMM's processes, without the guest's RAM.
pub fn memory(programs: &Programs) -> Result<Comparison> {
    let dir = BenchDir::new(programs)?;
    // Run one sandbox at a time. Two would share the pages of our binary, and each count only
    // half.
    let sample = |vmm, program: &Path| {
        let shell = Shell::start(run_command_for(&dir, vmm))?;
        let program = program.canonicalize()?;
        let runs_program = |process: &u32| {
            fs::read_link(format!("/proc/{process}/exe")).is_ok_and(|path| path == program)
        };
        let processes: Vec<_> = shell
            .processes()?
            .into_iter()
            .filter(runs_program)
            .collect();
        ensure!(!processes.is_empty(), "no process runs {program:?}");
        let vmm_memory = |process| memory_mib(process, GUEST_MIB << 10);
        processes.into_iter().map(vmm_memory).sum()
    };
    // The figure hardly varies, so one round is enough.
    Comparison::interleaved(
        1,
        || sample("kvm", &programs.belljar),
        || sample("firecracker", programs.firecracker()?),
    )
}

/// Times a cold `belljar run -- true` on each back end.
pub fn run(programs: &Programs) -> Result<Comparison> {
    let dir = BenchDir::new(programs)?;
    let mut ours = run_command_for(&dir, "kvm -- true");
    let mut baseline = run_command_for(&dir, "firecracker -- true");
    Comparison::time_commands(ROUNDS, &mut ours, &mut baseline)
}

/// Times writing 16 MiB to the workspace.
pub fn write(programs: &Programs) -> Result<Comparison> {
    compare_script(
        &BenchDir::new(programs)?,
        "dd if=/dev/zero of=large bs=1M count=16 status=none",
    )
}

/// Times reading 16 MiB from the workspace.
pub fn read(programs: &Programs) -> Result<Comparison> {
    let dir = BenchDir::new(programs)?;
    dir.write("large", vec![1; 16 << 20])?;
    compare_script(&dir, "dd if=large bs=1M status=none")
}

/// Times `grep -r` over 100 small files in the workspace.
pub fn small_files(programs: &Programs) -> Result<Comparison> {
    let dir = BenchDir::new(programs)?;
    for number in 0..100 {
        dir.write(&number.to_string(), [b'x'; 2000])?;
    }
    compare_script(&dir, "grep -rc x .")
}
