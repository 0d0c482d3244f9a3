//! Runs the examples of `docs/policy.md`.
//!
//! A block whose fence gives a `file=` is written there, and stays for the rest of its section.
//! In a `console` block each `$` line is run, and must print the lines below it.

use belljar_tests::{Belljar, Scratch, tools};

use super::{policy, under_machine};

const PAGE: &str = include_str!("../../../../docs/policy.md");

fn transcript(scratch: &Scratch, block: &str) -> String {
    let mut printed = String::new();
    for command in block.lines().filter_map(|line| line.strip_prefix("$ ")) {
        let shell = Belljar::from(scratch.command("sh")).env("BELLJAR", tools::binary());
        let script = format!("belljar() {{ \"$BELLJAR\" \"$@\"; }}; exec 2>&1; {command}");
        printed += &format!(
            "$ {command}\n{}",
            under_machine(scratch, shell)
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
fn the_examples_in_the_reference_work_as_printed() {
    let mut commands = 0;
    for section in PAGE.split("\n## ") {
        let scratch = Scratch::new();
        for fenced in section.split("```").skip(1).step_by(2) {
            let (info, block) = fenced.split_once('\n').unwrap();
            match (info, info.split_once(" file=").map(|(_, name)| name)) {
                (_, Some("/etc/belljar/policy.toml")) => {
                    drop(scratch.write(scratch.outside("machine.toml"), block))
                }
                (_, Some(name)) => drop(
                    scratch.write(
                        name.strip_prefix("~/")
                            .map_or(name.into(), |rest| scratch.home.join(rest)),
                        block,
                    ),
                ),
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
