//! What is measured, and each target.

use std::process::Command;

use anyhow::Result;

use super::{Kit, Pair, Part, density, exec, firecracker, import, npm, start, workspace};
use crate::process::capture_stdout;

/// One comparison.
pub struct Row {
    /// What selects it on the command line.
    pub key: &'static str,
    pub name: &'static str,
    pub unit: &'static str,
    pub target: Target,
    pub needs: Needs,
    pub measure: Measure,
}

/// The highest acceptable figure, of medians.
#[derive(Clone, Copy)]
pub enum Target {
    /// Ours over the peer's.
    Ratio(f64),
    /// Ours less the peer's.
    Added(f64),
    /// Ours.
    AtMost(f64),
    /// Only its growth counts.
    None,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Needs {
    Nothing,
    /// The peer's program, and the package that has it.
    Program(&'static str, &'static str),
    /// KVM: the host's, or else the lab's.
    Kvm,
    /// That, and the contributor's Firecracker.
    Firecracker,
}

pub enum Measure {
    Whole(fn(&Kit) -> Result<Pair>),
    /// It counts files or bytes, and so is measured at a tenth of its size too.
    Sized(fn(&Kit, Part) -> Result<Pair>),
}

fn proxy(kit: &Kit, case: &str) -> Result<Pair> {
    let samples: [Vec<f64>; 2] =
        serde_json::from_str(&capture_stdout(Command::new(&kit.proxy).arg(case))?)?;
    Ok(samples.into())
}

pub const ROWS: &[Row] = &[
    Row {
        key: "start",
        name: "`belljar run -- true`, emulated, beside a bare QEMU boot",
        unit: "s",
        target: Target::Ratio(1.3),
        needs: Needs::Nothing,
        measure: Measure::Whole(start::emulated),
    },
    Row {
        key: "huge",
        name: "the same among 500,000 files, beside 5",
        unit: "s",
        target: Target::Ratio(1.1),
        needs: Needs::Nothing,
        measure: Measure::Whole(start::huge),
    },
    Row {
        key: "exec",
        name: "`belljar exec NAME -- true`, beside a cold `belljar run -- true`",
        unit: "s",
        target: Target::Ratio(0.1),
        needs: Needs::Nothing,
        measure: Measure::Whole(exec::warm),
    },
    Row {
        key: "idle-cpu",
        name: "an idle sandbox's share of a core",
        unit: "%",
        target: Target::AtMost(1.0),
        needs: Needs::Nothing,
        measure: Measure::Whole(density::idle_cpu),
    },
    Row {
        key: "crowd-cpu",
        name: "CPU time for each of 32 sandboxes at once, beside one",
        unit: "s",
        target: Target::Ratio(1.0),
        needs: Needs::Nothing,
        measure: Measure::Whole(density::crowd_cpu),
    },
    Row {
        key: "crowd-memory",
        name: "memory for each of them, beside one",
        unit: "MiB",
        target: Target::Ratio(1.0),
        needs: Needs::Nothing,
        measure: Measure::Whole(density::crowd_memory),
    },
    Row {
        key: "write",
        name: "writing 500 MiB to the workspace, beside virtiofsd",
        unit: "s",
        target: Target::Ratio(1.0),
        needs: Needs::Program(workspace::VIRTIOFSD, "qemu-system-common"),
        measure: Measure::Sized(|kit, part| workspace::race(kit, &workspace::WRITE, part)),
    },
    Row {
        key: "read",
        name: "reading 500 MiB, beside virtiofsd",
        unit: "s",
        target: Target::Ratio(1.0),
        needs: Needs::Program(workspace::VIRTIOFSD, "qemu-system-common"),
        measure: Measure::Sized(|kit, part| workspace::race(kit, &workspace::READ, part)),
    },
    Row {
        key: "random",
        name: "20,000 random reads and writes of 4 KiB, beside virtiofsd",
        unit: "s",
        target: Target::Ratio(1.0),
        needs: Needs::Program(workspace::VIRTIOFSD, "qemu-system-common"),
        measure: Measure::Sized(|kit, part| workspace::race(kit, &workspace::RANDOM, part)),
    },
    Row {
        key: "status",
        name: "`git status` on a large tree, beside virtiofsd",
        unit: "s",
        target: Target::Ratio(0.5),
        needs: Needs::Program(workspace::VIRTIOFSD, "qemu-system-common"),
        measure: Measure::Sized(|kit, part| workspace::race(kit, &workspace::STATUS, part)),
    },
    Row {
        key: "status-first",
        name: "the same with nothing in the guest's cache",
        unit: "s",
        target: Target::Ratio(0.5),
        needs: Needs::Program(workspace::VIRTIOFSD, "qemu-system-common"),
        measure: Measure::Sized(|kit, part| workspace::race(kit, &workspace::FIRST_STATUS, part)),
    },
    Row {
        key: "grep",
        name: "`grep -r` in that tree, beside virtiofsd",
        unit: "s",
        target: Target::Ratio(0.5),
        needs: Needs::Program(workspace::VIRTIOFSD, "qemu-system-common"),
        measure: Measure::Sized(|kit, part| workspace::race(kit, &workspace::GREP, part)),
    },
    Row {
        key: "untar",
        name: "unpacking that tree, beside virtiofsd",
        unit: "s",
        target: Target::Ratio(0.5),
        needs: Needs::Program(workspace::VIRTIOFSD, "qemu-system-common"),
        measure: Measure::Sized(|kit, part| workspace::race(kit, &workspace::UNTAR, part)),
    },
    Row {
        key: "files-memory",
        name: "our two processes' own memory after that `grep -r`",
        unit: "MiB",
        target: Target::None,
        needs: Needs::Nothing,
        measure: Measure::Sized(workspace::memory),
    },
    Row {
        key: "npm",
        name: "`npm ci` of 2,000 files into `node_modules`, beside the guest's disk",
        unit: "s",
        target: Target::Ratio(1.5),
        needs: Needs::Nothing,
        measure: Measure::Sized(npm::install),
    },
    Row {
        key: "proxy-requests",
        name: "2,000 requests on 8 connections with a secret, beside mitmproxy",
        unit: "s",
        target: Target::Ratio(0.1),
        needs: Needs::Program("/usr/bin/mitmdump", "mitmproxy"),
        measure: Measure::Whole(|kit| proxy(kit, "requests")),
    },
    Row {
        key: "proxy-bulk",
        name: "a 512 MiB download searched for a secret, beside a direct connection",
        unit: "s",
        target: Target::Ratio(2.0),
        needs: Needs::Nothing,
        measure: Measure::Whole(|kit| proxy(kit, "bulk")),
    },
    Row {
        key: "proxy-latency",
        name: "one request with a secret, beside a direct connection",
        unit: "s",
        target: Target::Added(0.001),
        needs: Needs::Nothing,
        measure: Measure::Whole(|kit| proxy(kit, "latency")),
    },
    Row {
        key: "import",
        name: "importing a 1 GB image, beside `umoci unpack` and `mkfs.erofs`",
        unit: "s",
        target: Target::Ratio(0.5),
        needs: Needs::Program("/usr/bin/umoci", "umoci"),
        measure: Measure::Sized(import::seconds),
    },
    Row {
        key: "import-memory",
        name: "its peak memory. The target is 150 MB",
        unit: "MiB",
        target: Target::AtMost(143.0),
        needs: Needs::Program("/usr/bin/umoci", "umoci"),
        measure: Measure::Sized(import::mebibytes),
    },
    Row {
        key: "kvm-boot",
        name: "boot to init and exit, beside a bare Firecracker with the same kernel and init",
        unit: "s",
        target: Target::Ratio(1.0),
        needs: Needs::Firecracker,
        measure: Measure::Whole(firecracker::boot),
    },
    Row {
        key: "kvm-template",
        name: "`belljar run -- true` from a template, beside a cold start",
        unit: "s",
        target: Target::Ratio(0.25),
        needs: Needs::Kvm,
        measure: Measure::Whole(start::from_template),
    },
    Row {
        key: "kvm-memory",
        name: "our two processes' own memory, guest RAM aside, beside Firecracker's",
        unit: "MiB",
        target: Target::AtMost(10.0),
        needs: Needs::Firecracker,
        measure: Measure::Whole(firecracker::memory),
    },
    Row {
        key: "kvm-idle",
        name: "all host memory of an idle 2 GiB sandbox, cold",
        unit: "MiB",
        target: Target::AtMost(60.0),
        needs: Needs::Kvm,
        measure: Measure::Whole(density::idle_cold),
    },
    Row {
        key: "kvm-idle-template",
        name: "the same for each further one from a template",
        unit: "MiB",
        target: Target::AtMost(15.0),
        needs: Needs::Kvm,
        measure: Measure::Whole(density::idle_from_template),
    },
    Row {
        key: "kvm-run",
        name: "a cold `belljar run -- true` on `kvm`, beside `firecracker`",
        unit: "s",
        target: Target::Ratio(1.0),
        needs: Needs::Firecracker,
        measure: Measure::Whole(firecracker::run),
    },
    Row {
        key: "kvm-write",
        name: "writing 16 MiB to the workspace on `kvm`, beside `firecracker`",
        unit: "s",
        target: Target::Ratio(1.0),
        needs: Needs::Firecracker,
        measure: Measure::Whole(firecracker::write),
    },
    Row {
        key: "kvm-read",
        name: "reading 16 MiB from the workspace on `kvm`, beside `firecracker`",
        unit: "s",
        target: Target::Ratio(1.0),
        needs: Needs::Firecracker,
        measure: Measure::Whole(firecracker::read),
    },
    Row {
        key: "kvm-files",
        name: "`grep -r` in 100 files of the workspace on `kvm`, beside `firecracker`",
        unit: "s",
        target: Target::Ratio(1.0),
        needs: Needs::Firecracker,
        measure: Measure::Whole(firecracker::small_files),
    },
];
