//! The benchmarks and their targets. Each is one row of the report.
//!
//! A row compares belljar ("ours") with a baseline, which is usually another program.

use std::process::Command;

use anyhow::Result;

use super::{
    Comparison, Programs, Scale, density, exec, firecracker, import, journal, npm, start, workspace,
};
use crate::process::capture_stdout;

/// One comparison.
pub struct Row {
    /// The name that selects the row on the command line.
    pub key: &'static str,
    /// The description in the report.
    pub name: &'static str,
    pub unit: &'static str,
    pub target: Target,
    pub needs: Requirement,
    pub measure: Measure,
}

/// The highest acceptable result. Results are medians.
#[derive(Clone, Copy)]
pub enum Target {
    /// Our result divided by the baseline's.
    Ratio(f64),
    /// Our result minus the baseline's.
    Added(f64),
    /// Our result itself.
    AtMost(f64),
    /// The result has no target. Only its growth with scale has one.
    None,
}

/// What the host must have to measure a row.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Requirement {
    Nothing,
    /// The path of the baseline program, and the Debian package that installs it.
    Program(&'static str, &'static str),
    /// KVM, on the host or else in the lab, which is an emulated host that has KVM.
    Kvm,
    /// KVM, and a Firecracker binary that the contributor provides.
    Firecracker,
}

/// The function that measures a row.
pub enum Measure {
    /// The workload has one size.
    Fixed(fn(&Programs) -> Result<Comparison>),
    /// The workload is a number of files or bytes, and is also measured at a tenth of its size.
    Scaled(fn(&Programs, Scale) -> Result<Comparison>),
}

/// Runs one `case` of the proxy's benchmark, which prints both sides' samples as JSON.
fn proxy(programs: &Programs, case: &str) -> Result<Comparison> {
    let samples: [Vec<f64>; 2] =
        serde_json::from_str(&capture_stdout(Command::new(&programs.proxy).arg(case))?)?;
    Ok(samples.into())
}

pub const ROWS: &[Row] = &[
    Row {
        key: "start",
        name: "`belljar run -- true`, emulated, beside a bare QEMU boot",
        unit: "s",
        target: Target::Ratio(1.3),
        needs: Requirement::Nothing,
        measure: Measure::Fixed(start::emulated),
    },
    Row {
        key: "huge",
        name: "the same among 500,000 files, beside 5",
        unit: "s",
        target: Target::Ratio(1.1),
        needs: Requirement::Nothing,
        measure: Measure::Fixed(start::huge),
    },
    Row {
        key: "tools",
        name: "a second start with the host's Node.js, Python and Rust, beside none",
        unit: "s",
        target: Target::Ratio(1.1),
        needs: Requirement::Nothing,
        measure: Measure::Fixed(start::with_tools),
    },
    Row {
        key: "exec",
        name: "`belljar exec NAME -- true`, beside a cold `belljar run -- true`",
        unit: "s",
        target: Target::Ratio(0.1),
        needs: Requirement::Nothing,
        measure: Measure::Fixed(exec::warm),
    },
    Row {
        key: "idle-cpu",
        name: "an idle sandbox's share of a core",
        unit: "%",
        target: Target::AtMost(1.0),
        needs: Requirement::Nothing,
        measure: Measure::Fixed(density::idle_cpu),
    },
    Row {
        key: "crowd-cpu",
        name: "CPU time for each of 32 sandboxes at once, beside one",
        unit: "s",
        target: Target::Ratio(1.0),
        needs: Requirement::Nothing,
        measure: Measure::Fixed(density::crowd_cpu),
    },
    Row {
        key: "crowd-memory",
        name: "memory for each of them, beside one",
        unit: "MiB",
        target: Target::Ratio(1.0),
        needs: Requirement::Nothing,
        measure: Measure::Fixed(density::crowd_memory),
    },
    Row {
        key: "write",
        name: "writing 500 MiB to the workspace, beside virtiofsd",
        unit: "s",
        target: Target::Ratio(1.0),
        needs: Requirement::Program(workspace::VIRTIOFSD, "qemu-system-common"),
        measure: Measure::Scaled(|programs, scale| {
            workspace::compare(programs, &workspace::WRITE, scale)
        }),
    },
    Row {
        key: "read",
        name: "reading 500 MiB, beside virtiofsd",
        unit: "s",
        target: Target::Ratio(1.0),
        needs: Requirement::Program(workspace::VIRTIOFSD, "qemu-system-common"),
        measure: Measure::Scaled(|programs, scale| {
            workspace::compare(programs, &workspace::READ, scale)
        }),
    },
    Row {
        key: "random",
        name: "20,000 random reads and writes of 4 KiB, beside virtiofsd",
        unit: "s",
        target: Target::Ratio(1.0),
        needs: Requirement::Program(workspace::VIRTIOFSD, "qemu-system-common"),
        measure: Measure::Scaled(|programs, scale| {
            workspace::compare(programs, &workspace::RANDOM, scale)
        }),
    },
    Row {
        key: "status",
        name: "`git status` on a large tree, beside virtiofsd",
        unit: "s",
        target: Target::Ratio(0.5),
        needs: Requirement::Program(workspace::VIRTIOFSD, "qemu-system-common"),
        measure: Measure::Scaled(|programs, scale| {
            workspace::compare(programs, &workspace::STATUS, scale)
        }),
    },
    Row {
        key: "status-first",
        name: "the same with nothing in the guest's cache",
        unit: "s",
        target: Target::Ratio(0.5),
        needs: Requirement::Program(workspace::VIRTIOFSD, "qemu-system-common"),
        measure: Measure::Scaled(|programs, scale| {
            workspace::compare(programs, &workspace::FIRST_STATUS, scale)
        }),
    },
    Row {
        key: "grep",
        name: "`grep -r` in that tree, beside virtiofsd",
        unit: "s",
        target: Target::Ratio(0.5),
        needs: Requirement::Program(workspace::VIRTIOFSD, "qemu-system-common"),
        measure: Measure::Scaled(|programs, scale| {
            workspace::compare(programs, &workspace::GREP, scale)
        }),
    },
    Row {
        key: "untar",
        name: "unpacking that tree, beside virtiofsd",
        unit: "s",
        target: Target::Ratio(0.5),
        needs: Requirement::Program(workspace::VIRTIOFSD, "qemu-system-common"),
        measure: Measure::Scaled(|programs, scale| {
            workspace::compare(programs, &workspace::UNTAR, scale)
        }),
    },
    Row {
        key: "files-memory",
        name: "our two processes' own memory after that `grep -r`",
        unit: "MiB",
        target: Target::None,
        needs: Requirement::Nothing,
        measure: Measure::Scaled(workspace::memory),
    },
    Row {
        key: "npm",
        name: "`npm ci` of 2,000 files into `node_modules`, beside the guest's disk",
        unit: "s",
        target: Target::Ratio(1.5),
        needs: Requirement::Nothing,
        measure: Measure::Scaled(npm::install),
    },
    Row {
        key: "journal-start",
        name: "a start among 500,000 files, beside `--no-undo`",
        unit: "s",
        target: Target::Ratio(1.05),
        needs: Requirement::Nothing,
        measure: Measure::Fixed(journal::start),
    },
    Row {
        key: "journal-untar",
        name: "unpacking 3,000 files, beside `--no-undo`",
        unit: "s",
        target: Target::Ratio(1.1),
        needs: Requirement::Nothing,
        measure: Measure::Fixed(|programs| journal::compare(programs, &journal::UNTAR)),
    },
    Row {
        key: "journal-write",
        name: "writing 500 MiB, beside `--no-undo`",
        unit: "s",
        target: Target::Ratio(1.1),
        needs: Requirement::Nothing,
        measure: Measure::Fixed(|programs| journal::compare(programs, &journal::WRITE)),
    },
    Row {
        key: "journal-rm",
        name: "`rm -rf` of 3,000 files of the user's, beside `--no-undo`",
        unit: "s",
        target: Target::Ratio(1.1),
        needs: Requirement::Nothing,
        measure: Measure::Fixed(|programs| journal::compare(programs, &journal::REMOVE)),
    },
    Row {
        key: "journal-size",
        name: "the journal after a write of 4 KiB into a 10 GiB file",
        unit: "MiB",
        target: Target::AtMost(1.0),
        needs: Requirement::Nothing,
        measure: Measure::Fixed(journal::small_write),
    },
    Row {
        key: "undo",
        name: "`belljar undo` of 100,000 deleted files, beside `cp -a`",
        unit: "s",
        target: Target::Ratio(2.0),
        needs: Requirement::Nothing,
        measure: Measure::Scaled(journal::undo),
    },
    Row {
        key: "proxy-requests",
        name: "2,000 requests on 8 connections with a secret, beside mitmproxy",
        unit: "s",
        target: Target::Ratio(0.1),
        needs: Requirement::Program("/usr/bin/mitmdump", "mitmproxy"),
        measure: Measure::Fixed(|programs| proxy(programs, "requests")),
    },
    Row {
        key: "proxy-bulk",
        name: "a 512 MiB download searched for a secret, beside a direct connection",
        unit: "s",
        target: Target::Ratio(2.0),
        needs: Requirement::Nothing,
        measure: Measure::Fixed(|programs| proxy(programs, "bulk")),
    },
    Row {
        key: "proxy-latency",
        name: "one request with a secret, beside a direct connection",
        unit: "s",
        target: Target::Added(0.001),
        needs: Requirement::Nothing,
        measure: Measure::Fixed(|programs| proxy(programs, "latency")),
    },
    Row {
        key: "import",
        name: "importing a 1 GB image, beside `umoci unpack` and `mkfs.erofs`",
        unit: "s",
        target: Target::Ratio(0.5),
        needs: Requirement::Program("/usr/bin/umoci", "umoci"),
        measure: Measure::Scaled(import::seconds),
    },
    Row {
        key: "import-memory",
        name: "its peak memory. The target is 150 MB",
        unit: "MiB",
        target: Target::AtMost(143.0),
        needs: Requirement::Program("/usr/bin/umoci", "umoci"),
        measure: Measure::Scaled(import::memory_mib),
    },
    Row {
        key: "kvm-boot",
        name: "boot to init and exit, beside a bare Firecracker with the same kernel and init",
        unit: "s",
        target: Target::Ratio(1.0),
        needs: Requirement::Firecracker,
        measure: Measure::Fixed(firecracker::boot),
    },
    Row {
        key: "kvm-template",
        name: "`belljar run -- true` from a template, beside a cold start",
        unit: "s",
        target: Target::Ratio(0.25),
        needs: Requirement::Kvm,
        measure: Measure::Fixed(start::from_template),
    },
    Row {
        key: "kvm-memory",
        name: "our two processes' own memory, guest RAM aside, beside Firecracker's",
        unit: "MiB",
        target: Target::AtMost(10.0),
        needs: Requirement::Firecracker,
        measure: Measure::Fixed(firecracker::memory),
    },
    Row {
        key: "kvm-idle",
        name: "all host memory of an idle 2 GiB sandbox, cold",
        unit: "MiB",
        target: Target::AtMost(60.0),
        needs: Requirement::Kvm,
        measure: Measure::Fixed(density::idle_cold),
    },
    Row {
        key: "kvm-idle-template",
        name: "the same for each further one from a template",
        unit: "MiB",
        target: Target::AtMost(15.0),
        needs: Requirement::Kvm,
        measure: Measure::Fixed(density::idle_from_template),
    },
    Row {
        key: "kvm-run",
        name: "a cold `belljar run -- true` on `kvm`, beside `firecracker`",
        unit: "s",
        target: Target::Ratio(1.0),
        needs: Requirement::Firecracker,
        measure: Measure::Fixed(firecracker::run),
    },
    Row {
        key: "kvm-write",
        name: "writing 16 MiB to the workspace on `kvm`, beside `firecracker`",
        unit: "s",
        target: Target::Ratio(1.0),
        needs: Requirement::Firecracker,
        measure: Measure::Fixed(firecracker::write),
    },
    Row {
        key: "kvm-read",
        name: "reading 16 MiB from the workspace on `kvm`, beside `firecracker`",
        unit: "s",
        target: Target::Ratio(1.0),
        needs: Requirement::Firecracker,
        measure: Measure::Fixed(firecracker::read),
    },
    Row {
        key: "kvm-files",
        name: "`grep -r` in 100 files of the workspace on `kvm`, beside `firecracker`",
        unit: "s",
        target: Target::Ratio(1.0),
        needs: Requirement::Firecracker,
        measure: Measure::Fixed(firecracker::small_files),
    },
];
