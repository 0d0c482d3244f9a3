//! Runs the examples in `docs/policy.md`.
//!
//! A code block whose fence has `file=` is written to that path in the test's directories, and
//! stays for the rest of its section. In a `console` block each `$` line is run, and must print the
//! lines below it.

use belljar_tests::{Scratch, TestCommand, tools};

use super::{policy, with_system_policy};

const PAGE: &str = include_str!("../../../../docs/policy.md");

/// Runs each `$` line of `block`. Returns the commands and their output, with the scratch paths
/// replaced by the ones that the page uses.
fn transcript(scratch: &Scratch, block: &str) -> String {
    let mut printed = String::new();
    for command in block.lines().filter_map(|line| line.strip_prefix("$ ")) {
        let shell = TestCommand::from(scratch.command("sh")).env("BELLJAR", tools::binary());
        let script = format!("belljar() {{ \"$BELLJAR\" \"$@\"; }}; exec 2>&1; {command}");
        printed += &format!(
            "$ {command}\n{}",
            with_system_policy(scratch, shell)
                .args(["-c", &script])
                .output()
                .text()
        );
    }
    let real_names = [
        (&scratch.workspace, "/home/me/app"),
        (&scratch.home, "/home/me"),
        (&scratch.outside("machine.toml"), "/etc/belljar/policy.toml"),
    ];
    real_names.iter().fold(printed, |text, (ours, shown)| {
        text.replace(ours.to_str().unwrap(), shown)
    })
}

#[test]
fn policy_page_examples() {
    let mut commands = 0;
    for section in PAGE.split("\n## ") {
        let scratch = Scratch::new();
        for fenced in section.split("```").skip(1).step_by(2) {
            let (info, block) = fenced.split_once('\n').unwrap();
            match (info, info.split_once(" file=").map(|(_, name)| name)) {
                (_, Some("/etc/belljar/policy.toml")) => {
                    scratch.write(scratch.outside("machine.toml"), block);
                }
                (_, Some(name)) => {
                    let path = match name.strip_prefix("~/") {
                        Some(rest) => scratch.home.join(rest),
                        None => name.into(),
                    };
                    scratch.write(path, block);
                }
                ("toml", None) => {
                    scratch.write(scratch.outside("example.toml"), block);
                    policy(&scratch, "show --policy ../example.toml")
                        .output()
                        .success();
                }
                ("console", None) => {
                    let printed = transcript(&scratch, block);
                    assert!(
                        printed == block,
                        "the page has:\n{block}\nbelljar prints:\n{printed}"
                    );
                    commands += 1;
                }
                ("sh", None) => {}
                _ => panic!("a block of the unknown kind {info:?}"),
            }
        }
    }
    assert!(commands > 0);
}
