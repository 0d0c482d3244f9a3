//! Exit codes, standard streams and signals.

use std::io::{BufRead, BufReader, Read};

use belljar_tests::Scratch;
use rustix::process::Signal;

/// stdin, stdout, stderr and the exit code pass through byte for byte.
#[test]
fn streams_and_exit_code() {
    let input: Vec<u8> = (0..=255).cycle().take(1 << 20).collect();
    let scratch = Scratch::new();
    let ran = scratch
        .run()
        .arg("-q")
        .sh("cat; printf 'a\\r\\nb' >/dev/stderr; exit 3")
        .output_with(input.clone());
    ran.exited(3);
    assert!(ran.stdout == input, "{} bytes came back", ran.stdout.len());
    assert_eq!(ran.stderr, "a\r\nb");
}

/// All of 50 MB on stdout and 5 MB on stderr arrives.
#[test]
fn large_output_arrives() {
    let script = "yes 123456789 | head -c 50000000 & yes abcd | head -c 5000000 >&2; wait; exit 7";
    let ran = Scratch::new().run().arg("-q").sh(script).output();
    ran.exited(7);
    assert!(
        ran.stdout == b"123456789\n".repeat(5_000_000),
        "{} bytes of output",
        ran.stdout.len()
    );
    assert!(
        ran.stderr == "abcd\n".repeat(1_000_000),
        "{} bytes of errors",
        ran.stderr.len()
    );
}

#[test]
fn closed_stdout_gives_sigpipe() {
    let scratch = Scratch::new();
    let (reader, writer) = std::io::pipe().unwrap();
    let mut yes = scratch.run().args(["--", "yes"]);
    yes.command.stdout(writer);
    let running = yes.start();
    assert_eq!(BufReader::new(reader).lines().next().unwrap().unwrap(), "y");
    // As in a shell, death by a signal gives 128 plus its number. 13 is `SIGPIPE`.
    running.finish().exited(128 + 13);
}

/// The run does not wait for the command's background children, but delivers the output that they
/// pass on.
#[test]
fn background_children() {
    let script = "sleep 1000 & mkfifo /tmp/pipe; (read line; echo $line; read line || echo last) </tmp/pipe & exec 3>/tmp/pipe; echo first >&3";
    assert_eq!(Scratch::new().guest(script), "first\nlast\n");
}

/// A command that cannot run gives the same exit codes as in a shell.
#[test]
fn exit_codes_126_and_127() {
    let scratch = Scratch::new();
    let missing = scratch.run().args(["--", "no-such-program"]).output();
    missing.exited(127);
    missing.assert_stderr(&["no-such-program: command not found"]);
    scratch.write("notes.txt", "");
    scratch
        .run()
        .args(["--", "./notes.txt"])
        .output()
        .exited(126);
}

#[test]
fn signals_reach_the_command() {
    let scratch = Scratch::new();
    for (signal, name) in [
        (Signal::INT, "INT"),
        (Signal::TERM, "TERM"),
        (Signal::HUP, "HUP"),
    ] {
        let mut running = scratch
            .run()
            .sh(&format!(
                "trap 'echo {name}; exit 9' {name}; echo ready; read x"
            ))
            .start();
        running.expect("ready");
        running.signal(signal);
        running.expect(name);
        running.finish().exited(9);
    }
}

/// Output that nobody reads does not delay a signal.
#[test]
fn signal_despite_stalled_output() {
    let scratch = Scratch::new();
    let (mut reader, writer) = std::io::pipe().unwrap();
    let mut command = scratch
        .run()
        .sh("trap 'echo signalled >&2; exit 5' TERM; yes & wait");
    command.command.stdout(writer);
    let mut running = command.start();
    running.until("a full pipe", |_| {
        rustix::io::ioctl_fionread(&reader).unwrap() > 32 << 10
    });
    running.signal(Signal::TERM);
    running.expect_stderr("signalled");
    reader.read_to_end(&mut Vec::new()).unwrap();
    running.finish().exited(5);
}

/// A command that ignores the signal is killed after the grace period.
#[test]
fn killed_after_grace_period() {
    let scratch = Scratch::new();
    let mut running = scratch
        .run()
        .sh("trap '' TERM; echo ready; sleep 1000")
        .start();
    running.expect("ready");
    running.signal(Signal::TERM);
    running.finish().exited(128 + 9);
}

#[test]
fn timeout_gives_124() {
    let ran = Scratch::new()
        .run()
        .args(["--timeout", "2s", "--", "sleep", "1000"])
        .output();
    ran.exited(124);
    ran.assert_stderr(&["time limit"]);
}
