//! Formats the benchmarks' results, as a Markdown table or as JSON.
//!
//! "Ours" is belljar's result. The baseline, which the output calls the peer, is what belljar is
//! compared with.

use serde_json::{Value, json};

use super::Comparison;
use super::rows::{Row, Target};

/// Ten times the work may cost ten times as much, plus 10% for noise.
const MAX_GROWTH: f64 = 11.0;

pub const HEADER: &str = "| row | what | ours: median (quartiles) | peer | ratio | target | met |
|---|---|---|---|---|---|---|";

/// One line of the table.
pub struct Line {
    /// The short name that selects the benchmark on the command line.
    key: String,
    name: &'static str,
    unit: &'static str,
    target: Target,
    /// `None` if the baseline program is not available.
    comparison: Option<Comparison>,
}

impl Line {
    pub fn new(row: &Row, comparison: Option<Comparison>) -> Self {
        Self {
            key: row.key.into(),
            name: row.name,
            unit: row.unit,
            target: row.target,
            comparison,
        }
    }

    /// Returns the line that compares our result at full scale with ours at a tenth of it.
    pub fn growth(row: &Row, full: &Comparison, tenth: Comparison) -> Self {
        let ours = full.ours.clone();
        let baseline = tenth.ours;
        Self {
            key: format!("{}-growth", row.key),
            name: "ours, beside ours on a tenth of that",
            target: Target::Ratio(MAX_GROWTH),
            ..Self::new(row, Some(Comparison { ours, baseline }))
        }
    }

    /// Returns whether the target is met, or `None` if there is no target or no measurement.
    fn is_met(&self) -> Option<bool> {
        let comparison = self.comparison.as_ref()?;
        Some(match self.target {
            Target::Ratio(limit) => comparison.ratio()? <= limit,
            Target::Added(limit) => {
                comparison.ours.median() - comparison.baseline()?.median() < limit
            }
            Target::AtMost(limit) => comparison.ours.median() <= limit,
            Target::None => return None,
        })
    }

    /// Returns the line as an object with both medians. `target_is` says what the target limits.
    pub fn json(&self) -> Value {
        let comparison = self.comparison.as_ref();
        let (target, kind) = match self.target {
            Target::Ratio(limit) => (Some(limit), Some("ratio")),
            Target::Added(limit) => (Some(limit), Some("added")),
            Target::AtMost(limit) => (Some(limit), Some("ours")),
            Target::None => (None, None),
        };
        json!({
            "key": self.key,
            "name": self.name,
            "unit": self.unit,
            "ours": comparison.map(|comparison| comparison.ours.median()),
            "peer": comparison.and_then(Comparison::baseline).map(|baseline| baseline.median()),
            "target": target,
            "target_is": kind,
            "met": self.is_met(),
        })
    }

    /// Formats the line as a row of a Markdown table.
    pub fn text(&self) -> String {
        let Self {
            key, name, unit, ..
        } = self;
        let target = match self.target {
            Target::Ratio(limit) => limit.to_string(),
            Target::Added(limit) => format!("{} ms more", limit * 1000.0),
            Target::AtMost(limit) => format!("{limit} {unit}"),
            Target::None => String::new(),
        };
        let Some(comparison) = &self.comparison else {
            return format!("| `{key}` | {name} | | | | {target} | not measured |");
        };
        let ours = comparison.ours.describe(unit);
        let baseline = comparison
            .baseline()
            .map(|baseline| baseline.describe(unit))
            .unwrap_or_default();
        let ratio = comparison
            .ratio()
            .map(|ratio| format!("{ratio:.2}"))
            .unwrap_or_default();
        let met = match self.is_met() {
            Some(true) => "yes",
            Some(false) => "no",
            None => "",
        };
        format!("| `{key}` | {name} | {ours} | {baseline} | {ratio} | {target} | {met} |")
    }
}
