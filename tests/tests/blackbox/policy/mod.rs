//! Layers, trust, imports and presets, as a user meets them.

mod commands;
mod docs;
mod guests;
mod layers;
mod packages;

use belljar_tests::{Belljar, Scratch};

const USER_FILE: &str = ".config/belljar/policy.toml";
const MACHINE_VARIABLE: &str = "BELLJAR_MACHINE_POLICY";

/// `belljar policy WORDS`, under the machine's file that the test has written, if any.
fn policy(scratch: &Scratch, words: &str) -> Belljar {
    under_machine(
        scratch,
        scratch.belljar(["policy"]).args(words.split_whitespace()),
    )
}

fn under_machine(scratch: &Scratch, command: Belljar) -> Belljar {
    let path = scratch.outside("machine.toml");
    if path.exists() {
        command.env(MACHINE_VARIABLE, path)
    } else {
        command
    }
}

/// What `belljar policy check WORDS` prints, once it has exited with `code`.
#[track_caller]
fn check(scratch: &Scratch, words: &str, code: i32) -> String {
    policy(scratch, &format!("check {words}"))
        .output()
        .exited(code)
}

#[track_caller]
fn assert_has(text: &str, phrases: &[&str]) {
    for phrase in phrases {
        assert!(text.contains(phrase), "no {phrase:?} in:\n{text}");
    }
}
