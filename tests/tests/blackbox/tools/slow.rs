//! Real toolchains in the `base` image, compared with the host.

use std::env;
use std::ffi::OsString;
use std::path::PathBuf;

use belljar_tests::{Scratch, TestCommand, tools};

/// Returns this process's `PATH`, after `directories`.
fn path_with(directories: &[PathBuf]) -> OsString {
    let rest = env::var_os("PATH").unwrap();
    env::join_paths(directories.iter().cloned().chain(env::split_paths(&rest))).unwrap()
}

/// Returns the host's shell for `script`, with no network.
fn offline_shell(scratch: &Scratch, script: &str) -> TestCommand {
    let unshare = TestCommand::from(scratch.command("unshare"));
    unshare.args(["--map-current-user", "--net", "sh", "-ec", script])
}

const ADDON: &str = "#include <node_api.h>
NAPI_MODULE_INIT() { napi_value answer; napi_create_int32(env, 42, &answer); return answer; }
";
const EXTENSION: &str = r#"#include <Python.h>
static PyModuleDef module = { PyModuleDef_HEAD_INIT, "native", "from C" };
PyMODINIT_FUNC PyInit_native(void) { return PyModule_Create(&module); }
"#;

/// The sandbox allows no host, and the tools need no build step.
#[test]
fn host_environments_work() {
    let node = tools::conda("nodejs", "22");
    let python = tools::conda("python", "3.12");
    let path = path_with(&[node.clone(), python.clone()]);
    let scratch = Scratch::new();
    scratch.write("addon.c", ADDON);
    scratch.write("native.c", EXTENSION);
    let on_host = |script: &str| {
        let shell = offline_shell(&scratch, script).env("PATH", &path);
        shell.output().success()
    };
    on_host(&format!(
        "python3 -m venv --without-pip .venv; mkdir -p node_modules/native
         cc -shared -fPIC -I{0}/../include/node addon.c -o node_modules/native/index.node
         cc -shared -fPIC -I{1}/../include/python3.12 native.c -o .venv/lib/python3.12/site-packages/native.so",
        node.display(),
        python.display()
    ));

    let script = r#"node --version; npm --version; python3 --version
        node -p 'require("native") + " " + process.execPath'
        .venv/bin/python -c 'import native, ssl, sqlite3, ctypes, sys; print(native.__doc__, sys.base_prefix)'"#;
    let run = scratch.run().env("PATH", &path).arg("--tool=node,python");
    let ran = run.sh(script).timeout(900).output();
    assert_eq!(ran.success(), on_host(script));
    assert!(ran.text().contains("\n42 ") && ran.text().contains("\nfrom C "));
    assert_only_copies(&ran.stderr);

    let text = "directory = 'empty'\ntools = ['node', 'python']\ncommand = ['node', '--version']";
    scratch.write("../empty/file", "");
    let job = crate::jobs::job(&scratch, text).env("PATH", &path);
    job.timeout(900).output().success();
    assert_eq!(scratch.read("../out/stdout.log"), on_host("node --version"));
}

#[test]
fn go_and_java_equal_the_hosts() {
    let path = path_with(&[tools::conda("go-nocgo", "1"), tools::conda("openjdk", "21")]);
    let scratch = Scratch::new();
    let script = "go telemetry off; go version; go list -f '{{.Dir}} {{.GoFiles}}' errors
        java --version; javac --version";
    let run = scratch.run().env("PATH", &path).arg("--tool=go,java");
    let ran = run.sh(script).timeout(900).output();
    let host = offline_shell(&scratch, script).env("PATH", &path);
    assert_eq!(ran.success(), host.output().success());
    assert_only_copies(&ran.stderr);
}

/// Asserts that a start has installed no tool, which is the only way in which it downloads one.
#[track_caller]
fn assert_only_copies(stderr: &str) {
    assert!(stderr.contains("(the host's, from "), "{stderr}");
    for source in ["distribution", "downloaded", "the image's own"] {
        assert!(!stderr.contains(source), "{stderr}");
    }
}

/// Rust is rustup's, and the C compiler that it links with is the distribution's.
#[test]
fn rust_builds_with_distributions_cc() {
    let rustup = env::var_os("RUSTUP_HOME")
        .map_or_else(|| env::home_dir().unwrap().join(".rustup"), PathBuf::from);
    let scratch = Scratch::new();
    scratch.write("main.rs", r#"fn main() { println!("linked") }"#);
    let script = "rustc --version; cargo --version; rustc main.rs; ./main";
    let run = scratch.run().env("RUSTUP_HOME", &rustup).arg("--tool=rust");
    let ran = run.sh(script).timeout(1800).output();
    let host = offline_shell(&scratch, script).env("RUSTUP_HOME", &rustup);
    assert_eq!(ran.success(), host.output().success());
    ran.assert_stderr(&["(from the image's distribution), rust "]);
}

/// apt is asked what it offers, and nothing is installed.
#[test]
fn distribution_lacks_version() {
    let scratch = Scratch::new();
    let ran = scratch
        .run()
        .arg("--tool=go@0.5")
        .sh("true")
        .timeout(900)
        .output();
    ran.assert_refused(&["go 0.5 is not available", "from the image's distribution"]);
}
