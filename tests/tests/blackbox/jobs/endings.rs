//! Jobs that fail, run out of time, or are killed.

use std::fs;

use belljar_tests::{Scratch, eventually, patience, tools};
use rustix::process::Signal;

use super::{assert_nothing_is_left, command, job, out, repository, result};

const WORK_AND_HANG: &str = "echo two >>kept.txt; echo working; exec sleep 9999";

fn hanging(scratch: &Scratch, more: &str) -> belljar_tests::Belljar {
    repository(scratch);
    let work = command(WORK_AND_HANG);
    job(
        scratch,
        &format!("repository = 'project'\ncollect = ['kept.txt']\n{work}{more}"),
    )
}

#[track_caller]
fn assert_has_the_work_so_far(scratch: &Scratch, status: &str) {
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

#[test]
fn a_failure_is_retried_afresh_and_never_looks_like_one_of_the_machinery() {
    let scratch = Scratch::new();
    repository(&scratch);
    let work = command("ls mark ~/mark 2>/dev/null || echo fresh; touch mark ~/mark; exit 125");
    let ran = job(
        &scratch,
        &format!("repository = 'project'\nretries = 1\n{work}"),
    )
    .output();
    ran.exited(1);
    ran.said(&["attempt 1 failed with exit code 125"]);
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
fn a_job_that_runs_out_of_time_leaves_its_work() {
    let scratch = Scratch::new();
    let limit = format!("resources.timeout = '{}s'", patience(10).as_secs());
    hanging(&scratch, &limit).output().exited(124);
    assert_has_the_work_so_far(&scratch, "timed_out");
}

#[test]
fn a_job_that_is_asked_to_end_leaves_its_work_and_is_not_retried() {
    let scratch = Scratch::new();
    let mut running = hanging(&scratch, "retries = 3").start();
    let has_output = || fs::metadata(out(&scratch, "stdout.log")).is_ok_and(|log| log.len() > 0);
    running.until("the command runs", |_| has_output());
    running.signal(Signal::TERM);
    running.finish().exited(143);
    assert_has_the_work_so_far(&scratch, "interrupted");
    assert_nothing_is_left(&scratch);
}

#[test]
fn killing_belljar_leaves_the_last_checkpoint_and_the_next_job_clears_up() {
    let scratch = Scratch::new();
    let mut running = hanging(&scratch, "checkpoint = '3s'").start();
    let is_recorded = || {
        let collected = fs::read_to_string(out(&scratch, "collected/kept.txt"));
        result(&scratch)["changes"]["file_count"] == 1 && collected.is_ok_and(|c| c.contains("two"))
    };
    running.until("a checkpoint", |_| is_recorded());
    let descendants = running.descendants();
    running.signal(Signal::KILL);
    running.finish().exited(-9);
    assert_has_the_work_so_far(&scratch, "unfinished");
    eventually("no process is left", patience(30), || {
        !descendants.iter().copied().any(tools::is_alive)
    });

    fs::remove_dir_all(out(&scratch, "")).unwrap();
    let text = "repository = 'project'\nrevision = 'nowhere'\ncommand = ['true']";
    job(&scratch, text).output().exited(125);
    assert_nothing_is_left(&scratch);
}
