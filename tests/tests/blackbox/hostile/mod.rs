//! Guests that misbehave as root. Each runs beside a second sandbox, and under the limits that
//! `docs/limits.md` states for the host.

mod floods;
mod kernel;
mod resources;

use belljar_tests::mocks::Mock;
use belljar_tests::usage::{Peak, Usage};
use belljar_tests::{Belljar, Ran, Running, Scratch};

const MOST: Usage = Usage {
    kib: 256 << 10,
    descriptors: 8192,
    threads: 64,
};
const NAME: &str = "hostile";

struct Trial {
    scratch: Scratch,
    mock: Mock,
    bystander: Running,
    rounds: u32,
}

impl Trial {
    fn new() -> Self {
        let (scratch, mock) = (Scratch::new(), Mock::text("served"));
        let script = "echo ready; while read round; do curl -fsS http://api.test/ >answer; echo $(cat answer) $round.; done";
        let run = mock.behind(&["api.test"], scratch.run());
        let mut bystander = run.arg("--allow=api.test").sh(script).deadline(900).start();
        bystander.expect("ready");
        Self {
            scratch,
            mock,
            bystander,
            rounds: 0,
        }
    }

    /// `belljar run`, for the guest that misbehaves.
    fn run(&self) -> Belljar {
        let run = self.mock.behind(&["api.test"], self.scratch.run());
        run.args(["--name", NAME, "--user=root"])
            .args(Usage::options())
            .deadline(600)
    }

    /// The second sandbox starts a program, makes a request and writes to the same workspace.
    fn check_the_bystander(&mut self) {
        self.rounds += 1;
        self.bystander.write(&format!("{}\n", self.rounds));
        self.bystander.expect(&format!("served {}.", self.rounds));
    }

    /// Runs the guest to its end, and does `meanwhile` first.
    fn endure(&mut self, run: Belljar, meanwhile: impl FnOnce(&mut Self, &mut Running)) -> Ran {
        let mut running = run.start();
        let peak = Peak::watch(running.pid());
        meanwhile(self, &mut running);
        let ran = running.finish();
        assert_within_limits(peak.finish());
        self.check_the_bystander();
        assert!(!ran.stderr.contains("panicked at"), "{}", ran.stderr);
        ran
    }
}

fn assert_within_limits(peak: Usage) {
    println!("peak: {peak:?}");
    assert!(peak.kib > 0, "nothing was measured");
    assert!(
        peak.kib <= MOST.kib
            && peak.descriptors <= MOST.descriptors
            && peak.threads <= MOST.threads,
        "{peak:?}"
    );
}
