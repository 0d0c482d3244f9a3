//! Named sandboxes: detaching, attaching, stopping, restarting and removing them.

use std::fs;

use belljar_tests::{Pty, Scratch, TestCommand, tools};
use rustix::process::Signal;

/// A running sandbox accepts `exec` and `stop`, even after its binary has been replaced.
#[test]
fn exec_and_stop_after_upgrade() {
    let scratch = Scratch::new();
    let binary = scratch.outside("belljar");
    scratch.host(&format!("cp '{}' ../belljar", tools::binary().display()));
    let script =
        "trap 'echo stopping; exit 6' TERM; echo inside >/tmp/mark; echo ready; sleep 1000 & wait";
    let mut running = TestCommand::from(scratch.command(&binary))
        .args(["run", "--name", "box"])
        .sh(script)
        .start();
    running.expect("ready");
    fs::rename(
        scratch.write(scratch.outside("newer"), "not a program"),
        &binary,
    )
    .unwrap();

    let exec = || scratch.belljar(["exec", "box"]);
    let ran = exec()
        .args(["-e", "A=b", "-u", "root"])
        .sh("cat /tmp/mark -; echo $A $(id -u) >&2; exit 3")
        .output_with("in\n".into());
    assert_eq!(
        (ran.exited(3).as_str(), ran.stderr.as_str()),
        ("inside\nin\n", "b 0\n")
    );
    exec().args(["--", "no-such-program"]).output().exited(127);

    scratch
        .run()
        .args(["--name", "box"])
        .sh("true")
        .output()
        .assert_refused(&["exists already", "belljar rm box"]);
    scratch
        .belljar(["rm", "box"])
        .output()
        .assert_refused(&["is running", "belljar stop box"]);
    scratch.belljar(["stop", "box"]).output().success();
    assert_eq!(scratch.sandboxes()[0]["exit_code"], 6);
    assert_eq!(running.finish().exited(6), "ready\nstopping\n");
    exec()
        .sh("true")
        .output()
        .assert_refused(&["box is not running"]);

    scratch
        .belljar(["rm", "bax"])
        .output()
        .assert_refused(&["no sandbox named bax", "Did you mean box?"]);
    assert!(scratch.sandbox_dir("box").join("disk.ext4").exists());
    scratch.belljar(["rm", "box"]).output().success();
    assert!(scratch.sandboxes().is_empty());
}

#[test]
fn rm_force_ends_running_sandbox() {
    let scratch = Scratch::new();
    let mut running = scratch
        .run()
        .args(["--name", "box"])
        .sh("echo 'ready\x1b[2J'; sleep 1000")
        .start();
    running.expect("ready");
    let listing = scratch.belljar(["ls"]).output().success();
    assert!(
        listing.contains("box   running") && !listing.contains('\x1b'),
        "{listing}"
    );
    scratch.belljar(["rm", "-f", "box"]).output().success();
    running.finish().exited(128 + 9);
    assert!(!scratch.sandbox_dir("box").exists());
}

#[test]
fn newer_format_refused() {
    let scratch = Scratch::new();
    scratch.write(
        scratch.sandbox_dir("future").join("sandbox.json"),
        r#"{"format": 99}"#,
    );
    scratch
        .belljar(["stop", "future"])
        .output()
        .assert_refused(&["format 99", "Upgrade belljar"]);
}

/// Removes a detached sandbox when its test ends, whether that passed or not.
pub struct Detached<'a>(&'a Scratch, String);

impl<'a> Detached<'a> {
    /// Runs a `belljar run -d` command, which prints the new sandbox's name.
    pub fn start(scratch: &'a Scratch, run: TestCommand) -> Self {
        Self(scratch, run.output().success().trim().into())
    }

    /// Returns `belljar COMMAND NAME` for this sandbox.
    pub fn belljar(&self, command: &str) -> TestCommand {
        self.0.belljar([command, &self.1])
    }
}

impl Drop for Detached<'_> {
    fn drop(&mut self) {
        let _ = self.belljar("rm").arg("-f").output();
    }
}

/// A detached sandbox logs its output, and restarts on its disk even after the cache is deleted.
#[test]
fn detached_logs_and_restart() {
    let scratch = Scratch::new();
    let cache = scratch.outside("cache");
    let shared = tools::cache_home().join("belljar");
    scratch.host(&format!(
        "mkdir -p ../cache/belljar; cd ../cache/belljar; for part in images kernels names; do
            cp -al '{0}'/$part . || {{ rm -rf $part; cp -a '{0}'/$part .; }}; done",
        shared.display()
    ));
    let script = "echo run >>~/runs; wc -l <~/runs; echo $GREETING >&2; exit 3";
    let run = scratch
        .run()
        .args(["-d", "-e", "GREETING=hello"])
        .env("XDG_CACHE_HOME", &cache);
    let sandbox = Detached::start(&scratch, run.sh(script));
    let followed = sandbox.belljar("logs").arg("-f").output();
    assert_eq!(
        (followed.success().as_str(), followed.stderr.as_str()),
        ("1\n", "hello\n")
    );
    sandbox.belljar("wait").output().exited(3);

    scratch.belljar(["prune"]).output().success();
    fs::remove_dir_all(&cache).unwrap();
    sandbox
        .belljar("start")
        .dir("/")
        .env("XDG_CACHE_HOME", &cache)
        .output()
        .success();
    sandbox.belljar("wait").output().exited(3);
    assert_eq!(sandbox.belljar("logs").output().success(), "1\n2\n");
    assert!(
        sandbox
            .belljar("inspect")
            .output()
            .success()
            .contains("exit_code  3")
    );
}

/// A detached start that fails says why, and `prune` removes finished runs.
#[test]
fn detached_failure_and_prune() {
    let scratch = Scratch::new();
    scratch
        .run()
        .args(["-d", "--user", "nobody-here"])
        .sh("true")
        .output()
        .assert_refused(&["no user `nobody-here`"]);
    scratch
        .run()
        .args(["-d", "--", "no-such-program"])
        .output()
        .exited(127);
    assert!(scratch.sandboxes().is_empty());
    scratch.guest("true");
    let name = scratch.sandboxes()[0]["name"].as_str().unwrap().to_owned();
    scratch
        .belljar(["start", &name])
        .output()
        .assert_refused(&["was not kept"]);
    scratch
        .belljar(["logs", &name])
        .output()
        .assert_refused(&["was not detached", "start it with -d"]);
    scratch.belljar(["prune"]).output().success();
    assert!(scratch.sandboxes().is_empty());
}

/// Attaching restores the screen, and detaching leaves the command running.
#[test]
fn attach_and_detach() {
    let scratch = Scratch::new();
    let script = r"printf '\033[?1049h\033[5;10H\033[31mdrawn\033]52;c;eA==\007'; touch drawn; read a; stty size; read b; exit $b";
    let (_terminal, starting) = Pty::start(
        scratch.run().args(["-d", "--name", "box"]).sh(script),
        80,
        24,
    );
    let sandbox = Detached(&scratch, "box".into());
    starting.finish().success();
    let mut logs = sandbox.belljar("logs").arg("-f").start();
    logs.expect("drawn\x1b]52");

    let (terminal, mut attached) = Pty::start(sandbox.belljar("attach"), 100, 30);
    attached.expect("\x1b[5;10H\x1b[31mdrawn");
    terminal.press("first\r");
    attached.expect("30 100");
    terminal.press("~.");
    assert!(attached.finish().success().contains("box is still running"));
    assert!(!terminal.is_raw());

    let (_terminal, shown) = Pty::start(sandbox.belljar("logs"), 80, 24);
    let shown = shown.finish().success();
    assert!(
        shown.contains("\x1b[31mdrawn") && !shown.contains("]52"),
        "{shown:?}"
    );

    let (terminal, mut attached) = Pty::start(sandbox.belljar("attach"), 100, 30);
    attached.expect("first");
    terminal.press("7\r");
    attached.finish().exited(7);
}

/// `cp` copies trees in both directions, and follows no link that the guest made.
#[test]
fn cp_follows_no_guest_link() {
    let scratch = Scratch::new();
    scratch.write("../source/sub/file", "from the host\n");
    let canary = scratch.write("../canary", "untouched");
    let sandbox = Detached::start(
        &scratch,
        scratch
            .run()
            .args(["-d", "--name", "box", "--", "sleep", "1000"]),
    );
    let cp = |source: &str, target: &str| scratch.belljar(["cp", source, target]).output();

    cp("../source", "box:/tmp").success();
    let script = format!(
        "cd /tmp/source; echo and the guest >>sub/file; ln -s {} link; cp -P link $OLDPWD/planted",
        canary.display()
    );
    sandbox.belljar("exec").sh(&script).output().success();
    cp("box:/tmp/source", "../copy").success();
    assert_eq!(
        scratch.read("../copy/sub/file"),
        "from the host\nand the guest\n"
    );
    assert_eq!(fs::read_link(scratch.outside("copy/link")).unwrap(), canary);

    cp("box:/tmp/source/sub/file", "planted").success();
    assert_eq!(scratch.read(&canary), "untouched");
    std::os::unix::fs::symlink("../home", scratch.workspace.join("out")).unwrap();
    for target in ["out/", "out/file"] {
        cp("box:/tmp/source/sub/file", target).assert_refused(&["symbolic link"]);
    }
    cp("box:/absent", "../none").assert_refused(&["/absent", "No such file"]);
    cp("../canary", "box:/absent/file").assert_refused(&["/absent/file", "No such file"]);
    assert_eq!(
        scratch.host("ls -A .."),
        "canary\ncopy\nhome\nproject\nsource\nstate\n"
    );
}

/// Under `nohup`, a hangup does not reach the command.
#[test]
fn nohup_ignores_hangup() {
    let scratch = Scratch::new();
    let nohup = TestCommand::from(scratch.command("nohup"))
        .arg(tools::binary())
        .arg("run");
    let mut running = nohup
        .sh("trap 'exit 1' HUP; trap 'exit 2' TERM; echo ready; sleep 1000 & wait")
        .start();
    running.expect("ready");
    let status = fs::read_to_string(format!("/proc/{}/status", running.child.id())).unwrap();
    let ignored = status
        .lines()
        .find_map(|line| line.strip_prefix("SigIgn:\t"))
        .unwrap();
    assert_eq!(u64::from_str_radix(ignored, 16).unwrap() & 1, 1);
    running.signal(Signal::HUP);
    running.signal(Signal::TERM);
    running.finish().exited(2);
}

/// The time limit holds even if the guest ignores `SIGTERM` and has filled the stderr pipe.
#[test]
fn timeout_despite_blocked_stderr() {
    let scratch = Scratch::new();
    let (_unread, writer) = std::io::pipe().unwrap();
    let mut run = scratch
        .run()
        .args(["--timeout", "3s"])
        .sh("trap '' TERM; yes >&2");
    run.command.stderr(writer);
    run.output().exited(124);
}
