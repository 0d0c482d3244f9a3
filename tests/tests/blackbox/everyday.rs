//! Shell completions, man pages, and the documentation pages that name tests.

use belljar_tests::{Scratch, TestCommand, tools};

/// Bash completes commands and options, and the other shells get a script.
#[test]
fn shell_completions() {
    let scratch = Scratch::new();
    let script = |shell| scratch.belljar(["completions", shell]).output().success();
    scratch.write("belljar.bash", script("bash"));
    let complete = |words: &str| {
        let script = format!(
            ". ./belljar.bash; COMP_WORDS=(belljar {words}); COMP_CWORD=$((${{#COMP_WORDS[@]}} - 1))
             _belljar belljar ${{COMP_WORDS[-1]}} ${{COMP_WORDS[-2]}}; echo ${{COMPREPLY[*]}}"
        );
        let bash = TestCommand::from(scratch.command("bash")).args(["-c", &script]);
        bash.output().success()
    };
    assert_eq!(complete("att"), "attach\n");
    assert_eq!(complete("run --hid"), "--hide\n");
    assert_eq!(complete("policy sug"), "suggest\n");
    for shell in ["zsh", "fish"] {
        assert!(script(shell).contains("attach"));
    }
}

/// Every command has a man page with its options.
#[test]
fn man_pages() {
    let scratch = Scratch::new();
    scratch.belljar(["man", "man/man1"]).output().success();
    assert!(
        scratch
            .read("man/man1/belljar.1")
            .contains("belljar\\-run(1)")
    );
    assert!(
        scratch
            .read("man/man1/belljar-policy-check.1")
            .contains("\\-\\-path")
    );
    scratch
        .belljar(["man", "man/man1/belljar.1"])
        .output()
        .assert_refused(&["cannot write man pages"]);
}

/// Each promise in `docs/security.md` names tests, and they exist.
#[test]
fn security_page_names_real_tests() {
    let scratch = Scratch::new();
    let root = tools::source("");
    let page = include_str!("../../../docs/security.md");
    let (_, promises) = page.split_once("\n## What is promised\n").unwrap();
    let rows = promises.split("\n## ").next().unwrap().lines();
    for row in rows.filter(|row| row.starts_with("| ") && !row.starts_with("| promise")) {
        let named: Vec<_> = row
            .rsplit('|')
            .nth(1)
            .unwrap()
            .split('`')
            .skip(1)
            .step_by(2)
            .collect();
        assert!(!named.is_empty(), "{row}");
        for test in named {
            let grep = TestCommand::from(scratch.command("grep")).dir(&root);
            let found = grep.args([
                "-rqF",
                "--include=*.rs",
                "--exclude-dir=target",
                &format!("fn {test}("),
            ]);
            assert_eq!(found.output().code, 0, "{test}");
        }
    }
}

/// Each answer in `docs/friction.md` names tests, and they exist.
#[test]
fn friction_page_names_real_tests() {
    let scratch = Scratch::new();
    let this = TestCommand::from(scratch.command(std::env::current_exe().unwrap()));
    let tests = this.arg("--list").output().success();
    let page = include_str!("../../../docs/friction.md");
    for answer in page.split("\n## ").skip(1) {
        let (_, named) = answer.split_once("\nTested by ").expect(answer);
        for test in named.split('`').skip(1).step_by(2) {
            assert!(tests.lines().any(|line| line.starts_with(test)), "{test}");
        }
    }
}
