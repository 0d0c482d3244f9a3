//! `cargo xtask bench`: compares belljar with a baseline that is measured in the same run.
//!
//! The baseline is usually another program. The report calls it the peer. Each benchmark is a *row*
//! of the report. If this host has no KVM, the rows that need it run in the *lab*, which is an
//! emulated host that has KVM.

mod bench_dir;
mod density;
mod exec;
mod firecracker;
mod import;
mod journal;
mod npm;
mod report;
mod rows;
mod samples;
mod shell;
mod start;
mod workspace;

use std::ffi::OsString;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};

use self::report::Line;
use self::rows::{Measure, ROWS, Requirement, Row};
use self::samples::Comparison;
use crate::lab::{self, Lab};
use crate::{cargo, packages, setup};

const ROUNDS: usize = 15;
/// The flag that xtask passes to its own copy in the lab, to make it print raw samples.
const INSIDE_LAB_FLAG: &str = "--inside-the-lab";

/// The programs and files that the rows use.
struct Programs {
    belljar: PathBuf,
    /// The `boot` example of the `vmm` crate, which runs our VMM without a sandbox.
    boot: PathBuf,
    /// The `speed` benchmark of the `proxy` crate.
    proxy: PathBuf,
    firecracker: Option<PathBuf>,
    /// An initramfs whose init only reboots the guest.
    initramfs: PathBuf,
}

impl Programs {
    fn firecracker(&self) -> Result<&Path> {
        self.firecracker
            .as_deref()
            .context("there is no Firecracker")
    }

    /// Installs the row's baseline program with `apt-get` if it needs one, and returns whether the
    /// baseline is available. A failure to install is only printed.
    fn prepare_baseline(&self, row: &Row) -> bool {
        match row.needs {
            Requirement::Nothing | Requirement::Kvm => true,
            Requirement::Firecracker => self.firecracker.is_some(),
            Requirement::Program(path, package) => {
                if let Err(error) = packages::install(&[package, "time"]) {
                    eprintln!("{error}");
                    return false;
                }
                Path::new(path).exists()
            }
        }
    }
}

/// The size of a row's workload.
#[derive(Clone, Copy)]
enum Scale {
    Full,
    Tenth,
}

impl Scale {
    /// Returns `count` at this scale.
    fn of(self, count: usize) -> usize {
        match self {
            Self::Full => count,
            Self::Tenth => count / 10,
        }
    }
}

/// Installs and builds what the benchmarks need, measures the rows that `arguments` name, or all
/// rows, and prints a table or JSON. A missed target is not an error.
pub fn run(arguments: &[OsString]) -> Result<()> {
    let words = arguments.iter().map(|word| word.to_string_lossy());
    let (flags, keys): (Vec<_>, Vec<_>) = words.partition(|word| word.starts_with('-'));
    let has = |wanted: &str| flags.iter().any(|flag| flag == wanted);
    let known_flags =
        (flags.iter()).all(|flag| ["--json", "--debug", INSIDE_LAB_FLAG].contains(&&**flag));
    let known_keys: Vec<&str> = ROWS.iter().map(|row| row.key).collect();
    ensure!(
        known_flags && keys.iter().all(|key| known_keys.contains(&&**key)),
        "usage: cargo xtask bench [--json] [--debug] [ROW...]\nrows: {}",
        known_keys.join(" ")
    );
    let rows = (ROWS.iter()).filter(|row| keys.is_empty() || keys.iter().any(|key| key == row.key));
    if has(INSIDE_LAB_FLAG) {
        return print_raw_samples(rows);
    }

    let scratch = tempfile::tempdir()?;
    let programs = build_programs(has("--debug"), scratch.path())?;
    let has_kvm = setup::doctor_report(&programs.belljar)?["vmm"] == "kvm";
    if !has_kvm {
        eprintln!(
            "this host has no usable KVM, so guests are emulated, and the kvm rows are measured in the lab"
        );
    }

    let mut lines = Vec::new();
    for row in rows {
        let measured = match row.needs {
            _ if !programs.prepare_baseline(row) => vec![Line::new(row, None)],
            Requirement::Kvm | Requirement::Firecracker if !has_kvm => {
                vec![Line::new(row, Some(measure_in_new_lab(&programs, row)?))]
            }
            _ => measure(&programs, row).context(row.key)?,
        };
        // A row can take minutes, so show progress.
        for line in &measured {
            eprintln!("{}", line.text());
        }
        lines.extend(measured);
    }

    if has("--json") {
        println!("{:#}", Value::from_iter(lines.iter().map(Line::json)));
    } else {
        println!("{}", report::HEADER);
        for line in &lines {
            println!("{}", line.text());
        }
    }
    Ok(())
}

/// Installs the host packages, builds the programs and the tuned kernel, and writes the initramfs
/// to `scratch`. A missing Firecracker is only reported.
fn build_programs(debug: bool, scratch: &Path) -> Result<Programs> {
    packages::install_for_tests()?;
    let mut arguments = vec![
        "--workspace",
        "--bin",
        "belljar",
        "--example",
        "boot",
        "--bench",
        "speed",
    ];
    if !debug {
        arguments.push("--release");
    }
    let built = cargo::build(&arguments)?;

    let firecracker = lab::find_firecracker().inspect_err(|error| eprintln!("{error}"));
    let programs = Programs {
        belljar: built.executable("belljar")?,
        boot: built.executable("boot")?,
        proxy: built.executable("speed")?,
        firecracker: firecracker.ok().map(std::fs::canonicalize).transpose()?,
        initramfs: start::initramfs(scratch, start::RESTART)?,
    };
    setup::prefetch(&programs.belljar, &["tuned"])?;
    Ok(programs)
}

/// Measures `row` on this host, and returns its lines for the report. A scaled row is also measured
/// at a tenth of its size, and gets a second line that compares the two sizes.
fn measure(programs: &Programs, row: &Row) -> Result<Vec<Line>> {
    Ok(match row.measure {
        Measure::Fixed(measure) => vec![Line::new(row, Some(measure(programs)?))],
        Measure::Scaled(measure) => {
            let whole = measure(programs, Scale::Full)?;
            let growth = Line::growth(row, &whole, measure(programs, Scale::Tenth)?);
            vec![Line::new(row, Some(whole)), growth]
        }
    })
}

/// Starts a lab, and measures `row` in it with a copy of xtask.
fn measure_in_new_lab(programs: &Programs, row: &Row) -> Result<Comparison> {
    let lab = Lab::new(&programs.belljar)?;
    lab.add_program("boot", &programs.boot)?;
    if let Some(firecracker) = &programs.firecracker {
        lab.add_program("firecracker", firecracker)?;
    }
    lab.add_program("xtask", &std::env::current_exe()?)?;
    lab.add_file("init.cpio", &programs.initramfs)?;
    let mut printed = Vec::new();
    lab.run(&["xtask", "bench", INSIDE_LAB_FLAG, row.key], &mut printed)?;
    Ok(serde_json::from_slice::<[Vec<f64>; 2]>(&printed)?.into())
}

/// Measures `rows` and prints their samples as JSON. This runs inside the lab.
fn print_raw_samples<'a>(rows: impl Iterator<Item = &'a Row>) -> Result<()> {
    let program = |name| Path::new(lab::PROGRAMS).join(name);
    let programs = Programs {
        belljar: program("belljar"),
        boot: program("boot"),
        proxy: program("speed"),
        firecracker: Some(program("firecracker")),
        initramfs: Path::new(lab::FILES).join("init.cpio"),
    };
    for row in rows {
        let comparison = match row.measure {
            Measure::Fixed(measure) => measure(&programs),
            Measure::Scaled(measure) => measure(&programs, Scale::Full),
        };
        let comparison = comparison.context(row.key)?;
        println!("{}", json!([comparison.ours.0, comparison.baseline.0]));
    }
    Ok(())
}
