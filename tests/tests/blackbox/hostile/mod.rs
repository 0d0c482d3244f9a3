//! Guests that misbehave as root. Each test checks that a second sandbox (the bystander) keeps
//! working, and that host resource use stays within the limits in `docs/limits.md`.

mod floods;
mod kernel;
mod resources;

use belljar_tests::mocks::Mock;
use belljar_tests::usage::{Peak, Usage};
use belljar_tests::{Finished, Running, Scratch, TestCommand};

const MAX_USAGE: Usage = Usage {
    kib: 256 << 10,
    descriptors: 8192,
    threads: 64,
};
/// The name of the hostile guest's sandbox.
const NAME: &str = "hostile";

/// The setting for one hostile guest.
struct HostileTest {
    scratch: Scratch,
    mock: Mock,
    /// A well-behaved sandbox in the same workspace.
    bystander: Running,
    /// How many times the bystander has been checked.
    rounds: u32,
}

impl HostileTest {
    /// Starts the mock server and the bystander, and waits until the bystander has booted.
    fn new() -> Self {
        let scratch = Scratch::new();
        let mock = Mock::text("served");
        let script = "echo ready; while read round; do curl -fsS http://api.test/ >answer; echo $(cat answer) $round.; done";
        let run = mock.route(&["api.test"], scratch.run());
        let mut bystander = run.arg("--allow=api.test").sh(script).timeout(900).start();
        bystander.expect("ready");
        Self {
            scratch,
            mock,
            bystander,
            rounds: 0,
        }
    }

    /// Returns `belljar run` for the hostile guest, as root and with the options for measuring it.
    /// `api.test` goes to the mock, but is not allowed yet.
    fn run(&self) -> TestCommand {
        let run = self.mock.route(&["api.test"], self.scratch.run());
        run.args(["--name", NAME, "--user=root"])
            .args(Usage::options())
            .timeout(600)
    }

    /// Checks that the second sandbox can still start a program, make a request and write to the
    /// workspace.
    fn check_bystander(&mut self) {
        self.rounds += 1;
        self.bystander.write(&format!("{}\n", self.rounds));
        self.bystander.expect(&format!("served {}.", self.rounds));
    }

    /// Starts `run`, calls `meanwhile`, and waits for the exit. Checks the peak resource use and
    /// the bystander, and that belljar did not panic.
    fn run_and_check(
        &mut self,
        run: TestCommand,
        meanwhile: impl FnOnce(&mut Self, &mut Running),
    ) -> Finished {
        let mut running = run.start();
        let peak = Peak::watch(running.pid());
        meanwhile(self, &mut running);
        let ran = running.finish();
        assert_within_limits(peak.finish());
        self.check_bystander();
        assert!(!ran.stderr.contains("panicked at"), "{}", ran.stderr);
        ran
    }
}

/// Prints `peak`, and asserts that it is within [`MAX_USAGE`] and not an empty measurement.
fn assert_within_limits(peak: Usage) {
    println!("peak: {peak:?}");
    assert!(peak.kib > 0, "nothing was measured");
    assert!(
        peak.kib <= MAX_USAGE.kib
            && peak.descriptors <= MAX_USAGE.descriptors
            && peak.threads <= MAX_USAGE.threads,
        "{peak:?}"
    );
}
