//! Finds the binary under test, and installs third-party tools in the tests' cache.

use std::env;
use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::process::Command;

use rustix::process::Pid;

use crate::TestCommand;

/// Returns the path of the `belljar` binary. Panics if it has not been built.
pub fn binary() -> PathBuf {
    let beside_tests = || {
        env::current_exe()
            .unwrap()
            .ancestors()
            .nth(2)
            .unwrap()
            .join("belljar")
    };
    let binary = env::var_os("BELLJAR_TEST_BINARY").map_or_else(beside_tests, PathBuf::from);
    assert!(
        binary.exists(),
        "{} is not built. Run: cargo xtask test",
        binary.display()
    );
    binary
}

/// Returns the `--vmm` value to test. Panics under `cargo xtask test --unit`, which allows no VM.
pub fn vmm() -> String {
    let vmm = env::var("BELLJAR_TEST_VMM").unwrap_or_else(|_| "auto".into());
    assert_ne!(
        vmm, "none",
        "this test may need a VM, so NO_VM_TESTS in xtask/src/unit.rs must not match it"
    );
    vmm
}

/// Returns the real user's `XDG_CACHE_HOME`, where kernels and images are kept between runs.
pub fn cache_home() -> PathBuf {
    env::var_os("XDG_CACHE_HOME")
        .map_or_else(|| env::home_dir().unwrap().join(".cache"), PathBuf::from)
}

/// Returns the directory `name` in the tests' cache, which outlives test runs. Empties it and calls
/// `fill`, unless `fill` has succeeded before, so put a version in the name. Waits if another test
/// is filling it.
pub fn cached(name: &str, fill: impl FnOnce(&Path)) -> PathBuf {
    let directory = cache_home().join("belljar-tests").join(name);
    fs::create_dir_all(&directory).unwrap();

    // The marker is a lock between test processes, and is empty until `fill` has succeeded.
    let marker = File::options()
        .create(true)
        .append(true)
        .open(directory.with_added_extension("done"))
        .unwrap();
    marker.lock().unwrap();
    if marker.metadata().unwrap().len() == 0 {
        fs::remove_dir_all(&directory)
            .and_then(|()| fs::create_dir(&directory))
            .unwrap();
        fill(&directory);
        marker.set_len(1).unwrap();
    }
    directory
}

/// Runs an installation script in `directory`, with the real user's package manager settings. Fails
/// the test if the script fails, or takes over a scaled 30 minutes.
#[track_caller]
pub fn install(directory: &Path, script: &str) {
    let mut shell = Command::new("sh");
    shell.env_remove("CARGO_TARGET_DIR");
    TestCommand::from(shell)
        .dir(directory)
        .args(["-ec", script])
        .timeout(1800)
        .output()
        .success();
}

/// Returns the `bin` directory of a conda-forge package, which it installs in the tests' cache on
/// first use.
#[track_caller]
pub fn conda(name: &str, version: &str) -> PathBuf {
    let script = format!(
        "command -v micromamba || {{ echo 'this test needs micromamba, to install {name}' >&2; exit 1; }}
         micromamba create -y -q -p \"$PWD/env\" --override-channels -c conda-forge {name}={version}"
    );
    cached(&format!("{name}-{version}"), |dir| install(dir, &script)).join("env/bin")
}

/// A shell command that lets a guest run [`node`] mounted at `/opt/node`. Without `OPENSSL_CONF`,
/// Node.js would look for its settings at the host's path.
pub const USE_NODE: &str = "export PATH=$PATH:/opt/node/bin OPENSSL_CONF=/dev/null";

/// Returns a directory with `bin/node`, `bin/npm` and their libraries, to mount in a guest.
/// Installs Node.js on first use.
pub fn node() -> PathBuf {
    conda("nodejs", "22").with_file_name("")
}

/// Returns the absolute form of a path in this repository.
pub fn source(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).with_file_name(path)
}

/// Returns whether the process exists and is not a zombie.
pub fn is_alive(pid: Pid) -> bool {
    fs::read_to_string(format!("/proc/{pid}/status"))
        .is_ok_and(|status| !status.contains("State:\tZ"))
}
