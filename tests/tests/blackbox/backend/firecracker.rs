//! A Firecracker binary that is missing or unusable. Small fake programs replace it, and no guest
//! boots.

use std::path::PathBuf;

use belljar_tests::{Scratch, TestCommand};
use serde_json::Value;

/// Compiles a program called `firecracker` with `body` as its C `main`, and returns its path.
fn fake_firecracker(scratch: &Scratch, body: &str) -> PathBuf {
    let source = format!("#include <stdio.h>\n#include <stdlib.h>\nint main(void) {{ {body} }}");
    scratch.write(scratch.outside("bin/main.c"), source);
    scratch.host("cd ../bin && cc -o firecracker main.c");
    scratch.outside("bin/firecracker")
}

/// Returns `belljar run` of `true` on Firecracker, whichever back end is under test.
fn run(scratch: &Scratch) -> TestCommand {
    scratch.belljar(["run", "--vmm", "firecracker", "--", "true"])
}

/// Runs a `doctor --json` command, asserts its exit `code`, and returns its Firecracker check.
fn firecracker_check(command: TestCommand, code: i32) -> Value {
    let diagnosis: Value = serde_json::from_str(&command.output().exited(code)).unwrap();
    let mut checks = diagnosis["checks"].as_array().unwrap().iter();
    let check = checks.find(|check| check["name"] == "firecracker");
    check.unwrap().clone()
}

/// A missing Firecracker stops the start, and one in the workspace is not picked up by accident.
#[test]
fn missing_binary() {
    let scratch = Scratch::new();
    fake_firecracker(&scratch, r#"puts("Firecracker v1.16.1");"#);
    scratch.host("cp ../bin/firecracker .");
    let ran = run(&scratch).env("PATH", ".:").output();
    ran.assert_refused(&["firecracker is not on the PATH", "BELLJAR_FIRECRACKER"]);
    for path in ["./firecracker", "/nowhere/firecracker", "/"] {
        let ran = run(&scratch).env("BELLJAR_FIRECRACKER", path).output();
        ran.assert_refused(&[path, "not the absolute path of a program"]);
    }
    assert!(scratch.sandboxes().is_empty());
}

/// An old or crashing Firecracker stops the start, and the error quotes its output.
#[test]
fn old_or_crashing_binary() {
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
        let program = fake_firecracker(&scratch, body);
        let on_path = run(&scratch).env("PATH", program.with_file_name(""));
        on_path.output().assert_refused(&words);
    }
    assert!(scratch.sandboxes().is_empty());
    assert_eq!(scratch.host("find .. -type s"), "");
}

/// Even `firecracker --version` runs in the jail.
#[test]
fn version_check_is_jailed() {
    let scratch = Scratch::new();
    let canary = scratch.write("canary", "made up");
    let body = format!(r#"puts(fopen({canary:?}, "r") ? "opened it" : "kept out");"#);
    let program = fake_firecracker(&scratch, &body);
    let jailed = run(&scratch).env("BELLJAR_FIRECRACKER", &program);
    jailed.output().assert_refused(&["kept out"]);
    let unjailed = scratch.belljar(["run", "--no-jail", "--vmm", "firecracker", "--", "true"]);
    let ran = unjailed.env("BELLJAR_FIRECRACKER", &program).output();
    ran.assert_refused(&["opened it"]);
}

/// `doctor` reports an old version, but fails only if that back end was asked for.
#[test]
fn doctor_checks_version() {
    let scratch = Scratch::new();
    let program = fake_firecracker(&scratch, r#"puts("Firecracker v1.7.0");"#);
    for (vmm, code) in [("auto", 0), ("firecracker", 125)] {
        let command = scratch.belljar(["doctor", "--json", "--vmm", vmm]);
        let check = firecracker_check(command.env("BELLJAR_FIRECRACKER", &program), code);
        assert_eq!(check["ok"], false);
        assert!(
            check["detail"].as_str().unwrap().contains("too old"),
            "{check}"
        );
    }
}
