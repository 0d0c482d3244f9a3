//! `cargo xtask bench`: belljar beside a peer, measured in the same run.

mod exec;
mod firecracker;
mod report;
mod samples;
mod start;
mod workspace;

use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};
use serde_json::Value;

use self::samples::{Pair, Samples};
use crate::lab::{self, Lab, output};
use crate::{cargo, packages};

const ROUNDS: usize = 15;
/// How this program, run again inside the lab, is told to measure and to print raw samples.
const INSIDE: &str = "--inside-the-lab";

/// One comparison.
struct Row {
    /// What selects it on the command line.
    key: &'static str,
    name: &'static str,
    target: Target,
    measure: Measure,
}

enum Target {
    /// The highest acceptable ratio of our median time to the peer's.
    Ratio(f64),
    /// The highest acceptable median of ours, for a row that measures memory.
    Mebibytes(f64),
}

enum Measure {
    /// It needs only this `belljar`.
    Anywhere(fn(&Path) -> Result<Pair>),
    /// It needs Firecracker, and KVM: the host's, or else the lab's.
    OnKvm(fn(&firecracker::Kit) -> Result<Pair>),
}

const ROWS: [Row; 9] = [
    Row {
        key: "start",
        name: "`belljar run -- true`, emulated, beside a bare QEMU boot",
        target: Target::Ratio(2.0),
        measure: Measure::Anywhere(start::emulated),
    },
    Row {
        key: "huge",
        name: "`belljar run -- true` among 500,000 files, beside 5",
        target: Target::Ratio(1.1),
        measure: Measure::Anywhere(workspace::huge),
    },
    Row {
        key: "exec",
        name: "`belljar exec NAME -- true`, beside `belljar run -- true`",
        target: Target::Ratio(0.1),
        measure: Measure::Anywhere(exec::warm),
    },
    Row {
        key: "kvm-boot",
        name: "boot to init and exit, beside a bare Firecracker with the same kernel and init",
        target: Target::Ratio(1.0),
        measure: Measure::OnKvm(firecracker::boot),
    },
    Row {
        key: "kvm-memory",
        name: "our two processes' own memory, guest RAM aside, beside Firecracker's",
        target: Target::Mebibytes(10.0),
        measure: Measure::OnKvm(firecracker::memory),
    },
    Row {
        key: "kvm-run",
        name: "`belljar run -- true` on `kvm`, beside `firecracker`",
        target: Target::Ratio(1.0),
        measure: Measure::OnKvm(firecracker::run),
    },
    Row {
        key: "kvm-write",
        name: "writing 16 MiB to the workspace on `kvm`, beside `firecracker`",
        target: Target::Ratio(1.0),
        measure: Measure::OnKvm(firecracker::write),
    },
    Row {
        key: "kvm-read",
        name: "reading 16 MiB from the workspace on `kvm`, beside `firecracker`",
        target: Target::Ratio(1.0),
        measure: Measure::OnKvm(firecracker::read),
    },
    Row {
        key: "kvm-files",
        name: "`grep -r` in 100 files of the workspace on `kvm`, beside `firecracker`",
        target: Target::Ratio(1.0),
        measure: Measure::OnKvm(firecracker::small_files),
    },
];

pub fn run(arguments: &[OsString]) -> Result<()> {
    let words = arguments.iter().map(|word| word.to_string_lossy());
    let (flags, keys): (Vec<_>, Vec<_>) = words.partition(|word| word.starts_with('-'));
    let has = |wanted: &str| flags.iter().any(|flag| flag == wanted);
    let known_flags = (flags.iter()).all(|flag| ["--json", "--debug", INSIDE].contains(&&**flag));
    ensure!(
        known_flags && (keys.iter()).all(|key| ROWS.iter().any(|row| row.key == key)),
        "usage: cargo xtask bench [--json] [--debug] [ROW...]\nrows: {}",
        ROWS.map(|row| row.key).join(" ")
    );
    let rows: Vec<&Row> = (ROWS.iter())
        .filter(|row| keys.is_empty() || keys.iter().any(|key| key == row.key))
        .collect();
    if has(INSIDE) {
        return measure_inside_the_lab(&rows);
    }

    packages::for_tests()?;
    // With the tests among the targets, the dependencies are the ones already built for them.
    let profile: &[&str] = match has("--debug") {
        true => &["--test", "blackbox"],
        false => &["--release"],
    };
    let targets = ["--workspace", "--bin", "belljar", "--example", "boot"];
    let built = cargo::build(&[&targets, profile].concat())?;
    let belljar = built.program("belljar")?;
    cargo::set_up(&belljar, &["tuned"])?;

    let mut on_kvm = measure_on_kvm(&rows, &belljar, built.program("boot")?)?.into_iter();
    let mut results = Vec::new();
    for row in rows {
        let pair = match row.measure {
            Measure::Anywhere(measure) => Some(measure(&belljar)?),
            Measure::OnKvm(_) => on_kvm.next(),
        };
        results.push((row, pair));
    }
    match has("--json") {
        true => report::json(&results),
        false => report::table(&results),
    }
    Ok(())
}

/// The results of those of `rows` that need KVM, or none if there is no Firecracker.
fn measure_on_kvm(rows: &[&Row], belljar: &Path, boot: PathBuf) -> Result<Vec<Pair>> {
    let keys = rows
        .iter()
        .filter(|row| matches!(row.measure, Measure::OnKvm(_)));
    let keys: Vec<&str> = keys.map(|row| row.key).collect();
    if keys.is_empty() {
        return Ok(Vec::new());
    }
    let Ok(peer) = lab::find_firecracker().inspect_err(|error| eprintln!("{error}")) else {
        return Ok(Vec::new());
    };
    let scratch = tempfile::tempdir()?;
    let kit = firecracker::Kit {
        belljar: belljar.into(),
        boot,
        firecracker: peer.canonicalize()?,
        initramfs: start::initramfs(scratch.path(), start::RESTART)?,
    };
    if diagnosis(belljar)?["vmm"] == "kvm" {
        return measure_with(&kit, rows);
    }

    eprintln!("this host has no usable KVM, so the kvm rows are measured in the lab, emulated");
    let lab = Lab::new(belljar)?;
    lab.add_program("boot", &kit.boot)?;
    lab.add_program("firecracker", &kit.firecracker)?;
    lab.add_program("xtask", &std::env::current_exe()?)?;
    lab.add_file("init.cpio", &kit.initramfs)?;
    let mut printed = Vec::new();
    lab.run(
        &[vec!["xtask", "bench", INSIDE], keys].concat(),
        &mut printed,
    )?;
    let samples: Vec<[Vec<f64>; 2]> = serde_json::from_slice(&printed)?;
    let pair = |[ours, peer]: [Vec<f64>; 2]| Pair {
        ours: Samples::new(ours),
        peer: Samples::new(peer),
    };
    Ok(samples.into_iter().map(pair).collect())
}

fn measure_inside_the_lab(rows: &[&Row]) -> Result<()> {
    let program = |name| Path::new(lab::PROGRAMS).join(name);
    let kit = firecracker::Kit {
        belljar: program("belljar"),
        boot: program("boot"),
        firecracker: program("firecracker"),
        initramfs: Path::new(lab::FILES).join("init.cpio"),
    };
    let pairs = measure_with(&kit, rows)?.into_iter();
    let samples: Vec<_> = pairs.map(|pair| [pair.ours.0, pair.peer.0]).collect();
    println!("{}", serde_json::to_string(&samples)?);
    Ok(())
}

fn measure_with(kit: &firecracker::Kit, rows: &[&Row]) -> Result<Vec<Pair>> {
    let mut pairs = Vec::new();
    for row in rows {
        if let Measure::OnKvm(measure) = row.measure {
            let pair = measure(kit).context(row.key)?;
            // Each can take minutes.
            eprintln!("{}", report::line(row, Some(&pair)));
            pairs.push(pair);
        }
    }
    Ok(pairs)
}

/// What `belljar doctor` finds.
fn diagnosis(belljar: &Path) -> Result<Value> {
    let json = output(Command::new(belljar).args(["doctor", "--json"]))?;
    Ok(serde_json::from_str(&json)?)
}

/// The file of the default kernel, which is the tuned one.
fn kernel(belljar: &Path) -> Result<String> {
    let path = diagnosis(belljar)?["kernel_path"]
        .as_str()
        .map(String::from);
    path.context("doctor names no kernel")
}
