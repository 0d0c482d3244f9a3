//! `cargo xtask lab`: the back end's black-box tests, on KVM inside an emulated host.
//!
//! The lab is a sandbox on the `qemu` back end. QEMU emulates AMD-V, so the stock kernel's `kvm-amd`
//! gives it a real `/dev/kvm`.

use std::ffi::OsString;
use std::fs;
use std::io::{self, Read, Write};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};

use crate::{cargo, packages, take_flag};

/// Between them these use every device, two CPUs, both kernels, the jail and a power-off.
const PART: [&str; 5] = [
    "devices::the_guest_has_the_cpus_memory_and_devices_that_it_was_given",
    "devices::the_stock_kernel_boots_and_loads_modules_when_they_are_needed",
    "devices::memory_that_the_guest_frees_goes_back_to_the_host",
    "machine::a_full_host_disk_pauses_the_guest_and_loses_nothing",
    "lifecycle::a_guest_that_powers_itself_off_is_not_a_success",
];

/// A guest can freeze the whole lab, deadlines and all. This is longer than any test's deadline.
const LONGEST_SILENCE: Duration = Duration::from_secs(30 * 60);

pub fn run(arguments: &[OsString]) -> Result<()> {
    let (part, filters) = take_flag(arguments, "--part");
    packages::for_tests()?;
    let built = cargo::build(&["--workspace", "--bin", "belljar", "--test", "blackbox"])?;
    let (belljar, blackbox) = (built.program("belljar")?, built.program("blackbox")?);
    cargo::set_up(&belljar, &["tuned", "stock"])?;
    let tests = select(&blackbox, part, &filters)?;

    let cache_home = match std::env::var_os("XDG_CACHE_HOME") {
        Some(directory) => PathBuf::from(directory),
        None => std::env::home_dir().context("no home")?.join(".cache"),
    };
    let directory = tempfile::TempDir::with_prefix_in("belljar-lab-", &cache_home)?;
    let [equipment, workspace] = ["equipment", "workspace"].map(|name| directory.path().join(name));
    fs::create_dir(&workspace)?;
    copy_cache(&cache_home.join("belljar"), &equipment.join("cache"))?;
    // Stripped, because the lab reads them through an emulated CPU.
    for (name, program) in [("belljar", &belljar), ("blackbox", &blackbox)] {
        let mut strip = Command::new("strip");
        cargo::check(strip.arg("-o").arg(equipment.join(name)).arg(program))?;
    }

    let mut lab = Command::new(&belljar);
    lab.current_dir(&workspace)
        .env("XDG_CONFIG_HOME", directory.path().join("config"))
        .env("XDG_STATE_HOME", directory.path().join("state"))
        .env("BELLJAR_BOOT_TIMEOUT", "10m")
        .args(["run", "-q", "--vmm", "qemu", "--kernel", "stock"])
        // With more than one emulated CPU, nested guests hang or the lab crashes.
        .args(["--cpus", "1", "--memory", "4G", "--user", "root"])
        .args(["-v", "../equipment:/lab:ro"])
        .args(["--", "sh", "-ec", include_str!("lab.sh"), "lab"])
        .args(&tests);
    watch(&mut lab)
}

/// The full names of the tests to run.
fn select(blackbox: &Path, part: bool, filters: &[&OsString]) -> Result<Vec<String>> {
    let listing = output(Command::new(blackbox).args(["--list", "backend::"]))?;
    let mut tests: Vec<&str> = (listing.lines())
        .filter_map(|line| line.strip_suffix(": test"))
        .collect();
    if part {
        tests.retain(|test| PART.iter().any(|name| test.ends_with(name)));
        ensure!(tests.len() == PART.len(), "a test of the part was renamed");
    }
    if !filters.is_empty() {
        tests.retain(|test| {
            filters
                .iter()
                .any(|filter| test.contains(&*filter.to_string_lossy()))
        });
    }
    ensure!(!tests.is_empty(), "no test of the back end matches");
    Ok(tests.into_iter().map(String::from).collect())
}

/// belljar refuses to share its own cache, so the lab gets a copy made of hard links.
fn copy_cache(cache: &Path, copy: &Path) -> Result<()> {
    fs::create_dir_all(copy)?;
    let entries = ["images", "kernels", "names"].map(|name| cache.join(name));
    cargo::check(
        Command::new("cp")
            .args(["--archive", "--link"])
            .args(entries)
            .arg(copy),
    )
}

fn output(command: &mut Command) -> Result<String> {
    let output = command.stderr(Stdio::inherit()).output();
    let output = output.with_context(|| format!("cannot run {:?}", command.get_program()))?;
    ensure!(
        output.status.success(),
        "{:?} failed",
        command.get_program()
    );
    Ok(String::from_utf8(output.stdout)?)
}

/// Runs the lab and passes on its output, as its watchdog.
fn watch(lab: &mut Command) -> Result<()> {
    let mut lab = lab.stdin(Stdio::null()).stdout(Stdio::piped()).spawn()?;
    let mut output = lab.stdout.take().context("the lab has no output")?;
    let (sender, chunks) = mpsc::channel();
    std::thread::spawn(move || {
        let mut chunk = [0; 4096];
        while let Ok(len @ 1..) = output.read(&mut chunk)
            && sender.send(chunk[..len].to_vec()).is_ok()
        {}
    });
    loop {
        match chunks.recv_timeout(LONGEST_SILENCE) {
            Ok(chunk) => io::stdout()
                .write_all(&chunk)
                .and_then(|()| io::stdout().flush())?,
            Err(RecvTimeoutError::Disconnected) => break,
            Err(RecvTimeoutError::Timeout) => {
                lab.kill().and_then(|()| lab.wait())?;
                bail!("the lab was silent for {LONGEST_SILENCE:?}, so it was killed");
            }
        }
    }
    let status = lab.wait()?;
    ensure!(status.success(), "the lab failed ({status})");
    Ok(())
}
