//! The real package managers, on the host and in the guest.

mod projects;

use std::path::{Path, PathBuf};
use std::process::Command;

use belljar_tests::mocks::Mock;
use belljar_tests::{Scratch, TestCommand, tools};

use super::{route_allowed_hosts, serve_directories};
use crate::policy::{assert_contains, policy};

/// A user whose package managers are configured for the mirror `index`. Its indexes point to
/// packages on a second mirror, `files`.
struct MirrorUser {
    scratch: Scratch,
    index: Mock,
    files: Mock,
}

impl MirrorUser {
    /// Builds a package `jam` for apt, npm, pip and cargo, starts both mirrors, and writes the
    /// user's configuration for all four. `index_host` maps the index's port to its host in the
    /// user's configuration.
    fn new(index_host: fn(u16) -> String) -> Self {
        let scratch = Scratch::new();
        scratch.write(
            scratch.outside("mirrors/make.py"),
            include_str!("../mirrors.py"),
        );
        scratch.host("cd ../mirrors; umask 022; python3 make.py");
        let [index, files] = ["index", "files"]
            .map(|name| serve_directories(vec![scratch.outside("mirrors").join(name)]));
        let url = format!("http://{}", index_host(index.port));
        let sources = scratch.home.join("apt.list");
        for (name, text) in [
            ("apt.list", format!("deb [trusted=yes] {url}/apt ./\n")),
            (
                "apt.conf",
                format!("Dir::Etc::sourcelist {sources:?};\nDir::Etc::sourceparts \"-\";\n"),
            ),
            (".npmrc", format!("registry={url}/npm/\n")),
            (
                ".config/pip/pip.conf",
                format!(
                    "[global]\nindex-url = {url}/simple\ntrusted-host =\n  index.test\n  files.test\n"
                ),
            ),
            (
                ".cargo/config.toml",
                format!(
                    "source.crates-io.replace-with = 'ours'\nsource.ours.registry = 'sparse+{url}/cargo/'\n"
                ),
            ),
        ] {
            scratch.write(scratch.home.join(name), text);
        }
        Self {
            scratch,
            index,
            files,
        }
    }

    /// Adds `--preset packages` to `command`, and makes apt read this user's configuration.
    fn with_preset(&self, command: TestCommand) -> TestCommand {
        command
            .env("APT_CONFIG", self.scratch.home.join("apt.conf"))
            .args(["--preset", "packages"])
    }

    /// Runs `script` in a guest and returns its stdout. Checks that `files.test` is refused
    /// until an index points to it, and that the script downloads only `jam` from it.
    /// Also checks that uploads and unlisted downloads stay refused. `volumes` are mounted
    /// read-only.
    fn install(&self, volumes: &[(PathBuf, &str)], script: &str) -> String {
        let volumes = volumes.iter().flat_map(|(source, target)| {
            ["-v".to_owned(), format!("{}:{target}:ro", source.display())]
        });
        let script = format!(
            "refused() {{ test $(curl -s -o /dev/null -w '%{{http_code}}' \"$@\") = 403; }}
             refused http://files.test/npm/jam.tgz
             cd /tmp; {script}
             for name in apt npm pip cargo; do refused -d data http://files.test/$name/a; done
             refused http://files.test/theirs/a
             refused http://stranger.test/npm/jam.tgz
             refused -X PUT http://index.test/npm/jam"
        );
        let show = self.with_preset(policy(&self.scratch, "show --json"));
        let run = route_allowed_hosts(show, &self.index, self.scratch.run());
        let run = self.files.route(&["files.test", "stranger.test"], run);
        let output = self
            .with_preset(run)
            .args(volumes)
            .sh(&script)
            .timeout(900)
            .output()
            .success();
        let downloads = self.files.seen();
        assert!(
            !downloads.is_empty() && downloads.iter().all(|it| it.path.contains("jam")),
            "{downloads:?}"
        );
        output
    }
}

/// Returns `index.test`, for a mirror that is configured by name and not by its loopback port.
fn named_index_host(_port: u16) -> String {
    "index.test".into()
}

/// Runs `script` in the real user's environment, and returns the path that it prints.
fn host_path(script: &str) -> PathBuf {
    let printed = TestCommand::from(Command::new("sh"))
        .args(["-ec", script])
        .output()
        .success();
    Path::new(printed.trim()).canonicalize().unwrap()
}

/// A script that installs the package `jam`, and prints its file.
const APT: &str =
    "sudo apt-get -qq update >&2; sudo apt-get -qq install jam >&2; cat /usr/share/jam";

#[test]
fn apt_follows_mirror_redirect() {
    assert_eq!(
        MirrorUser::new(named_index_host).install(&[], APT),
        "jam from apt\n"
    );
}

#[test]
fn npm_uses_users_registry() {
    let script =
        "npm install --no-audit --no-fund --no-update-notifier jam >&2; node -e 'require(\"jam\")'";
    assert_eq!(
        MirrorUser::new(named_index_host).install(
            &[(tools::node(), "/opt/node")],
            &format!("{}; {script}", tools::USE_NODE)
        ),
        "jam from npm\n"
    );
}

#[test]
fn pip_uses_loopback_index() {
    let script = "python3 $(ls /usr/share/python-wheels/pip-*.whl)/pip install --disable-pip-version-check --target lib jam >&2
                  PYTHONPATH=lib python3 -c 'import jam'";
    assert_eq!(
        MirrorUser::new(|port| format!("127.0.0.1:{port}")).install(&[], script),
        "jam from pip\n"
    );
}

#[test]
fn cargo_uses_users_registry() {
    let toolchain = (host_path("rustc --print sysroot"), "/opt/rust");
    let script = "PATH=/opt/rust/bin:$PATH; cargo new -q --vcs none --lib app; cd app; echo 'jam = \"1\"' >> Cargo.toml
                  echo 'pub use jam::spread;' > src/lib.rs; cargo check -q; echo built";
    assert_eq!(
        MirrorUser::new(named_index_host).install(&[toolchain], script),
        "built\n"
    );
}

/// Settings and programs in the workspace do not affect the preset, and no password is passed
/// on.
#[test]
fn workspace_settings_are_ignored() {
    let user = MirrorUser::new(|_| "me:canary@index.test".into());
    let scratch = &user.scratch;
    scratch.write(
        scratch.home.join(".npmrc"),
        "registry=http://index.test/npm/\n//index.test/npm/:_authToken=canary",
    );
    scratch.write(".npmrc", "registry=http://planted.test/");
    scratch.write("pip.conf", "[install]\nindex-url = http://planted.test/");
    scratch.write(
        ".cargo/config.toml",
        "registries.planted.index = 'sparse+http://planted.test/'",
    );
    scratch.host("mkdir bin; for name in npm pip3 apt-get; do printf '#!/bin/sh\\ntouch %s/ran' $PWD > bin/$name; done; chmod +x bin/*");
    let search = format!(
        "{}/bin:{}",
        scratch.workspace.display(),
        std::env::var("PATH").unwrap()
    );
    let show = user
        .with_preset(policy(scratch, "show --json"))
        .env("PATH", search)
        .env("PIP_CONFIG_FILE", scratch.workspace.join("pip.conf"));
    let ran = show.output();
    let shown = ran.success();
    assert_contains(&shown, &["/apt/**", "/npm/**", "/simple/**", "/cargo/**"]);
    assert!(
        !shown.contains("planted") && !shown.contains("canary"),
        "{shown}"
    );
    assert!(!scratch.workspace.join("ran").exists());
    ran.assert_stderr(&["stays on the host"]);
}

/// With no configuration, each package manager is asked for its default registry.
#[test]
fn defaults_come_from_each_tool() {
    let scratch = Scratch::new();
    let tools = host_path("echo $(rustc --print sysroot)/bin");
    let search = format!("{}:{}", tools.display(), std::env::var("PATH").unwrap());
    let shown = policy(&scratch, "show --preset packages")
        .env("PATH", search)
        .output()
        .success();
    assert_contains(
        &shown,
        &[
            "index = \"redirects\"",
            "index = \"npm\"",
            "index = \"pip\"",
            "index = \"cargo\"",
        ],
    );

    // Without any tool on the host, `base` gives what it has, and the notice names each host.
    scratch.guest("true");
    let without_tools = policy(&scratch, "show --json --preset packages")
        .env("PATH", scratch.home.join("empty"))
        .output();
    let hosts = super::allowed_hosts(&without_tools.success());
    assert!(hosts.len() >= 3, "apt's, and pip's two: {hosts:?}");
    without_tools.assert_stderr(&Vec::from_iter(hosts.iter().map(String::as_str)));
    without_tools.assert_stderr(&["belljar's own image", "(apt)", "(pip)"]);
}

/// Each of these reads another file, and the user has configured only npm.
#[test]
fn pnpm_yarn_and_corepack_follow_npm() {
    let managers = tools::cached("js-managers-1", |directory| {
        let packages =
            "pnpm10@npm:pnpm@10 @pnpm/exe.linux-x64@12 yarn@1 @yarnpkg/cli-dist@4 corepack@0.34";
        let flags = "--no-audit --no-fund --no-update-notifier --ignore-scripts --no-bin-links";
        tools::install(
            directory,
            &format!("npm install --prefix . {flags} {packages}"),
        );
    });
    let script = r#"
        m=/opt/managers/node_modules
        export YARN_ENABLE_TELEMETRY=0 npm_config_update_notifier=false pnpm_config_update_notifier=false
        try() {
            mkdir "$1"; cd "$1"; echo '{"name": "app"}' > package.json; shift
            "$@" add jam >&2; cd ..
        }
        try pnpm10 node $m/pnpm10/bin/pnpm.cjs; node pnpm10/node_modules/jam
        try pnpm12 $m/@pnpm/exe.linux-x64/pnpm; node pnpm12/node_modules/jam
        try yarn1 node $m/yarn/bin/yarn.js --non-interactive; node yarn1/node_modules/jam
        # Yarn needs a list of hosts for plain HTTP. Ours has the index, and the user's replaces it.
        node $m/@yarnpkg/cli-dist/bin/yarn.js config get unsafeHttpWhitelist | grep -q index.test
        export YARN_NODE_LINKER=node-modules YARN_UNSAFE_HTTP_WHITELIST=index.test,files.test
        try yarn4 node $m/@yarnpkg/cli-dist/bin/yarn.js; node yarn4/node_modules/jam
        COREPACK_INTEGRITY_KEYS=0 node $m/corepack/dist/corepack.js pnpm@9.0.0"#;
    let volumes = [(tools::node(), "/opt/node"), (managers, "/opt/managers")];
    let user = MirrorUser::new(named_index_host);
    assert_eq!(
        user.install(&volumes, &format!("{}; {script}", tools::USE_NODE)),
        "jam from npm\n".repeat(4) + "pnpm from the mirror\n"
    );
}

/// The host has no uv, so the guest's follows pip. A second run needs no download.
#[test]
fn uv_follows_pip() {
    let user = MirrorUser::new(named_index_host);
    let volumes = [(tools::conda("uv", "0"), "/opt/uv")];
    let install = "/opt/uv/uv pip install --no-python-downloads --target lib jam";
    let check = "PYTHONPATH=lib python3 -c 'import jam'";
    let first = user.install(&volumes, &format!("{install} >&2; {check}"));
    assert_eq!(first, "jam from pip\n");

    let volume = format!("{}:/opt/uv:ro", volumes[0].0.display());
    let offline = format!("cd /tmp; {install} --offline -i http://index.test/simple >&2; {check}");
    let second = user.scratch.run().args(["-v", &volume]).sh(&offline);
    assert_eq!(second.output().success(), first);
}
