//! The state that version 0.1.0 left. `tests/fixtures/0.1.0/make.sh` says what is in it.

use std::fs;

use belljar_tests::{TestCommand, tools};
use serde_json::{Value, json};

use crate::images::fixtures::TestImage;
use crate::images::{User, shell_layer};

/// A user whose directories hold the unpacked fixture.
pub struct OldState(pub User);

impl OldState {
    /// Unpacks the fixture, and adds the image and the kernel that were left out of it for their
    /// size.
    pub fn new() -> Self {
        let user = User::new();
        let image = TestImage::new([shell_layer()], json!({}));
        user.import("shell", &image);
        let tar =
            TestCommand::from(user.command("tar")).args(["--no-same-owner", "-C", "..", "-xf"]);
        tar.arg(tools::source("tests/fixtures/0.1.0/stored.tar.gz"))
            .output()
            .success();
        user.host(
            "for pinned in ../state/belljar/sandboxes/*/pinned; do
                 cp ../cache/belljar/images/*/root.erofs $pinned
                 ln -s \"$(ls -t \"$XDG_CACHE_HOME\"/belljar/kernels/tuned-* | head -n1)\" $pinned/vmlinux
             done",
        );
        Self(user)
    }

    /// Returns a command that runs `script` in the fixture's workspace, which a private mount
    /// namespace puts at its original path, `/mnt/project`. In the script, `belljar` is the binary
    /// under test.
    pub fn script(&self, script: &str) -> TestCommand {
        let enter = r#"mount --bind .. /mnt; cd /mnt/project; belljar() { "$0" "$@"; }
            export HOME=/mnt/home XDG_STATE_HOME=/mnt/state XDG_CACHE_HOME=/mnt/cache TOKEN=tok_madeUpOther00123456789"#;
        TestCommand::from(self.0.command("unshare"))
            .args([
                "--map-root-user",
                "--mount",
                "sh",
                "-ec",
                &format!("{enter}\n{script}"),
            ])
            .arg(tools::binary())
    }

    /// Runs `script`, asserts success, and returns its stdout.
    #[track_caller]
    fn text(&self, script: &str) -> String {
        self.script(script).output().success()
    }

    /// Runs `script`, and returns one line for each object in the array at the JSON pointer
    /// `array`. A line holds the fields in `names`. The lines are sorted.
    #[track_caller]
    fn fields(&self, script: &str, array: &str, names: &[&str]) -> Vec<String> {
        let json: Value = serde_json::from_str(&self.text(script)).unwrap();
        let line = |item: &Value| {
            Vec::from_iter(
                names
                    .iter()
                    .map(|name| item[name].to_string().replace('"', "")),
            )
            .join(" ")
        };
        let mut lines = Vec::from_iter(
            json.pointer(array)
                .unwrap()
                .as_array()
                .unwrap()
                .iter()
                .map(line),
        );
        lines.sort();
        lines
    }
}

/// Sandboxes are listed, and start again on their disks with their options.
#[test]
fn old_sandboxes_restart() {
    let stored = OldState::new();
    assert_eq!(
        stored.fields(
            "belljar ls --json",
            "",
            &["workspace", "status", "exit_code", "kept"]
        ),
        [
            "/mnt/other exited 3 false",
            "/mnt/project died null true",
            "/mnt/project exited 0 true",
            "/mnt/project exited 0 true"
        ]
    );
    assert_eq!(stored.text("belljar logs kept"), "first run\n");
    let again = stored.text("for name in kept died; do belljar start $name >&2; belljar wait $name || echo $?; done; belljar logs kept");
    assert!(
        again.starts_with("7\n8\n") && again.ends_with("on the disk\nnew\nlocal\nhello\n"),
        "{again}"
    );
}

/// Held changes (a guest's writes that wait for `belljar apply`) can be shown and applied, and a
/// later run takes them over.
#[test]
fn old_held_changes() {
    let stored = OldState::new();
    assert_eq!(
        stored.fields("belljar diff --json kept", "/changes", &["action", "path"]),
        [
            "added .vscode/link",
            "added .vscode/tool",
            "deleted .idea/gone",
            "modified .envrc"
        ]
    );
    let applied = "belljar apply kept; belljar apply review; test -x .vscode/link; ls .idea; cat .envrc .vscode/tool notes";
    assert_eq!(stored.text(applied), "new\nadded\nreviewed\n");
    let later = "belljar run -- sh -c 'cat node_modules/local'; cd ../other; belljar run -- sh -c 'cat .envrc'";
    assert_eq!(stored.text(later), "local\nleft\n");
}

/// The audit log, trusted projects, saved allow rules and presets still work.
#[test]
fn old_audit_log_and_rules() {
    let stored = OldState::new();
    let log = stored.text("belljar audit kept --json");
    let first: Value = serde_json::from_str(log.lines().next().unwrap()).unwrap();
    assert_eq!(
        ["decision", "host", "path"].map(|field| first[field].clone()),
        ["deny", "denied.test", "/page"]
    );
    assert_eq!(log.lines().count(), 2);
    stored.text(
        "for host in trusted saved preset; do belljar policy check --preset work $host.test; done",
    );
    stored
        .script("belljar policy check --allow denied.test denied.test")
        .output()
        .exited(1);
}

/// A newer format is refused with its number, and its files are not changed.
#[test]
fn newer_format_left_untouched() {
    let stored = OldState::new();
    for (name, file, command) in [
        ("review", "sandbox.json", "start"),
        ("kept", "held/manifest.json", "apply"),
    ] {
        let path = stored.0.sandbox_dir(name).join(file);
        let mut json: Value = serde_json::from_slice(&fs::read(&path).unwrap()).unwrap();
        json["format"] = 999.into();
        fs::write(&path, json.to_string()).unwrap();
        let ran = stored.script(&format!("belljar {command} {name}")).output();
        ran.assert_refused(&["format 999", "Upgrade"]);
        stored
            .script(&format!("belljar rm {name}"))
            .output()
            .exited(125);
        assert_eq!(fs::read_to_string(path).unwrap(), json.to_string());
    }
    assert!(stored.text("belljar ls").contains("died"));
}
