//! What a sandbox's processes take of the host.

use std::fs;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::thread::JoinHandle;
use std::time::Duration;

use rustix::process::Pid;

/// The guest's memory in a sandbox that is measured. A mapping of this size is not counted.
pub const GUEST_MIB: u64 = 333;

/// One look at a supervisor and its machine. QEMU and Firecracker are left out.
#[derive(Clone, Copy, Debug, Default)]
pub struct Usage {
    /// Private memory, apart from the guest's.
    pub kib: u64,
    /// Open descriptors.
    pub descriptors: usize,
    /// Threads.
    pub threads: usize,
}

impl Usage {
    /// The options of `run` that let the guest's memory be told from the rest.
    pub fn options() -> [String; 2] {
        [format!("--memory={GUEST_MIB}M"), "--no-template".into()]
    }

    /// The present figures of the sandbox that `supervisor` runs.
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

/// Looks at a sandbox ten times a second, and keeps the highest of each figure.
pub struct Peak(mpsc::Sender<()>, JoinHandle<Usage>);

impl Peak {
    /// Begins to look.
    pub fn watch(supervisor: Pid) -> Self {
        let (sender, ended) = mpsc::channel();
        let look = move || {
            let mut peak = Usage::default();
            while ended.recv_timeout(Duration::from_millis(100)) == Err(RecvTimeoutError::Timeout) {
                let now = Usage::of(supervisor);
                peak.kib = peak.kib.max(now.kib);
                peak.descriptors = peak.descriptors.max(now.descriptors);
                peak.threads = peak.threads.max(now.threads);
            }
            peak
        };
        Self(sender, std::thread::spawn(look))
    }

    /// Stops looking.
    pub fn finish(self) -> Usage {
        drop(self.0);
        self.1.join().unwrap()
    }
}

/// A file of a process in `/proc`, which is empty once the process has gone.
pub fn read(process: Pid, file: &str) -> String {
    fs::read_to_string(format!("/proc/{process}/{file}")).unwrap_or_default()
}

/// Every process.
pub fn processes() -> impl Iterator<Item = Pid> {
    let entries = fs::read_dir("/proc").unwrap().flatten();
    entries.filter_map(|entry| Pid::from_raw(entry.file_name().to_str()?.parse().ok()?))
}

/// The processes that `ancestor` has started, at any depth.
pub fn descendants(ancestor: Pid) -> Vec<Pid> {
    let parent = |process: &Pid| {
        let status = read(*process, "status");
        Pid::from_raw(
            status
                .lines()
                .find_map(|line| line.strip_prefix("PPid:")?.trim().parse().ok())?,
        )
    };
    let is_below = |process: &Pid| {
        std::iter::successors(parent(process), parent).any(|above| above == ancestor)
    };
    processes().filter(is_below).collect()
}

fn private_kib(process: Pid) -> u64 {
    let maps = read(process, "smaps");
    let column = |name: &'static str| {
        let figures = maps.lines().filter_map(move |line| line.strip_prefix(name));
        figures.map(|kib| kib.trim_end_matches("kB").trim().parse::<u64>().unwrap())
    };
    let mappings = column("Size:").zip(column("Anonymous:"));
    mappings
        .filter(|(size, _)| *size != GUEST_MIB << 10)
        .map(|(_, kib)| kib)
        .sum()
}
