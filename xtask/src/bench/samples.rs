//! Measuring two things by turns.

use std::process::{Command, Stdio};
use std::time::Instant;

use anyhow::Result;

use crate::process::run_checked;

/// Measurements, in ascending order.
#[derive(Clone)]
pub struct Samples(pub Vec<f64>);

impl Samples {
    pub fn new(mut values: Vec<f64>) -> Self {
        values.sort_by(f64::total_cmp);
        Self(values)
    }

    fn quartile(&self, which: usize) -> f64 {
        // Both round away from the middle, so that few samples never look closer than they are.
        let quarters = (self.0.len() - 1) * which;
        self.0[if which > 2 {
            quarters.div_ceil(4)
        } else {
            quarters / 4
        }]
    }

    pub fn median(&self) -> f64 {
        self.quartile(2)
    }

    pub fn describe(&self, unit: &str) -> String {
        let [low, median, high] = [1, 2, 3].map(|which| self.quartile(which));
        let (scale, unit) = match unit {
            "s" if median < 0.1 => (1000.0, "ms"),
            _ => (1.0, unit),
        };
        let [low, median, high] = [low, median, high].map(|value| value * scale);
        let digits = if median < 10.0 { 2 } else { 1 };
        match self.0.len() {
            1 => format!("{median:.digits$} {unit}"),
            _ => format!("{median:.digits$} {unit} ({low:.digits$} to {high:.digits$})"),
        }
    }
}

/// Our measurements and the peer's.
pub struct Pair {
    pub ours: Samples,
    pub peer: Samples,
}

impl Pair {
    /// Measures the two by turns, so that a change in the host's load affects both.
    pub fn by_turns(
        rounds: usize,
        mut ours: impl FnMut() -> Result<f64>,
        mut peer: impl FnMut() -> Result<f64>,
    ) -> Result<Self> {
        let mut round = || Ok((ours()?, peer()?));
        // The first round fills the caches.
        round()?;
        let (ours, peer) = (0..rounds).map(|_| round()).collect::<Result<_>>()?;
        Ok(Self {
            ours: Samples::new(ours),
            peer: Samples::new(peer),
        })
    }

    /// One measurement of ours, with no peer.
    pub fn alone(value: f64) -> Self {
        Self::from([vec![value], Vec::new()])
    }

    /// Times two commands.
    pub fn race(rounds: usize, ours: &mut Command, peer: &mut Command) -> Result<Self> {
        let run = |command: &mut Command| {
            time(|| run_checked(command.stdin(Stdio::null()).stdout(Stdio::null())))
        };
        Self::by_turns(rounds, || run(ours), || run(peer))
    }

    pub fn peer(&self) -> Option<&Samples> {
        (!self.peer.0.is_empty()).then_some(&self.peer)
    }

    pub fn ratio(&self) -> Option<f64> {
        Some(self.ours.median() / self.peer()?.median())
    }
}

impl From<[Vec<f64>; 2]> for Pair {
    fn from([ours, peer]: [Vec<f64>; 2]) -> Self {
        Self {
            ours: Samples::new(ours),
            peer: Samples::new(peer),
        }
    }
}

/// The seconds that `work` takes.
pub fn time(work: impl FnOnce() -> Result<()>) -> Result<f64> {
    let start = Instant::now();
    work()?;
    Ok(start.elapsed().as_secs_f64())
}
