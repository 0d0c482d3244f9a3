//! `--tool`, with made-up toolchains whose programs are shell scripts. `slow` has real ones.

mod slow;

use belljar_tests::Scratch;
use serde_json::json;

use crate::images::fixtures::TestImage;
use crate::images::{User, shell_layer};

/// Fills the home directory with toolchains and credentials. A program leaves `../ran` if it is run
/// on the host, where it can see that directory.
const INSTALL: &str = r##"
outside=$(dirname "$PWD"); cd ../home
put() { mkdir -p "$(dirname "$1")"; printf '%b\n' "$2" >"$1"; }
program() { put "$1" "#!/bin/sh\n[ ! -d $outside/state ] || touch $outside/ran\necho $2"; chmod 700 "$1"; }
node() {
    program $1/bin/node v$2.1.0
    program $1/lib/node_modules/npm/cli.js npm-of-$2
    ln -s ../lib/node_modules/npm/cli.js $1/bin/npm
    put $1/lib/node_modules/npm/package.json {}
    put $1/include/node/node_version.h "NODE_MAJOR_VERSION $2\n#define NODE_MINOR_VERSION 1\n#define NODE_PATCH_VERSION 0"
}
node .nvm/versions/node/v20.1.0 20
node .nvm/versions/node/v22.1.0 22
node private 24
rust=.rustup/toolchains/stable-x86_64-unknown-linux-gnu
program $rust/bin/rustc rustc-1.90.0
put $rust/lib/rustlib/manifest-rustc-x86_64 file:lib/libLLVM-rust-1.90.0-stable
java=.sdkman/candidates/java/21.0.2-tem maven=.sdkman/candidates/maven/3.9.9
program $java/bin/javac javac-21.0.2
put $java/release 'JAVA_VERSION="21.0.2"'
program $maven/bin/mvn 'maven-in-${JAVA_HOME##*/}'
put $maven/lib/maven-core-3.9.9.jar ''
for file in .npmrc .cargo/credentials.toml .cargo/config.toml .m2/settings.xml $maven/conf/settings.xml \
    .nvm/versions/node/v20.1.0/etc/npmrc .nvm/versions/node/v20.1.0/lib/node_modules/npm/npmrc; do
    put $file made-up-credential
done
ln -s "$PWD/.cargo/credentials.toml" $rust/lib/rustlib/linked
"##;

/// Returns a user with the toolchains of [`INSTALL`] and the image `small`. That has a made-up C
/// compiler, no package manager, and a private directory at the path of the host's home.
fn user() -> User {
    let user = User::new();
    user.host(INSTALL);
    let mut root = shell_layer()
        .with(0o700, 0, 0)
        .dir(&user.home.to_str().unwrap()[1..])
        .file("etc/profile", "PATH=/bin; . /etc/profile.d/*.sh\n")
        .file("etc/passwd", "app:x:500:600::/home/app:/bin/sh\n");
    for name in ["bin/cc", "bin/c++", "bin/make", "bin/pkg-config"] {
        root = root
            .with(0o755, 0, 0)
            .file(name, "#!/bin/sh\necho 12.3.4\n");
    }
    user.import("small", &TestImage::new([root], json!({ "User": "app" })));
    user
}

#[test]
fn host_toolchains() {
    let user = user();
    user.write(".nvmrc", "20.1\n");
    user.write(".java-version", "21.0.2-tem\n");
    let script = r#"id -u; node; npm; rustc; javac; mvn; sh -lc node
        touch "$(dirname "$(command -v node)")/installed""#;
    let printed =
        "500\nv20.1.0\nnpm-of-20\nrustc-1.90.0\njavac-21.0.2\nmaven-in-21.0.2-tem\nv20.1.0\n";
    let tools = "--tool=node,rust@stable,java,maven@3.9.9";

    let first = user
        .run_in("small")
        .args([tools, "--name=kept"])
        .sh(script)
        .output();
    assert_eq!(first.success(), printed);
    let sources = [
        "cc 12.3.4 (the image's own)",
        "node 20.1.0 (the host's, from ",
        "rust 1.90.0 (the host's, from ",
    ];
    first.assert_stderr(&sources);
    assert!(!user.outside("ran").exists(), "a program ran on the host");
    let search =
        "grep -rlsF made-up-credential ../cache/belljar/steps ../cache/belljar/images || true";
    assert_eq!(user.host(search), "");
    assert_ne!(
        user.host(&search.replace("made-up-credential", "npm-of-20")),
        ""
    );

    // A kept sandbox has its tools even when the host no longer does.
    user.host("rm -r ../home/.nvm");
    user.own(user.belljar(["start", "kept"])).output().success();
    user.own(user.belljar(["wait", "kept"])).output().success();
    assert_eq!(
        user.own(user.belljar(["logs", "kept"])).output().success(),
        printed
    );
}

/// The project and the user's `PATH` lead to a whole toolchain, which must stay on the host.
#[test]
fn hostile_version_file() {
    let user = user();
    let private = user.home.join("private");
    user.write(".nvmrc", private.to_str().unwrap());
    user.write(".tool-versions", "nodejs ../../../private\n");
    user.host("mkdir bin; ln -s ../../home/private/bin/node bin");
    let path = format!(
        "{}/bin:{}",
        user.workspace.display(),
        std::env::var("PATH").unwrap()
    );
    user.write(".node-version", "22.1.0||24.1.0\n");

    let run = || user.run_in("small").env("PATH", &path).arg("--tool=node");
    let script = format!("node; test ! -e {}; cargo build", private.display());
    let ran = run().sh(&script).output();
    assert_eq!(ran.exited(127), "v22.1.0\n");
    ran.assert_stderr(&["the guest has no `cargo`", "--tool rust"]);
    assert!(!user.outside("ran").exists(), "a program ran on the host");

    // The second start finds its image in the cache, and still says what is in it.
    let ran = run().args(["--", "go"]).output();
    ran.exited(127);
    ran.assert_stderr(&[
        "no version is taken from .nvmrc",
        "node 22.1.0",
        "--tool go",
    ]);
}

#[test]
fn unavailable_version_lists_others() {
    let user = user();
    user.write(
        "../home/.config/belljar/tools/own.toml",
        "commands = ['node']
         version_files = [{ file = '.own' }]
         managers = [{ name = 'nvm', root = ['~/.nvm'], installs = ['versions/node/*'] }]
         [[layouts]]
         programs = ['bin/node']
         version = { file = 'include/node/node_version.h', pattern = 'MAJOR_VERSION (\\d+)' }",
    );
    user.write(".own", "21");
    user.run_in("small")
        .arg("--tool=own")
        .sh("true")
        .output()
        .assert_refused(&[
            "own 21, which .own asks for, is not available. There is ",
            "22 in ",
            ", 20 in ",
            "--tool own@VERSION",
        ]);
}

#[test]
fn mistakes_are_explained() {
    let scratch = Scratch::new();
    scratch.write("../home/.config/belljar/tools/typo.toml", "\ncomands = []");
    scratch.write(
        "../home/.config/belljar/tools/wide.toml",
        "commands = ['a']\nlayouts = [{ programs = ['a'], files = ['../b'] }]",
    );
    for (tool, phrase) in [
        ("cargo", "Did you mean rust?"),
        ("nodejs", "Did you mean node?"),
        ("fortran", "Choose one of "),
        ("node@/opt/node", "is not a version of node"),
        ("typo", "typo.toml:2: unknown field `comands`"),
        ("wide", "`../b` must be a relative path"),
    ] {
        let run = scratch.run().args(["--tool", tool]).sh("true");
        run.output().assert_refused(&[phrase]);
    }
}
