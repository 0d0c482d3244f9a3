//! What surrounds the sandbox itself: completions, man pages, the library's example, and the
//! pages that name tests.

use belljar_tests::{Belljar, Scratch, tools};

#[test]
fn bash_completes_commands_and_options_and_other_shells_get_a_script() {
    let scratch = Scratch::new();
    let script = |shell| scratch.belljar(["completions", shell]).output().success();
    scratch.write("belljar.bash", script("bash"));
    let complete = |words: &str| {
        let script = format!(
            ". ./belljar.bash; COMP_WORDS=(belljar {words}); COMP_CWORD=$((${{#COMP_WORDS[@]}} - 1))
             _belljar belljar ${{COMP_WORDS[-1]}} ${{COMP_WORDS[-2]}}; echo ${{COMPREPLY[*]}}"
        );
        let bash = Belljar::from(scratch.command("bash")).args(["-c", &script]);
        bash.output().success()
    };
    assert_eq!(complete("att"), "attach\n");
    assert_eq!(complete("run --hid"), "--hide\n");
    assert_eq!(complete("policy sug"), "suggest\n");
    for shell in ["zsh", "fish"] {
        assert!(script(shell).contains("attach"));
    }
}

#[test]
fn every_command_has_a_man_page_with_its_options() {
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
        .refused(&["cannot write man pages"]);
}

#[test]
fn the_librarys_example_runs_commands_moves_files_and_hears_of_a_refusal() {
    let scratch = Scratch::new();
    let example = tools::binary().with_file_name("examples/embed");
    let printed = Belljar::from(scratch.command(example)).output().success();
    assert_eq!(
        printed,
        "exit code 0: hello from the guest\napple\npear\nDeny example.com\ncopied out: SECRET PLAN\n"
    );
}

#[test]
fn each_promise_on_the_security_page_names_tests_that_exist() {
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
            let grep = Belljar::from(scratch.command("grep")).dir(&root);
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

#[test]
fn each_answer_on_the_friction_page_names_tests_that_exist() {
    let scratch = Scratch::new();
    let this = Belljar::from(scratch.command(std::env::current_exe().unwrap()));
    let tests = this.arg("--list").output().success();
    let page = include_str!("../../../docs/friction.md");
    for answer in page.split("\n## ").skip(1) {
        let (_, named) = answer.split_once("\nTested by ").expect(answer);
        for test in named.split('`').skip(1).step_by(2) {
            assert!(tests.lines().any(|line| line.starts_with(test)), "{test}");
        }
    }
}
