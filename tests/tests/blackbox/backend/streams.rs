//! Exit codes, standard streams and signals.

use std::io::{BufRead, BufReader, Read};

use belljar_tests::Scratch;
use rustix::process::Signal;

#[test]
fn input_output_errors_and_the_exit_code_pass_byte_for_byte() {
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

#[test]
fn fifty_megabytes_of_output_and_five_of_errors_all_arrive() {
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
fn a_reader_that_goes_away_breaks_the_commands_pipe() {
    let scratch = Scratch::new();
    let (reader, writer) = std::io::pipe().unwrap();
    let mut yes = scratch.run().args(["--", "yes"]);
    yes.command.stdout(writer);
    let running = yes.start();
    assert_eq!(BufReader::new(reader).lines().next().unwrap().unwrap(), "y");
    running.finish().exited(128 + 13);
}

#[test]
fn a_command_ends_without_the_children_that_it_left_but_with_what_they_pass_on() {
    let script = "sleep 1000 & mkfifo /tmp/pipe; (read line; echo $line; read line || echo last) </tmp/pipe & exec 3>/tmp/pipe; echo first >&3";
    assert_eq!(Scratch::new().guest(script), "first\nlast\n");
}

#[test]
fn a_command_that_cannot_run_gives_the_codes_of_a_shell() {
    let scratch = Scratch::new();
    let missing = scratch.run().args(["--", "no-such-program"]).output();
    missing.exited(127);
    missing.said(&["no-such-program: command not found"]);
    scratch.write("notes.txt", "");
    scratch
        .run()
        .args(["--", "./notes.txt"])
        .output()
        .exited(126);
}

#[test]
fn interrupt_terminate_and_hangup_reach_the_command() {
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

#[test]
fn stalled_output_does_not_delay_a_signal() {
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
    running.expect_error("signalled");
    reader.read_to_end(&mut Vec::new()).unwrap();
    running.finish().exited(5);
}

#[test]
fn a_command_that_ignores_the_signal_is_killed_after_its_grace() {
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
fn the_time_limit_gives_124() {
    let ran = Scratch::new()
        .run()
        .args(["--timeout", "2s", "--", "sleep", "1000"])
        .output();
    ran.exited(124);
    ran.said(&["time limit"]);
}
