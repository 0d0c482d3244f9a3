//! `--preset packages`, and the download caches.
//!
//! That preset allows the package indexes that the user's package managers are configured for, and
//! the downloads that those indexes link to.

mod slow;

use std::collections::BTreeSet;
use std::fs;
use std::path::PathBuf;

use belljar_tests::mocks::{Mock, reply};
use belljar_tests::{Scratch, TestCommand};
use serde_json::Value;

use crate::policy::{assert_contains, policy};

/// Starts a file server for the first of `roots` that has a path. A directory is answered with its
/// `index.html`, and a file `NAME.redirect` holds the `Location` for `NAME`.
fn serve_directories(roots: Vec<PathBuf>) -> Mock {
    Mock::start(move |seen| {
        let name = seen.path.trim_start_matches('/');
        let root = roots.iter().find(|root| root.join(name).exists());
        let path = root.unwrap_or(&roots[0]).join(name);
        match (
            fs::read_to_string(path.with_added_extension("redirect")),
            fs::read(path.join("index.html")),
            fs::read(&path),
        ) {
            (Ok(location), ..) => reply(302, &[("location", &location)], ""),
            (_, Ok(page), _) => reply(200, &[("content-type", "text/html")], page),
            (.., Ok(file)) => reply(200, &[("content-type", "application/octet-stream")], file),
            _ => reply(404, &[], ""),
        }
    })
}

/// Returns the hosts that the output of `policy show --json` allows, apart from the loopback's.
fn allowed_hosts(shown: &str) -> BTreeSet<String> {
    let shown: Value = serde_json::from_str(shown).unwrap();
    let rules = shown["network"]["allow"].as_array().unwrap().iter();
    let hosts = rules.map(|rule| rule["value"]["host"].as_str().unwrap());
    let names = hosts.map(|host| host.split(':').next().unwrap().to_owned());
    names.filter(|it| !it.ends_with(".internal")).collect()
}

/// Makes `run` send every host that `show` allows to `mock`, so that no real registry is reached.
fn route_allowed_hosts(show: TestCommand, mock: &Mock, run: TestCommand) -> TestCommand {
    let hosts = allowed_hosts(&show.output().success());
    mock.route(&Vec::from_iter(hosts.iter().map(String::as_str)), run)
}

#[test]
fn caches_are_kept_per_project() {
    let scratch = Scratch::new();
    let mock = Mock::text(r#"{"dl": "http://files.test/crates"}"#);
    scratch.write(scratch.home.join(".npm/canary"), "the host's");
    let index = "[[network.allow]]\nhost = 'index.test'\nindex = 'cargo'";
    let index = scratch.write(scratch.outside("index.toml"), index);
    let with_options = |command: TestCommand| command.arg("--policy").arg(&index);
    let with_preset = |command| with_options(command).args(["--preset", "packages"]);
    let show = with_preset(policy(&scratch, "show --json"));
    let mut hosts = allowed_hosts(&show.output().success());
    hosts.insert("files.test".into());
    let hosts = Vec::from_iter(hosts.iter().map(String::as_str));
    let run = || mock.route(&hosts, with_preset(scratch.run()));
    let caches = "~/.npm ~/.cache/pip ~/.cargo/registry ~/go/pkg ~/.m2/repository";
    let look = format!(
        "find {caches} -type f 2>/dev/null | wc -l
         curl -s -o /dev/null -w '%{{http_code}}' http://files.test/crates/a"
    );

    // Go makes its directories read-only.
    let fill = format!(
        "{look}; for cache in {caches}; do mkdir $cache/a; touch $cache/a/b; chmod 555 $cache/a; done
         touch ~/.cargo/own ~/.cache/own; curl -s -o /dev/null http://index.test/config.json"
    );
    assert_eq!(run().sh(&fill).output().success(), "0\n403");
    let second = run().sh(&look).output().success();
    assert_eq!(second, "5\n200", "the index's download host is kept too");
    let review = run().arg("--review").sh(&look).output().success();
    assert_eq!(review, "0\n403", "a review has none");
    let other = scratch.outside("other");
    fs::create_dir(&other).unwrap();
    assert_eq!(run().dir(&other).sh(&look).output().success(), "0\n403");
    assert_eq!(scratch.host("ls ~/.npm | grep -v _logs"), "canary\n");

    let df = || scratch.belljar(["df"]).output().success();
    let command = format!("prune --downloads {}", scratch.workspace.display());
    assert_contains(&df(), &["download caches", &command]);
    let pruned = scratch.belljar(command.split(' ')).output();
    pruned.assert_stderr(&["deleted the download caches of 1 project"]);
    assert_eq!(df().matches("download caches").count(), 1, "the other's");
    scratch.belljar(["prune", "--downloads"]).output().success();
    assert!(!df().contains("download caches"));

    run().sh("touch file ~/.npm/planted").output().success();
    assert!(df().contains("download caches"));
    scratch.belljar(["undo"]).output().success();
    assert!(!df().contains("download caches"), "undo takes them back");
}

#[test]
fn image_sources_need_trust() {
    let scratch = Scratch::new();
    let sources = scratch.outside("root/etc/apk/repositories");
    scratch.write(sources, "https://apk.test/main\n");
    scratch.host("tar -cf ../image.tar -C ../root .");
    let belljar = |words: &str| {
        let command = scratch.belljar(words.split(' '));
        let command = command.env("XDG_CACHE_HOME", scratch.outside("cache"));
        command.env("PATH", scratch.outside("empty")).output()
    };
    let check = "policy check --image theirs --preset packages https://apk.test/main/a.apk";
    belljar("image import ../image.tar --tag theirs").success();

    let untrusted = belljar(check);
    untrusted.exited(1);
    untrusted.assert_stderr(&["`belljar trust --image theirs`", "apk.test (apk)"]);
    let listed = belljar("trust --image theirs").success();
    assert_contains(&listed, &["apk.test (apk)"]);
    belljar(check).success();
    belljar(&check.replace("--preset packages ", "")).exited(1);
    belljar("trust --revoke --image theirs").success();
    belljar(check).exited(1);
}
