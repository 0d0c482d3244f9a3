//! `cargo xtask bench`: belljar beside a peer, measured in the same run.

mod density;
mod exec;
mod firecracker;
mod import;
mod npm;
mod place;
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
use self::rows::{Measure, Needs, ROWS, Row};
use self::samples::Pair;
use crate::lab::{self, Lab};
use crate::{cargo, packages, setup};

const ROUNDS: usize = 15;
/// How this program, run again inside the lab, is told to measure and to print raw samples.
const INSIDE: &str = "--inside-the-lab";

/// The programs and files that the rows use.
struct Kit {
    belljar: PathBuf,
    /// The example of that name in `vmm/`: our VMM with no sandbox round it.
    boot: PathBuf,
    /// The proxy's own benchmark of its speed.
    proxy: PathBuf,
    firecracker: Option<PathBuf>,
    /// Its init only resets the machine.
    initramfs: PathBuf,
}

impl Kit {
    fn firecracker(&self) -> Result<&Path> {
        self.firecracker
            .as_deref()
            .context("there is no Firecracker")
    }

    /// Whether the row's peer is here, or could be installed.
    fn provides_for(&self, row: &Row) -> bool {
        match row.needs {
            Needs::Nothing | Needs::Kvm => true,
            Needs::Firecracker => self.firecracker.is_some(),
            Needs::Program(path, package) => {
                let installed = packages::install(&[package, "time"]);
                installed.inspect_err(|error| eprintln!("{error}")).is_ok()
                    && Path::new(path).exists()
            }
        }
    }
}

/// How much of its work a row does.
#[derive(Clone, Copy)]
enum Part {
    Whole,
    Tenth,
}

impl Part {
    fn of(self, count: usize) -> usize {
        match self {
            Self::Whole => count,
            Self::Tenth => count / 10,
        }
    }
}

pub fn run(arguments: &[OsString]) -> Result<()> {
    let words = arguments.iter().map(|word| word.to_string_lossy());
    let (flags, keys): (Vec<_>, Vec<_>) = words.partition(|word| word.starts_with('-'));
    let has = |wanted: &str| flags.iter().any(|flag| flag == wanted);
    let known_flags = (flags.iter()).all(|flag| ["--json", "--debug", INSIDE].contains(&&**flag));
    let known_keys: Vec<&str> = ROWS.iter().map(|row| row.key).collect();
    ensure!(
        known_flags && keys.iter().all(|key| known_keys.contains(&&**key)),
        "usage: cargo xtask bench [--json] [--debug] [ROW...]\nrows: {}",
        known_keys.join(" ")
    );
    let rows = (ROWS.iter()).filter(|row| keys.is_empty() || keys.iter().any(|key| key == row.key));
    if has(INSIDE) {
        return measure_inside_the_lab(rows);
    }

    let scratch = tempfile::tempdir()?;
    let kit = equip(has("--debug"), scratch.path())?;
    let has_kvm = setup::doctor_report(&kit.belljar)?["vmm"] == "kvm";
    if !has_kvm {
        eprintln!(
            "this host has no usable KVM, so guests are emulated, and the kvm rows are measured in the lab"
        );
    }
    let mut lines = Vec::new();
    for row in rows {
        let measured = match row.needs {
            _ if !kit.provides_for(row) => vec![Line::new(row, None)],
            Needs::Kvm | Needs::Firecracker if !has_kvm => {
                vec![Line::new(row, Some(measure_in_a_lab(&kit, row)?))]
            }
            _ => measure(&kit, row).context(row.key)?,
        };
        // Each can take minutes.
        measured
            .iter()
            .for_each(|line| eprintln!("{}", line.text()));
        lines.extend(measured);
    }
    if has("--json") {
        println!("{:#}", Value::from_iter(lines.iter().map(Line::json)));
    } else {
        println!("{}", report::HEADER);
        lines.iter().for_each(|line| println!("{}", line.text()));
    }
    Ok(())
}

fn equip(debug: bool, scratch: &Path) -> Result<Kit> {
    packages::for_tests()?;
    let targets = [
        "--workspace",
        "--bin",
        "belljar",
        "--example",
        "boot",
        "--bench",
        "speed",
    ];
    let built = cargo::build(&[&targets[..], if debug { &[] } else { &["--release"] }].concat())?;
    let firecracker = lab::find_firecracker().inspect_err(|error| eprintln!("{error}"));
    let kit = Kit {
        belljar: built.program("belljar")?,
        boot: built.program("boot")?,
        proxy: built.program("speed")?,
        firecracker: firecracker.ok().map(std::fs::canonicalize).transpose()?,
        initramfs: start::initramfs(scratch, start::RESTART)?,
    };
    setup::prefetch(&kit.belljar, &["tuned"])?;
    Ok(kit)
}

fn measure(kit: &Kit, row: &Row) -> Result<Vec<Line>> {
    Ok(match row.measure {
        Measure::Whole(measure) => vec![Line::new(row, Some(measure(kit)?))],
        Measure::Sized(measure) => {
            let whole = measure(kit, Part::Whole)?;
            let growth = Line::growth(row, &whole, measure(kit, Part::Tenth)?);
            vec![Line::new(row, Some(whole)), growth]
        }
    })
}

fn measure_in_a_lab(kit: &Kit, row: &Row) -> Result<Pair> {
    let lab = Lab::new(&kit.belljar)?;
    lab.add_program("boot", &kit.boot)?;
    if let Some(firecracker) = &kit.firecracker {
        lab.add_program("firecracker", firecracker)?;
    }
    lab.add_program("xtask", &std::env::current_exe()?)?;
    lab.add_file("init.cpio", &kit.initramfs)?;
    let mut printed = Vec::new();
    lab.run(&["xtask", "bench", INSIDE, row.key], &mut printed)?;
    Ok(serde_json::from_slice::<[Vec<f64>; 2]>(&printed)?.into())
}

fn measure_inside_the_lab<'a>(rows: impl Iterator<Item = &'a Row>) -> Result<()> {
    let program = |name| Path::new(lab::PROGRAMS).join(name);
    let kit = Kit {
        belljar: program("belljar"),
        boot: program("boot"),
        proxy: program("speed"),
        firecracker: Some(program("firecracker")),
        initramfs: Path::new(lab::FILES).join("init.cpio"),
    };
    for row in rows {
        let pair = match row.measure {
            Measure::Whole(measure) => measure(&kit),
            Measure::Sized(measure) => measure(&kit, Part::Whole),
        };
        let pair = pair.context(row.key)?;
        println!("{}", json!([pair.ours.0, pair.peer.0]));
    }
    Ok(())
}
