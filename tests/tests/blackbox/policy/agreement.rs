//! `run`, `job`, `runner`, `image build` and the policy commands all read a policy and its flags
//! the same way. None of these tests starts a VM.

use std::collections::BTreeSet;

use belljar_tests::Scratch;

use super::{assert_contains, check, policy};

#[test]
fn ssh_flag_is_checked_and_shown() {
    let scratch = Scratch::new();
    check(&scratch, "ssh://h.test", 1);
    assert_contains(
        &check(&scratch, "--ssh h.test ssh://h.test", 0),
        &["h.test:22"],
    );
    check(&scratch, "--ssh h.test https://h.test", 1);
    check(&scratch, "--ssh h.test --deny h.test ssh://h.test", 1);
    let shown = policy(&scratch, "show --ssh h.test").output().success();
    assert_contains(&shown, &["h.test:22"]);
}

#[test]
fn absolute_pattern_is_always_refused() {
    let scratch = Scratch::new();
    let rule = format!("files.hide = ['{}/.env']", scratch.workspace.display());
    scratch.write(
        scratch.outside("job.toml"),
        format!("directory = 'project'\ncommand = ['true']\n{rule}"),
    );
    scratch.write(scratch.outside("rules.toml"), rule);
    scratch.write("Dockerfile", "FROM scratch\nCOPY . /");
    for words in [
        "run --policy ../rules.toml -- true",
        "policy show --policy ../rules.toml",
        "policy check --policy ../rules.toml --path .env",
        "image build --policy ../rules.toml",
        "job --check ../job.toml",
        "job --out ../out ../job.toml",
    ] {
        let ran = scratch.belljar(words.split(' ')).output();
        ran.assert_refused(&["must be relative to the workspace", "\"/.env\""]);
    }
}

/// `policy check` asks the rules that the file server would get, which depend on the repository.
#[test]
fn path_check_knows_the_repository() {
    let scratch = Scratch::new();
    scratch.host("git init -q; git config core.hooksPath scripts; mkdir scripts; touch tracked; git add tracked");
    assert_contains(&check(&scratch, "--path scripts/pre-commit", 0), &["hold"]);
    let ran = policy(&scratch, "check --hide tracked --path tracked").output();
    ran.assert_refused(&["git tracks"]);
}

#[test]
fn machine_flags_are_the_same_everywhere() {
    let scratch = Scratch::new();
    let machine_flags = |command: &str| {
        let help = scratch
            .belljar(command.split(' '))
            .arg("-h")
            .output()
            .success();
        let mut sections = help.split("\n\n");
        let section = sections.find(|section| section.starts_with("Machine:"));
        let entries = section
            .unwrap_or_default()
            .lines()
            .filter(|line| line.starts_with("      --"));
        let flags = entries.filter_map(|line| line.split_whitespace().next());
        flags.map(String::from).collect::<BTreeSet<_>>()
    };
    let of_run = machine_flags("run");
    assert!(of_run.contains("--no-template") && of_run.contains("--memory"));
    for command in [
        "job",
        "runner github",
        "runner gitlab",
        "runner gitlab prepare",
        "image build",
    ] {
        assert_eq!(machine_flags(command), of_run, "{command}");
    }
}

#[test]
fn job_check_applies_machine_flags() {
    let scratch = Scratch::new();
    scratch.write(
        scratch.outside("job.toml"),
        "directory = 'project'\ncommand = ['true']",
    );
    let check = |flag: &str| {
        scratch
            .belljar(["job", "--check", "../job.toml", flag])
            .output()
    };
    check("--no-template").success();
    check("--memory=1M").assert_refused(&["too little memory"]);
}

/// Each of these stops a run, so `policy check` warns of it in the same words.
#[test]
fn check_warns_of_what_stops_a_run() {
    let scratch = Scratch::new();
    scratch.host("mkdir ../a ../b");
    for (flags, cause) in [
        ("--ssh h.test", "SSH_AUTH_SOCK is not set"),
        ("--host-port 80 --deny 127.0.0.1", "the host's port 80"),
        ("-v ../a:/x -v ../b:/x", "two shares have that mount point"),
        ("--secret UNSET@h.test", "the secret UNSET is not available"),
    ] {
        let ran = policy(&scratch, &format!("check --allow i.test {flags} i.test")).output();
        ran.success();
        ran.assert_stderr(&["a run would not start", cause]);
    }
}

#[test]
fn check_runs_no_secret_command() {
    let scratch = Scratch::new();
    let canary = scratch.outside("canary");
    let text = format!("secrets.T = {{ hosts = ['h.test'], command = ['touch', {canary:?}] }}");
    scratch.write(scratch.outside("rules.toml"), text);
    let ran = policy(&scratch, "check --policy ../rules.toml h.test").output();
    ran.success();
    assert_eq!(ran.stderr, "");
    assert!(!canary.exists());
}
