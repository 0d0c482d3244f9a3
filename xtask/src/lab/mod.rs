//! `cargo xtask lab`: runs the black-box tests on a back end that needs KVM, inside the *lab*,
//! which is an emulated host that has KVM.

mod host;

use std::ffi::OsString;
use std::io;
use std::path::Path;
use std::process::Command;

use anyhow::{Result, bail, ensure};

pub use self::host::{FILES, Lab, PROGRAMS, find_firecracker};
use crate::process::{capture_stdout, run_checked};
use crate::{cargo, packages, paths};

/// The tests that `--part` runs. Together they use every device, two CPUs, both kernels, the VMM's
/// jail, a start from a snapshot (a template) and a power-off.
const PART_TESTS: [&str; 6] = [
    "templates::guests_of_one_template_differ",
    "devices::cpus_memory_and_devices",
    "devices::stock_kernel_loads_modules",
    "devices::freed_memory_returns_to_host",
    "machine::full_host_disk_pauses_guest",
    "lifecycle::power_off_is_a_failure",
];

/// Modules that the lab skips. The first boots no guest. The second repeats other tests with the
/// file relay, for hosts that have no Firecracker.
const NOT_IN_LAB: [&str; 2] = ["backend::firecracker::", "backend::files::relayed::"];

/// Modules that are slow even outside the lab. The lab runs them only if a filter matches them.
const ONLY_WHEN_NAMED: [&str; 4] = [CONFORMANCE, DIFFERENTIAL, "hostile::", "faults::"];
const DIFFERENTIAL: &str = "differential::";
const CONFORMANCE: &str = "workspace::conformance::";
/// The prefixes of the conformance tools' directories in the tests' cache.
const CONFORMANCE_TOOLS: [&str; 2] = ["fsx-", "pjdfstest-"];
/// The test that installs the conformance tools. It runs on the host, because the lab has no
/// compiler.
const TOOL_INSTALL_TEST: &str = "workspace::conformance::slow::tools_install_and_start";

struct Options {
    vmm: String,
    /// Whether to run only [`PART_TESTS`].
    part: bool,
    filters: Vec<String>,
}

impl Options {
    fn parse(arguments: &[OsString]) -> Result<Self> {
        let mut options = Self {
            vmm: "kvm".into(),
            part: false,
            filters: Vec::new(),
        };
        let mut words = arguments.iter().map(|word| word.to_string_lossy());
        while let Some(word) = words.next() {
            match &*word {
                "--part" => options.part = true,
                "--vmm" => options.vmm = words.next().unwrap_or_default().into(),
                flag if flag.starts_with('-') => {
                    bail!("usage: cargo xtask lab [--vmm kvm|firecracker] [--part] [FILTER...]")
                }
                filter => options.filters.push(filter.into()),
            }
        }
        Ok(options)
    }

    /// Returns whether the lab should run the test with this full name. Without a filter or
    /// `--part`, those are the tests in `backend::`, apart from [`NOT_IN_LAB`].
    fn selects(&self, test: &str) -> bool {
        let is_named = self.filters.iter().any(|filter| test.contains(filter));
        if ONLY_WHEN_NAMED
            .iter()
            .any(|module| test.starts_with(module))
        {
            return is_named && !self.part;
        }
        if !test.starts_with("backend::") {
            return false;
        }
        if NOT_IN_LAB.iter().any(|module| test.starts_with(module)) {
            return false;
        }
        if self.part && !PART_TESTS.iter().any(|name| test.ends_with(name)) {
            return false;
        }
        is_named || self.filters.is_empty()
    }
}

/// Builds belljar and the black-box tests, and runs the selected tests in a lab.
pub fn run(arguments: &[OsString]) -> Result<()> {
    let options = Options::parse(arguments)?;
    let firecracker = match options.vmm.as_str() {
        "kvm" => None,
        "firecracker" => Some(find_firecracker()?),
        other => bail!("the lab cannot test {other:?}: pass --vmm kvm or --vmm firecracker"),
    };
    packages::install_for_tests()?;
    let built = cargo::build(&["--workspace", "--bin", "belljar", "--test", "blackbox"])?;
    let blackbox = built.executable("blackbox")?;
    let tests = select_tests(&blackbox, &options)?;

    let lab = Lab::new(&built.executable("belljar")?)?;
    lab.add_program("blackbox", &blackbox)?;
    if let Some(firecracker) = firecracker {
        let version = capture_stdout(Command::new(&firecracker).arg("--version"))?;
        eprintln!("testing {}", version.lines().next().unwrap_or_default());
        lab.add_program("firecracker", &firecracker)?;
    }
    if tests.iter().any(|test| test.starts_with(CONFORMANCE)) {
        run_checked(Command::new(&blackbox).args(["--exact", TOOL_INSTALL_TEST]))?;
        lab.add_test_tools(&CONFORMANCE_TOOLS)?;
    }

    if tests.iter().any(|test| test.starts_with(DIFFERENTIAL)) {
        lab.add_directory(&paths::repo_root().join("tests/differential"))?;
    }

    let package_dir = format!("CARGO_MANIFEST_DIR={FILES}");
    let vmm = format!("BELLJAR_TEST_VMM={}", options.vmm);
    let mut command = vec![
        "env",
        "BELLJAR_TEST_BINARY=/usr/local/bin/belljar",
        "BELLJAR_TEST_TIMEOUT_FACTOR=6",
        &package_dir,
        &vmm,
    ];
    // `--nocapture` prints a failure at once, in case the lab freezes later.
    command.extend(["blackbox", "--test-threads=1", "--nocapture", "--exact"]);
    command.extend(tests.iter().map(String::as_str));
    lab.run(&command, &mut io::stdout())
}

/// Returns the full names of the tests to run. Fails if there are none, or if [`PART_TESTS`] names
/// a test that does not exist.
fn select_tests(blackbox: &Path, options: &Options) -> Result<Vec<String>> {
    let mut tests = cargo::list_tests(blackbox)?;
    for name in PART_TESTS {
        ensure!(
            tests.iter().any(|test| test.ends_with(name)),
            "PART_TESTS lists {name}, which does not exist"
        );
    }

    tests.retain(|test| options.selects(test));
    ensure!(!tests.is_empty(), "no test of the back end matches");
    Ok(tests)
}
