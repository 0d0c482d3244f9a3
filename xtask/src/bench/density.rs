//! The memory and CPU time that idle sandboxes, and many sandboxes at once, use on the host.
//!
//! A *template* is a snapshot of a booted guest. Guests that start from one share its memory.

use std::thread::sleep;
use std::time::Duration;

use anyhow::Result;

use super::Programs;
use super::bench_dir::BenchDir;
use super::samples::Comparison;
use super::shell::Shell;

/// How long to wait before measuring. A guest returns the memory that it freed during boot in small
/// steps, one every two seconds.
const IDLE_TIME: Duration = Duration::from_secs(40);
const CROWD_SIZE: u32 = 32;
const EXTRA_SANDBOXES: u32 = 3;

/// Measures the memory of an idle sandbox that was booted without a template.
pub fn idle_cold(programs: &Programs) -> Result<Comparison> {
    let dir = BenchDir::new(programs)?;
    let shell = Shell::start(dir.belljar_run("--vmm kvm --memory 2G --no-template"))?;
    sleep(IDLE_TIME);
    Ok(Comparison::without_baseline(shell.memory_mib()?))
}

/// Measures the memory that each additional idle sandbox from a template uses.
pub fn idle_from_template(programs: &Programs) -> Result<Comparison> {
    let dir = BenchDir::new(programs)?;
    let start = |_| Shell::start(dir.belljar_run("--vmm kvm --memory 2G"));
    let mut shells = vec![start(0)?];
    sleep(IDLE_TIME);
    let first = shells.iter().map(Shell::memory_mib).sum::<Result<f64>>()?;
    shells.extend(
        (0..EXTRA_SANDBOXES)
            .map(start)
            .collect::<Result<Vec<_>>>()?,
    );
    sleep(IDLE_TIME);
    let all = shells.iter().map(Shell::memory_mib).sum::<Result<f64>>()?;
    Ok(Comparison::without_baseline(
        (all - first) / f64::from(EXTRA_SANDBOXES),
    ))
}

/// Measures the CPU use of an idle sandbox, as a percentage of one core.
pub fn idle_cpu(programs: &Programs) -> Result<Comparison> {
    let dir = BenchDir::new(programs)?;
    let shell = Shell::start(dir.belljar_run(""))?;
    sleep(IDLE_TIME);
    let before = shell.cpu_seconds()?;
    let seconds = 20.0;
    sleep(Duration::from_secs_f64(seconds));
    Ok(Comparison::without_baseline(
        (shell.cpu_seconds()? - before) / seconds * 100.0,
    ))
}

/// Compares the mean CPU time of many sandboxes at once with that of a single one.
pub fn crowd_cpu(programs: &Programs) -> Result<Comparison> {
    crowd(programs, Shell::cpu_seconds)
}

/// Compares the mean memory of many sandboxes at once with that of a single one.
pub fn crowd_memory(programs: &Programs) -> Result<Comparison> {
    crowd(programs, Shell::memory_mib)
}

/// Compares the mean `cost` of [`CROWD_SIZE`] sandboxes with the cost of a single one. The cost is
/// read once every sandbox has run a command.
fn crowd(programs: &Programs, cost: fn(&Shell) -> Result<f64>) -> Result<Comparison> {
    let dir = BenchDir::new(programs)?;
    let mean_cost = |count: u32| {
        let shells = (0..count).map(|_| Shell::spawn(dir.belljar_run("")));
        let mut shells = shells.collect::<Result<Vec<_>>>()?;
        shells.iter_mut().try_for_each(|shell| shell.run("ls"))?;
        Ok(shells.iter().map(cost).sum::<Result<f64>>()? / f64::from(count))
    };
    Comparison::interleaved(1, || mean_cost(CROWD_SIZE), || mean_cost(1))
}
