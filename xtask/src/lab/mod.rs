//! `cargo xtask lab`: the black-box tests of a back end that needs KVM, inside an emulated host.

mod host;

use std::ffi::OsString;
use std::io;
use std::path::Path;
use std::process::Command;

use anyhow::{Result, bail, ensure};

pub use self::host::{FILES, Lab, PROGRAMS, find_firecracker};
use crate::process::{capture_stdout, run_checked};
use crate::{cargo, packages};

/// Between them these use every device, two CPUs, both kernels, the jail, a template and a power-off.
const PART: [&str; 6] = [
    "templates::two_guests_draw_other_random_bytes_and_have_their_own_clock_disk_and_secrets",
    "devices::the_guest_has_the_cpus_memory_and_devices_that_it_was_given",
    "devices::the_stock_kernel_boots_and_loads_modules_when_they_are_needed",
    "devices::memory_that_the_guest_frees_goes_back_to_the_host",
    "machine::a_full_host_disk_pauses_the_guest_and_loses_nothing",
    "lifecycle::a_guest_that_powers_itself_off_is_not_a_success",
];

/// The first boot no guest. The second repeat others, for hosts that have no Firecracker.
const OUTSIDE_ONLY: [&str; 2] = ["backend::firecracker::", "backend::files::relayed::"];

/// These are slow even outside, so the lab runs them only when a filter names them.
const NAMED_ONLY: [&str; 3] = [CONFORMANCE, "hostile::", "faults::"];
const CONFORMANCE: &str = "workspace::conformance::";
const CONFORMANCE_TOOLS: [&str; 2] = ["fsx-", "pjdfstest-"];
const INSTALL_TOOLS: &str = "workspace::conformance::slow::both_tools_install_and_start";

struct Options {
    vmm: String,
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

    fn selects(&self, test: &str) -> bool {
        let named = self.filters.iter().any(|filter| test.contains(filter));
        if NAMED_ONLY.iter().any(|module| test.starts_with(module)) {
            return named && !self.part;
        }
        !OUTSIDE_ONLY.iter().any(|module| test.starts_with(module))
            && (named || self.filters.is_empty())
            && (!self.part || PART.iter().any(|name| test.ends_with(name)))
    }
}

pub fn run(arguments: &[OsString]) -> Result<()> {
    let options = Options::parse(arguments)?;
    let firecracker = match options.vmm.as_str() {
        "kvm" => None,
        "firecracker" => Some(find_firecracker()?),
        other => bail!("the lab cannot test {other:?}: pass --vmm kvm or --vmm firecracker"),
    };
    packages::for_tests()?;
    let built = cargo::build(&["--workspace", "--bin", "belljar", "--test", "blackbox"])?;
    let blackbox = built.program("blackbox")?;
    let tests = select(&blackbox, &options)?;

    let lab = Lab::new(&built.program("belljar")?)?;
    lab.add_program("blackbox", &blackbox)?;
    if let Some(firecracker) = firecracker {
        let version = capture_stdout(Command::new(&firecracker).arg("--version"))?;
        eprintln!("testing {}", version.lines().next().unwrap_or_default());
        lab.add_program("firecracker", &firecracker)?;
    }
    if tests.iter().any(|test| test.starts_with(CONFORMANCE)) {
        run_checked(Command::new(&blackbox).args(["--exact", INSTALL_TOOLS]))?;
        lab.add_test_tools(&CONFORMANCE_TOOLS)?;
    }
    let vmm = format!("BELLJAR_TEST_VMM={}", options.vmm);
    let mut command = vec![
        "env",
        "BELLJAR_TEST_BINARY=/usr/local/bin/belljar",
        "BELLJAR_TEST_PATIENCE=6",
        &vmm,
    ];
    // A failure is printed at once, in case the lab freezes later.
    command.extend(["blackbox", "--test-threads=1", "--nocapture", "--exact"]);
    command.extend(tests.iter().map(String::as_str));
    lab.run(&command, &mut io::stdout())
}

/// The full names of the tests to run.
fn select(blackbox: &Path, options: &Options) -> Result<Vec<String>> {
    let listing = capture_stdout(
        Command::new(blackbox)
            .args(["--list", "backend::"])
            .args(NAMED_ONLY),
    )?;
    let all = || (listing.lines()).filter_map(|line| line.strip_suffix(": test"));
    let exists = |name: &&str| all().any(|test| test.ends_with(name));
    ensure!(PART.iter().all(exists), "a test of the part was renamed");
    let tests: Vec<String> = all()
        .filter(|test| options.selects(test))
        .map(String::from)
        .collect();
    ensure!(!tests.is_empty(), "no test of the back end matches");
    Ok(tests)
}
