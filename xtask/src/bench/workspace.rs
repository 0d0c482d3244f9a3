//! Our file server beside virtiofsd at its default caching, on the same QEMU, kernel and image.
//!
//! The peer's guest is a sandbox too, whose QEMU is a script that adds one more device.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::process::{Child, Stdio};
use std::thread::sleep;
use std::time::Duration;

use anyhow::{Result, ensure};

use super::place::Place;
use super::samples::{Pair, time};
use super::shell::Shell;
use super::{Kit, Part};

pub const VIRTIOFSD: &str = "/usr/lib/qemu/virtiofsd";
const FILES: usize = 20_000;
const FILES_PER_DIRECTORY: usize = 20;
const LARGE_MIB: usize = 500;
const RANDOM_OPERATIONS: usize = 20_000;
/// Each command follows a pause, as a person's or an agent's would. The peer's cache lasts a second.
const PAUSE: &str = "sleep 1.1";
const FORGET: &str = "echo 3 >/proc/sys/vm/drop_caches; dd --version; git --version; python3 -c ''";

/// What both guests do.
pub struct Work {
    /// Fills the workspace.
    fill: fn(&Place<'_>, Part) -> Result<()>,
    /// Comes before each turn, and is not timed.
    before: &'static str,
    /// It finds its sizes in `$MIB` and `$OPERATIONS`.
    script: &'static str,
    rounds: usize,
}

pub const WRITE: Work = Work {
    fill: |_, _| Ok(()),
    // virtiofsd cannot remove a file that the other side has just replaced.
    before: "read -r own </etc/hostname; rm -f $own",
    script: "dd if=/dev/zero of=$own bs=1M count=$MIB status=none",
    rounds: 5,
};
pub const READ: Work = Work {
    fill: |place, part| place.write("large", vec![1; part.of(LARGE_MIB) << 20]),
    before: FORGET,
    script: "dd if=large bs=1M status=none",
    ..WRITE
};
pub const RANDOM: Work = Work {
    script: r#"python3 -c 'import os, sys
file, block = os.open("large", os.O_RDWR), bytes(4096)
os.posix_fadvise(file, 0, 0, os.POSIX_FADV_RANDOM)
blocks = os.fstat(file).st_size // 4096
for n in range(int(sys.argv[1])):
    at = n * 7919 % blocks * 4096
    os.pwrite(file, block, at) if n % 2 else os.pread(file, 4096, at)' $OPERATIONS"#,
    ..READ
};
pub const STATUS: Work = Work {
    fill: repository,
    before: PAUSE,
    script: r#"test -z "$(git --no-optional-locks status --porcelain)""#,
    rounds: 3,
};
pub const FIRST_STATUS: Work = Work {
    before: FORGET,
    ..STATUS
};
pub const GREP: Work = Work {
    script: "grep -rq needle tree || test $? = 1",
    ..STATUS
};
pub const UNTAR: Work = Work {
    before: FORGET,
    script: "tar -xf tree.tar --no-same-owner --no-same-permissions -C $(mktemp -d -p .)",
    ..STATUS
};

fn repository(place: &Place<'_>, part: Part) -> Result<()> {
    // virtiofsd keeps a descriptor for each file that the guest knows.
    let descriptors = place
        .host("ulimit -Hn")?
        .trim()
        .parse()
        .unwrap_or(usize::MAX);
    let files = FILES.min(descriptors / 10 * 9);
    if files < FILES {
        eprintln!(
            "virtiofsd may have only {descriptors} descriptors here, so the tree has {files} files"
        );
    }
    for number in 0..part.of(files) {
        let directory = number / FILES_PER_DIRECTORY;
        let text = format!("let value_{number} = compute({number});\n").repeat(20 + number % 100);
        place.write(
            &format!("tree/{}/{directory}/{number}.rs", directory / 30),
            text,
        )?;
    }
    // Git reads a file that is as new as its index.
    place.host("tar -cf tree.tar tree; echo /tree.tar >.gitignore; sleep 2; git init -q; git add -A
        git -c user.name=B -c user.email=b@example.com -c gc.auto=0 commit -qm Start; sync; sleep 3")?;
    Ok(())
}

struct Virtiofsd(Child);

impl Drop for Virtiofsd {
    fn drop(&mut self) {
        let _ = self.0.kill().and_then(|()| self.0.wait());
    }
}

fn start_peer(place: &Place<'_>) -> Result<(Shell, Virtiofsd)> {
    let root = place.root.path();
    let socket = root.join("virtiofsd.socket");
    // It insists on being root, and on keeping a file in /run.
    let script = r#"mount -t tmpfs none /run && exec "$0" --socket-path="$1" -o source="$PWD""#;
    let mut server = place.command("unshare");
    server
        .args(["--map-root-user", "--mount", "sh", "-c", script, VIRTIOFSD])
        .arg(&socket);
    let mut server = Virtiofsd(server.stderr(Stdio::null()).spawn()?);
    while !socket.exists() {
        ensure!(server.0.try_wait()?.is_none(), "virtiofsd did not start");
        sleep(Duration::from_millis(20));
    }
    let (qemu, stand_in) = (
        place.host("command -v qemu-system-x86_64")?,
        root.join("qemu-system-x86_64"),
    );
    let device = "-device vhost-user-fs-device,tag=peer,queue-size=1024,chardev=peer";
    let chardev = format!("-chardev 'socket,id=peer,path={}'", socket.display());
    fs::write(
        &stand_in,
        format!(
            "#!/bin/sh\nexec '{}' \"$@\" {chardev} {device}\n",
            qemu.trim()
        ),
    )?;
    fs::set_permissions(&stand_in, fs::Permissions::from_mode(0o755))?;

    let mut run = place.run("--vmm qemu --no-jail");
    run.env(
        "PATH",
        format!("{}:{}", root.display(), std::env::var("PATH")?),
    );
    let mut shell = Shell::start(run)?;
    shell.run("mount -t virtiofs peer /mnt; cd /mnt")?;
    Ok((shell, server))
}

pub fn race(kit: &Kit, work: &Work, part: Part) -> Result<Pair> {
    let place = Place::new(kit)?;
    (work.fill)(&place, part)?;
    let mut ours = Shell::start(place.run("--vmm qemu"))?;
    let mut peer = start_peer(&place)?;
    let sizes = format!(
        "MIB={} OPERATIONS={}",
        part.of(LARGE_MIB),
        part.of(RANDOM_OPERATIONS)
    );
    let turn = |shell: &mut Shell| {
        shell.run(&format!("{sizes}; {}", work.before))?;
        time(|| shell.run(work.script))
    };
    Pair::by_turns(work.rounds, || turn(&mut ours), || turn(&mut peer.0))
}

/// The memory of our two processes, once the guest has read every file.
pub fn memory(kit: &Kit, part: Part) -> Result<Pair> {
    let place = Place::new(kit)?;
    repository(&place, part)?;
    let mut shell = Shell::start(place.run("--vmm qemu"))?;
    shell.run(GREP.script)?;
    let is_ours = |process: &u32| {
        fs::read_link(format!("/proc/{process}/exe")).is_ok_and(|path| path == kit.belljar)
    };
    let own = |process| super::shell::mebibytes(process, 1 << 20);
    let processes = shell.processes()?.into_iter().filter(is_ours);
    Ok(Pair::alone(processes.map(own).sum::<Result<f64>>()?))
}
