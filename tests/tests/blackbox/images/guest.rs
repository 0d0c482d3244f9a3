//! What a real guest sees of an image.

use serde_json::json;
use tar::EntryType;

use super::fixtures::{Layer, TestImage, blob_name, gzip};
use super::{CAPABILITIES, Scratch, User, busybox, inert_image, shell_layer};

/// Whiteouts (a layer's `.wh.` entries) hide the files of lower layers. Links, owners, set-id bits
/// and capabilities are kept.
#[test]
fn layers_keep_file_metadata() {
    let lower = shell_layer()
        .file("t/a", "1")
        .file("t/d/old", "1")
        .file("t/real/old", "1")
        .symlink("t/link", "/t/real");
    let lower = lower
        .with(0o6751, 12, 70_000)
        .file("t/set-id", "x")
        .hard_link("t/twin", "t/set-id");
    let upper = Layer::default()
        .file("t/.wh.a", "")
        .dir("t/d")
        .file("t/d/new", "2")
        .file("t/d/.wh..wh..opq", "");
    let upper = upper
        .file("t/link/new", "2")
        .hard_link("t/triplet", "t/twin");
    let upper =
        upper
            .entry(EntryType::Block, "t/disk", "", b"")
            .entry(EntryType::Fifo, "t/pipe", "", b"");
    let upper = upper
        .pax(&[("SCHILY.xattr.security.capability", &CAPABILITIES)])
        .with(0o755, 0, 0)
        .file("capable/cat", busybox());
    let upper = (0..2000).fold(upper, |layer, number| {
        layer.file(&format!("many/{number:020}"), format!("{number}\n"))
    });

    let user = User::new();
    let image = TestImage::new([lower, upper], json!({ "User": "1234" }))
        .layout()
        .write(&user.outside("layout"));
    let script = "cd /t; find . | sort | xargs
        stat -c '%a %u %g %h %Y' set-id; stat -c %i set-id twin triplet | uniq | wc -l; stat -c '%F %t:%T' disk pipe
        cat /proc/self/status | grep CapEff; /capable/cat /proc/self/status | grep CapEff
        cat /many/* | awk '{ sum += $1 } END { print NR, sum }'";
    assert_eq!(
        user.run_in(&image).sh(script).output().success(),
        ". ./d ./d/new ./disk ./link ./pipe ./real ./real/new ./real/old ./set-id ./triplet ./twin\n\
         6751 12 70000 3 1700000000\n1\nblock special file 103:12c\nfifo 0:0\n\
         CapEff:\t0000000000000000\nCapEff:\t000000000000000a\n2000 1999000\n"
    );
}

/// The image's `Env`, `User`, `Entrypoint` and `Cmd` apply, and options override them.
#[test]
fn image_config_and_overrides() {
    let accounts = shell_layer().file(
        "etc/passwd",
        "root:x:0:0::/root:/bin/sh\napp:x:501:502::/srv:/bin/sh\n",
    );
    let settings = json!({
        "Env": ["PATH=/bin", "A=from=image", "B=kept"],
        "User": "app",
        "Entrypoint": ["sh", "-c", "echo $(id -u):$(id -g) $HOME $A $B \"$@\"", "entry"],
        "Cmd": ["default", "words"],
    });
    let user = User::new();
    let archive = user.write(
        user.outside("app.tar"),
        TestImage::new([accounts], settings).layout().tar(),
    );
    user.image(["import", archive.to_str().unwrap(), "--tag", "app"])
        .output()
        .success();

    assert_eq!(
        user.run_in("app").output().success(),
        "501:502 /srv from=image kept default words\n"
    );
    let overridden = user
        .run_in("app")
        .args(["--user", "root", "-e", "A=flag", "--", "mine"]);
    assert_eq!(overridden.output().success(), "0:0 /root flag kept mine\n");
}

/// A plain tar of a root directory runs as root, and keeps running after its image is removed.
#[test]
fn plain_root_tar() {
    let user = User::new();
    user.write(
        "root.tar.gz",
        gzip(&shell_layer().file("late", "still here\n").tar()),
    );
    let mut running = user
        .run_in("root.tar.gz")
        .sh("id -u; read _; cat /late")
        .start();
    running.expect("0\n");
    user.image(["rm", "root.tar.gz"]).output().success();
    assert_eq!(user.entries("images"), 0);
    running.write("\n");
    assert_eq!(running.finish().success(), "0\nstill here\n");
}

/// belljar adds to an image's git settings and CA bundle. Their content stays even if it is not
/// UTF-8.
#[test]
fn latin1_files_keep_their_content() {
    let user = User::new();
    let layer = shell_layer()
        .file("etc/gitconfig", b"# Jos\xe9's settings\n")
        .file("etc/ssl/certs/ca-certificates.crt", b"# Jos\xe9's roots\n");
    user.write("root.tar", layer.tar());
    let script = r#"for file in /etc/gitconfig /etc/ssl/certs/ca-certificates.crt; do
        busybox grep -c "$(printf 'Jos\351')" $file
        busybox grep -c -e checkStat -e 'BEGIN CERTIFICATE' $file
    done"#;
    let ran = user.run_in("root.tar").sh(script).output();
    assert_eq!(ran.success(), "1\n1\n1\n1\n");
}

/// A bad image is refused with the cause, and leaves nothing in the cache.
#[test]
fn bad_images_refused() {
    let user = User::new();
    let image = inert_image("x");
    let mut tampered = image.layout();
    tampered.0.get_mut(&blob_name(&image.layers[1])).unwrap()[20] ^= 1;
    user.write("tampered.tar", tampered.tar());
    user.write("cut.tar", &shell_layer().tar()[..100_000]);
    user.write("page.tar", "<html>Sign in</html>");
    for (reference, phrases) in [
        ("missing.tar", ["missing.tar", "No such file"]),
        ("oci:missing", ["missing", "No such file"]),
        (
            "tampered.tar",
            ["should have the digest", "download the image again"],
        ),
        (
            "cut.tar",
            ["ends in the middle", "download the image again"],
        ),
        ("page.tar", ["page.tar", "not a tar file"]),
        ("Not A Name", ["is not an image name", "oci:DIR"]),
    ] {
        user.run_in(reference)
            .sh("true")
            .output()
            .assert_refused(&phrases);
        user.assert_nothing_is_left();
    }
}

/// A script that checks the image `base`, whichever user built it.
pub const BASE_CHECKS: &str = r#"
    test "$(id -un):$(id -u):$(sudo id -u)" = user:1000:0
    test "$(stat -c %U ~ /etc/shadow | xargs) $(stat -c %G /etc/shadow) $(stat -c %a /usr/bin/sudo)" = "user root shadow 4755"
    git --version; curl --version; ssh -V
    for program in rg fd jq make file pip python git-lfs gh wget ip nc zip; do command -v $program; done
    python3 -v -c 'import json, ssl, venv' 2>/tmp/imports
    grep -q 'json/__pycache__.* matches' /tmp/imports
    if grep 'bytecode is stale\|^# code object from .*\.py$' /tmp/imports; then exit 1; fi
    echo checked"#;

/// `base` has its tools, a user with sudo, and precompiled Python modules.
#[test]
fn base_image_contents() {
    assert!(Scratch::new().guest(BASE_CHECKS).ends_with("checked\n"));
}
