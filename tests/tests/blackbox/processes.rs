//! Commands that `exec` adds to a sandbox: their children, time limits, users and notifications.

use belljar_tests::{Pty, Scratch, eventually, scaled_timeout};

/// A server that prints on both streams once the file `go` exists.
const SERVER: &str = "until [ -e /tmp/go ]; do sleep 0.1; done; echo out-$0; echo err-$0 >&2";

#[test]
fn background_limits_and_users() {
    let scratch = Scratch::new();
    let run = scratch.run().args(["--name", "box", "--user", "4321:4322"]);
    let mut running = run.sh("id; touch ~/mine; echo $HOME $USER; read x").start();
    running.expect("uid=4321(user4321) gid=4322(group4322) groups=4322(group4322)\n");
    running.expect("/home/user4321 user4321\n");
    let exec = || scratch.belljar(["exec", "box"]);

    // `nobody` has a name already, but no home.
    for (user, expected) in [
        ("777", "user777 /home/user777\n"),
        ("65534", "nobody /home/nobody\n"),
    ] {
        let script = "touch ~/mine; echo $(id -un) $HOME";
        let ran = exec().args(["--user", user]).sh(script).output();
        assert_eq!(ran.success(), expected);
    }

    let in_background = |name| format!("sh -c '{SERVER}' {name} & echo started");
    let piped = exec().sh(&in_background("pipe")).output();
    assert_eq!(piped.success(), "started\n");
    let (_terminal, on_terminal) = Pty::start(exec().sh(&in_background("terminal")), 80, 24);
    assert_eq!(on_terminal.finish().success(), "started\r\n");
    let detached = exec().arg("-d").sh(SERVER).arg("detached").output();
    assert_eq!(detached.success(), "");
    exec().args(["-d", "--", "absent"]).output().exited(127);
    exec().sh("touch /tmp/go").output().success();

    let stoppable = "trap 'echo stopped; exit 0' TERM; sleep 1000 & wait";
    let limited = || exec().args(["--timeout", "2s"]);
    limited().arg("-d").sh(stoppable).output().success();
    let timed_out = limited().sh(stoppable).output();
    assert_eq!(timed_out.exited(124), "stopped\n");
    timed_out.assert_stderr(&["time limit"]);
    let in_time = exec().args(["--timeout", "1h"]).sh("exit 3");
    in_time.output().exited(3);

    eventually("the log has the late output", scaled_timeout(60), || {
        let logs = scratch.belljar(["logs", "box"]).output();
        let stdout = [
            "out-pipe",
            "out-terminal",
            "err-terminal",
            "out-detached",
            "stopped",
        ];
        let stderr = ["err-pipe", "err-detached"];
        stdout.iter().all(|line| logs.success().contains(line))
            && stderr.iter().all(|line| logs.stderr.contains(line))
    });

    // A command on a terminal is in the foreground, and its notification arrives as plain text.
    let script =
        r"trap 'exit 4' INT; printf '\033]777;notify;Agent;<b>done\a'; : </dev/tty; read x";
    let (terminal, mut notifier) = Pty::start(exec().sh(script), 80, 24);
    notifier.expect("\x1b]777;notify;[sandbox] Agent;‹b>done\x07");
    terminal.press("\x03");
    notifier.finish().exited(4);
    let (_terminal, missing) = Pty::start(exec().args(["--", "absent"]), 80, 24);
    missing.finish().exited(127);

    running.write("\n");
    running.finish().success();
}

mod slow {
    use super::*;

    #[test]
    fn timeout_kills_what_ignores_it() {
        let scratch = Scratch::new();
        let run = scratch.run().args(["-d", "--name", "box"]);
        run.sh("sleep 1000").output().success();
        let exec = || scratch.belljar(["exec", "box"]);
        let stubborn = exec().args(["--timeout", "5s"]);
        let stubborn = stubborn.sh("trap '' TERM; echo $$; exec sleep 1000");
        let pid = stubborn.output().exited(124);
        let check = exec().sh(&format!("test ! -e /proc/{pid}")).output();
        scratch.belljar(["rm", "-f", "box"]).output().success();
        check.success();
    }
}
