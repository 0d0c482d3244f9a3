//! `RUN` with mounts, here-documents and `--network`, in real guests.

use belljar_tests::TestCommand;
use belljar_tests::mocks::Mock;

use super::{StoredImage, build, build_on_small, user};
use crate::images::User;

const SECRET: &str = "made-up-0123456789-secret";

/// Asserts that no file in the cache or the state directory has [`SECRET`].
#[track_caller]
fn assert_secret_is_not_stored(user: &User) {
    let search = format!("grep -rlF -e {SECRET} ../cache ../state || test $? = 1");
    assert_eq!(user.host(&search), "");
}

/// One step has every kind of mount. None of them reaches the layer, and the cache comes back.
#[test]
fn each_kind_of_mount() {
    let user = user();
    user.write("src/input", "one\n");
    user.write("src/.env", format!("API_KEY={SECRET}\n"));
    let token = user.write(user.outside("token"), format!("{SECRET}\n"));
    let dockerfile = r#"
FROM small AS tools
COPY <<END /opt/tool
from a stage
END
FROM small
ARG CACHE=/var/cache/app
WORKDIR /out
RUN --mount=type=cache,target=$CACHE,uid=500 --mount=source=src,target=/src \
    --mount=type=tmpfs,target=/src/tmp,size=1m --mount=from=tools,src=/opt/tool,dst=tool,rw \
    --mount=type=secret,id=token --mount=type=secret,id=token,env=COPY \
    --mount=type=secret,id=login,target=/login/file,uid=500,mode=0440 \
    --mount=type=secret,id=absent --mount=type=ssh <<END
#!/bin/sh -e
cat /src/input >>$CACHE/list; cat $CACHE/list tool >result; echo changed >tool
stat -c '%a %u' $CACHE /run/secrets/* /login/file >>result
touch /src/new || head -c 2000000 /dev/zero >/src/tmp/big || echo refused twice >>result
cat /run/secrets/token /src/.env; test "$(cat /run/secrets/token)" = $COPY; echo ${#COPY} >>result
test "$(cat /login/file)" = "$LOGIN"
END
"#;
    let built = || {
        let command = build(&user, dockerfile).env("LOGIN", format!("login-{SECRET}"));
        let command = command.arg(format!("--build-secret=id=token,src={}", token.display()));
        let login = ["--secret=LOGIN@a.test", "--add-host=a.test:127.0.0.1:9"];
        command.args(login).arg("--verbose").output()
    };
    let rest = "from a stage\n755 500\n400 0\n440 500\nrefused twice\n26";
    let first = built();
    let layer = StoredImage::find(&user, &first.success()).top_layer();
    assert_eq!(layer["out/result"], format!("644 0:0 one\n{rest}"));
    assert_eq!(Vec::from_iter(layer.keys()), ["out", "out/result"]);
    first.assert_stderr(&["| *************************", "| API_KEY="]);
    assert!(!first.stderr.contains(SECRET));
    assert_secret_is_not_stored(&user);

    // A secret's value is no part of the cache key, and a bind mount's files are.
    user.write(&token, SECRET.replace('0', "1") + "\n");
    assert_eq!(built().success(), first.success());
    user.write("src/input", "two\n");
    let layer = StoredImage::find(&user, &built().success()).top_layer();
    assert_eq!(layer["out/result"], format!("644 0:0 one\ntwo\n{rest}"));
}

/// A mount without a target covers the working directory, which cannot be the root.
#[test]
fn default_target() {
    let user = user();
    user.write("input", "found");
    let run = "RUN --mount=type=bind cat input >/output";
    let ran = build(&user, &format!("FROM small\n{run}")).output();
    ran.assert_refused(&["Dockerfile:2", "a target other than /"]);
    let layer = build_on_small(&user, &format!("WORKDIR /w\n{run}")).top_layer();
    assert_eq!(layer["output"], "644 0:0 found");
}

/// The first project fills its cache, and then builds a file that is the same as the second's.
#[test]
fn layer_from_a_cache_stays_in_its_project() {
    let user = user();
    let read = "FROM small\nRUN --mount=type=cache,target=/cache ls /cache >/seen\n";
    let fill =
        "FROM small AS fill\nRUN --mount=type=cache,target=/cache touch /cache/planted /done\n";
    let seen = |command: TestCommand| {
        let layer = StoredImage::find(&user, &command.output().success()).top_layer();
        layer["seen"].clone()
    };
    build(&user, fill).output().success();
    assert_eq!(seen(build(&user, read)), "644 0:0 planted");
    user.write(user.outside("other/Dockerfile"), read);
    let elsewhere = build(&user, read).dir(user.outside("other"));
    assert_eq!(seen(elsewhere), "644 0:0");
}

/// A step that stores a secret, or only the token in it, gets no layer. Its logs lack the secret.
#[test]
fn secret_reaches_no_layer_or_log() {
    let user = user();
    let settings = format!("always-auth=true\n//a.test/:_authToken={SECRET}\n");
    let run = |script: &str| {
        let mounts = "--mount=type=secret,id=rc,required --mount=type=cache,target=/cache";
        let token = "t=$(sed -n 's/.*Token=//p' /run/secrets/rc)";
        build(
            &user,
            &format!("FROM small\nRUN {mounts} {token}; {script}"),
        )
    };
    let with_secret = |script: &str| {
        let command = run(script).args(["--build-secret=id=rc,env=RC", "-q"]);
        let ran = command.env("RC", &settings).output();
        assert!(!ran.stderr.contains(&SECRET[..10]), "{}", ran.stderr);
        assert_secret_is_not_stored(&user);
        ran
    };
    run("true")
        .output()
        .assert_refused(&["requires the secret rc", "--build-secret id=rc"]);
    with_secret("echo $t >/kept").assert_refused(&["left the secret rc in /kept"]);
    with_secret("echo $t >/cache/kept").success();
    // The secret straddles the point at which a long line is split.
    let script = "printf '%990s%s\\n' '' $t; wget http://a.test/$t";
    with_secret(script).assert_refused(&["exited with 1", "**********"]);
    assert!(user.host("grep -rhI a.test ../state").contains("/***"));
}

/// Here-documents reach the shell, and `--network=none` overrides the policy.
#[test]
fn here_documents_without_network() {
    let user = user();
    let mock = Mock::text("reached");
    let dockerfile = "FROM small AS parent\nONBUILD RUN --network=none <<-ONE cat >/a && \
                      cat <<'TWO' >>/a; wget -O- a.test >>/a || echo offline >>/a\n\
                      \t# $((1 + 1))\n\tONE\n$HOME\nTWO\nFROM parent";
    let command = mock.route(&["a.test"], build(&user, dockerfile));
    let id = command.arg("--allow=a.test").output().success();
    let layer = StoredImage::find(&user, &id).top_layer();
    assert_eq!(layer["a"], "644 0:0 # 2\n$HOME\noffline");
    assert_eq!(mock.connections(), 0);
}
