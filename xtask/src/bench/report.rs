//! Prints the results.

use serde_json::{Value, json};

use super::Pair;
use super::rows::{Row, Target};

/// Ten times the work may take ten times as much, and a tenth more for noise.
const MOST_GROWTH: f64 = 11.0;

pub const HEADER: &str = "| row | what | ours: median (quartiles) | peer | ratio | target | met |
|---|---|---|---|---|---|---|";

/// One line of the table.
pub struct Line {
    key: String,
    name: &'static str,
    unit: &'static str,
    target: Target,
    /// `None` if the peer is absent.
    pair: Option<Pair>,
}

impl Line {
    pub fn new(row: &Row, pair: Option<Pair>) -> Self {
        Self {
            key: row.key.into(),
            name: row.name,
            unit: row.unit,
            target: row.target,
            pair,
        }
    }

    pub fn growth(row: &Row, whole: &Pair, tenth: Pair) -> Self {
        let (ours, peer) = (whole.ours.clone(), tenth.ours);
        Self {
            key: format!("{}-growth", row.key),
            name: "ours, beside ours on a tenth of that",
            target: Target::Ratio(MOST_GROWTH),
            ..Self::new(row, Some(Pair { ours, peer }))
        }
    }

    fn is_met(&self) -> Option<bool> {
        let pair = self.pair.as_ref()?;
        Some(match self.target {
            Target::Ratio(most) => pair.ratio()? <= most,
            Target::Added(most) => pair.ours.median() - pair.peer()?.median() < most,
            Target::AtMost(most) => pair.ours.median() <= most,
            Target::None => return None,
        })
    }

    pub fn json(&self) -> Value {
        let pair = self.pair.as_ref();
        let (target, kind) = match self.target {
            Target::Ratio(most) => (Some(most), Some("ratio")),
            Target::Added(most) => (Some(most), Some("added")),
            Target::AtMost(most) => (Some(most), Some("ours")),
            Target::None => (None, None),
        };
        json!({
            "key": self.key,
            "name": self.name,
            "unit": self.unit,
            "ours": pair.map(|pair| pair.ours.median()),
            "peer": pair.and_then(Pair::peer).map(|peer| peer.median()),
            "target": target,
            "target_is": kind,
            "met": self.is_met(),
        })
    }

    pub fn text(&self) -> String {
        let Self {
            key, name, unit, ..
        } = self;
        let target = match self.target {
            Target::Ratio(most) => most.to_string(),
            Target::Added(most) => format!("{} ms more", most * 1000.0),
            Target::AtMost(most) => format!("{most} {unit}"),
            Target::None => String::new(),
        };
        let Some(pair) = &self.pair else {
            return format!("| `{key}` | {name} | | | | {target} | not measured |");
        };
        let ours = pair.ours.describe(unit);
        let peer = pair
            .peer()
            .map(|peer| peer.describe(unit))
            .unwrap_or_default();
        let ratio = pair
            .ratio()
            .map(|ratio| format!("{ratio:.2}"))
            .unwrap_or_default();
        let met = self
            .is_met()
            .map_or("", |met| if met { "yes" } else { "no" });
        format!("| `{key}` | {name} | {ours} | {peer} | {ratio} | {target} | {met} |")
    }
}
