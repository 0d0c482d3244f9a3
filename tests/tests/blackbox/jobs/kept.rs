//! A job's copy is kept, and named, whenever its result may lack some of its work.

use std::path::Path;

use belljar_tests::{Finished, Scratch, TestCommand, tools, usage};
use rustix::process::{Signal, kill_process};

use super::{command, job, out, repository, result};

/// Asserts that exactly one copy is kept, that `ran` has named it, and that it has the file `work`.
#[track_caller]
fn assert_kept(scratch: &Scratch, ran: &Finished) -> String {
    let copy = scratch.host("ls -d $XDG_STATE_HOME/belljar-work/jobs/*/work");
    let copy = copy.trim();
    assert!(Path::new(copy).join("work").exists());
    ran.assert_stderr(&[copy, "belljar prune --jobs"]);
    copy.into()
}

#[test]
fn full_result_directory() {
    let scratch = Scratch::new();
    repository(&scratch);
    let work = command("head -c 1000000 /dev/urandom >work");
    scratch.write("../job.toml", format!("repository = 'project'\n{work}"));
    // Once the job has done its work, the rest of the room is taken. Not even `result.json` fits.
    let script = r#"mkdir ../out; mount -t tmpfs -o size=256k out ../out
        (until [ -e $XDG_STATE_HOME/belljar-work/jobs/*/work/work ]; do sleep 0.1; done; cat /dev/zero >../out/filler) 2>/dev/null &
        exec "$0" job -q --vmm "$1" ../job.toml --out ../out"#;
    let ran = TestCommand::from(scratch.command("unshare"))
        .args(["--map-root-user", "--mount", "sh", "-ec", script])
        .arg(tools::binary())
        .arg(tools::vmm())
        .output();
    ran.assert_refused(&["No space left on device"]);
    assert_kept(&scratch, &ran);
}

#[test]
fn dead_guest() {
    let scratch = Scratch::new();
    repository(&scratch);
    let work = command("touch work; echo working; sleep 9999");
    let mut running = job(&scratch, &format!("repository = 'project'\n{work}")).start();
    let log = out(&scratch, "stdout.log");
    running.until("the command runs", |_| {
        log.metadata().is_ok_and(|log| log.len() > 0)
    });
    let mut processes = running.descendants().into_iter();
    let machine = processes.find(|it| usage::read(*it, "comm").starts_with("belljar-machine"));
    kill_process(machine.unwrap(), Signal::KILL).unwrap();
    let ran = running.finish();
    ran.exited(125);
    assert_eq!(result(&scratch)["copy"], assert_kept(&scratch, &ran));
}

/// The command succeeds, but git cannot store a file's name, a bundle no LFS content, and
/// `ignored.tar` no file of that size.
#[test]
fn work_that_git_cannot_hold() {
    let scratch = Scratch::new();
    repository(&scratch);
    let work = command(
        "mkdir -p .git/lfs/objects .GIT build; touch work .GIT/file; truncate -s 513M build/large
         printf 'oid sha256:%064d\\n' 0 >large; git add large; git commit -qm Large",
    );
    let ran = job(&scratch, &format!("repository = 'project'\n{work}")).output();
    ran.success();
    let result = result(&scratch);
    assert_eq!(result["copy"], assert_kept(&scratch, &ran));
    let notes = result["notes"].to_string();
    for cause in ["every file", "Git LFS", "no room for 1 of"] {
        assert!(notes.contains(cause), "{notes}");
    }
}
