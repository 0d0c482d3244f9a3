//! Commands whose sandbox has a supervisor that does not answer, because `SIGSTOP` has stopped it.

use std::fs;

use belljar_tests::{Running, Scratch, TestCommand, eventually, scaled_timeout, tools, usage};
use rustix::process::Signal;
use serde_json::json;

/// Each command gives up with a message, and none takes effect later. `rm -f` ends the sandbox.
#[test]
fn stopped_supervisor() {
    let scratch = Scratch::new();
    let run = scratch.run().args(["--name", "box"]);
    let mut running = run.sh("echo ready; sleep 1000").start();
    running.expect("ready");
    running.signal(Signal::STOP);
    let commands = [
        "exec box -- touch late",
        "stop box",
        "wait box",
        "attach box",
        "cp box:/etc/hostname late",
        "allow box a.test",
        "requests box --json",
    ];
    let resume = format!("kill -CONT {}", running.pid());
    for waiting in commands.map(|words| scratch.belljar(words.split(' ')).start()) {
        let ran = waiting.finish();
        ran.exited(125);
        ran.assert_stderr(&["is stopped", &resume, "belljar rm -f box"]);
    }

    running.signal(Signal::CONT);
    let listing = scratch.belljar(["exec", "box"]).sh("sleep 1; ls -A");
    assert_eq!(listing.output().success(), "");

    let descendants = running.descendants();
    running.signal(Signal::STOP);
    scratch.belljar(["rm", "-f", "box"]).output().success();
    running.finish().exited(128 + 9);
    assert!(!scratch.sandbox_dir("box").exists());
    assert!(!descendants.into_iter().any(tools::is_alive));
}

/// Starts a process that locks the directories of the sandboxes `names` as their supervisor would,
/// and that stops itself whenever it is resumed.
fn stuck_supervisor(scratch: &Scratch, names: &[&str]) -> Running {
    let mut command = TestCommand::from(scratch.command("env"));
    for name in names {
        fs::create_dir_all(scratch.sandbox_dir(name)).unwrap();
        command = command
            .args(["flock", "--no-fork"])
            .arg(scratch.sandbox_dir(name));
    }
    let script = "echo locked; while kill -STOP $$; do :; done";
    let mut running = command.args(["sh", "-c", script]).start();
    running.expect("locked");
    running
}

/// Writes the record of the sandbox `name`, whose supervisor has the ID of `process` and started
/// `ticks_before` it.
fn write_record(scratch: &Scratch, name: &str, process: &Running, ticks_before: u64) {
    let stat = usage::read(process.pid(), "stat");
    let started: u64 = stat.split(' ').nth(21).unwrap().parse().unwrap();
    let record = json!({
        "format": 1, "created": "2026-01-01T00:00:00Z", "workspace": scratch.workspace,
        "image": "base", "command": [], "backend": "qemu", "kept": true, "ended": null,
        "control": {
            "socket": scratch.sandbox_dir(name),
            "token": "00000000-0000-0000-0000-000000000000",
        },
        "supervisor": { "pid": process.child.id(), "started": started - ticks_before },
    });
    scratch.write(
        scratch.sandbox_dir(name).join("sandbox.json"),
        record.to_string(),
    );
}

/// `rm -f` kills a supervisor that cannot be resumed, unless that also runs another sandbox.
#[test]
fn rm_kills_only_its_own_supervisor() {
    let scratch = Scratch::new();
    let alone = stuck_supervisor(&scratch, &["alone"]);
    let shared = stuck_supervisor(&scratch, &["one", "two"]);
    for (name, process) in [("alone", &alone), ("one", &shared), ("two", &shared)] {
        write_record(&scratch, name, process, 0);
    }
    let [removed, refused] = ["alone", "one"].map(|it| scratch.belljar(["rm", "-f", it]).start());
    removed.finish().success();
    alone.finish().exited(-9);
    refused.finish().assert_refused(&["would also end two"]);
    assert!(tools::is_alive(shared.pid()));
}

mod slow {
    use super::*;

    /// A process that merely has the supervisor's ID gets no signal.
    #[test]
    fn reused_pid_is_spared() {
        let scratch = Scratch::new();
        let other = stuck_supervisor(&scratch, &["box"]);
        write_record(&scratch, "box", &other, 1);
        scratch
            .belljar(["rm", "-f", "box"])
            .output()
            .assert_refused(&["No such process"]);
        eventually("it is still stopped", scaled_timeout(1), || {
            usage::read(other.pid(), "stat").contains(") T ")
        });
    }
}
