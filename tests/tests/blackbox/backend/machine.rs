//! The machine processes (belljar's jailed child processes, which run the VM), and how the back end
//! handles failures of the host or the guest.

use std::fs;
use std::os::unix::net::UnixListener;
use std::path::Path;
use std::process::Command;

use belljar_tests::tools::{self, is_alive};
use belljar_tests::{Running, Scratch, TestCommand, eventually, scaled_timeout};
use rustix::process::{Pid, Signal, getpgid, kill_process};

use super::on_firecracker;

/// A script that prints `ready`, and succeeds once its stdin has a line or is closed.
const WAIT_FOR_STDIN: &str = "echo ready; read x || true";

/// Returns `belljar run`, started by the shell `wrapper` once it has run `script`. The script gets
/// belljar's command line as its arguments, so it must end with `exec "$@"`.
fn run_through(mut wrapper: Command, script: &str) -> TestCommand {
    wrapper.args(["-ec", script, "-"]).arg(tools::binary());
    TestCommand::from(wrapper).args(["run", "--vmm", &tools::vmm()])
}

/// Returns the target of each file descriptor of `process`.
fn open_files(process: Pid) -> Vec<String> {
    let descriptors = fs::read_dir(format!("/proc/{process}/fd")).unwrap();
    let targets = descriptors.filter_map(|entry| fs::read_link(entry.ok()?.path()).ok());
    targets.map(|path| path.display().to_string()).collect()
}

/// The machine processes inherit no descriptor or variable, and die with belljar even while they
/// are stopped.
#[test]
fn machine_dies_with_supervisor() {
    let scratch = Scratch::new();
    scratch.write(scratch.outside("canary"), "canary");
    let leaky = run_through(scratch.command("sh"), r#"exec "$@" 7<../canary"#);
    let mut running = leaky.sh(WAIT_FOR_STDIN).start();
    running.expect("ready");
    let belljar = Pid::from_child(&running.child);
    let has_open = |process, name| open_files(process).iter().any(|path| path.contains(name));
    assert!(has_open(belljar, "/canary"));

    let processes = running.descendants();
    for &process in &processes {
        assert!(!has_open(process, "/canary"));
        assert_eq!(fs::read(format!("/proc/{process}/environ")).unwrap(), b"");
        // They have their own process group, because the terminal signals belljar's group.
        assert!(processes.contains(&getpgid(Some(process)).unwrap()));
        kill_process(process, Signal::STOP).unwrap();
    }
    // Only one process has the sandbox's files open, so QEMU has none. Firecracker has only the
    // disk.
    let scratch_root = scratch.outside("").display().to_string();
    let is_sandbox_file = |path: &String| {
        path.contains(&scratch_root) && !(on_firecracker() && path.ends_with("/disk.ext4"))
    };
    let holders =
        (processes.iter()).filter(|process| open_files(**process).iter().any(is_sandbox_file));
    assert_eq!(holders.count(), 1);

    running.signal(Signal::KILL);
    eventually("every process is gone", scaled_timeout(2), || {
        !processes.iter().copied().any(is_alive)
    });
    running.finish().exited(-9);
}

/// The command gets its grace period even if every process is signalled.
#[test]
fn signal_to_all_keeps_grace_period() {
    let scratch = Scratch::new();
    let script = "trap 'echo saved >result; exit 3' TERM; echo ready; sleep 1000 & wait";
    let mut running = scratch.run().sh(script).start();
    running.expect("ready");
    for process in running.descendants() {
        for signal in [Signal::HUP, Signal::INT, Signal::TERM] {
            kill_process(process, signal).unwrap();
        }
    }
    running.signal(Signal::TERM);
    running.finish().exited(3);
    assert_eq!(scratch.read("result"), "saved\n");
}

/// A guest that lifts the limit of its own disk is paused before the host's disk is full, and no
/// data is lost.
#[test]
fn full_host_disk_pauses_guest() {
    let scratch = Scratch::new();
    // The mount is private to this one process, and needs no root.
    let mut private = scratch.command("unshare");
    private.args(["--map-root-user", "--mount", "sh"]);
    let small_disk = r#"mount -t tmpfs -o size=160M,mode=700 small "$XDG_STATE_HOME"
        fallocate -l 140M "$XDG_STATE_HOME/ballast"; exec "$@""#;
    let script = "data() { yes belljar | head -c 24M; }
        mkdir /run/ext4; mount --bind /sys/fs/ext4 /run/ext4; mount -t tmpfs none /sys/fs/ext4
        find /proc/1/fd -lname '*disk/#*' -exec truncate -s 0 {} +
        echo 0 | tee /run/ext4/vd?/reserved_clusters >/dev/null
        data | dd of=/var/tmp/file bs=256K iflag=fullblock oflag=direct conv=fsync status=none
        echo synced; data | cmp - /var/tmp/file; echo intact";
    let mut running = run_through(private, small_disk)
        .args(["--user", "root", "--disk", "64M"])
        .sh(script)
        .start();
    running.expect_stderr("the guest is paused");
    assert_eq!(running.stdout(), "");

    let state = format!(
        "/proc/{}/root{}",
        running.child.id(),
        scratch.state.display()
    );
    let space = rustix::fs::statvfs(&state).unwrap();
    // The reserve is 8 MiB, and the guest is paused at its last quarter.
    assert!(
        space.f_bavail * space.f_frsize >= 1 << 20,
        "{}",
        space.f_bavail
    );
    fs::remove_file(format!("{state}/ballast")).unwrap();
    let ran = running.finish();
    assert_eq!(ran.success(), "synced\nintact\n");
    ran.assert_stderr(&["the guest has resumed"]);
}

#[test]
fn guest_halt_ends_sandbox() {
    // The number is `LINUX_REBOOT_CMD_HALT`.
    let halt = "import ctypes; ctypes.CDLL(None).reboot(0xcdef0123)";
    let ran = Scratch::new()
        .run()
        .args(["--user", "root", "--", "python3", "-S", "-c", halt])
        .output();
    ran.assert_refused(&["the guest ended unexpectedly", "shut down from inside"]);
}

/// Returns the process that runs the guest's CPUs: QEMU or Firecracker if present, or else the
/// machine process.
fn vcpu_process(running: &Running) -> Pid {
    let is_ours = |process: &Pid| {
        fs::read_to_string(format!("/proc/{process}/comm")).unwrap() == "belljar-machine\n"
    };
    running
        .descendants()
        .into_iter()
        .min_by_key(is_ours)
        .unwrap()
}

/// A crash of the process that runs the CPUs gives exit code 125 and its last error output, and
/// leaves nothing behind.
#[test]
fn vcpu_process_crash() {
    let scratch = Scratch::new();
    let mut running = scratch.run().sh("echo ready; sleep 1000").start();
    running.expect("ready");
    let processes = running.descendants();
    kill_process(vcpu_process(&running), Signal::ILL).unwrap();
    let ran = running.finish();
    ran.exited(125);
    ran.assert_stderr(if on_firecracker() {
        &["Firecracker failed", "after intercepting signal 4"]
    } else {
        &["failed", "SIGILL"]
    });
    assert!(!processes.into_iter().any(is_alive));
    assert_eq!(scratch.host("find .. -type s"), "");
}

/// Only Firecracker gets its own root directory, network namespace and extra seccomp filter.
#[test]
fn firecracker_has_own_namespaces() {
    let scratch = Scratch::new();
    let canary = scratch.outside("canary.sock");
    let _listener = UnixListener::bind(&canary).unwrap();
    let mut running = scratch.run().sh(WAIT_FOR_STDIN).start();
    running.expect("ready");
    let process = vcpu_process(&running);
    let namespace = |process: &str| fs::read_link(format!("/proc/{process}/ns/net")).unwrap();
    let is_isolated = [
        !Path::new(&format!("/proc/{process}/root{}", canary.display())).exists(),
        !Path::new(&format!(
            "/proc/{process}/root{}",
            scratch.workspace.display()
        ))
        .exists(),
        namespace(&process.to_string()) != namespace("self"),
    ];
    assert_eq!(is_isolated, [on_firecracker(); 3]);

    // A jail has two filters. Firecracker adds one of its own to each thread.
    let filters = |process: &str| -> u32 {
        let status = fs::read_to_string(format!("/proc/{process}/status")).unwrap();
        let mut lines = status.lines();
        let count = lines.find_map(|line| line.strip_prefix("Seccomp_filters:"));
        count.unwrap().trim().parse().unwrap()
    };
    let added = filters(&process.to_string()) - filters("self");
    assert_eq!(added, 2 + u32::from(on_firecracker()));
    running.finish().success();
}

#[test]
fn guest_reset_ends_sandbox() {
    // The number is `LINUX_REBOOT_CMD_RESTART`.
    let restart = "import ctypes; ctypes.CDLL(None).reboot(0x1234567)";
    let ran = Scratch::new()
        .run()
        .args(["--user", "root", "--", "python3", "-S", "-c", restart])
        .output();
    ran.assert_refused(&["the guest ended unexpectedly"]);
}

#[test]
fn device_works_after_driver_reset() {
    let script = "cd /sys/bus/virtio/drivers/virtio_rng; device=$(echo virtio*)
        echo $device >unbind; echo $device >bind || echo gone; head -c 16 /dev/hwrng | wc -c";
    let scratch = Scratch::new();
    let ran = scratch.run().args(["--user", "root"]).sh(script).output();
    // Firecracker cannot reset a device, but the guest keeps running.
    let expected = if on_firecracker() {
        "gone\n0\n"
    } else {
        "16\n"
    };
    assert_eq!(ran.success(), expected);
}

/// Memory above the MMIO hole is usable, and a guest on KVM has a VM generation id device.
#[test]
fn high_memory_and_generation_id() {
    let script = r#"awk '/^Node.*zone/ { zone = $4 } zone == "Normal" && /present/ { print $2 / 256 }' /proc/zoneinfo
        grep -qs kvm-clock /sys/devices/system/clocksource/*/available_clocksource || exit 0
        ls -d /sys/bus/platform/drivers/vmgenid/VMGENCTR:00 >/dev/null"#;
    let scratch = Scratch::new();
    let ran = scratch
        .run()
        .args(["--memory", "3200M"])
        .sh(script)
        .output();
    // The hole starts at 3,072 MiB, so 128 of the 3,200 MiB lie above it. The script converts pages
    // to MiB.
    assert_eq!(ran.success(), "128\n");
}
