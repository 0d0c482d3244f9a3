//! A guest that uses up what it was given.

use std::os::unix::fs::MetadataExt;

use belljar_tests::usage::GUEST_MIB;
use rustix::process::Signal;

use super::{NAME, Trial};

#[test]
fn a_fork_bomb_stays_in_the_guest_and_a_signal_still_ends_it() {
    let mut trial = Trial::new();
    let run = trial
        .run()
        .sh("set +e; bomb() { while :; do (bomb) & done; }; bomb & exec sleep 1000");
    let ran = trial.endure(run, |trial, running| {
        running.expect_error("Cannot fork");
        trial.check_the_bystander();
        running.signal(Signal::TERM);
    });
    ran.exited(128 + 15);
    assert!(!ran.stderr.contains("did not stop"), "{}", ran.stderr);
    trial.scratch.belljar(["rm", NAME]).output().success();
}

#[test]
fn small_processes_meet_their_limit_while_there_is_memory_left() {
    let mut trial = Trial::new();
    let script = "mkfifo /tmp/never; (while :; do read x </tmp/never & done) || true
        while read name kib unit; do [ $name != MemFree: ] || echo $kib; done </proc/meminfo";
    let ran = trial.endure(trial.run().sh(script), |_, _| {});
    ran.said(&["Cannot fork"]);
    let free_mib = ran.success().trim().parse::<u64>().unwrap() >> 10;
    assert!(free_mib > GUEST_MIB / 6, "{free_mib}");
}

#[test]
fn at_the_limit_of_processes_root_has_room_left_and_then_the_cause_is_named() {
    let mut trial = Trial::new();
    let script = r#"mkfifo -m 666 /tmp/never; fill='(while :; do read x </tmp/never & done) || true'
        setpriv --reuid=1000 sh -c "$fill"; curl -fsS http://api.test/; read x
        sh -c "$fill"; echo full; read x"#;
    let run = trial.run().arg("--allow=api.test").sh(script);
    let ran = trial.endure(run, |trial, running| {
        let exec = || trial.scratch.belljar(["exec", NAME]).sh("true").output();
        running.expect("served");
        exec().success();
        running.write("\n");
        running.expect("full");
        exec().said(&["too many processes", "--memory"]);
        running.write("\n");
    });
    ran.success();
}

#[test]
fn memory_that_no_kill_can_free_ends_the_guest_and_is_named() {
    let mut trial = Trial::new();
    let script = "mount -t ramfs none /mnt; echo -1000 >/proc/self/oom_score_adj; exec cat /dev/zero >/mnt/all";
    let ran = trial.endure(trial.run().sh(script), |_, _| {});
    ran.refused(&["ran out of memory", "--memory"]);
}

#[test]
fn a_full_disk_takes_no_more_of_the_host_than_its_size() {
    let mut trial = Trial::new();
    let script = "cat /dev/urandom >/var/tmp/all || true; sync; echo done; read x || true";
    let run = trial.run().arg("--disk=32M").sh(script);
    let ran = trial.endure(run, |trial, running| {
        running.expect("done");
        let disk = trial
            .scratch
            .sandbox_dir(NAME)
            .join("disk.ext4")
            .metadata()
            .unwrap();
        assert_eq!(disk.len(), 32 << 20);
        assert!((20 << 20..33 << 20).contains(&(disk.blocks() * 512)));
    });
    ran.said(&["No space left on device"]);
}
