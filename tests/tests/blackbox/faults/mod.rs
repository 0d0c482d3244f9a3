//! `SIGKILL` at seeded random moments, and a state directory with no room.

mod commands;
mod full;
mod guests;

use std::collections::BTreeMap;
use std::time::Duration;

use belljar_tests::{Belljar, Scratch, eventually, patience, tools, usage};
use fastrand::Rng;
use rustix::process::{Pid, Signal, kill_process};

/// What is killed, and when.
struct Fault {
    /// Which of the sandbox's processes, by age: 0 is the supervisor.
    victim: usize,
    /// How far through its phase, from 0 to 1.
    moment: f64,
    /// Every process of this fault has this as its limit of file locks, which Linux does not use.
    mark: u32,
}

impl Fault {
    /// `belljar ARGUMENTS`, marked so that whatever it starts can be found.
    fn belljar(&self, scratch: &Scratch, arguments: &[&str]) -> Belljar {
        let marked =
            Belljar::from(scratch.command("prlimit")).arg(format!("--locks={}", self.mark));
        marked.arg(tools::binary()).args(arguments)
    }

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

    /// Kills the victim in a phase of this length, and says what it was. `None` if it was not there.
    fn strike(&self, supervisor: Pid, phase: Duration) -> Option<String> {
        std::thread::sleep(phase.mul_f64(self.moment));
        let victim = match self.victim {
            0 => supervisor,
            nth => *usage::descendants(supervisor).get(nth - 1)?,
        };
        let name = usage::read(victim, "comm").trim().to_owned();
        (tools::is_alive(victim) && kill_process(victim, Signal::KILL).is_ok())
            .then_some(name)
            .filter(|name| name != "prlimit")
    }

    fn assert_nothing_runs(&self) {
        eventually("every process is gone", patience(5), || {
            self.processes().is_empty()
        });
    }
}

/// A stretch of belljar's work. It runs under a fault, checks what is left, and names the victim if
/// the kill came in time.
type Phase = Box<dyn FnMut(&Fault) -> Option<String>>;

/// Goes on until `kills` kills have hit, the same number in each phase.
fn kill_at_random(seed: u64, kills: usize) {
    let phases: [(&str, usize, Phase); 5] = [
        ("start", 3, guests::start()),
        ("run", 3, guests::run()),
        ("stop", 3, guests::stop()),
        ("apply", 1, commands::apply()),
        ("import", 1, commands::import()),
    ];
    let (mut random, each) = (Rng::with_seed(seed), kills / phases.len());
    for (name, victims, mut phase) in phases {
        let mut hits = BTreeMap::<String, usize>::new();
        for attempt in 0.. {
            if hits.values().sum::<usize>() == each {
                break;
            }
            assert!(attempt < 20 + 5 * each, "too few kills came in time");
            let (victim, moment) = (random.usize(..victims), random.f64());
            println!("{name}: process {victim}, at {moment:.3}");
            let mark = fastrand::u32(1 << 20..);
            if let Some(hit) = phase(&Fault {
                victim,
                moment,
                mark,
            }) {
                *hits.entry(hit).or_default() += 1;
            }
        }
        println!("{name}: killed {hits:?}");
    }
}

#[test]
fn ten_kills_lose_nothing_leak_nothing_and_the_next_command_works() {
    kill_at_random(1, 10);
}

mod slow {
    #[test]
    fn two_hundred_kills_lose_nothing_leak_nothing_and_the_next_command_works() {
        super::kill_at_random(2, 200);
    }
}
