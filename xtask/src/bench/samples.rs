//! Takes measurements, and computes their medians and quartiles.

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

    /// Returns the first, second or third quartile, for a `which` of 1, 2 or 3. Panics if there are
    /// no samples.
    fn quartile(&self, which: usize) -> f64 {
        // The first quartile rounds down and the third rounds up, so that a few samples never look
        // less spread than they are.
        let quarters = (self.0.len() - 1) * which;
        let index = if which > 2 {
            quarters.div_ceil(4)
        } else {
            quarters / 4
        };
        self.0[index]
    }

    pub fn median(&self) -> f64 {
        self.quartile(2)
    }

    /// Formats the median, followed by the quartiles if there is more than one sample. A time under
    /// 0.1 s is shown in milliseconds.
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

/// Our measurements and the baseline's.
pub struct Comparison {
    pub ours: Samples,
    pub baseline: Samples,
}

impl Comparison {
    /// Measures the two sides alternately, so that a change in the host's load affects both. Each
    /// side runs once to warm up, and then `rounds` times.
    pub fn interleaved(
        rounds: usize,
        mut ours: impl FnMut() -> Result<f64>,
        mut baseline: impl FnMut() -> Result<f64>,
    ) -> Result<Self> {
        let mut round = || Ok((ours()?, baseline()?));
        // A warm-up round fills the caches, and is not counted.
        round()?;
        let (ours, baseline) = (0..rounds).map(|_| round()).collect::<Result<_>>()?;
        Ok(Self {
            ours: Samples::new(ours),
            baseline: Samples::new(baseline),
        })
    }

    /// Wraps a single measurement of ours.
    pub fn without_baseline(value: f64) -> Self {
        Self::from([vec![value], Vec::new()])
    }

    /// Times two commands alternately, and discards their output. Fails if either fails.
    pub fn time_commands(
        rounds: usize,
        ours: &mut Command,
        baseline: &mut Command,
    ) -> Result<Self> {
        let run = |command: &mut Command| {
            time(|| run_checked(command.stdin(Stdio::null()).stdout(Stdio::null())))
        };
        Self::interleaved(rounds, || run(ours), || run(baseline))
    }

    /// Returns the baseline's samples, or `None` if there is no baseline.
    pub fn baseline(&self) -> Option<&Samples> {
        if self.baseline.0.is_empty() {
            return None;
        }
        Some(&self.baseline)
    }

    /// Returns our median divided by the baseline's.
    pub fn ratio(&self) -> Option<f64> {
        Some(self.ours.median() / self.baseline()?.median())
    }
}

impl From<[Vec<f64>; 2]> for Comparison {
    fn from([ours, baseline]: [Vec<f64>; 2]) -> Self {
        Self {
            ours: Samples::new(ours),
            baseline: Samples::new(baseline),
        }
    }
}

/// Runs `work`, and returns the seconds that it took.
pub fn time(work: impl FnOnce() -> Result<()>) -> Result<f64> {
    let start = Instant::now();
    work()?;
    Ok(start.elapsed().as_secs_f64())
}
