//! `belljar image` and `belljar setup`, where no guest is needed.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;

use belljar_tests::{Belljar, Scratch, tools};
use serde_json::json;

use super::{User, inert};

#[test]
fn images_are_imported_listed_and_removed() {
    let user = User::new();
    let (one, two) = (inert("1"), inert("2"));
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
        .said(&["stored as /", "/two"]);

    let listed = user.images();
    assert_eq!(
        (&listed[1]["id"], &listed[1]["names"]),
        (&json!(one.id()), &json!(["one:v1", "uno:latest"]))
    );
    let table = user.image(["ls"]).output().success();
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
        .refused(&["no image \"nothing\"", "belljar image ls"]);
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

#[test]
fn an_import_with_an_unusable_name_stores_nothing() {
    let user = User::new();
    user.write("one.tar", inert("1").layout().tar());
    user.image(["import", "one.tar", "-t", "Capital"])
        .output()
        .refused(&["lower case"]);
    let pinned = format!("app@{}", inert("2").id());
    user.image(["import", "one.tar", "-t", &pinned])
        .output()
        .refused(&["cannot name a stored image"]);
    user.assert_nothing_is_left();
}

/// In a mount namespace of the test's own, two programs are covered up, and a stand-in for `apt-get`
/// uncovers them.
#[test]
fn setup_names_all_missing_packages_at_once_and_installs_them_only_when_told() {
    let scratch = Scratch::new();
    let programs = "$(PATH=/usr/sbin:/sbin; command -v mke2fs; command -v depmod)";
    let stand_in =
        "#!/bin/sh\necho \"$*\" >>apt.log\ncase $* in *install*) umount $COVERED ;; esac\n";
    fs::set_permissions(
        scratch.write("bin/apt-get", stand_in),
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
        let unshare = Belljar::from(scratch.command("unshare"));
        unshare
            .args(["--map-root-user", "--mount", "sh", "-ec", &script])
            .arg(tools::binary())
    };

    setup()
        .output()
        .refused(&["apt-get install -y --no-install-recommends e2fsprogs kmod"]);
    assert!(!scratch.workspace.join("apt.log").exists());
    let installed = setup().arg("--yes").output();
    installed.success();
    installed.said(&["ready, with the image base"]);
    assert!(
        scratch
            .read("apt.log")
            .ends_with("install -y --no-install-recommends e2fsprogs kmod\n")
    );
}

#[test]
fn doctor_says_what_a_first_run_would_fetch() {
    let (user, warm) = (User::new(), Scratch::new());
    let cold = user.own(user.belljar(["doctor"])).output().text();
    assert!(
        cold.contains("base is fetched by the first run, or by: belljar setup"),
        "{cold}"
    );
    assert!(
        warm.belljar(["doctor"])
            .output()
            .text()
            .contains("base is in the cache")
    );
}
