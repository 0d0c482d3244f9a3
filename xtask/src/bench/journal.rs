//! Compares a run with its journal to the same run without, and `undo` to a copy of the same files.

use anyhow::{Result, ensure};

use super::bench_dir::BenchDir;
use super::samples::{Comparison, time};
use super::shell::Shell;
use super::{Programs, ROUNDS, Scale};
use crate::process::{capture_stdout, run_checked};

const TREE_FILES: usize = 3000;
const UNDONE_FILES: usize = 100_000;

/// The work that both guests do, each in a workspace of its own that has `tree.tar`.
pub struct Workload {
    /// Runs on the host before each sample, and is not timed. So the guest meets the user's files.
    before: &'static str,
    script: &'static str,
}

pub const UNTAR: Workload = Workload {
    before: "rm -rf tree",
    script: "tar -xf tree.tar --no-same-owner",
};
pub const WRITE: Workload = Workload {
    before: "rm -f large",
    script: "dd if=/dev/zero of=large bs=1M count=500 status=none",
};
pub const REMOVE: Workload = Workload {
    before: "tar -xf tree.tar",
    script: "rm -rf tree",
};

/// Writes `files` source files beneath `tree/`, twenty in each directory.
fn write_tree(dir: &BenchDir<'_>, files: usize) -> Result<()> {
    for number in 0..files {
        let text = format!("let value_{number} = compute({number});\n").repeat(20 + number % 100);
        dir.write(
            &format!("tree/{}/{}/{number}.rs", number / 600, number / 20),
            text,
        )?;
    }
    Ok(())
}

/// Times `workload` with the journal and without.
pub fn compare(programs: &Programs, workload: &Workload) -> Result<Comparison> {
    let start = |flags| {
        let dir = BenchDir::new(programs)?;
        write_tree(&dir, TREE_FILES)?;
        dir.run_on_host("tar -cf tree.tar tree")?;
        anyhow::Ok((Shell::start(dir.belljar_run(flags))?, dir))
    };
    let sample = |(shell, dir): &mut (Shell, BenchDir<'_>)| {
        // The pause lets the guest take in the host's changes.
        dir.run_on_host(&format!("{}; sync; sleep 1.5", workload.before))?;
        shell.run("echo 2 >/proc/sys/vm/drop_caches; tar --version; dd --version; rm --version")?;
        time(|| shell.run(workload.script))
    };
    let mut ours = start("")?;
    let mut baseline = start("--no-undo")?;
    Comparison::interleaved(7, || sample(&mut ours), || sample(&mut baseline))
}

/// Times a start among 500,000 files, with the journal and without.
pub fn start(programs: &Programs) -> Result<Comparison> {
    let dir = BenchDir::new(programs)?;
    for number in 0..500_000 {
        dir.write(&format!("{}/{number}", number / 500), "")?;
    }
    dir.run_on_host("sync")?;
    Comparison::time_commands(
        ROUNDS,
        &mut dir.belljar_run("-- true"),
        &mut dir.belljar_run("--no-undo -- true"),
    )
}

/// Measures the journal, in MiB, after the guest has written 4 KiB into the data of a 10 GiB file.
pub fn small_write(programs: &Programs) -> Result<Comparison> {
    let dir = BenchDir::new(programs)?;
    dir.run_on_host(
        "dd if=/dev/urandom of=large bs=1M seek=5000 count=500 status=none; truncate -s 10G large",
    )?;
    run_checked(&mut dir.belljar_run(
        "-- dd if=/dev/zero of=large bs=4K seek=1310720 count=1 conv=notrunc status=none",
    ))?;
    let bytes = dir.run_on_host("du -sB1 ../belljar/journals | cut -f1")?;
    Ok(Comparison::without_baseline(
        bytes.trim().parse::<f64>()? / f64::from(1 << 20),
    ))
}

/// Times the `undo` of a guest's `rm -rf`, beside a `cp -a` of the same files.
///
/// The guest deletes the files only once. After each sample, the host removes the restored files and
/// what the `undo` added to the journal.
pub fn undo(programs: &Programs, scale: Scale) -> Result<Comparison> {
    let dir = BenchDir::new(programs)?;
    write_tree(&dir, scale.of(UNDONE_FILES))?;
    dir.run_on_host("cp -a tree ../original")?;
    run_checked(&mut dir.belljar_run("--name box -- rm -rf tree"))?;
    dir.run_on_host("ls -d ../belljar/journals/*/*/* >../recorded")?;

    let restore = || {
        dir.run_on_host("sync")?;
        let seconds = time(|| run_checked(&mut dir.belljar("undo box")))?;
        ensure!(
            capture_stdout(dir.command("diff").args(["-r", "tree", "../original"]))?.is_empty()
        );
        dir.run_on_host("rm -r tree $(ls -d ../belljar/journals/*/*/* | grep -vxFf ../recorded)")?;
        Ok(seconds)
    };
    let copy = || {
        dir.run_on_host("sync")?;
        let seconds = time(|| dir.run_on_host("cp -a ../original ../copy").map(drop))?;
        dir.run_on_host("rm -r ../copy")?;
        Ok(seconds)
    };
    Comparison::interleaved(3, restore, copy)
}
