//! What idle sandboxes, and many sandboxes, cost the host.

use std::thread::sleep;
use std::time::Duration;

use anyhow::Result;

use super::Kit;
use super::place::Place;
use super::samples::Pair;
use super::shell::Shell;

/// A guest gives back the memory that its boot has freed, a little every two seconds.
const SETTLE: Duration = Duration::from_secs(40);
const CROWD: u32 = 32;
const FURTHER: u32 = 3;

pub fn idle_cold(kit: &Kit) -> Result<Pair> {
    let place = Place::new(kit)?;
    let shell = Shell::start(place.run("--vmm kvm --memory 2G --no-template"))?;
    sleep(SETTLE);
    Ok(Pair::alone(shell.mebibytes()?))
}

pub fn idle_from_template(kit: &Kit) -> Result<Pair> {
    let place = Place::new(kit)?;
    let start = |_| Shell::start(place.run("--vmm kvm --memory 2G"));
    let mut shells = vec![start(0)?];
    sleep(SETTLE);
    let first = shells.iter().map(Shell::mebibytes).sum::<Result<f64>>()?;
    shells.extend((0..FURTHER).map(start).collect::<Result<Vec<_>>>()?);
    sleep(SETTLE);
    let all = shells.iter().map(Shell::mebibytes).sum::<Result<f64>>()?;
    Ok(Pair::alone((all - first) / f64::from(FURTHER)))
}

pub fn idle_cpu(kit: &Kit) -> Result<Pair> {
    let place = Place::new(kit)?;
    let shell = Shell::start(place.run(""))?;
    sleep(SETTLE);
    let (before, seconds) = (shell.cpu_seconds()?, 20.0);
    sleep(Duration::from_secs_f64(seconds));
    Ok(Pair::alone(
        (shell.cpu_seconds()? - before) / seconds * 100.0,
    ))
}

pub fn crowd_cpu(kit: &Kit) -> Result<Pair> {
    crowd(kit, Shell::cpu_seconds)
}

pub fn crowd_memory(kit: &Kit) -> Result<Pair> {
    crowd(kit, Shell::mebibytes)
}

/// What each costs by the time that all have run a command.
fn crowd(kit: &Kit, cost: fn(&Shell) -> Result<f64>) -> Result<Pair> {
    let place = Place::new(kit)?;
    let each_of = |count: u32| {
        let shells = (0..count).map(|_| Shell::begin(place.run("")));
        let mut shells = shells.collect::<Result<Vec<_>>>()?;
        shells.iter_mut().try_for_each(|shell| shell.run("ls"))?;
        Ok(shells.iter().map(cost).sum::<Result<f64>>()? / f64::from(count))
    };
    Pair::by_turns(1, || each_of(CROWD), || each_of(1))
}
