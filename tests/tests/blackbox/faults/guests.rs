//! Killing a sandbox's processes while it starts, runs and stops.
//!
//! A guest's writes go to four places, and each must survive: its own disk, a held directory (kept
//! in the state directory until `belljar apply`), a local one (kept for later runs only), and a
//! shared one (written straight to the host).

use std::time::{Duration, Instant};

use belljar_tests::{Running, Scratch, tools};

use super::{Fault, Phase};
use crate::workspace::held;

/// A script that writes numbered files to the guest's disk and to a held, a local and a shared
/// directory, and prints each number once it is synced. If the host has written a number to the
/// file `promised`, the script instead verifies the files up to that number, and exits with 7.
const WRITER: &str = r#"
    places="/var/tmp/disk .vscode node_modules shared"
    if read promised <promised; then
        for place in $places; do for n in $(seq $promised); do read found <$place/$n; [ $found = $n ]; done; done
        exit 7
    fi 2>/dev/null
    mkdir $places; sync /var/tmp .
    while n=$((n + 1)); do
        for place in $places; do echo $n >$place/$n; done
        sync $(printf "%s/$n " $places) $places
        echo $n
    done"#;
/// The time after the first synced write within which [`run`] kills.
const RUN_DURATION: Duration = Duration::from_secs(1);

/// Starts [`WRITER`] in a sandbox called `box`.
fn launch(scratch: &Scratch, fault: &Fault) -> Running {
    let run = ["run", "--vmm", &tools::vmm(), "--name=box", "--disk=64M"];
    fault.belljar(scratch, &run).sh(WRITER).start()
}

/// Starts [`WRITER`], and waits for its first synced write.
fn launch_and_wait(scratch: &Scratch, fault: &Fault) -> Running {
    let mut running = launch(scratch, fault);
    running.expect("1\n");
    running
}

/// Waits for the killed run to end. Checks that every synced write survived, that the sandbox
/// starts again, and that removing it leaves nothing.
fn check_recovery(scratch: &Scratch, fault: &Fault, running: Running) {
    let ran = running.finish();
    // -9 is belljar killed, and 125 is its machine process killed. 137 and 143 are the guest's
    // command ended by `SIGKILL` or `SIGTERM`.
    assert!(
        [-9, 125, 137, 143].contains(&ran.code),
        "{}: {}",
        ran.code,
        ran.stderr
    );
    assert!(
        ran.code != 125 || ran.stderr.contains("SIGKILL"),
        "{}",
        ran.stderr
    );
    fault.assert_nothing_runs();
    let promised = ran.text().lines().count();
    scratch.write("promised", format!("{promised}\n"));
    if scratch.sandboxes().is_empty() {
        assert_eq!(promised, 0);
        launch(scratch, fault).finish().exited(7);
    } else {
        let changes = if promised > 0 {
            held(scratch, "box")
        } else {
            Vec::new()
        };
        for number in 1..=promised {
            assert!(
                changes.contains(&format!("added .vscode/{number}")),
                "{changes:?}"
            );
            assert_eq!(
                scratch.read(format!("shared/{number}")),
                format!("{number}\n")
            );
        }
        fault.belljar(scratch, &["start", "box"]).output().success();
        scratch.belljar(["wait", "box"]).output().exited(7);
    }
    scratch.belljar(["rm", "-f", "box"]).output().success();
    fault.assert_nothing_runs();
    let left = "find ../state/belljar/sandboxes -mindepth 1; find .. -type s -o -name '.belljar*' -o -name '.tmp*'";
    assert_eq!(scratch.host(left), "");
}

/// Boots and stops one sandbox without a fault, and returns how long each took.
fn time_start_and_stop() -> (Duration, Duration) {
    let scratch = Scratch::new();
    let began = Instant::now();
    let mut running = scratch
        .run()
        .args(["--name=box", "--disk=64M"])
        .sh(WRITER)
        .start();
    running.expect("1\n");
    let start = began.elapsed();
    let began = Instant::now();
    scratch.belljar(["stop", "box"]).output().success();
    (start, began.elapsed())
}

/// Returns the phase that kills a process during the start.
pub fn start() -> Phase {
    let (duration, _) = time_start_and_stop();
    Box::new(move |fault| {
        let scratch = Scratch::new();
        let running = launch(&scratch, fault);
        // Favour early moments. The host's own work is the first 1% of a start, and gets a fifth
        // of the kills.
        let killed = fault.kill_victim(running.pid(), duration.mul_f64(fault.progress.powi(2)))?;
        check_recovery(&scratch, fault, running);
        Some(killed)
    })
}

/// Returns the phase that kills a process while the command runs.
pub fn run() -> Phase {
    Box::new(|fault| {
        let scratch = Scratch::new();
        let running = launch_and_wait(&scratch, fault);
        let killed = fault.kill_victim(running.pid(), RUN_DURATION)?;
        check_recovery(&scratch, fault, running);
        Some(killed)
    })
}

/// Returns the phase that kills a process during `belljar stop`.
pub fn stop() -> Phase {
    let (_, duration) = time_start_and_stop();
    Box::new(move |fault| {
        let scratch = Scratch::new();
        let running = launch_and_wait(&scratch, fault);
        let stop = fault.belljar(&scratch, &["stop", "box"]).start();
        let killed = fault.kill_victim(running.pid(), duration);
        stop.finish().success();
        check_recovery(&scratch, fault, running);
        killed
    })
}
