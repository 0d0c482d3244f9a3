//! A guest that uses up what it was given.

use std::os::unix::fs::MetadataExt;

use belljar_tests::usage::GUEST_MIB;
use rustix::process::Signal;

use super::{HostileTest, NAME};

/// A fork bomb stays in the guest, and a signal still ends the run.
#[test]
fn fork_bomb_is_contained() {
    let mut test = HostileTest::new();
    let run = test
        .run()
        .sh("set +e; bomb() { while :; do (bomb) & done; }; bomb & exec sleep 1000");
    let ran = test.run_and_check(run, |test, running| {
        running.expect_stderr("Cannot fork");
        test.check_bystander();
        running.signal(Signal::TERM);
    });
    ran.exited(128 + 15);
    assert!(!ran.stderr.contains("did not stop"), "{}", ran.stderr);
    test.scratch.belljar(["rm", NAME]).output().success();
}

/// Many small processes reach the process limit while there is still free memory.
#[test]
fn process_limit_before_memory() {
    let mut test = HostileTest::new();
    let script = "mkfifo /tmp/never; (while :; do read x </tmp/never & done) || true
        while read name kib unit; do [ $name != MemFree: ] || echo $kib; done </proc/meminfo";
    let ran = test.run_and_check(test.run().sh(script), |_, _| {});
    ran.assert_stderr(&["Cannot fork"]);
    let free_mib = ran.success().trim().parse::<u64>().unwrap() >> 10;
    assert!(free_mib > GUEST_MIB / 6, "{free_mib}");
}

/// When a user reaches the process limit, root can still start processes. When root reaches it too,
/// the error names the cause.
#[test]
fn process_limit_reserve_for_root() {
    let mut test = HostileTest::new();
    let script = r#"mkfifo -m 666 /tmp/never; fill='(while :; do read x </tmp/never & done) || true'
        setpriv --reuid=1000 sh -c "$fill"; curl -fsS http://api.test/; read x
        sh -c "$fill"; echo full; read x"#;
    let run = test.run().arg("--allow=api.test").sh(script);
    let ran = test.run_and_check(run, |test, running| {
        let exec = || test.scratch.belljar(["exec", NAME]).sh("true").output();
        running.expect("served");
        exec().success();
        running.write("\n");
        running.expect("full");
        exec().assert_stderr(&["too many processes", "--memory"]);
        running.write("\n");
    });
    ran.success();
}

/// Memory that the OOM killer cannot free ends the guest, and the error names the cause.
#[test]
fn unreclaimable_memory() {
    let mut test = HostileTest::new();
    let script = "mount -t ramfs none /mnt; echo -1000 >/proc/self/oom_score_adj; exec cat /dev/zero >/mnt/all";
    let ran = test.run_and_check(test.run().sh(script), |_, _| {});
    ran.assert_refused(&["ran out of memory", "--memory"]);
}

/// A full guest disk takes no more space on the host than its size.
#[test]
fn disk_size_bounds_host_use() {
    let mut test = HostileTest::new();
    let script = "cat /dev/urandom >/var/tmp/all || true; sync; echo done; read x || true";
    let run = test.run().arg("--disk=32M").sh(script);
    let ran = test.run_and_check(run, |test, running| {
        running.expect("done");
        let disk = test
            .scratch
            .sandbox_dir(NAME)
            .join("disk.ext4")
            .metadata()
            .unwrap();
        assert_eq!(disk.len(), 32 << 20);
        assert!((20 << 20..33 << 20).contains(&(disk.blocks() * 512)));
    });
    ran.assert_stderr(&["No space left on device"]);
}
