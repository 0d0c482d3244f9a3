//! Tests of the config parser and editor, with git itself as the reference.

use std::fs;
use std::process::Command;

use super::Config;

fn parse(text: &str) -> Config {
    Config::parse(text.as_bytes()).unwrap()
}

/// Returns the sorted settings, each in the format of `git config --list -z`.
fn settings(config: &Config) -> Vec<Vec<u8>> {
    let edits = config.edits_since(&Config::default());
    let lines = edits.iter().flat_map(|edit| {
        let section = &edit.key.section;
        let parts = [
            Some(section.name.as_bytes()),
            section.sub.as_deref(),
            Some(edit.key.name.as_bytes()),
        ];
        let key = parts.into_iter().flatten().collect::<Vec<_>>().join(&b'.');
        edit.values.iter().map(move |value| match value {
            Some(value) => [&key, &b"\n"[..], value].concat(),
            None => key.clone(),
        })
    });
    let mut lines: Vec<_> = lines.collect();
    lines.sort();
    lines
}

/// Returns the sorted settings that git finds in `text`, or `None` if git rejects it.
fn settings_by_git(text: &[u8]) -> Option<Vec<Vec<u8>>> {
    let file = tempfile::NamedTempFile::new().unwrap();
    fs::write(&file, text).unwrap();
    let mut git = Command::new("git");
    let output = git
        .args(["config", "--list", "-z", "--file"])
        .arg(file.path())
        .output()
        .unwrap();
    let lines = output
        .stdout
        .split(|&byte| byte == 0)
        .filter(|line| !line.is_empty());
    let mut lines: Vec<_> = lines.map(<[u8]>::to_vec).collect();
    lines.sort();
    output.status.success().then_some(lines)
}

/// Both the parsed settings and the rewritten file must agree with git.
#[test]
fn random_configs_match_git() {
    let pieces = [
        "\n",
        "\n",
        "\n",
        "\r\n",
        "\n[Core]",
        "\n[a.B]",
        "\n[a \"B\\\"c\"]",
        "\nKey",
        "\nk = ",
        "\n\tx-1=",
        "\nk=v",
        " ",
        "v",
        "w w",
        "\"",
        "\" q \"",
        "\\\n",
        "\\n",
        "\\\\",
        "\\x",
        " # c",
        ";",
        "[",
        "é",
    ];
    let mut rng = fastrand::Rng::with_seed(7);
    let mut valid = 0;
    for _ in 0..400 {
        let mut text = String::from(rng.choice(["[s]\nk=", "\u{feff}[s] k = "]).unwrap());
        text.extend((0..rng.u8(..9)).map(|_| rng.choice(pieces).unwrap()));
        let config = Config::parse(text.as_bytes());
        assert_eq!(
            config.as_ref().map(settings),
            settings_by_git(text.as_bytes()),
            "{text:?}"
        );
        if let Some(config) = config {
            let empty = Config::default();
            let rewritten = empty.edited(&config.edits_since(&empty)).unwrap();
            assert_eq!(
                Some(settings(&config)),
                settings_by_git(rewritten.text()),
                "{text:?}"
            );
            valid += 1;
        }
    }
    assert!(valid > 100, "{valid}");
}

#[test]
fn edit_preserves_other_text() {
    let host = parse("# mine\r\n[user]\n  name=Old ; why\n[gone]\n\tk = 1\n[core]\n\tbare = false");
    let wanted =
        parse("[user]\nname = New\nemail = e\n[core]\nbare = false\n[branch \"t\"]\nremote = o");
    let edited = host.edited(&wanted.edits_since(&host)).unwrap();
    assert_eq!(
        String::from_utf8_lossy(edited.text()),
        "# mine\r\n[user]\n\tname = New\n\temail = e\n[core]\n\tbare = false\n[branch \"t\"]\n\tremote = o\n"
    );
}
