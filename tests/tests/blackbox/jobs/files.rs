//! Job files and result directories that are refused before any VM starts.

use belljar_tests::{Scratch, tools};

use super::{job, out, repository, result};

/// An invalid file is refused with its line number, and no result directory is created.
#[test]
fn invalid_job_files() {
    let scratch = Scratch::new();
    let good = "directory = 'project'\ncommand = ['true']\n";
    let with = |rest: &str| format!("{good}{rest}");
    for (text, expected) in [
        ("command = ['true']".into(), "names no source"),
        ("directory = 'project'".into(), "has nothing to run"),
        (
            "directory = 'nowhere'".into(),
            ":1:13: there is no directory",
        ),
        ("repository = '--upload-pack=x'".into(), "start with `-`"),
        ("directory = '~'\ncommand = ['true']".into(), "whole home"),
        ("directory = 'project'\ncommand = 'make'".into(), "a list"),
        ("directory = 'project'\ncommand = []".into(), "no program"),
        ("directory = 'project'\nprompt = 'x'".into(), "a `recipe`"),
        (with("repository = 'x'"), "not both"),
        (with("revision = 'main'"), "needs a `repository`"),
        (with("recipe = 'nobody'"), ":3:10:"),
        (with("colect = []"), "did you mean `collect`?"),
        (with("[netwrok]"), "did you mean `network`?"),
        (with("[network]\nallow = ['a b']"), ":4:10:"),
        (with("[network]\npresets = ['nothing']"), "nothing"),
        (with("retries = -1"), "from 0 to 100"),
        (with("collect = ['../x']"), ":3:12:"),
        (with("[env]\n'A=B' = 'c'"), "without `=`"),
        (with("[notify]\nwebhook = 'http://a.test'"), "https://"),
        (with("[notify]\nwebhook_variable = 'HOOK'"), "not set"),
    ] {
        job(&scratch, &text).output().assert_refused(&[expected]);
        assert!(!out(&scratch, "").exists(), "{text}");
    }
}

#[test]
fn result_directory_must_be_empty() {
    let scratch = Scratch::new();
    let earlier = scratch.write(out(&scratch, "result.json"), "earlier");
    let ran = job(&scratch, "directory = 'project'\ncommand = ['true']").output();
    ran.assert_refused(&["is not empty"]);
    assert_eq!(scratch.read(earlier), "earlier");
}

/// A source that cannot be fetched counts as a failure of belljar, and still produces a result.
#[test]
fn unavailable_source() {
    let scratch = Scratch::new();
    repository(&scratch);
    let text = "\u{feff}repository = 'project'\r\nrevision = 'nowhere'\r\ncommand = ['true']\r\n";
    job(&scratch, text)
        .output()
        .assert_refused(&["cannot check out", "nowhere"]);
    let result = result(&scratch);
    assert_eq!(
        (&result["status"], &result["exit_code"]),
        (&"error".into(), &125.into())
    );
    assert!(
        scratch
            .read(out(&scratch, "report.html"))
            .contains("cannot check out")
    );
}

#[test]
fn example_job_file_is_valid() {
    let check = Scratch::new();
    let example = tools::source("deploy/examples/job.toml");
    check
        .belljar(["job", "--check"])
        .arg(example)
        .output()
        .success();
}
