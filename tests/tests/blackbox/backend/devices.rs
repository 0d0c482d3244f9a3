//! The guest's CPUs, memory, disk and other devices.

use std::fs;
use std::os::unix::fs::MetadataExt;

use belljar_tests::{Scratch, eventually, scaled_timeout};

use super::on_firecracker;

const MIB: u64 = 1 << 20;

/// The guest has the CPUs, memory and devices that it was given.
#[test]
fn cpus_memory_and_devices() {
    let script = r#"
        taskset -c 1 nproc --all
        awk '/MemTotal/ { print ($2 > 256 * 1024 && $2 < 320 * 1024) }' /proc/meminfo
        head -c 64 /dev/hwrng | wc -c
        cat /sys/bus/virtio/devices/*/device | sort | xargs"#;
    let scratch = Scratch::new();
    let ran = scratch
        .run()
        .args(["--cpus", "2", "--memory", "320M", "--user", "root"])
        .sh(script)
        .output();
    // The expected virtio device ids are two disks (2), entropy (4), balloon (5), vsock (0x13) and
    // the file system (0x1a).
    let file_system = if on_firecracker() { "" } else { " 0x001a" };
    assert_eq!(
        ran.success(),
        format!("2\n1\n64\n0x0002 0x0002 0x0004 0x0005 0x0013{file_system}\n")
    );
}

/// The stock kernel (the distribution's own) boots, and loads modules on demand.
#[test]
fn stock_kernel_loads_modules() {
    let script = "uname -r; ! grep -w binfmt_misc /proc/modules; mount -t binfmt_misc none /mnt; grep -cw binfmt_misc /proc/modules";
    let seen = Scratch::new()
        .run()
        .args(["--kernel", "stock", "--user", "root"])
        .sh(script)
        .output()
        .success();
    assert!(
        !seen.contains("belljar") && seen.lines().skip(1).eq(["1"]),
        "{seen}"
    );
}

/// A full disk gives `ENOSPC`, and deleting files returns the space to the host.
#[test]
fn full_disk_and_discard() {
    let scratch = Scratch::new();
    let script = "cat /dev/zero >/var/tmp/big || true; sync; echo full; read x
        rm /var/tmp/big; sync; echo more >/var/tmp/small; sync; echo freed; read x || true";
    let mut running = scratch
        .run()
        .args(["--name", "filler", "--disk", "64M"])
        .sh(script)
        .start();
    let used = || {
        fs::metadata(scratch.sandbox_dir("filler").join("disk.ext4"))
            .unwrap()
            .blocks()
            * 512
    };
    running.expect("full");
    running.expect_stderr("No space left on device");
    assert!((40 * MIB..=65 * MIB).contains(&used()), "{}", used());
    running.write("\n");
    running.expect("freed");
    if on_firecracker() {
        // Firecracker's disks do not support discard.
        assert!((40 * MIB..=65 * MIB).contains(&used()), "{}", used());
    } else {
        eventually("the space is given back", scaled_timeout(60), || {
            used() < 16 * MIB
        });
    }
    running.finish().success();
}

#[test]
fn freed_memory_returns_to_host() {
    let scratch = Scratch::new();
    let script =
        "head -c 200M /dev/zero >/dev/shm/big; echo taken; read x; rm /dev/shm/big; read x || true";
    let mut running = scratch.run().args(["--memory", "512M"]).sh(script).start();
    running.expect("taken");
    let processes = running.descendants();
    let resident = || -> u64 {
        let kibibytes = |process| {
            let status = fs::read_to_string(format!("/proc/{process}/status")).unwrap();
            status.lines().find_map(|line| {
                line.strip_prefix("VmRSS:")?
                    .split_whitespace()
                    .next()?
                    .parse::<u64>()
                    .ok()
            })
        };
        processes.iter().filter_map(kibibytes).sum::<u64>() * 1024
    };
    let before = resident();
    running.write("\n");
    eventually("the memory is given back", scaled_timeout(90), || {
        resident() + 128 * MIB < before
    });
    running.finish().success();
}

/// A command that takes all memory is killed, and the user is told why.
#[test]
fn out_of_memory_kill() {
    let ran = Scratch::new()
        .run()
        .args(["--memory", "128M", "--", "tail", "/dev/zero"])
        .output();
    ran.exited(128 + 9);
    ran.assert_stderr(&["out of memory", "--memory"]);
}
