//! `cargo xtask bench`: belljar beside a peer, measured in the same run.

mod start;
mod workspace;

use std::ffi::OsString;
use std::process::{Command, Stdio};
use std::time::Instant;

use anyhow::{Result, ensure};
use serde_json::json;

use crate::{cargo, packages, take_flag};

/// One comparison of times, in seconds.
struct Row {
    name: &'static str,
    ours: Samples,
    peer: Samples,
    /// The highest acceptable ratio of our median to the peer's.
    target: f64,
}

/// Measurements, in ascending order.
struct Samples(Vec<f64>);

impl Samples {
    fn new(mut seconds: Vec<f64>) -> Self {
        seconds.sort_by(f64::total_cmp);
        Self(seconds)
    }

    fn quartile(&self, which: usize) -> f64 {
        self.0[(self.0.len() - 1) * which / 4]
    }

    fn median(&self) -> f64 {
        self.quartile(2)
    }

    fn describe(&self) -> String {
        format!(
            "{:.3} s ({:.3} to {:.3})",
            self.median(),
            self.quartile(1),
            self.quartile(3)
        )
    }
}

impl Row {
    /// Times the two commands by turns, so that a change in the host's load affects both.
    fn race(
        name: &'static str,
        target: f64,
        ours: &mut Command,
        peer: &mut Command,
    ) -> Result<Self> {
        const ROUNDS: usize = 15;
        let mut round = || Ok((time(ours)?, time(peer)?));
        // The first round fills the caches.
        round()?;
        let (ours, peer) = (0..ROUNDS)
            .map(|_| round())
            .collect::<Result<(Vec<f64>, Vec<f64>)>>()?;
        Ok(Self {
            name,
            ours: Samples::new(ours),
            peer: Samples::new(peer),
            target,
        })
    }

    fn ratio(&self) -> f64 {
        self.ours.median() / self.peer.median()
    }

    fn met(&self) -> bool {
        self.ratio() <= self.target
    }
}

fn time(command: &mut Command) -> Result<f64> {
    let start = Instant::now();
    cargo::check(command.stdin(Stdio::null()).stdout(Stdio::null()))?;
    Ok(start.elapsed().as_secs_f64())
}

pub fn run(arguments: &[OsString]) -> Result<()> {
    let (as_json, others) = take_flag(arguments, "--json");
    let is_debug = others == ["--debug"];
    ensure!(
        is_debug || others.is_empty(),
        "usage: cargo xtask bench [--json] [--debug]"
    );
    packages::for_tests()?;
    let built = if is_debug {
        cargo::build_for_tests()
    } else {
        cargo::build(&["--release", "--package", "belljar"])
    };
    let belljar = built?.program("belljar")?;
    cargo::set_up(&belljar, &["tuned"])?;
    let rows = [start::emulated(&belljar)?, workspace::huge(&belljar)?];

    if as_json {
        let rows = rows.map(|row| {
            json!({"name": row.name, "ours": row.ours.median(), "peer": row.peer.median(), "target": row.target, "met": row.met()})
        });
        println!("{:#}", json!(rows));
        return Ok(());
    }
    println!(
        "| what | ours: median (quartiles) | peer | ratio | target | met |\n|---|---|---|---|---|---|"
    );
    for row in rows {
        let (ours, peer, met) = (
            row.ours.describe(),
            row.peer.describe(),
            if row.met() { "yes" } else { "no" },
        );
        println!(
            "| {} | {ours} | {peer} | {:.2} | {} | {met} |",
            row.name,
            row.ratio(),
            row.target
        );
    }
    Ok(())
}
