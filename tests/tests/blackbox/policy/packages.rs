//! `--preset packages`, with the real package managers on the host and in the guest.
//!
//! That preset allows the package indexes that the host's package managers are configured for, and
//! the downloads that those indexes link to.

mod slow {
    use std::fs;
    use std::path::{Path, PathBuf};
    use std::process::Command;

    use belljar_tests::mocks::{Mock, reply};
    use belljar_tests::{Scratch, TestCommand, tools};

    use crate::policy::{assert_contains, policy};

    /// Starts a file server for `root`. A directory is answered with its `index.html`, and a file
    /// `NAME.redirect` holds the `Location` for `NAME`.
    fn serve_directory(root: PathBuf) -> Mock {
        Mock::start(move |seen| {
            let path = root.join(seen.path.trim_start_matches('/'));
            match (
                fs::read_to_string(path.with_added_extension("redirect")),
                fs::read(path.join("index.html")),
                fs::read(&path),
            ) {
                (Ok(location), ..) => reply(302, &[("location", &location)], ""),
                (_, Ok(page), _) => reply(200, &[("content-type", "text/html")], page),
                (.., Ok(file)) => reply(200, &[("content-type", "application/octet-stream")], file),
                _ => reply(404, &[], ""),
            }
        })
    }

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
                include_str!("mirrors.py"),
            );
            scratch.host("cd ../mirrors; umask 022; python3 make.py");
            let [index, files] = ["index", "files"]
                .map(|name| serve_directory(scratch.outside("mirrors").join(name)));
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
        /// until an index points to it, and that the script downloads exactly one file from it.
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
            let run = self.files.route(
                &["files.test", "stranger.test"],
                self.index.route(&["index.test"], self.scratch.run()),
            );
            let output = self
                .with_preset(run)
                .args(volumes)
                .sh(&script)
                .timeout(900)
                .output()
                .success();
            let downloads = self.files.seen();
            assert!(
                matches!(&downloads[..], [only] if only.method == "GET"),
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
        let script = "npm install --no-audit --no-fund --no-update-notifier jam >&2; node -e 'require(\"jam\")'";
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

        let without_tools = policy(&scratch, "show --preset packages")
            .env("PATH", scratch.home.join("empty"))
            .output();
        assert!(!without_tools.success().contains("allow"));
        without_tools.assert_stderr(&["nothing is allowed for npm: the host has no `npm`"]);
    }
}
