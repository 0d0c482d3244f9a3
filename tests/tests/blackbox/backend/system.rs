//! What programs expect of a desktop: an interface, a machine id, devices, limits and a right clock.

use std::time::UNIX_EPOCH;

use belljar_tests::{Scratch, eventually, scaled_timeout};

/// Runs `system.py` with `flags`, checks what it found, and returns the machine id.
fn check_system(scratch: &Scratch, flags: &[&str]) -> String {
    scratch.write("system.py", include_str!("system.py"));
    let run = scratch.run().args(flags);
    let seen = run.sh("python3 -S system.py").output().success();
    let (found, id) = seen.trim_end().rsplit_once('\n').unwrap();
    assert_eq!(
        found,
        "198.18.0.1\ndefault via 198.18.0.254 dev eth0\n['eth0']\nwatches 20000\nmaps 1048576\n\
         32-bit 42\nlooped\ntun"
    );
    assert!(
        id.len() == 32 && u128::from_str_radix(id, 16).is_ok(),
        "{id}"
    );
    id.into()
}

#[test]
fn interface_devices_and_limits() {
    check_system(&Scratch::new(), &[]);
}

/// Each line of input is the host's time. A line can only be late, so the guest is not ahead if one
/// seems current, and not behind if none of many seems to be from the future.
const CLOCK: &str = "
import sys, time
def wait_until_right():
    leads = []
    while len(leads) < 20 or not -0.03 < min(leads[-20:]) < 0.05:
        sent = float(input())
        leads.append(time.time() - sent)
def shift(seconds):
    time.clock_settime(time.CLOCK_REALTIME, time.time() + seconds)
    # A slew changes both clocks alike, and a step only the first.
    before = time.time() - time.monotonic()
    wait_until_right()
    stepped = abs(time.time() - time.monotonic() - before) > abs(seconds) / 2
    print(seconds, 'stepped' if stepped else 'slewed', flush=True)
wait_until_right()
shift(5)
shift(-0.3)
sys.stdin.read()
";

#[test]
fn clock_is_stepped_or_slewed() {
    let scratch = Scratch::new();
    let run = scratch.run().args(["--user=root", "--", "python3", "-Sc"]);
    let mut running = run.arg(CLOCK).start();
    eventually("the clock is corrected", scaled_timeout(200), || {
        let now = UNIX_EPOCH.elapsed().unwrap().as_secs_f64();
        running.write(&format!("{now}\n"));
        running.stdout().lines().count() == 2
    });
    assert_eq!(running.finish().success(), "5 stepped\n-0.3 slewed\n");
}

mod slow {
    use super::*;

    /// The distribution's kernel has the drivers as modules. Each sandbox has its own machine id.
    #[test]
    fn stock_kernel_and_machine_ids() {
        let scratch = Scratch::new();
        let id = check_system(&scratch, &["--kernel=stock"]);
        assert_ne!(scratch.guest("cat /etc/machine-id").trim(), id);
    }
}
