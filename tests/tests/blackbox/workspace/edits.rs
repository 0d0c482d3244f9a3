//! The host's edits to files that the guest has cached for minutes.

use std::thread::sleep;
use std::time::Duration;

use belljar_tests::{Belljar, Running, Scratch, eventually, patience, tools};
use rustix::process::Signal;

use crate::backend::run_relayed;

const NAMES: [&str; 6] = ["edited", "replaced", "removed", "open", "moved", "linked"];
const EDITS: &str = "cd a/b/c; echo 22 >edited; echo 333 >new; mv new replaced; rm removed
    echo 4444 >new; mv new open; mv moved ..; ln linked ../link; echo 55555 >../link";

/// Starts a guest that prints the size of each file whenever one changes, and never opens them again.
fn watching(scratch: &Scratch, run: Belljar) -> Running {
    NAMES
        .iter()
        .for_each(|name| drop(scratch.write(format!("a/b/c/{name}"), "1\n")));
    // Only what has not changed for some seconds is cached for long.
    sleep(Duration::from_millis(3100));
    let script = format!(
        r#"exec python3 -uc 'import os, select, sys
os.chdir("a/b/c")
def size(name):
    try: return os.lstat(name).st_size
    except OSError: return 0
held, last = open("open"), None
while not select.select([0], [], [], 0.1)[0]:
    now = [size(name) for name in sys.argv[1:]]
    if now != last: print(*now)
    last = now' {}"#,
        NAMES.join(" ")
    );
    let mut running = run.sh(&script).start();
    running.expect("2 2 2 2 2 2\n");
    running
}

/// The wait is well short of the time for which the guest trusts its cache.
fn assert_edits_are_seen(running: Running) {
    eventually("the guest sees the edits", patience(40), || {
        running.stdout().ends_with("3 4 0 5 0 6\n")
    });
    running.finish().success();
}

#[test]
fn stat_sees_each_kind_of_edit() {
    for run in [Scratch::run, run_relayed] {
        let scratch = Scratch::new();
        let running = watching(&scratch, run(&scratch));
        // A new link makes the guest forget everything, which would hide a fault in the others.
        let (by_name, link) = EDITS.split_once("; ln").unwrap();
        scratch.host(by_name);
        eventually("the guest sees the edits", patience(40), || {
            running.stdout().ends_with("3 4 0 5 0 2\n")
        });
        scratch.host(&format!("cd a/b/c; ln{link}"));
        assert_edits_are_seen(running);
    }
}

#[test]
fn stat_sees_edits_past_the_limit_on_watches() {
    let scratch = Scratch::new();
    let limit = r#"echo 1 >/proc/sys/user/max_inotify_watches && exec "$@""#;
    let run = Belljar::from(scratch.command("unshare"))
        .args(["--map-root-user", "sh", "-c", limit, "sh"])
        .arg(tools::binary())
        .args(["run", "--vmm", &tools::vmm()]);
    let running = watching(&scratch, run);
    scratch.host(EDITS);
    assert_edits_are_seen(running);
}

#[test]
fn stat_sees_edits_whose_events_overflowed_the_queue() {
    let scratch = Scratch::new();
    let running = watching(&scratch, scratch.run());
    running.signal(Signal::STOP);
    let room = scratch.read("/proc/sys/fs/inotify/max_queued_events");
    // Equal events in a row are merged.
    for number in 0..=room.trim().parse::<u32>().unwrap() {
        scratch.write(["even", "odd"][number as usize % 2], "x");
    }
    scratch.host(EDITS);
    running.signal(Signal::CONT);
    assert_edits_are_seen(running);
}

#[test]
fn a_listing_is_never_older_than_the_hosts_or_the_guests_last_change() {
    let scratch = Scratch::new();
    ["d/a", "d/.envrc"]
        .iter()
        .for_each(|path| drop(scratch.write(path, "")));
    let settle = || sleep(Duration::from_millis(3100));
    settle();
    let script =
        r#"while read -r step change; do $change; echo "$step" $(ls -A d) $(ls -A d); done"#;
    let mut running = scratch.run().arg("--name=box").sh(script).start();
    let mut expect = |step: &str, change: &str, names: &str| {
        running.write(&format!("{step} {change}\n"));
        running.expect(&format!("{step} {names} {names}\n"));
    };
    expect("1", ":", ".envrc a");
    // As `tar` and `rsync` do, this puts the directory's time back.
    scratch.host("touch -r d ../time; touch d/b; touch -r ../time d");
    settle();
    expect("2", ":", ".envrc a b");
    expect("3", "rm d/.envrc", "a b");
    scratch.belljar(["discard", "box"]).output().success();
    expect("4", "sleep 1.1", ".envrc a b");
    running.finish().success();
}
