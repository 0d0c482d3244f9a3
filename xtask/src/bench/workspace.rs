//! Compares our file server with virtiofsd at its default caching, on the same QEMU, kernel and
//! image.
//!
//! The baseline guest is a sandbox too. Its QEMU is a wrapper script that adds a virtiofsd device.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::process::{Child, Stdio};
use std::thread::sleep;
use std::time::Duration;

use anyhow::{Result, ensure};

use super::bench_dir::BenchDir;
use super::samples::{Comparison, time};
use super::shell::Shell;
use super::{Programs, Scale};

pub const VIRTIOFSD: &str = "/usr/lib/qemu/virtiofsd";
const FILES: usize = 20_000;
const FILES_PER_DIRECTORY: usize = 20;
const LARGE_MIB: usize = 500;
const RANDOM_OPERATIONS: usize = 20_000;
/// A pause between commands, as a user or a coding agent would make. virtiofsd's cache expires
/// after one second.
const PAUSE: &str = "sleep 1.1";
/// Drops the guest's caches, then loads the tools again so that loading them is not timed.
const DROP_CACHES: &str =
    "echo 3 >/proc/sys/vm/drop_caches; dd --version; git --version; python3 -c ''";

/// The work that both guests do.
pub struct Workload {
    /// Fills the workspace.
    fill: fn(&BenchDir<'_>, Scale) -> Result<()>,
    /// A script that runs before each sample, and is not timed.
    before: &'static str,
    /// The script that is timed. `$MIB` and `$OPERATIONS` give the size of the work.
    script: &'static str,
    rounds: usize,
}

pub const WRITE: Workload = Workload {
    fill: |_, _| Ok(()),
    // Each guest has its own file, because virtiofsd cannot remove one that the other has just
    // replaced.
    before: "read -r own </etc/hostname; rm -f $own",
    script: "dd if=/dev/zero of=$own bs=1M count=$MIB status=none",
    rounds: 5,
};
pub const READ: Workload = Workload {
    fill: |dir, scale| dir.write("large", vec![1; scale.of(LARGE_MIB) << 20]),
    before: DROP_CACHES,
    script: "dd if=large bs=1M status=none",
    ..WRITE
};
pub const RANDOM: Workload = Workload {
    script: r#"python3 -c 'import os, sys
file, block = os.open("large", os.O_RDWR), bytes(4096)
os.posix_fadvise(file, 0, 0, os.POSIX_FADV_RANDOM)
blocks = os.fstat(file).st_size // 4096
for n in range(int(sys.argv[1])):
    at = n * 7919 % blocks * 4096
    os.pwrite(file, block, at) if n % 2 else os.pread(file, 4096, at)' $OPERATIONS"#,
    ..READ
};
pub const STATUS: Workload = Workload {
    fill: create_repository,
    before: PAUSE,
    script: r#"test -z "$(git --no-optional-locks status --porcelain)""#,
    rounds: 3,
};
pub const FIRST_STATUS: Workload = Workload {
    before: DROP_CACHES,
    ..STATUS
};
pub const GREP: Workload = Workload {
    script: "grep -rq needle tree || test $? = 1",
    ..STATUS
};
pub const UNTAR: Workload = Workload {
    before: DROP_CACHES,
    script: "tar -xf tree.tar --no-same-owner --no-same-permissions -C $(mktemp -d -p .)",
    ..STATUS
};

/// Fills the workspace with a committed source tree, and a tar file of that tree. The tree is
/// smaller if virtiofsd could not keep all of its files open.
fn create_repository(dir: &BenchDir<'_>, scale: Scale) -> Result<()> {
    // virtiofsd keeps a file descriptor open for each file that the guest has looked up.
    let descriptors = dir
        .run_on_host("ulimit -Hn")?
        .trim()
        .parse()
        .unwrap_or(usize::MAX);
    let files = FILES.min(descriptors / 10 * 9);
    if files < FILES {
        eprintln!(
            "virtiofsd may have only {descriptors} descriptors here, so the tree has {files} files"
        );
    }
    for number in 0..scale.of(files) {
        let directory = number / FILES_PER_DIRECTORY;
        let text = format!("let value_{number} = compute({number});\n").repeat(20 + number % 100);
        dir.write(
            &format!("tree/{}/{directory}/{number}.rs", directory / 30),
            text,
        )?;
    }
    // The sleeps are there because git rereads any file that is as new as its index.
    dir.run_on_host("tar -cf tree.tar tree; echo /tree.tar >.gitignore; sleep 2; git init -q; git add -A
        git -c user.name=B -c user.email=b@example.com -c gc.auto=0 commit -qm Start; sync; sleep 3")?;
    Ok(())
}

/// A virtiofsd process, which is killed on drop.
struct Virtiofsd(Child);

impl Drop for Virtiofsd {
    fn drop(&mut self) {
        // It may have exited already.
        let _ = self.0.kill().and_then(|()| self.0.wait());
    }
}

/// Starts virtiofsd on the workspace, and a guest whose shell is in that mount.
fn start_baseline(dir: &BenchDir<'_>) -> Result<(Shell, Virtiofsd)> {
    let root = dir.root.path();
    let socket = root.join("virtiofsd.socket");
    // virtiofsd must run as root and write a file in /run, so it gets its own namespaces.
    let script = r#"mount -t tmpfs none /run && exec "$0" --socket-path="$1" -o source="$PWD""#;
    let mut server = dir.command("unshare");
    server
        .args(["--map-root-user", "--mount", "sh", "-c", script, VIRTIOFSD])
        .arg(&socket);
    let mut server = Virtiofsd(server.stderr(Stdio::null()).spawn()?);
    while !socket.exists() {
        ensure!(server.0.try_wait()?.is_none(), "virtiofsd did not start");
        sleep(Duration::from_millis(20));
    }

    let qemu = dir.run_on_host("command -v qemu-system-x86_64")?;
    let wrapper = root.join("qemu-system-x86_64");
    let device = "-device vhost-user-fs-device,tag=peer,queue-size=1024,chardev=peer";
    let chardev = format!("-chardev 'socket,id=peer,path={}'", socket.display());
    fs::write(
        &wrapper,
        format!(
            "#!/bin/sh\nexec '{}' \"$@\" {chardev} {device}\n",
            qemu.trim()
        ),
    )?;
    fs::set_permissions(&wrapper, fs::Permissions::from_mode(0o755))?;

    let mut run = dir.belljar_run("--vmm qemu --no-jail");
    run.env(
        "PATH",
        format!("{}:{}", root.display(), std::env::var("PATH")?),
    );
    let mut shell = Shell::start(run)?;
    shell.run("mount -t virtiofs peer /mnt; cd /mnt")?;
    Ok((shell, server))
}

/// Times `workload` on our file server and on virtiofsd.
pub fn compare(programs: &Programs, workload: &Workload, scale: Scale) -> Result<Comparison> {
    let dir = BenchDir::new(programs)?;
    (workload.fill)(&dir, scale)?;
    let mut ours = Shell::start(dir.belljar_run("--vmm qemu"))?;
    let mut baseline = start_baseline(&dir)?;

    let sizes = format!(
        "MIB={} OPERATIONS={}",
        scale.of(LARGE_MIB),
        scale.of(RANDOM_OPERATIONS)
    );
    let sample = |shell: &mut Shell| {
        shell.run(&format!("{sizes}; {}", workload.before))?;
        time(|| shell.run(workload.script))
    };
    Comparison::interleaved(
        workload.rounds,
        || sample(&mut ours),
        || sample(&mut baseline.0),
    )
}

/// Measures the memory of belljar's own processes, without QEMU and the guest's RAM, after the
/// guest has read every file.
pub fn memory(programs: &Programs, scale: Scale) -> Result<Comparison> {
    let dir = BenchDir::new(programs)?;
    create_repository(&dir, scale)?;
    let mut shell = Shell::start(dir.belljar_run("--vmm qemu"))?;
    shell.run(GREP.script)?;
    let is_ours = |process: &u32| {
        fs::read_link(format!("/proc/{process}/exe")).is_ok_and(|path| path == programs.belljar)
    };
    // Mappings of 1 GiB or more are the guest's RAM.
    let own_memory = |process| super::shell::memory_mib(process, 1 << 20);
    let processes = shell.processes()?.into_iter().filter(is_ours);
    Ok(Comparison::without_baseline(
        processes.map(own_memory).sum::<Result<f64>>()?,
    ))
}
