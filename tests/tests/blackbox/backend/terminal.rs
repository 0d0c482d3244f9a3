//! Commands on a terminal.

use belljar_tests::{Pty, Scratch};

/// The guest gets the terminal's size and keys, and its exit code comes back.
#[test]
fn size_keys_and_exit_code() {
    let scratch = Scratch::new();
    let script = r#"
        test -t 0; test -t 1; test -t 2
        trap 'stty size' WINCH
        trap 'echo got-stop' TSTP
        trap 'echo got-interrupt; exit 4' INT
        stty size
        while :; do if read line; then echo "read $line"; fi; done"#;
    let (terminal, mut running) = Pty::start(scratch.run().sh(script), 132, 40);
    running.expect("40 132\r\n");
    assert!(terminal.is_raw());
    terminal.resize(100, 30);
    running.expect("30 100\r\n");
    terminal.press("~/grüße\r");
    running.expect("read ~/grüße\r\n");
    terminal.press("\x1a");
    running.expect("got-stop");
    terminal.press("\x03");
    assert!(running.finish().exited(4).contains("got-interrupt"));
    assert!(!terminal.is_raw());
}

/// The escape sequence ends a run whose guest hangs.
#[test]
fn escape_sequence_on_hung_guest() {
    let scratch = Scratch::new();
    let (terminal, mut running) = Pty::start(scratch.run().sh("echo ready; sleep 1000"), 80, 24);
    running.expect("ready");
    for process in running.descendants() {
        rustix::process::kill_process(process, rustix::process::Signal::STOP).unwrap();
    }
    terminal.press("\r~.");
    running.finish().exited(128 + 9);
    assert!(!terminal.is_raw());
}
