//! The commands, flags, policy keys and JSON fields, against `tests/fixtures/interface.txt`.

use std::collections::BTreeSet;
use std::fs;

use belljar_tests::mocks::Mock;
use belljar_tests::{Scratch, tools};
use serde_json::Value;

use super::stored::OldState;

/// Lines in the format of `interface.txt`.
type Lines = BTreeSet<String>;

/// A script that runs the sandbox `live`, to add what version 0.1.0's stored state lacks: a commit,
/// a conflict, and an allowed request.
const LIVE_RUN: &str = r#"
    git init -q; git config user.name T; git config user.email t@example.com; git commit -qm first --allow-empty
    XDG_CACHE_HOME=$REAL_CACHE belljar run --name live --image base --review --secret TOKEN@api.test "$@" -- sh -ec '
        echo guest >notes; git commit -qm second --allow-empty; curl -fsS -H "X-Api-Key: $TOKEN" https://api.test/'
    echo host >notes"#;

/// Each command's name in `interface.txt`, and a script that prints its JSON in the fixture's
/// workspace.
const JSON_COMMANDS: [(&str, &str); 16] = [
    ("ls", "belljar ls --json"),
    ("inspect", "belljar inspect kept --json"),
    ("diff", "belljar diff live --json"),
    ("audit", "belljar audit kept --json; belljar audit live --json"),
    ("audit --totals", "belljar audit live --json --totals"),
    ("history", "belljar history live --json"),
    ("df", "belljar df --json"),
    ("doctor", "belljar doctor --json"),
    ("image ls", "belljar image ls --json"),
    ("policy show", "belljar policy show --json --policy $FIXTURES/policy.toml"),
    ("policy check", "belljar policy check --json trusted.test; belljar policy check --json other.test || true"),
    ("policy check --path", "belljar policy check --json --path .envrc; belljar policy check --json --hold a --path a"),
    ("policy import", r#"echo '{"sandbox": {"enabled": true, "network": {"allowedDomains": ["a.test"]}}}' >s.json; belljar policy import --json s.json"#),
    ("trust", "belljar trust --json"),
    (
        "requests",
        "belljar run -d --name asks -- sh -c 'xdg-open https://a.test/; echo text | xclip; touch asked; sleep 60' >&2
         until [ -e asked ]; do sleep 0.1; done; belljar requests asks --json; belljar rm -f asks >&2",
    ),
    (
        "job",
        r#"printf '%s\n' 'directory = "project"' 'collect = ["new"]' 'image = "base"' >../job.toml
           echo 'command = ["sh", "-c", "touch new; curl -s http://denied.test/"]' >>../job.toml
           XDG_CACHE_HOME=$REAL_CACHE belljar job ../job.toml --out ../out --json -q"#,
    ),
];

/// Adds the subcommand `words` and its flags to `lines`, and recurses into its subcommands. It
/// reads them from the output of `-h`, and leaves out the help flags.
fn collect_commands(scratch: &Scratch, words: &[&str], lines: &mut Lines) {
    let command = [&["belljar"], words].concat().join(" ");
    let help = scratch.belljar(words).arg("-h").output().success();
    for section in help.split("\n\n") {
        // Wrapped descriptions are indented further.
        let entries = section
            .lines()
            .skip(1)
            .filter(|line| !line.starts_with("       "));
        for entry in entries.filter_map(|line| line.trim().split("  ").next()) {
            if entry.starts_with('-') {
                let flags = entry
                    .split([' ', ',', '['])
                    .filter(|word| word.starts_with('-'));
                let value = if entry.contains('<') { " VALUE" } else { "" };
                lines.extend(
                    flags.map(|flag| format!("{command} {}{value}", flag.trim_end_matches('.'))),
                );
            } else if section.starts_with("Commands:") && entry != "help" {
                collect_commands(scratch, &[words, &[entry]].concat(), lines);
            }
        }
    }
    lines.retain(|line| !line.ends_with(" -h") && !line.ends_with(" --help"));
    lines.insert(command);
}

/// Adds the path and the type of every leaf of `value` to `lines`.
fn collect_json_fields(path: &str, value: &Value, lines: &mut Lines) {
    let kind = match value {
        Value::Object(object) => {
            for (key, value) in object {
                collect_json_fields(&format!("{path}.{key}"), value, lines);
            }
            return;
        }
        Value::Array(array) if !array.is_empty() => {
            for value in array {
                collect_json_fields(&format!("{path}[]"), value, lines);
            }
            return;
        }
        Value::Array(_) | Value::Null => "",
        Value::Bool(_) => " boolean",
        Value::Number(_) => " number",
        Value::String(_) => " string",
    };
    lines.insert(format!("{path}{kind}"));
}

/// Adds every key and fixed value that `schema` allows at `path` to `lines`. `root` resolves
/// `$ref`s.
fn collect_policy_keys(path: &str, schema: &Value, root: &Value, lines: &mut Lines) {
    for (word, value) in schema.as_object().into_iter().flatten() {
        match (word.as_str(), value) {
            ("$ref", Value::String(target)) => {
                collect_policy_keys(path, root.pointer(&target[1..]).unwrap(), root, lines)
            }
            ("properties", Value::Object(properties)) => {
                for (key, schema) in properties {
                    lines.insert(format!("{path}.{key}"));
                    collect_policy_keys(&format!("{path}.{key}"), schema, root, lines);
                }
            }
            ("allOf" | "anyOf" | "oneOf", Value::Array(choices)) => {
                for choice in choices {
                    collect_policy_keys(path, choice, root, lines);
                }
            }
            ("items", _) => collect_policy_keys(path, value, root, lines),
            ("additionalProperties", _) => {
                collect_policy_keys(&format!("{path}.NAME"), value, root, lines)
            }
            ("const", _) => {
                lines.insert(format!("{path} = {value}"));
            }
            ("enum", Value::Array(values)) => {
                lines.extend(values.iter().map(|value| format!("{path} = {value}")))
            }
            _ => {}
        }
    }
}

/// No command, flag, policy key or JSON field is removed, and each new one is listed in the
/// fixture.
#[test]
fn interface_matches_fixture() {
    let stored = OldState::new();
    let mut current = Lines::new();
    collect_commands(&stored.0, &[], &mut current);
    let schema =
        serde_json::from_str(&stored.0.belljar(["policy", "schema"]).output().success()).unwrap();
    collect_policy_keys("policy ", &schema, &schema, &mut current);
    let mock = Mock::text("served");
    let live = stored
        .script(LIVE_RUN)
        .env("REAL_CACHE", tools::cache_home());
    mock.route(&["api.test"], live).output().success();
    for (name, script) in JSON_COMMANDS {
        let script = stored
            .script(script)
            .env("FIXTURES", tools::source("tests/fixtures/0.1.0"));
        let printed = script
            .env("REAL_CACHE", tools::cache_home())
            .output()
            .success();
        for value in serde_json::Deserializer::from_str(&printed).into_iter() {
            collect_json_fields(&format!("json {name}: "), &value.unwrap(), &mut current);
        }
    }

    let file = fs::read_to_string(tools::source("tests/fixtures/interface.txt")).unwrap();
    let promised: Lines = file.lines().map(String::from).collect();
    let missing_from =
        |these: &Lines, those| Vec::from_iter(these.difference(those).cloned()).join("\n");
    let removed = missing_from(&promised, &current);
    let added = missing_from(&current, &promised);
    assert!(
        removed.is_empty(),
        "programs may rely on these, so put them back:\n{removed}"
    );
    assert!(
        added.is_empty(),
        "add these to tests/fixtures/interface.txt:\n{added}"
    );
}
