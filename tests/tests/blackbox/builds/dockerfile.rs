//! `belljar image build` on whole Dockerfiles.
//!
//! `user()` has the base image `small`: a shell, the account `app` with user id 500, and a stop
//! signal of `SIGINT`.

use serde_json::json;

use super::{StoredImage, build, build_on_small, user};
use crate::images::fixtures::digest;

/// A multi-stage Dockerfile that uses most instructions. The stage `unused` would fail, so it shows
/// that a stage which is not needed does not run.
pub const STAGES: &str = r#"
ARG BASE=small WHO=nobody
FROM ${BASE} AS tools
ARG WHO
ENV GREETING="hello, $WHO"
WORKDIR /out
SHELL ["/bin/sh", "-ec"]
RUN echo "$GREETING from $PWD" | tee message; \
    # A comment does not end the command.
    ln message twin; mkdir -p /run/made; rm /etc/group

FROM small AS unused
RUN exit 1

FROM tools AS final
USER app
WORKDIR /home/app
COPY --from=tools --chown=app /out/ copy/
RUN ["/bin/sh", "-c", "id -u >me; echo ${WHO:-no argument} >>me"]
ENTRYPOINT ["/bin/sh", "-c"]
CMD ["cd /home/app; cat copy/twin me; stat -c %h copy/twin; echo $GREETING; test ! -e /etc/group"]
"#;

/// Stages run in guests, and a second build runs nothing.
#[test]
fn multi_stage_build_and_cache() {
    let user = user();
    let built = || build(&user, STAGES).args(["-t", "app:v1", "--build-arg", "WHO=you"]);
    let first = built().output();
    first.assert_stderr(&["| hello, you from /out", "stored as app:v1"]);
    // The image's `CMD` prints the copied message, the user id of `app`, the build argument, the
    // link count of `twin`, and the greeting.
    assert_eq!(
        user.run_in("app:v1").output().success(),
        "hello, you from /out\n500\nyou\n2\nhello, you\n"
    );

    let second = built().output();
    assert_eq!(second.success(), first.success());
    // The three steps are the two `RUN`s and the `COPY`.
    assert_eq!(second.stderr.matches("(cached)").count(), 3);
    // In the layer of `tools`, the whiteout `etc/.wh.group` records that `/etc/group` was deleted.
    let tools = built().args(["--target", "tools"]).output().success();
    assert_eq!(
        StoredImage::find(&user, &tools).top_layer_names(),
        "etc etc/.wh.group out out/message out/twin run run/made"
    );
}

/// A failed `RUN` is reported with its line, and no image is stored. No cached step or temporary
/// file is left either, so the only image is still `small`.
#[test]
fn failed_run_names_its_line() {
    let user = user();
    let failed = build(&user, "FROM small\n\nRUN echo the cause; exit 4")
        .arg("-q")
        .output();
    failed.assert_refused(&[
        "Dockerfile:3: RUN echo the cause; exit 4: it exited with 4",
        "| the cause",
    ]);
    assert_eq!(
        [
            user.entries("steps"),
            user.entries("tmp"),
            user.images().len()
        ],
        [0, 0, 1]
    );
}

/// Settings reach the image's configuration, and survive `image save` and `image import`. They add
/// no layer. Also checks that an unused build argument gives a warning, and that saving a missing
/// image leaves no file.
#[test]
fn config_survives_save_and_import() {
    let user = user();
    let dockerfile = "FROM small\nARG PORT=80\nENV A=1 B=2\nENV A=3 C=$A\nLABEL \"a b\"=c\n\
                      EXPOSE $PORT 53/udp\nUSER app:staff\nWORKDIR /etc\nENTRYPOINT serve $A";
    let built =
        build(&user, dockerfile).args(["-t", "app", "--build-arg", "PORT", "--build-arg=TYPO=1"]);
    let built = built.env("PORT", "8080").output();
    built.assert_stderr(&["no ARG is named TYPO"]);
    let stored = StoredImage::find(&user, &built.success());
    let path = "PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";
    let expected = json!({
        "Env": ["A=3", "B=2", "C=1", path], "Labels": { "a b": "c" }, "User": "app:staff",
        "ExposedPorts": { "53/udp": {}, "8080/tcp": {} }, "WorkingDir": "/etc",
        "Entrypoint": ["/bin/sh", "-c", "serve $A"], "Cmd": [], "StopSignal": "SIGINT",
    });
    assert_eq!(
        (&stored.config["config"], stored.layers.len()),
        (&expected, 1)
    );

    user.image(["save", "app", "-o", "app.tar"])
        .output()
        .success();
    user.image(["rm", "app"]).output().success();
    let imported = user.image(["import", "app.tar"]).output();
    assert_eq!(imported.success(), built.success());
    imported.assert_stderr(&["stored as app:latest"]);
    user.image(["save", "absent", "-o", "absent.tar"])
        .output()
        .assert_refused(&["no image"]);
    assert_eq!(user.host("ls -A"), "Dockerfile\napp.tar\n");
}

/// These instructions are recorded in the fields that Docker reads. `ONBUILD` runs in the next build
/// only, and can need a stage that nothing else does.
#[test]
fn recorded_settings_and_onbuild() {
    let user = user();
    let parent = r#"
FROM small
MAINTAINER A <a@a.test>
ARG D=/data
VOLUME $D /b
VOLUME ["/c d"]
STOPSIGNAL 9
HEALTHCHECK --interval=1m30s --retries=2 --timeout=0s CMD test -e $A
ONBUILD ENV A=1
ONBUILD COPY --from=files /$A /"#;
    let id = build(&user, parent).args(["-t", "parent"]).output();
    let config = StoredImage::find(&user, &id.success()).config;
    assert_eq!(config["author"], "A <a@a.test>");
    let settings = &config["config"];
    assert_eq!(
        settings["Volumes"],
        json!({ "/data": {}, "/b": {}, "/c d": {} })
    );
    assert_eq!(settings["StopSignal"], "9");
    assert_eq!(
        settings["Healthcheck"],
        json!({ "Test": ["CMD-SHELL", "test -e $A"], "Interval": 90_000_000_000_u64, "Retries": 2 })
    );
    assert_eq!(
        settings["OnBuild"],
        json!(["ENV A=1", "COPY --from=files /$A /"])
    );

    let child = "FROM scratch AS files\nCOPY Dockerfile /1\nFROM parent\nHEALTHCHECK NONE";
    let child = build_on_small(&user, child);
    assert_eq!(child.top_layer_names(), "1");
    assert_eq!(
        child.config["config"]["Healthcheck"],
        json!({ "Test": ["NONE"] })
    );
    assert_eq!(child.config["config"].get("OnBuild"), None);
}

/// Each step is found under the key that 0.1.0 gave it. The `RUN` would fail if it ran.
#[test]
fn steps_cached_by_first_release() {
    let user = user();
    user.host("echo text >file; chmod 644 file");
    let base = build_on_small(&user, "").config;
    let base = digest(base["rootfs"]["diff_ids"][0].as_str().unwrap().as_bytes());
    let hex = |text: &str| digest(text.as_bytes()).replace("sha256:", "");
    let files = hex("1 false\"file\" File(5) 644\ntext\n");
    let placement =
        r#"Placement { target: "/f", is_directory: false, chown: Some("7"), chmod: Some(493) }"#;
    let path = "PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";
    let argv = r#"["/bin/sh","-c","exit   1"]"#;
    for description in [
        format!(r#"{{"dir":"/","env":["{path}"],"logins":[],"run":{argv},"user":""}}"#),
        format!("copy {files} {placement}"),
        format!(r#"copy ["/bin/sh"] of {base} {placement}"#),
    ] {
        let key = hex(&format!("1 {base} {description}"));
        let empty_layer = format!("steps/{key}/{}", hex(&"\0".repeat(1024)));
        user.write(user.cache().join(empty_layer), [0; 1024]);
    }
    let dockerfile = "FROM small\nRUN exit \\\n  1\nCOPY --chown=7 --chmod=755 file /f\n\
                      COPY --from=small --chown=7 --chmod=755 /bin/sh /f";
    let ran = build(&user, dockerfile).output();
    ran.success();
    assert_eq!(ran.stderr.matches("(cached)").count(), 3, "{}", ran.stderr);
}

/// A mistake in the Dockerfile or the flags is reported before the first `RUN` starts. Each case is
/// appended to two fixed lines, so its own lines count from 3.
#[test]
fn mistakes_refused_before_any_step() {
    let user = user();
    let check = |dockerfile: &str, flags: &[&str], phrases: &[&str]| {
        let ran = build(&user, &format!("FROM small AS one\nRUN true\n{dockerfile}"))
            .args(flags)
            .output();
        ran.assert_refused(phrases);
        assert!(!ran.stderr.contains("RUN true"));
    };
    check(
        "\nADD git@a.test:b.git c",
        &[],
        &["Dockerfile:4: ADD fetches a git repository only"],
    );
    check("", &["--secret", "id=a,src=b"], &["use --build-secret"]);
    check(
        "COPY --from=one a b",
        &[],
        &["Dockerfile:3:", "an earlier stage"],
    );
    check(
        "FROM --platform=linux/arm64 small",
        &[],
        &["only linux/amd64"],
    );
    check(
        "",
        &["--target", "two"],
        &["no stage is named \"two\". The stages are one"],
    );
    check("", &["-t", "Upper"], &["not an image name"]);
    check("", &["-p", "80"], &["this flag is not available in builds"]);
    check("", &["-f", "absent"], &["cannot read \"absent\""]);
    check("", &["-f", "."], &["not a regular file"]);
}

/// A huge sparse file is refused before it is read.
#[test]
fn huge_sparse_file_refused() {
    let user = user();
    // A `COPY` may read 128 GiB. Reading that much would exceed the short timeout below.
    user.host("truncate -s 129G huge");
    let ran = build(&user, "FROM small\nCOPY huge /").timeout(20).output();
    ran.assert_refused(&["Dockerfile:2:", "over 128 GiB"]);
}

/// A Dockerfile cannot get anything that the policy keeps from a guest: a denied registry, a hidden
/// file, or a file outside the project.
///
/// This also checks a limit that is not part of the policy: the total length of the paths that one
/// `COPY` expands to.
#[test]
fn policy_applies_to_dockerfile() {
    let user = user();
    let registry = crate::images::mock_registry::Mock::start(|_| {
        crate::images::mock_registry::Reply::failure(404, "none")
    });
    let denied = build(&user, &format!("FROM {}", registry.reference())).arg("--deny=127.0.0.1");
    denied
        .output()
        .assert_refused(&["the registry 127.0.0.1 is denied"]);
    assert!(registry.requests("").is_empty());

    user.write("app/belljar.toml", "files.hide = ['.env']");
    user.write("app/.env", "canary");
    user.write("app/Dockerfile", "FROM small\nCOPY .env /");
    let in_app = || user.image(["build", "app"]).output();
    in_app().assert_refused(&["is not in the build's context"]);

    // With 100 links to their own directory, `*/*` matches 10,000 paths. Each gets a name of
    // 100,000 bytes, which makes about 1 GB of paths against a limit of 512 MiB.
    user.host("for n in $(seq 100); do ln -s . app/$n; done");
    user.write(
        "app/Dockerfile",
        format!("FROM small\nCOPY */*/{} /", "a".repeat(100_000)),
    );
    in_app().assert_refused(&["take over 512 MiB"]);

    user.host("echo canary >../private; ln -sf ../../private app/Dockerfile");
    in_app().assert_refused(&["a link that leads out of the project"]);
}
