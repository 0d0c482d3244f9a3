//! The guest's CPUs, memory, disk and other devices.

use std::fs;
use std::os::unix::fs::MetadataExt;

use belljar_tests::{Scratch, eventually, patience};

use super::on_firecracker;

const MIB: u64 = 1 << 20;

#[test]
fn the_guest_has_the_cpus_memory_and_devices_that_it_was_given() {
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
    // Two disks, entropy, balloon, vsock and the file system.
    let file_system = if on_firecracker() { "" } else { " 0x001a" };
    assert_eq!(
        ran.success(),
        format!("2\n1\n64\n0x0002 0x0002 0x0004 0x0005 0x0013{file_system}\n")
    );
}

#[test]
fn the_stock_kernel_boots_and_loads_modules_when_they_are_needed() {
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

#[test]
fn a_full_disk_gives_enospc_and_deleting_gives_the_space_back_to_the_host() {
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
    running.expect_error("No space left on device");
    assert!((40 * MIB..=65 * MIB).contains(&used()), "{}", used());
    running.write("\n");
    running.expect("freed");
    if on_firecracker() {
        // Its disks take no discards.
        assert!((40 * MIB..=65 * MIB).contains(&used()), "{}", used());
    } else {
        eventually("the space is given back", patience(60), || {
            used() < 16 * MIB
        });
    }
    running.finish().success();
}

#[test]
fn memory_that_the_guest_frees_goes_back_to_the_host() {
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
    eventually("the memory is given back", patience(90), || {
        resident() + 128 * MIB < before
    });
    running.finish().success();
}

#[test]
fn a_command_that_takes_all_memory_is_killed_and_the_user_is_told() {
    let ran = Scratch::new()
        .run()
        .args(["--memory", "128M", "--", "tail", "/dev/zero"])
        .output();
    ran.exited(128 + 9);
    ran.said(&["out of memory", "--memory"]);
}
