//! Jobs that fail, run out of time, or are killed.

use std::fs;
use std::path::PathBuf;

use belljar_tests::{Scratch, eventually, scaled_timeout, tools};
use rustix::process::Signal;

use super::{assert_nothing_is_left, command, job, out, repository, result};

const WORK_AND_HANG: &str = "echo two >>kept.txt; echo working; exec sleep 9999";

/// Makes the workspace a repository, and returns the command for a job that edits `kept.txt` and
/// then hangs. `more` is appended to its job file.
fn hanging_job(scratch: &Scratch, more: &str) -> belljar_tests::TestCommand {
    repository(scratch);
    let work = command(WORK_AND_HANG);
    job(
        scratch,
        &format!("repository = 'project'\ncollect = ['kept.txt']\n{work}{more}"),
    )
}

/// Asserts that the result has `status`, and all the work that [`hanging_job`] did before it hung.
#[track_caller]
fn assert_partial_results(scratch: &Scratch, status: &str) {
    assert_eq!(result(scratch)["status"], status);
    assert_eq!(scratch.read(out(scratch, "stdout.log")), "working\n");
    assert_eq!(
        scratch.read(out(scratch, "collected/kept.txt")),
        "one\ntwo\n"
    );
    for name in ["changes.patch", "report.html"] {
        assert!(scratch.read(out(scratch, name)).contains("+two"), "{name}");
    }
}

/// A failed command is retried in a fresh sandbox. Its exit code 125 is not mistaken for a failure
/// of belljar.
#[test]
fn failed_command_is_retried() {
    let scratch = Scratch::new();
    repository(&scratch);
    let work = command("ls mark ~/mark 2>/dev/null || echo fresh; touch mark ~/mark; exit 125");
    let ran = job(
        &scratch,
        &format!("repository = 'project'\nretries = 1\n{work}"),
    )
    .output();
    ran.exited(1);
    ran.assert_stderr(&["attempt 1 failed with exit code 125"]);
    let result = result(&scratch);
    assert_eq!(
        (&result["attempt"], &result["exit_code"]),
        (&2.into(), &125.into())
    );
    for log in ["attempts/1/stdout.log", "stdout.log"] {
        assert_eq!(scratch.read(out(&scratch, log)), "fresh\n");
    }
}

#[test]
fn timeout_keeps_results() {
    let scratch = Scratch::new();
    let limit = format!("resources.timeout = '{}s'", scaled_timeout(10).as_secs());
    hanging_job(&scratch, &limit).output().exited(124);
    assert_partial_results(&scratch, "timed_out");
}

/// A job that gets `SIGTERM` saves its work, and is not retried.
#[test]
fn sigterm_keeps_results() {
    let scratch = Scratch::new();
    let mut running = hanging_job(&scratch, "retries = 3").start();
    let has_output = || fs::metadata(out(&scratch, "stdout.log")).is_ok_and(|log| log.len() > 0);
    running.until("the command runs", |_| has_output());
    running.signal(Signal::TERM);
    running.finish().exited(143);
    assert_partial_results(&scratch, "interrupted");
    assert_nothing_is_left(&scratch);
}

/// Killing belljar leaves the last checkpoint and the copy. Later commands remove the temporary
/// files, and the copy only on request.
#[test]
fn sigkill_keeps_last_checkpoint() {
    let scratch = Scratch::new();
    let mut running = hanging_job(&scratch, "checkpoint = '3s'").start();
    let is_recorded = || {
        let collected = fs::read_to_string(out(&scratch, "collected/kept.txt"));
        result(&scratch)["changes"]["file_count"] == 1 && collected.is_ok_and(|c| c.contains("two"))
    };
    running.until("a checkpoint", |_| is_recorded());
    let descendants = running.descendants();
    running.signal(Signal::KILL);
    running.finish().exited(-9);
    assert_partial_results(&scratch, "unfinished");
    eventually("no process is left", scaled_timeout(30), || {
        !descendants.iter().copied().any(tools::is_alive)
    });

    let copy = PathBuf::from(result(&scratch)["copy"].as_str().unwrap());
    let hidden = "find ../out -name '.*'";
    assert_ne!(scratch.host(hidden), "");
    let pruned = scratch.belljar(["prune", "-f"]).output();
    pruned.success();
    pruned.assert_stderr(&[copy.to_str().unwrap(), "nightly", "belljar prune --jobs"]);
    assert_eq!(scratch.host(hidden), "");

    fs::remove_dir_all(out(&scratch, "")).unwrap();
    let text = "repository = 'project'\nrevision = 'nowhere'\ncommand = ['true']";
    job(&scratch, text).output().exited(125);
    assert_eq!(scratch.read(copy.join("kept.txt")), "one\ntwo\n");
    scratch.belljar(["prune", "--jobs"]).output().success();
    assert_nothing_is_left(&scratch);
}
