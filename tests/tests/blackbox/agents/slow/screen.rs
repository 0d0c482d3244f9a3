//! A coding agent's full-screen interface, as seen through tmux.

use std::time::{Duration, Instant};

use belljar_tests::{Scratch, TestCommand, scaled_timeout};

use crate::agents::api::{self, Step};
use crate::agents::real::{CLAUDE, CODEX, CodingAgent, run};

/// A private tmux server that runs one shell. Dropping it kills the server, and removes the sandbox
/// `screen`.
struct Tmux<'a>(&'a Scratch);

impl<'a> Tmux<'a> {
    /// Starts tmux with a window of 100 by 30, but does not start `run`. The shell has the
    /// environment of `run`, its command line in `$RUN`, and the binary in `$BELLJAR`.
    fn start(scratch: &'a Scratch, run: &TestCommand) -> Self {
        let tmux = Self(scratch);
        let run = &run.command;
        let words = [run.get_program()].into_iter().chain(run.get_args());
        let words: Vec<_> = words.map(|word| word.to_str().unwrap()).collect();
        let mut server = tmux.command().env("RUN", words.join(" "));
        for (name, value) in run.get_envs() {
            server = server.env(name.to_str().unwrap(), value.unwrap());
        }
        let server = server.env("BELLJAR", words[0]).env("PS1", "host> ");
        let session = ["new-session", "-d", "-x100", "-y30", "exec sh"];
        server.args(session).output().success();
        tmux
    }

    /// Returns a `tmux` command that talks to this server.
    fn command(&self) -> TestCommand {
        let tmux = TestCommand::from(self.0.command("tmux")).env("LANG", "C.UTF-8");
        let tmux = tmux.env("SHELL", "/bin/sh").args(["-f/dev/null", "-S"]);
        tmux.arg(self.0.outside("tmux"))
    }

    /// Types `keys`. Each is text, or one of tmux's key names such as `Enter`.
    fn press(&self, keys: &[&str]) {
        self.command()
            .arg("send-keys")
            .args(keys)
            .output()
            .success();
    }

    /// Returns the text on the screen.
    fn screen(&self) -> String {
        self.command()
            .args(["capture-pane", "-p"])
            .output()
            .success()
    }

    /// Waits until the screen satisfies `condition`, and prints the screen. Fails the test after a
    /// scaled ten minutes.
    #[track_caller]
    fn until(&self, what: &str, condition: impl Fn(&str) -> bool) {
        let deadline = Instant::now() + scaled_timeout(600);
        let mut screen = self.screen();
        while !condition(&screen) {
            assert!(
                Instant::now() < deadline,
                "gave up waiting for {what}:\n{screen}"
            );
            std::thread::sleep(Duration::from_millis(250));
            screen = self.screen();
        }
        println!("--- {what}\n{}", screen.trim_end());
    }

    /// Waits until the screen shows `text`.
    #[track_caller]
    fn expect(&self, text: &str) {
        self.until(text, |screen| screen.contains(text));
    }

    /// Waits for a horizontal line `columns` wide. Both coding agents draw one across the window.
    #[track_caller]
    fn expect_width(&self, columns: usize) {
        self.expect(&format!("\n{}\n", "─".repeat(columns)));
    }
}

impl Drop for Tmux<'_> {
    fn drop(&mut self) {
        let _ = self.0.belljar(["rm", "-f", "screen"]).output();
        let _ = self.command().arg("kill-server").output();
    }
}

/// Checks that `agent` opens with no dialog, and handles typing, resizing, detaching and Ctrl-C.
/// `ready` is text that it shows once it accepts a prompt.
fn check_interface(agent: &CodingAgent, ready: &str) {
    let model = api::model(&[Step::Shell("echo edited > notes.txt")]);
    let scratch = Scratch::new();
    let run = agent.with_key(run(&scratch, &model));
    let tmux = Tmux::start(&scratch, &run.args(["-d", "--name=screen", agent.name]));
    let attach = "$BELLJAR attach screen; echo left with $?";
    tmux.press(&[&format!("$RUN && {attach}"), "Enter"]);
    tmux.expect(ready);
    tmux.expect_width(100);

    tmux.press(&["Tidy the notes"]);
    tmux.expect("Tidy the notes");
    tmux.press(&["Enter"]);
    tmux.expect(api::FINAL_REPLY);
    assert_eq!(scratch.read("notes.txt"), "edited\n");

    let resize = tmux.command().args(["resize-window", "-x120", "-y36"]);
    resize.output().success();
    tmux.expect_width(120);

    tmux.press(&["Enter", "~."]);
    tmux.expect("left with 0");
    tmux.press(&["clear", "Enter"]);
    tmux.until("an empty screen", |screen| screen.trim() == "host>");
    tmux.press(&[attach, "Enter"]);
    tmux.expect(api::FINAL_REPLY);
    tmux.expect_width(120);

    // The first Ctrl-C only clears the typed text, which shows that the coding agent received it.
    tmux.press(&["second thoughts"]);
    tmux.expect("second thoughts");
    tmux.press(&["C-c"]);
    tmux.until("no draft", |screen| !screen.contains("second thoughts"));
    assert_eq!(scratch.sandboxes()[0]["status"], "running");
    tmux.until("the end", |screen| {
        let has_left = screen.contains("left with 0");
        if !has_left && screen.contains(ready) {
            // Claude Code exits only on two Ctrl-Cs in quick succession.
            tmux.press(&["C-c", "C-c"]);
        }
        has_left
    });
    scratch.belljar(["wait", "screen"]).output().success();
}

#[test]
fn claude_interface() {
    check_interface(&CLAUDE, "bypass permissions on");
}

#[test]
fn codex_interface() {
    check_interface(&CODEX, "Ask Codex to do anything");
}
