//! `belljar image` and `belljar setup`, where no guest is needed.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;

use belljar_tests::{Scratch, TestCommand, tools};
use serde_json::json;

use super::{User, inert_image};

#[test]
fn import_list_and_remove() {
    let user = User::new();
    let one = inert_image("1");
    let two = inert_image("2");
    user.write("one.tar", one.layout().tar());
    two.layout().write(&user.workspace.join("two"));
    assert_eq!(
        user.image(["import", "one.tar", "-t", "one:v1"])
            .output()
            .success()
            .trim(),
        one.id()
    );
    user.image(["import", "one.tar", "-t", "uno"])
        .output()
        .success();
    user.image(["import", "two"])
        .output()
        .assert_stderr(&["stored as /", "/two"]);

    let listed = user.images();
    assert_eq!(
        (&listed[1]["id"], &listed[1]["names"]),
        (&json!(one.id()), &json!(["one:v1", "uno:latest"]))
    );
    let table = user.image(["ls"]).output().success();
    // A row shows the first 12 digits of the id, after `sha256:`.
    let row = table
        .lines()
        .find(|row| row.starts_with("uno:latest "))
        .unwrap();
    assert!(
        table.starts_with("NAME") && row.contains(&one.id()[7..19]),
        "{table}"
    );

    user.image(["rm", "one:v1", "nothing", "./two"])
        .output()
        .assert_refused(&["no image \"nothing\"", "belljar image ls"]);
    assert_eq!(
        user.images()
            .iter()
            .map(|image| &image["names"])
            .collect::<Vec<_>>(),
        [&json!(["uno:latest"])]
    );
    user.image(["rm", &one.id()[7..19]]).output().success();
    user.assert_nothing_is_left();
}

/// An import with an invalid name stores nothing.
#[test]
fn import_with_invalid_name() {
    let user = User::new();
    user.write("one.tar", inert_image("1").layout().tar());
    user.image(["import", "one.tar", "-t", "Capital"])
        .output()
        .assert_refused(&["lower case"]);
    let pinned = format!("app@{}", inert_image("2").id());
    user.image(["import", "one.tar", "-t", &pinned])
        .output()
        .assert_refused(&["cannot name a stored image"]);
    user.assert_nothing_is_left();
}

/// `setup` lists all missing packages at once, and installs them only with `--yes`. The test hides
/// two programs in a private mount namespace, and a fake `apt-get` uncovers them.
#[test]
fn setup_installs_missing_packages() {
    let scratch = Scratch::new();
    let programs = "$(PATH=/usr/sbin:/sbin; command -v mke2fs; command -v depmod)";
    let fake_apt_get =
        "#!/bin/sh\necho \"$*\" >>apt.log\ncase $* in *install*) umount $COVERED ;; esac\n";
    fs::set_permissions(
        scratch.write("bin/apt-get", fake_apt_get),
        Permissions::from_mode(0o755),
    )
    .unwrap();
    let script = format!(
        "export COVERED=\"$(realpath {programs})\" PATH=/usr/bin:/bin
         mount --bind bin/apt-get /usr/bin/apt-get
         for program in $COVERED; do mount --bind /dev/null $program; done
         exec \"$0\" setup --kernel stock \"$@\""
    );
    let setup = || {
        let unshare = TestCommand::from(scratch.command("unshare"));
        unshare
            .args(["--map-root-user", "--mount", "sh", "-ec", &script])
            .arg(tools::binary())
    };

    setup()
        .output()
        .assert_refused(&["apt-get install -y --no-install-recommends e2fsprogs kmod"]);
    assert!(!scratch.workspace.join("apt.log").exists());
    let installed = setup().arg("--yes").output();
    installed.success();
    installed.assert_stderr(&["ready, with the image base"]);
    assert!(
        scratch
            .read("apt.log")
            .ends_with("install -y --no-install-recommends e2fsprogs kmod\n")
    );
}

/// `doctor` says what a first run would fetch.
#[test]
fn doctor_reports_missing_image() {
    let user = User::new();
    let warm = Scratch::new();
    let cold = user.own(user.belljar(["doctor"])).output().text();
    assert!(
        cold.contains(
            "base is not in the cache. The first run fetches it, and so does: belljar setup"
        ),
        "{cold}"
    );
    assert!(
        warm.belljar(["doctor"])
            .output()
            .text()
            .contains("base is in the cache")
    );
}
