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
        let shell = TestCommand::from(scratch.command("sh")).env("PATH", &path);
        shell.args(["-ec", script]).output().success()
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
    assert!(!ran.stderr.contains("distribution"), "{}", ran.stderr);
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
    let host = TestCommand::from(scratch.command("sh")).env("RUSTUP_HOME", &rustup);
    assert_eq!(ran.success(), host.args(["-ec", script]).output().success());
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
