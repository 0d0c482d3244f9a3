//! Other tools reading our built images, and limits that take a while to reach.
//!
//! A step is one `setup` command or one `RUN`, whose changes are cached as an image layer.

use belljar_tests::mocks::{Mock, git_backend};
use belljar_tests::{TestCommand, tools};

use super::dockerfile::STAGES;
use super::{StoredImage, build, setup, user};
use crate::images::slow::real_registry::program;

#[test]
fn skopeo_and_umoci_read_image() {
    let umoci = tools::cached("umoci-1", |directory| {
        tools::install(
            directory,
            "apt-get download umoci; dpkg-deb -x umoci*.deb .",
        );
    });
    let user = user();
    build(&user, STAGES).args(["-t", "app"]).output().success();
    user.image(["save", "app", "-o", "app.tar"])
        .output()
        .success();
    for source in ["docker-archive:app.tar", "oci-archive:app.tar"] {
        let copy = ["--insecure-policy", "copy", source, "oci:layout:app"];
        program(&user, "skopeo").args(copy).output().success();
    }
    let unpack = TestCommand::from(user.command(umoci.join("usr/bin/umoci")));
    let unpack = unpack.args(["unpack", "--rootless", "--image", "layout:app", "bundle"]);
    unpack.output().success();
    assert_eq!(
        user.host("cd bundle/rootfs; cat out/twin; stat -c %h out/twin; ls . etc run"),
        "hello, nobody from /out\n2\n.:\nbin\netc\nhome\nlib\nout\nrun\nusr\n\netc:\npasswd\n\nrun:\nmade\n"
    );
}

/// A step that hangs, outgrows its disk or fakes a whiteout (the `.wh.` file by which a layer
/// deletes another) fails, and nothing is cached.
#[test]
fn bad_step_caches_nothing() {
    let user = user();
    for (step, flag, cause) in [
        ("sleep 1000", "--timeout=5s", "ran past the time limit"),
        (
            "truncate -s 1G /sparse",
            "--disk=64M",
            "larger than its disk",
        ),
        ("touch /etc/.wh.passwd", "-q", "would delete a file"),
    ] {
        let run = user
            .run_in("small")
            .args([&setup(&user, &[step], ""), flag]);
        run.sh("true").output().assert_refused(&[cause]);
        assert_eq!([user.entries("steps"), user.entries("tmp")], [0, 0]);
    }
}

/// A layer that was built with a secret is not reused by a sandbox without that secret.
#[test]
fn cache_key_includes_secrets() {
    let user = user();
    let policy = setup(&user, &["echo ${TOKEN:+logged in} >/state"], "");
    let run = || {
        user.run_in("small")
            .arg(&policy)
            .env("TOKEN", "made-up-token")
    };
    let with_secret = run().args([
        "--secret=TOKEN@files.test",
        "--add-host=files.test:127.0.0.1:9",
    ]);
    assert_eq!(
        with_secret.sh("cat /state").output().success(),
        "logged in\n"
    );
    assert_eq!(run().sh("cat /state").output().success(), "\n");
}

/// A kept (named) sandbox restarts on its original image, after the tag was rebuilt and the image
/// pruned.
#[test]
fn kept_sandbox_keeps_its_image() {
    let user = user();
    let tag = |version: &str| {
        user.write("version", version);
        build(&user, "FROM small\nCOPY version /")
            .args(["-t", "app"])
            .output()
            .success()
    };
    let first = tag("one\n");
    let run = user.run_in("app").args([
        "-d",
        "--name=kept",
        &setup(&user, &["cp /version /layer"], ""),
    ]);
    run.sh("cat /version /layer").output().success();
    user.belljar(["wait", "kept"]).output().success();

    tag("two\n");
    user.image(["rm", first.trim()]).output().success();
    user.image(["prune"]).output().success();
    user.own(user.belljar(["start", "kept"])).output().success();
    user.belljar(["wait", "kept"]).output().success();
    assert_eq!(
        user.belljar(["logs", "kept"]).output().success(),
        "one\n".repeat(4)
    );
}

/// `ADD` checks out a tag, a directory and a branch, which it follows when that moves.
#[test]
fn add_of_git_repository() {
    let user = user();
    let git = "git -c user.name=a -c user.email=a@a.test";
    user.host(&format!(
        "git init -qb main ../a.git; cd ../a.git; mkdir sub; echo 1 >sub/file; git add .
         {git} commit -qm 1; {git} tag -am 1 v1; echo 2 >sub/file; {git} commit -qam 2"
    ));
    let root = user.outside("");
    let mock = Mock::start(move |request| git_backend(&root, request));
    // git runs on `base`, which only the shared cache has.
    let shared = |arguments: &[&str]| user.belljar(["image"]).args(arguments);
    let build = |instruction: &str| {
        user.write("Dockerfile", format!("FROM scratch\n{instruction}"));
        let command = shared(&["build", "--allow=git.test", "--vmm", &tools::vmm()]);
        mock.route(&["git.test"], command).output()
    };
    let layer = |instruction: &str| {
        let id = build(instruction).success();
        let save = shared(&["save", id.trim(), "-o", "../saved.tar"]);
        save.output().success();
        shared(&["rm", id.trim()]).output().success();
        let import = user.image(["import", "../saved.tar", "--tag", "saved"]);
        import.output().success();
        StoredImage::find(&user, &id).top_layer()
    };

    let tagged = layer("ADD --keep-git-dir https://me:made-up@git.test/a.git#v1 /src");
    assert_eq!(tagged["src/sub/file"], "644 0:0 1");
    assert!(tagged.contains_key("src/.git/refs/tags/v1"));
    assert!(tagged.values().all(|entry| !entry.contains("made-up")));
    for number in [2, 3] {
        let files = Vec::from_iter(layer("ADD https://git.test/a.git#main:sub /"));
        assert_eq!(files, [("file".into(), format!("644 0:0 {number}"))]);
        user.host(&format!(
            "cd ../a.git; echo {} >sub/file; {git} commit -qam next",
            number + 1
        ));
    }
    build("ADD --checksum=0000000 https://git.test/a.git /")
        .assert_refused(&["Dockerfile:2", "--checksum is 0000000"]);
}
