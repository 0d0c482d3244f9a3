//! A small project in each language, from `belljar init` to its tests, compared with the host.

use std::env;
use std::path::PathBuf;

use belljar_tests::{TestCommand, tools};

use super::{MirrorUser, named_index_host};
use crate::policy::packages::{route_allowed_hosts, serve_directories};
use crate::policy::policy;

/// The tools' own calls for audits, updates and interpreters.
const QUIET: &str = "export npm_config_audit=false npm_config_update_notifier=false \
                     PIP_DISABLE_PIP_VERSION_CHECK=1 UV_PYTHON_DOWNLOADS=never";

struct Project<'a> {
    /// The directories that come first on the user's `PATH`.
    path: &'a [PathBuf],
    files: &'a [(&'a str, &'a str)],
    install: &'a str,
    test: &'a str,
}

impl Project<'_> {
    /// Installs and tests the project in a copy on the host, and then in two sandboxes. Checks that
    /// the test prints the same, that nothing is refused, and that the second sandbox downloads
    /// nothing. Returns what the test prints.
    fn compare(&self) -> String {
        let user = MirrorUser::new(named_index_host);
        let scratch = &user.scratch;
        let roots = ["files", "index"].map(|name| scratch.outside("mirrors").join(name));
        let mirror = serve_directories(roots.into());
        let url = format!("http://127.0.0.1:{}", mirror.port);
        let maven = format!(
            "<settings><mirrors><mirror><id>ours</id><mirrorOf>*</mirrorOf>\
             <url>{url}/maven</url></mirror></mirrors></settings>"
        );
        scratch.write(scratch.home.join(".m2/settings.xml"), maven);
        let copy = scratch.outside("copy");
        for (name, text) in self.files {
            scratch.write(name, text);
            scratch.write(copy.join(name), text);
        }

        let inherited = env::var_os("PATH").unwrap();
        let path = self.path.iter().cloned();
        let path = env::join_paths(path.chain(env::split_paths(&inherited))).unwrap();
        let rustup = env::var_os("RUSTUP_HOME")
            .map_or_else(|| env::home_dir().unwrap().join(".rustup"), PathBuf::from);
        let as_user = |command: TestCommand| {
            command
                .env("PATH", &path)
                .env("RUSTUP_HOME", &rustup)
                .env("GOPROXY", format!("{url}/go"))
                .env("GOSUMDB", "off")
                .env("UV_DEFAULT_INDEX", "http://index.test/simple")
                .timeout(1800)
        };
        let install = format!("{QUIET}; {{ {}; }} >&2", self.install);
        let test = format!("{QUIET}; {}", self.test);
        let expected = as_user(scratch.command("sh").into())
            .dir(copy)
            .env("http_proxy", &url)
            .env("XDG_CACHE_HOME", scratch.outside("cache"))
            .env(
                "MAVEN_OPTS",
                format!("-Duser.home={}", scratch.home.display()),
            )
            .args(["-ec", &format!("{install}; {test}")])
            .output()
            .success();

        as_user(scratch.belljar(["init", "--yes"]))
            .output()
            .success();
        // This builds the tools' layers, for which the distribution's own archive is needed.
        as_user(scratch.run()).sh("true").output().success();
        let in_sandbox = |script: &str| {
            let show = as_user(policy(scratch, "show --json"));
            let run = route_allowed_hosts(show, &mirror, as_user(scratch.run()));
            let ran = mirror.route(&["files.test"], run).sh(script).output();
            assert!(!ran.stderr.contains("belljar allow"), "{}", ran.stderr);
            ran.success()
        };
        in_sandbox(&install);
        let requests = mirror.seen().len();
        assert_eq!(in_sandbox(&test), expected);
        assert_eq!(mirror.seen().len(), requests, "the downloads are kept");
        expected
    }
}

#[test]
fn node() {
    let manifest = r#"{"scripts": {"test": "node test.js"}, "dependencies": {"jam": "1"}}"#;
    let project = Project {
        path: &[tools::conda("nodejs", "22")],
        files: &[("package.json", manifest), ("test.js", "require('jam')")],
        install: "npm install",
        test: "npm test --silent",
    };
    assert_eq!(project.compare(), "jam from npm\n");
}

#[test]
fn python() {
    let manifest = "[project]\nname = 'app'\nversion = '1'\nrequires-python = '>=3.12'\ndependencies = ['jam']";
    let project = Project {
        path: &[tools::conda("python", "3.12"), tools::conda("uv", "0")],
        files: &[("pyproject.toml", manifest), ("check.py", "import jam")],
        install: "uv sync",
        test: "uv run --no-sync check.py",
    };
    assert_eq!(project.compare(), "jam from pip\n");
}

#[test]
fn rust() {
    let manifest = "[package]\nname = 'app'\nedition = '2021'\n[dependencies]\njam = '1'";
    let source = r#"fn main() { jam::spread(); println!("spread") }"#;
    let project = Project {
        path: &[],
        files: &[("Cargo.toml", manifest), ("src/main.rs", source)],
        install: "cargo fetch",
        test: "cargo run -q",
    };
    assert_eq!(project.compare(), "spread\n");
}

#[test]
fn go() {
    let manifest = "module app\n\ngo 1.19\n\nrequire jam.test/jam v1.0.0\n";
    let source = "package main\nimport \"jam.test/jam\"\nfunc main() { println(jam.Text) }\n";
    let project = Project {
        path: &[],
        files: &[("go.mod", manifest), ("main.go", source)],
        install: "export GOFLAGS=-modcacherw; go mod tidy; go mod download",
        test: "go run . 2>&1",
    };
    assert_eq!(project.compare(), "jam from Go\n");
}

/// Maven gets the parent from the mirror. Its plugins are in no mirror, so `java` runs the test.
#[test]
fn java() {
    let manifest = "<project><modelVersion>4.0.0</modelVersion><artifactId>app</artifactId><parent>\
                    <groupId>test.jam</groupId><artifactId>jam</artifactId><version>1.0</version>\
                    </parent><name>${text}</name></project>";
    let source =
        r#"class Main { public static void main(String[] a) { System.out.println("ran"); } }"#;
    let project = Project {
        path: &[],
        files: &[("pom.xml", manifest), ("Main.java", source)],
        install: "mvn -B validate",
        test: "mvn -B validate | grep -o 'jam from Maven'; java Main.java",
    };
    assert_eq!(project.compare(), "jam from Maven\nran\n");
}

#[test]
fn c() {
    let source = "#include <stdio.h>\nint main(void) { puts(\"ran\"); }\n";
    let project = Project {
        path: &[],
        files: &[
            ("Makefile", "main:\ntest: main\n\t./main\n"),
            ("main.c", source),
        ],
        install: "make",
        test: "make -s test",
    };
    assert_eq!(project.compare(), "ran\n");
}
