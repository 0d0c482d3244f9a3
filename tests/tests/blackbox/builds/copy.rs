//! The Dockerfile instruction `COPY`, which needs no guest.
//!
//! `user()` has the image `small`, in which `/lib` links to `usr/lib`, the account `app` is 500:600
//! and the group `staff` is 50.

use super::{StoredImage, build, build_on_small, user};

/// Sources and targets mean what they do in Docker.
#[test]
fn paths_match_docker() {
    let user = user();
    user.host("mkdir -p src/lib 'a dir'; touch src/a.c src/b.c src/lib/x.so 'a dir/f'; ln -s src/a.c link");
    for (instructions, names) in [
        ("COPY src/a.c /new/name", "new new/name"),
        ("COPY src/a.c /new/", "new new/a.c"),
        ("COPY src/a.c /etc", "etc/a.c"),
        ("COPY link /", "link"),
        ("COPY s*/?.c none* /lib/", "usr/lib/a.c usr/lib/b.c"),
        ("COPY src /", "a.c b.c usr/lib/x.so"),
        ("WORKDIR /w\nWORKDIR x\nCOPY ./src/lib .", "w/x/x.so"),
        ("ARG D='a dir'\nCOPY [\"$D\", \"/$D\"]", "a dir a dir/f"),
        ("COPY --from=small /lib/../../bin/sh /shell", "shell"),
        ("COPY link /\nCOPY none* /new/", "link"),
        ("COPY --link --parents src/*.c /", "src src/a.c src/b.c"),
        ("COPY --parents ./src/./lib /etc", "etc/lib etc/lib/x.so"),
        (
            "COPY --parents **/*.so /p",
            "p p/src p/src/lib p/src/lib/x.so",
        ),
        (
            "COPY --exclude=*.c --exclude=!b.c src /etc",
            "etc/b.c etc/lib etc/lib/x.so",
        ),
        ("COPY <<A <<B /etc\nA\nB", "etc/B"),
    ] {
        assert_eq!(
            build_on_small(&user, instructions).top_layer_names(),
            names,
            "{instructions}"
        );
    }
    for (instructions, cause) in [
        ("COPY src/*.c /one", "end the target with a /"),
        ("COPY src/a.c <<A /one\nA", "end the target with a /"),
        (
            "COPY src /etc/passwd",
            "the image has a file at \"/etc/passwd\"",
        ),
        (
            "COPY --chown=nobody src /",
            "\"nobody\" is not in the image's /etc/passwd",
        ),
        ("COPY --chmod=u+y src /", "is not a mode"),
    ] {
        let dockerfile = format!("FROM small\n{instructions}");
        build(&user, &dockerfile)
            .output()
            .assert_refused(&["Dockerfile:2: COPY", cause]);
    }
}

/// Files belong to root, or keep their owner from a stage, unless `--chown` or `--chmod` is given.
#[test]
fn owners_and_modes() {
    let user = user();
    user.host("echo text >file; chmod 640 file");
    for (instructions, entry) in [
        ("COPY file /f", "640 0:0 text"),
        ("COPY --chown=app --chmod=4755 file /f", "4755 500:600 text"),
        ("COPY --chmod=u+x,o=g file /f", "744 0:0 text"),
        ("ARG A=1\nCOPY <<-E /f\n\t'$A' \\$A\n\tE", "644 0:0 '1' $A"),
        (
            "ARG A=1\nCOPY --chmod=755 <<'E' /f\n$A \\n\nE",
            "755 0:0 $A \\n",
        ),
        ("COPY --chown=7:staff file /f", "640 7:50 text"),
        (
            "COPY --chown=7 file /f\nFROM scratch\nCOPY --from=0 /f /f",
            "640 7:7 text",
        ),
    ] {
        assert_eq!(
            build_on_small(&user, instructions).top_layer()["f"],
            entry,
            "{instructions}"
        );
    }
}

/// Neither a link nor `..` leads out of the build context.
#[test]
fn copy_cannot_leave_context() {
    let user = user();
    let canary = user.write(user.outside("secrets/canary"), "made-up secret");
    user.host(&format!(
        "ln -s {} absolute; ln -s ../secrets relative; mkfifo pipe",
        canary.display()
    ));
    for source in [
        "absolute",
        "relative",
        "relative/canary",
        "../secrets/canary",
        "pipe",
    ] {
        let ran = build(&user, &format!("FROM scratch\nCOPY {source} /")).output();
        ran.assert_refused(&["in the build's context"]);
    }
    // A pattern that matches nothing adds no layer.
    let matched = build_on_small(&user, "COPY rel*/* abs* /\nCOPY --parents **/canary /");
    assert_eq!(matched.layers.len(), 1);
    let all = build_on_small(&user, "COPY . /").top_layer();
    assert_eq!(all["relative"], "777 0:0 ../secrets");
    assert!(all.values().all(|entry| !entry.contains("made-up")));

    let through_link =
        build(&user, "FROM scratch\nCOPY . /").args(["-f", "Dockerfile", "relative"]);
    through_link
        .output()
        .assert_refused(&["a link in the workspace leads"]);
    build(&user, "FROM oci:../small")
        .output()
        .assert_refused(&["Dockerfile:1", "by its path"]);
}

/// Files that `.dockerignore` lists or that the policy hides are not copied.
#[test]
fn ignored_and_hidden_files() {
    let user = user();
    user.host(
        "mkdir -p logs/keep src/logs out; ln -s .env alias
         touch .env a.tmp src/b.tmp src/c.bak src/logs/d logs/e logs/keep/f out/g '{x}'",
    );
    user.write("belljar.toml", "files.hide = ['.env']");
    let ignored = "\u{feff}# comment\r\n*ocker*\r\n*.tmp\r\n**/*.bak\r\n /logs/ \r\n!logs/keep/f\r\n./out\r\n{x}\r\n*.toml";
    user.write(".dockerignore", ignored);
    assert_eq!(
        build_on_small(&user, "COPY . /").top_layer_names(),
        "alias logs logs/keep logs/keep/f src src/b.tmp src/logs src/logs/d"
    );
    for source in [".env", "alias", "out/g"] {
        let ran = build(&user, &format!("FROM small\nCOPY {source} /")).output();
        ran.assert_refused(&["is not in the build's context"]);
    }
    user.write("Dockerfile.dockerignore", "*\n!out");
    assert_eq!(
        build_on_small(&user, "COPY . /").top_layer_names(),
        "out out/g"
    );
    user.write("Dockerfile.dockerignore", "a\rb\r");
    build(&user, "FROM small")
        .output()
        .assert_refused(&["CR alone"]);
    user.write("Dockerfile.dockerignore", "a\n[b");
    build(&user, "FROM small")
        .output()
        .assert_refused(&["dockerignore:2:", "is not a valid pattern"]);
}

/// A `COPY` stays cached until a name, a mode or a file's content changes.
#[test]
fn copy_cache_invalidation() {
    let user = user();
    let is_cached = |change: &str| {
        user.host(change);
        let ran = build(&user, "FROM small\nCOPY src /src").output();
        ran.success();
        ran.stderr.contains("COPY src /src (cached)")
    };
    assert!(!is_cached("mkdir src; echo 1 >src/a"));
    assert!(is_cached("touch -d yesterday src/a; touch other"));
    for change in ["echo 2 >src/a", "chmod +x src/a", "mv src/a src/b"] {
        assert!(!is_cached(change), "{change}");
    }
}

/// `COPY` takes a masked file's placeholders, and leaves out one that cannot be parsed.
#[test]
fn copy_masks_secrets() {
    let user = user();
    user.write(".env", "API_KEY=made-up-secret");
    user.write(".env.local", "API_KEY='made-up-secret");
    user.write("app/belljar.toml", "files.mask = ['/db.yml']");
    user.write("app/db.yml", "password: made-up-secret");
    user.write("app/Dockerfile", "FROM small\nCOPY . /");
    let all = build_on_small(&user, "COPY .env* /").top_layer();
    assert!(all[".env"].contains("API_KEY=") && !all[".env"].contains("secret"));
    assert!(!all.contains_key(".env.local"));

    let copy = "FROM small\nCOPY .env* /";
    let ran = build(&user, copy)
        .args(["--unmask=/.env", "-t", "real"])
        .output();
    ran.assert_stderr(&[".env.local (line 1 is malformed)"]);
    assert!(StoredImage::find(&user, "real").top_layer()[".env"].contains("made-up-secret"));

    build(&user, "")
        .args(["-t", "inner", "app"])
        .output()
        .success();
    let inner = StoredImage::find(&user, "inner").top_layer();
    assert!(inner["db.yml"].contains("password: ") && !inner["db.yml"].contains("secret"));
}
