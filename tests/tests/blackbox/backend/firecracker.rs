//! A Firecracker that is missing or will not do. Small programs stand in for it, and no guest boots.

use std::path::PathBuf;

use belljar_tests::{Belljar, Scratch};
use serde_json::Value;

/// A program called `firecracker`, whose `main` has this C in it.
fn stand_in(scratch: &Scratch, body: &str) -> PathBuf {
    let source = format!("#include <stdio.h>\n#include <stdlib.h>\nint main(void) {{ {body} }}");
    scratch.write(scratch.outside("bin/main.c"), source);
    scratch.host("cd ../bin && cc -o firecracker main.c");
    scratch.outside("bin/firecracker")
}

fn run(scratch: &Scratch) -> Belljar {
    scratch.belljar(["run", "--vmm", "firecracker", "--", "true"])
}

fn doctor(command: Belljar, code: i32) -> Value {
    let diagnosis: Value = serde_json::from_str(&command.output().exited(code)).unwrap();
    let mut checks = diagnosis["checks"].as_array().unwrap().iter();
    let check = checks.find(|check| check["name"] == "firecracker");
    check.unwrap().clone()
}

#[test]
fn a_missing_one_is_refused_and_one_in_the_workspace_is_not_found_by_accident() {
    let scratch = Scratch::new();
    stand_in(&scratch, r#"puts("Firecracker v1.16.1");"#);
    scratch.host("cp ../bin/firecracker .");
    let ran = run(&scratch).env("PATH", ".:").output();
    ran.refused(&["firecracker is not on the PATH", "BELLJAR_FIRECRACKER"]);
    for path in ["./firecracker", "/nowhere/firecracker", "/"] {
        let ran = run(&scratch).env("BELLJAR_FIRECRACKER", path).output();
        ran.refused(&[path, "not the absolute path of a program"]);
    }
    assert!(scratch.sandboxes().is_empty());
}

#[test]
fn an_old_or_crashing_one_is_refused_in_its_own_words() {
    let scratch = Scratch::new();
    for (body, words) in [
        (
            r#"puts("Firecracker v1.7.0");"#,
            ["1.7.0, is too old", "1.16 or later"],
        ),
        (
            r#"fputs("out of luck", stderr); abort();"#,
            ["SIGABRT", "out of luck"],
        ),
        (
            r#"puts("something else");"#,
            ["--version", "something else"],
        ),
    ] {
        let program = stand_in(&scratch, body);
        let on_path = run(&scratch).env("PATH", program.with_file_name(""));
        on_path.output().refused(&words);
    }
    assert!(scratch.sandboxes().is_empty());
    assert_eq!(scratch.host("find .. -type s"), "");
}

#[test]
fn even_its_version_is_asked_for_in_the_jail() {
    let scratch = Scratch::new();
    let canary = scratch.write("canary", "made up");
    let body = format!(r#"puts(fopen({canary:?}, "r") ? "opened it" : "kept out");"#);
    let program = stand_in(&scratch, &body);
    let jailed = run(&scratch).env("BELLJAR_FIRECRACKER", &program);
    jailed.output().refused(&["kept out"]);
    let free = scratch.belljar(["run", "--no-jail", "--vmm", "firecracker", "--", "true"]);
    let ran = free.env("BELLJAR_FIRECRACKER", &program).output();
    ran.refused(&["opened it"]);
}

#[test]
fn doctor_checks_the_version_and_fails_only_if_that_back_end_is_wanted() {
    let scratch = Scratch::new();
    let program = stand_in(&scratch, r#"puts("Firecracker v1.7.0");"#);
    for (vmm, code) in [("auto", 0), ("firecracker", 125)] {
        let command = scratch.belljar(["doctor", "--json", "--vmm", vmm]);
        let check = doctor(command.env("BELLJAR_FIRECRACKER", &program), code);
        assert_eq!(check["ok"], false);
        assert!(
            check["detail"].as_str().unwrap().contains("too old"),
            "{check}"
        );
    }
}
