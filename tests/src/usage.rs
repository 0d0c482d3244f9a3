//! Measures the host resources that a sandbox's processes use.
//!
//! Those are the supervisor, which is the `belljar` process that owns the sandbox, and its jailed
//! child, the machine process, which has the guest's devices.

use std::fs;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::thread::JoinHandle;
use std::time::Duration;

use rustix::process::Pid;

/// The guest's memory size in a measured sandbox. The size is unusual, so that the guest's mapping
/// can be recognised and left out.
pub const GUEST_MIB: u64 = 333;

/// The resources that a supervisor and its machine process use. QEMU and Firecracker are not
/// counted.
#[derive(Clone, Copy, Debug, Default)]
pub struct Usage {
    /// Private memory, without the guest's RAM.
    pub kib: u64,
    /// Open descriptors.
    pub descriptors: usize,
    /// Threads.
    pub threads: usize,
}

impl Usage {
    /// Returns the `belljar run` options that a measured sandbox needs. They give the guest
    /// [`GUEST_MIB`] of memory, and boot it without a template (a snapshot of a booted guest).
    pub fn options() -> [String; 2] {
        [format!("--memory={GUEST_MIB}M"), "--no-template".into()]
    }

    /// Measures the sandbox that `supervisor` runs.
    pub fn of(supervisor: Pid) -> Self {
        let mut usage = Self::default();
        for process in descendants(supervisor).into_iter().chain([supervisor]) {
            let count =
                |what| fs::read_dir(format!("/proc/{process}/{what}")).map_or(0, Iterator::count);
            if read(process, "comm").starts_with("belljar") {
                usage.kib += private_kib(process);
                usage.descriptors += count("fd");
                usage.threads += count("task");
            }
        }
        usage
    }
}

/// Measures a sandbox ten times a second, and keeps the maximum of each value.
pub struct Peak {
    /// Dropping this stops the thread.
    stop: mpsc::Sender<()>,
    thread: JoinHandle<Usage>,
}

impl Peak {
    /// Starts measuring on a background thread.
    pub fn watch(supervisor: Pid) -> Self {
        let (sender, stop) = mpsc::channel();
        let sample = move || {
            let mut peak = Usage::default();
            while stop.recv_timeout(Duration::from_millis(100)) == Err(RecvTimeoutError::Timeout) {
                let now = Usage::of(supervisor);
                peak.kib = peak.kib.max(now.kib);
                peak.descriptors = peak.descriptors.max(now.descriptors);
                peak.threads = peak.threads.max(now.threads);
            }
            peak
        };
        Self {
            stop: sender,
            thread: std::thread::spawn(sample),
        }
    }

    /// Stops measuring, and returns the maximums.
    pub fn finish(self) -> Usage {
        drop(self.stop);
        self.thread.join().unwrap()
    }
}

/// Reads `/proc/PID/FILE`. Returns an empty string if the process is gone.
pub fn read(process: Pid, file: &str) -> String {
    fs::read_to_string(format!("/proc/{process}/{file}")).unwrap_or_default()
}

/// Lists every process on the host.
pub fn processes() -> impl Iterator<Item = Pid> {
    let entries = fs::read_dir("/proc").unwrap().flatten();
    entries.filter_map(|entry| Pid::from_raw(entry.file_name().to_str()?.parse().ok()?))
}

/// Returns the processes that `ancestor` has started, at any depth.
pub fn descendants(ancestor: Pid) -> Vec<Pid> {
    let parent = |process: &Pid| {
        let status = read(*process, "status");
        Pid::from_raw(
            status
                .lines()
                .find_map(|line| line.strip_prefix("PPid:")?.trim().parse().ok())?,
        )
    };
    let is_descendant =
        |process: &Pid| std::iter::successors(parent(process), parent).any(|pid| pid == ancestor);
    processes().filter(is_descendant).collect()
}

/// Returns the anonymous memory of `process`, without the mapping that holds the guest's RAM. The
/// unit is KiB.
fn private_kib(process: Pid) -> u64 {
    let maps = read(process, "smaps");
    let values_of = |name: &'static str| {
        let values = maps.lines().filter_map(move |line| line.strip_prefix(name));
        values.map(|kib| kib.trim_end_matches("kB").trim().parse::<u64>().unwrap())
    };
    let mappings = values_of("Size:").zip(values_of("Anonymous:"));
    mappings
        .filter(|(size, _)| *size != GUEST_MIB << 10)
        .map(|(_, kib)| kib)
        .sum()
}
