//! `SIGKILL` at seeded random moments, and a full state disk.
//!
//! A phase is one part of belljar's work, such as a start or an import, in which a process is
//! killed.

mod commands;
mod full;
mod guests;
mod reserve;
mod undo;

use std::collections::BTreeMap;
use std::time::Duration;

use belljar_tests::{Scratch, TestCommand, eventually, scaled_timeout, tools, usage};
use fastrand::Rng;
use rustix::process::{Pid, Signal, kill_process};

/// Which process to kill, and when.
struct Fault {
    /// The index of the process among the sandbox's, oldest first. 0 is the supervisor, the
    /// `belljar` process that the test started.
    victim: usize,
    /// When to kill, as a fraction of the phase's duration.
    progress: f64,
    /// A number that identifies this fault's processes. They inherit it as their `RLIMIT_LOCKS`,
    /// which Linux does not enforce.
    mark: u32,
}

impl Fault {
    /// Returns `belljar ARGUMENTS`, marked so that every process that it starts can be found.
    fn belljar(&self, scratch: &Scratch, arguments: &[&str]) -> TestCommand {
        let marked =
            TestCommand::from(scratch.command("prlimit")).arg(format!("--locks={}", self.mark));
        marked.arg(tools::binary()).args(arguments)
    }

    /// Returns the live processes that have this fault's mark.
    fn processes(&self) -> Vec<Pid> {
        let mark = self.mark.to_string();
        let is_marked = |line: &str| {
            line.starts_with("Max file locks") && line.split_whitespace().nth(3) == Some(&mark)
        };
        let is_ours = |process: &Pid| {
            usage::read(*process, "limits").lines().any(is_marked) && tools::is_alive(*process)
        };
        usage::processes().filter(is_ours).collect()
    }

    /// Sleeps for this fault's fraction of the duration `phase`, and kills the victim with
    /// `SIGKILL`. Returns the victim's name, or `None` if it was not running then.
    fn kill_victim(&self, supervisor: Pid, phase: Duration) -> Option<String> {
        std::thread::sleep(phase.mul_f64(self.progress));
        let victim = match self.victim {
            0 => supervisor,
            nth => *usage::descendants(supervisor).get(nth - 1)?,
        };
        let name = usage::read(victim, "comm").trim().to_owned();
        if !tools::is_alive(victim) || kill_process(victim, Signal::KILL).is_err() {
            return None;
        }
        if name == "prlimit" {
            // belljar had not been executed yet.
            return None;
        }
        Some(name)
    }

    /// Waits a few seconds for all marked processes to end, and fails the test if one remains.
    fn assert_nothing_runs(&self) {
        eventually("every process is gone", scaled_timeout(5), || {
            self.processes().is_empty()
        });
    }
}

/// Runs one phase of belljar's work under a fault, and checks the state afterwards. Returns the
/// victim's name if the kill came in time.
type Phase = Box<dyn FnMut(&Fault) -> Option<String>>;

/// Each phase has a name, the number of processes to choose a victim from, and its function.
type Phases = Vec<(&'static str, usize, Phase)>;

fn sandbox_phases() -> Phases {
    vec![
        ("start", 3, guests::start()),
        ("run", 3, guests::run()),
        ("stop", 3, guests::stop()),
        ("apply", 1, commands::apply()),
        ("import", 1, commands::import()),
    ]
}

fn undo_phases() -> Phases {
    vec![
        ("supervisor", 1, undo::guest(true)),
        ("machine", 2, undo::guest(false)),
        ("undo", 1, undo::undo()),
    ]
}

/// Injects faults until at least `kills` processes have been killed, the same number in each phase.
/// A kill that comes too late does not count. `seed` determines the victims and the moments.
fn kill_at_random(phases: Phases, seed: u64, kills: usize) {
    let mut random = Rng::with_seed(seed);
    let kills_per_phase = kills.div_ceil(phases.len());
    for (name, victims, mut phase) in phases {
        let mut hits = BTreeMap::<String, usize>::new();
        for attempt in 0.. {
            if hits.values().sum::<usize>() == kills_per_phase {
                break;
            }
            assert!(
                attempt < 20 + 5 * kills_per_phase,
                "too few kills came in time"
            );
            let victim = random.usize(..victims);
            let progress = random.f64();
            println!("{name}: process {victim}, at {progress:.3}");
            let mark = fastrand::u32(1 << 20..);
            if let Some(killed) = phase(&Fault {
                victim,
                progress,
                mark,
            }) {
                *hits.entry(killed).or_default() += 1;
            }
        }
        println!("{name}: killed {hits:?}");
    }
}

/// After each kill no data is lost, nothing is left behind, and the next command works.
#[test]
fn ten_random_kills() {
    kill_at_random(sandbox_phases(), 1, 10);
}

/// After each kill, `undo` gives the start's tree.
#[test]
fn undo_after_six_kills() {
    kill_at_random(undo_phases(), 3, 6);
}

mod slow {
    /// The same checks as `ten_random_kills`, with more kills.
    #[test]
    fn two_hundred_random_kills() {
        super::kill_at_random(super::sandbox_phases(), 2, 200);
    }

    #[test]
    fn undo_after_two_hundred_kills() {
        super::kill_at_random(super::undo_phases(), 4, 200);
    }
}
