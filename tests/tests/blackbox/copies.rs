//! `belljar cp` with standard streams, with a stopped sandbox, and when it is interrupted.

use belljar_tests::{Scratch, TestCommand, tools};
use rustix::process::Signal;

use crate::sandboxes::Detached;

#[test]
fn streams_and_interruptions() {
    let scratch = Scratch::new();
    let run = scratch
        .run()
        .args(["-d", "--name", "box", "--", "sleep", "1000"]);
    let sandbox = Detached::start(&scratch, run);
    let cp = |source: &str, target: &str| scratch.belljar(["cp", source, target]);
    let guest = |script| sandbox.belljar("exec").sh(script).output().success();

    let bytes = Vec::from_iter((0..=255).cycle().take(300_000));
    guest("cd /tmp; touch f; chmod 750 f; ln -s f link; truncate -s 20G huge");
    cp("-", "box:/tmp/f").output_with(bytes.clone()).success();
    let read = cp("box:/tmp/link", "-").output();
    assert!(read.stdout == bytes, "{}", read.stderr);
    assert_eq!(guest("stat -c '%a %U' /tmp/f"), "750 user\n");
    cp("box:/tmp", "-")
        .output()
        .assert_refused(&["/tmp", "Is a directory"]);
    cp("-", "box:/tmp")
        .output()
        .assert_refused(&["is a directory"]);
    let piped = TestCommand::from(scratch.command("sh"))
        .args(["-c", r#""$0" cp box:/tmp/huge - | head -c 1"#])
        .arg(tools::binary())
        .output();
    assert_eq!(
        (piped.success().as_str(), piped.stderr.as_str()),
        ("\0", "")
    );

    let listing = || scratch.host("ls -A");
    let interrupt = |source: &str, target: &str, signal| {
        let mut copying = cp(source, target).start();
        copying.until("the copy has begun", |_| !listing().is_empty());
        copying.signal(signal);
        // Closing its input first would complete a copy from there.
        let _input = copying.child.stdin.take();
        copying.finish().code
    };
    assert_eq!(interrupt("box:/tmp/huge", ".", Signal::INT), 130);
    assert_eq!(listing(), "");
    assert_eq!(interrupt("box:/tmp/huge", ".", Signal::KILL), -9);
    assert_ne!(listing(), "");
    scratch.belljar(["prune"]).output().success();
    assert_eq!(listing(), "");

    let mut copying = cp("-", "box:cut").start();
    copying.until("the copy has begun", |_| !listing().is_empty());
    sandbox.belljar("stop").output().success();
    copying.finish().exited(125);
    assert_eq!(listing(), "");
}

/// A copy boots a stopped sandbox without its command or its secrets, and keeps its exit code.
/// It begins no new run: the summary and `undo` still cover the last one.
#[test]
fn stopped_sandbox() {
    let scratch = Scratch::new();
    let run = scratch.run().env("TOKEN", "made-up-token");
    let flags = [
        "--name=box",
        "--secret=TOKEN@api.test",
        "--add-host=api.test:127.0.0.1",
    ];
    run.args(flags)
        .sh("echo ran >>runs; exit 3")
        .output()
        .exited(3);
    let inspect = || {
        scratch
            .belljar(["inspect", "box", "--json"])
            .output()
            .success()
    };
    let before = inspect();

    let cp = |source: &str, target: &str| scratch.belljar(["cp", source, target]).output();
    cp("runs", "box:/opt/copy").success();
    assert_eq!(inspect(), before);
    assert_eq!(scratch.read("runs"), "ran\n");
    cp("runs", "box:second").success();
    scratch.belljar(["undo", "box"]).output().success();
    assert_eq!(scratch.host("ls -A"), "");
    scratch.host("mv ../project ../moved; mkdir ../elsewhere");
    let read = scratch.belljar(["cp", "box:/opt/copy", "-"]);
    assert_eq!(
        read.dir(scratch.outside("elsewhere")).output().success(),
        "ran\n"
    );
}
