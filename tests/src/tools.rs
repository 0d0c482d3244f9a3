//! The binary under test, and outside tools that tests keep in a cache of their own.

use std::env;
use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::process::Command;

use rustix::process::Pid;

use crate::Belljar;

/// The `belljar` binary.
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

/// The `--vmm` under test.
pub fn vmm() -> String {
    env::var("BELLJAR_TEST_VMM").unwrap_or_else(|_| "auto".into())
}

/// The real user's `XDG_CACHE_HOME`, where kernels and images are kept between runs.
pub fn cache_home() -> PathBuf {
    env::var_os("XDG_CACHE_HOME")
        .map_or_else(|| env::home_dir().unwrap().join(".cache"), PathBuf::from)
}

/// The directory `name` in the tests' cache. `fill` fills it on first use, so put a version in the name.
pub fn cached(name: &str, fill: impl FnOnce(&Path)) -> PathBuf {
    let directory = cache_home().join("belljar-tests").join(name);
    fs::create_dir_all(&directory).unwrap();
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

/// Runs a script that installs something, in `directory`, with the real user's package settings.
#[track_caller]
pub fn install(directory: &Path, script: &str) {
    let mut shell = Command::new("sh");
    shell.env_remove("CARGO_TARGET_DIR");
    Belljar::from(shell)
        .dir(directory)
        .args(["-ec", script])
        .deadline(1800)
        .output()
        .success();
}

/// The `bin` directory of conda-forge's package `name`, in this version.
#[track_caller]
pub fn conda(name: &str, version: &str) -> PathBuf {
    let script = format!(
        "command -v micromamba || {{ echo 'this test needs micromamba, to install {name}' >&2; exit 1; }}
         micromamba create -y -q -p \"$PWD/env\" --override-channels -c conda-forge {name}={version}"
    );
    cached(&format!("{name}-{version}"), |dir| install(dir, &script)).join("env/bin")
}

/// Lets a guest's shell run the [`node`] at `/opt/node`, which would look for its settings at the host's path.
pub const USE_NODE: &str = "export PATH=$PATH:/opt/node/bin OPENSSL_CONF=/dev/null";

/// A directory with `bin/node` and `bin/npm`, and their libraries, that works as a guest's volume.
pub fn node() -> PathBuf {
    conda("nodejs", "22").with_file_name("")
}

/// A path in this repository.
pub fn source(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).with_file_name(path)
}

/// Whether this process runs. One that only waits to be reaped does not.
pub fn is_alive(pid: Pid) -> bool {
    fs::read_to_string(format!("/proc/{pid}/status"))
        .is_ok_and(|status| !status.contains("State:\tZ"))
}
