//! Prints the results. A row without one lacked its peer.

use serde_json::json;

use super::{Pair, Row, Target};

type Results<'a> = [(&'a Row, Option<Pair>)];

impl Target {
    fn is_met(&self, pair: &Pair) -> bool {
        match *self {
            Self::Ratio(most) => pair.ratio() <= most,
            Self::Mebibytes(most) => pair.ours.median() <= most,
        }
    }
}

pub fn json(results: &Results<'_>) {
    let rows = results.iter().map(|(row, pair)| {
        let pair = pair.as_ref();
        let (Target::Ratio(target) | Target::Mebibytes(target)) = row.target;
        json!({
            "key": row.key,
            "name": row.name,
            "ours": pair.map(|pair| pair.ours.median()),
            "peer": pair.map(|pair| pair.peer.median()),
            "target": target,
            "met": pair.map(|pair| row.target.is_met(pair)),
        })
    });
    println!("{:#}", json!(rows.collect::<Vec<_>>()));
}

pub fn table(results: &Results<'_>) {
    println!("| row | what | ours: median (quartiles) | peer | ratio | target | met |");
    println!("|---|---|---|---|---|---|---|");
    for (row, pair) in results {
        println!("{}", line(row, pair.as_ref()));
    }
}

pub fn line(row: &Row, pair: Option<&Pair>) -> String {
    let (unit, target) = match row.target {
        Target::Ratio(most) => ("s", most.to_string()),
        Target::Mebibytes(most) => ("MiB", format!("{most} MiB")),
    };
    let Row { key, name, .. } = row;
    let Some(pair) = pair else {
        return format!("| `{key}` | {name} | | | | {target} | not measured |");
    };
    let (ours, peer) = (pair.ours.describe(unit), pair.peer.describe(unit));
    let met = if row.target.is_met(pair) { "yes" } else { "no" };
    let ratio = pair.ratio();
    format!("| `{key}` | {name} | {ours} | {peer} | {ratio:.2} | {target} | {met} |")
}
