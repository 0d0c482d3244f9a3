//! Killing a sandbox while its guest changes files, and killing `undo`. The start's tree must always
//! come back, with no flag.

use std::time::{Duration, Instant};

use belljar_tests::{Scratch, tools};

use super::{Fault, Phase};
use crate::undo::{assert_tree, fill, named_checkpoint, start_changing, tree};

/// The time after the guest's first changes within which it is killed.
const RUN_DURATION: Duration = Duration::from_secs(1);
/// A journal grows with each `undo`, so it serves only this many kills.
const KILLS_PER_JOURNAL: u32 = 8;

/// Returns the phase that kills the supervisor, or else one of the machine's processes.
pub fn guest(kills_supervisor: bool) -> Phase {
    Box::new(move |fault| {
        let scratch = Scratch::new();
        fill(&scratch);
        let first = tree(&scratch);
        let fault = Fault {
            victim: if kills_supervisor {
                0
            } else {
                1 + fault.victim
            },
            ..*fault
        };
        let mut guest =
            start_changing(fault.belljar(&scratch, &["run", "--vmm", &tools::vmm(), "--disk=64M"]));
        guest.write(&format!("{} 1000000\n", fault.mark));
        guest.expect("began");
        let killed = fault.kill_victim(guest.pid(), RUN_DURATION)?;
        assert_ne!(guest.finish().code, 0);
        fault.assert_nothing_runs();
        scratch.belljar(["undo"]).output().success();
        assert_tree(&scratch, &first, &format!("seed {}", fault.mark));
        Some(killed)
    })
}

/// A workspace whose guest has changed it in every way.
struct Changed {
    scratch: Scratch,
    first: String,
    last: String,
    /// The checkpoint that has the last tree.
    last_checkpoint: String,
    /// How long an `undo` takes.
    duration: Duration,
    kills: u32,
}

impl Changed {
    fn new() -> Self {
        let scratch = Scratch::new();
        fill(&scratch);
        scratch.host("for dir in deleted moved written; do mkdir $dir; seq 150 | split -l1 - $dir/; done; cp c large");
        let first = tree(&scratch);
        scratch.guest(
            "rm -r deleted a/a; mv moved b/moved; for file in written/*; do echo more >>$file; done
             for block in 0 40 200; do dd if=/dev/zero of=large bs=64K count=9 seek=$block conv=notrunc; done
             mv large moved; truncate -s 17000000 c; ln b/d e; chmod 700 a b/e; rm b/a d; mkdir d",
        );
        let last = tree(&scratch);
        let began = Instant::now();
        let undone = scratch.belljar(["undo"]).output();
        Self {
            duration: began.elapsed(),
            last_checkpoint: named_checkpoint(&undone).unwrap(),
            scratch,
            first,
            last,
            kills: 0,
        }
    }
}

/// Returns the phase that kills `undo`, as it goes forward or back.
pub fn undo() -> Phase {
    let mut changed = Changed::new();
    Box::new(move |fault| {
        if changed.kills == KILLS_PER_JOURNAL {
            changed = Changed::new();
        }
        changed.kills += 1;
        let Changed {
            scratch,
            first,
            last,
            ..
        } = &changed;
        let forward = ["undo", "--to", &changed.last_checkpoint];
        let mut arguments = &forward[..];
        if changed.kills.is_multiple_of(2) {
            scratch.belljar(forward).output().success();
            assert_tree(scratch, last, "forward");
            arguments = &["undo"];
        }
        let running = fault.belljar(scratch, arguments).start();
        let killed = fault.kill_victim(running.pid(), changed.duration);
        assert!([0, -9].contains(&running.finish().code));
        scratch.belljar(["undo"]).output().success();
        assert_tree(scratch, first, "after the kill");
        killed
    })
}
