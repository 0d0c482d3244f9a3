//! Our own VMM beside Firecracker. Every guest has one CPU, 256 MiB and the tuned kernel.

use std::fs::{self, File};
use std::io::{BufRead, BufReader, Write};
use std::path::PathBuf;
use std::process::{Child, ChildStdout, Command, Stdio};

use anyhow::{Context, Result, ensure};
use serde_json::json;
use tempfile::TempDir;

use super::samples::{Pair, time};
use crate::lab::output;

/// Fewer than elsewhere, since a boot in the lab takes seconds.
const ROUNDS: usize = 5;
const GUEST_MIB: u32 = 256;

/// The programs and files that these rows use.
pub struct Kit {
    pub belljar: PathBuf,
    /// The example of that name in `vmm/`: our VMM with no sandbox round it.
    pub boot: PathBuf,
    pub firecracker: PathBuf,
    /// Its init only resets the machine.
    pub initramfs: PathBuf,
}

/// A workspace and a state directory, so that the user's own policy and sandboxes stay out of it.
struct Place<'a> {
    kit: &'a Kit,
    root: TempDir,
}

impl<'a> Place<'a> {
    fn new(kit: &'a Kit) -> Result<Self> {
        let root = tempfile::tempdir()?;
        fs::create_dir(root.path().join("workspace"))?;
        Ok(Self { kit, root })
    }

    fn write(&self, name: &str, contents: &[u8]) -> Result<()> {
        Ok(fs::write(
            self.root.path().join("workspace").join(name),
            contents,
        )?)
    }

    fn run(&self, vmm: &str, command: &[&str]) -> Command {
        let mut run = Command::new(&self.kit.belljar);
        run.args([
            "run", "-q", "--vmm", vmm, "--kernel", "tuned", "--cpus", "1",
        ]);
        run.args(["--user", "root", "--memory", &format!("{GUEST_MIB}M"), "--"]);
        run.args(command);
        run.current_dir(self.root.path().join("workspace"));
        run.envs(["XDG_STATE_HOME", "XDG_CONFIG_HOME"].map(|name| (name, self.root.path())));
        run.env("BELLJAR_FIRECRACKER", &self.kit.firecracker);
        run.env("BELLJAR_BOOT_TIMEOUT", "10m");
        run
    }

    /// Times `script` in a running sandbox on each back end.
    fn race(&self, script: &str) -> Result<Pair> {
        let mut ours = Shell::start(self, "kvm")?;
        let mut peer = Shell::start(self, "firecracker")?;
        let turn = |shell: &mut Shell| {
            // Nothing of the workspace stays in the guest's cache, but the tools are read again.
            shell.run("echo 3 >/proc/sys/vm/drop_caches; dd --version; grep --version")?;
            time(|| shell.run(script))
        };
        Pair::by_turns(ROUNDS, || turn(&mut ours), || turn(&mut peer))
    }
}

/// A sandbox whose shell takes one line at a time.
struct Shell {
    belljar: Child,
    output: BufReader<ChildStdout>,
}

impl Shell {
    fn start(place: &Place<'_>, vmm: &str) -> Result<Self> {
        let mut run = place.run(vmm, &["sh", "-e"]);
        let mut belljar = run.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn()?;
        let output = BufReader::new(belljar.stdout.take().context("no output")?);
        let mut shell = Self { belljar, output };
        shell.run(":")?;
        Ok(shell)
    }

    fn run(&mut self, script: &str) -> Result<()> {
        let input = self.belljar.stdin.as_mut().context("no input")?;
        input.write_all(format!("{{ {script}; }} >/dev/null; echo\n").as_bytes())?;
        let answered = self.output.read_line(&mut String::new())? > 0;
        ensure!(answered, "`{script}` failed in the guest");
        Ok(())
    }

    /// The supervisor and its children.
    fn processes(&self) -> Result<Vec<u32>> {
        let supervisor = self.belljar.id();
        let is_child = |process: &u32| {
            let status = fs::read_to_string(format!("/proc/{process}/status"));
            status.is_ok_and(|status| status.contains(&format!("\nPPid:\t{supervisor}\n")))
        };
        let all = fs::read_dir("/proc")?.flatten();
        let all = all.filter_map(|entry| entry.file_name().to_str()?.parse().ok());
        Ok(all.filter(is_child).chain([supervisor]).collect())
    }
}

impl Drop for Shell {
    fn drop(&mut self) {
        // This closes the shell's input first, which ends the sandbox.
        let _ = self.belljar.wait();
    }
}

pub fn boot(kit: &Kit) -> Result<Pair> {
    let place = Place::new(kit)?;
    let directory = place.root.path();
    let kernel = super::kernel(&kit.belljar)?;
    let cmdline = output(&mut place.run("firecracker", &["cat", "/proc/cmdline"]))?;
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
    let mut peer = Command::new(&kit.firecracker);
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
            let console = output(vmm.current_dir(directory))?;
            let reached_init = console.contains("reboot: Restarting system");
            ensure!(reached_init, "the guest did not reach its init:\n{console}");
            Ok(())
        })
    };
    Pair::by_turns(ROUNDS, || turn(&mut ours), || turn(&mut peer))
}

pub fn memory(kit: &Kit) -> Result<Pair> {
    let place = Place::new(kit)?;
    // The figure hardly varies, so one round is enough.
    // One sandbox at a time, or the two would split the pages of our program between them.
    let turn = |vmm, program: &PathBuf| {
        let (shell, program) = (Shell::start(&place, vmm)?, program.canonicalize()?);
        let runs_it = |process: &u32| {
            fs::read_link(format!("/proc/{process}/exe")).is_ok_and(|path| path == program)
        };
        let processes: Vec<_> = shell.processes()?.into_iter().filter(runs_it).collect();
        ensure!(!processes.is_empty(), "no process runs {program:?}");
        processes.into_iter().map(own_mebibytes).sum()
    };
    Pair::by_turns(
        1,
        || turn("kvm", &kit.belljar),
        || turn("firecracker", &kit.firecracker),
    )
}

/// The proportional set size of a process, without the mapping that is its guest's memory.
fn own_mebibytes(process: u32) -> Result<f64> {
    let (mut is_guests, mut kibibytes) = (false, 0);
    for line in fs::read_to_string(format!("/proc/{process}/smaps"))?.lines() {
        match line.split_whitespace().collect::<Vec<_>>()[..] {
            ["Size:", size, _] => is_guests = size.parse::<u32>()? >= GUEST_MIB << 10,
            ["Pss:", size, _] if !is_guests => kibibytes += size.parse::<u32>()?,
            _ => {}
        }
    }
    Ok(f64::from(kibibytes) / 1024.0)
}

pub fn run(kit: &Kit) -> Result<Pair> {
    let place = Place::new(kit)?;
    let [mut ours, mut peer] = ["kvm", "firecracker"].map(|vmm| place.run(vmm, &["true"]));
    Pair::race(ROUNDS, &mut ours, &mut peer)
}

pub fn write(kit: &Kit) -> Result<Pair> {
    Place::new(kit)?.race("dd if=/dev/zero of=large bs=1M count=16 status=none")
}

pub fn read(kit: &Kit) -> Result<Pair> {
    let place = Place::new(kit)?;
    place.write("large", &vec![1; 16 << 20])?;
    place.race("dd if=large bs=1M status=none")
}

pub fn small_files(kit: &Kit) -> Result<Pair> {
    let place = Place::new(kit)?;
    (0..100).try_for_each(|number| place.write(&number.to_string(), &[b'x'; 2000]))?;
    place.race("grep -rc x .")
}
