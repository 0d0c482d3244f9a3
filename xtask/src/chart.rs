//! `cargo xtask chart`: draws the table in `docs/performance.md`, so that each figure stands once.

use std::fmt::Write;
use std::fs;
use std::path::Path;

use anyhow::{Result, ensure};

const ROW_HEIGHT: usize = 20;
const TOP: usize = 44;
/// Where a figure that equals its target ends, and how far a doubling takes it.
const TARGET_X: f64 = 440.0;
const DOUBLING: f64 = 64.0;
const LEFT_X: f64 = 150.0;

pub fn run() -> Result<()> {
    let docs = Path::new(env!("CARGO_MANIFEST_DIR")).with_file_name("docs");
    let picture = draw(&fs::read_to_string(docs.join("performance.md"))?)?;
    Ok(fs::write(docs.join("performance.svg"), picture)?)
}

/// A row's key, and its figure as a multiple of its target.
fn share_of_target(line: &str) -> Option<(&str, f64)> {
    let cells: Vec<&str> = line.split('|').map(str::trim).collect();
    let [_, key, _, ours, peer, ratio, target, "yes" | "no", _] = cells[..] else {
        return None;
    };
    let number = |cell: &str| cell.split(' ').next()?.parse::<f64>().ok();
    let figure = match target {
        _ if target.ends_with("more") => number(ours)? - number(peer)?,
        _ if target.contains(' ') => number(ours)?,
        _ => number(ratio)?,
    };
    Some((key.trim_matches('`'), figure / number(target)?))
}

fn draw(page: &str) -> Result<String> {
    let rows = page.lines().filter_map(share_of_target);
    let rows: Vec<_> = rows.filter(|(key, _)| !key.ends_with("-growth")).collect();
    ensure!(!rows.is_empty(), "the page has no measured row");
    let height = TOP + ROW_HEIGHT * rows.len();
    let mut svg = format!(
        r#"<svg xmlns="http://www.w3.org/2000/svg" width="680" height="{height}" font-family="sans-serif" font-size="12">
<rect width="100%" height="100%" fill="white"/>
<text x="{TARGET_X}" y="16" text-anchor="middle">Each figure as a multiple of its target, on a log scale. Left of the line meets it.</text>
"#
    );
    for (index, (key, share)) in rows.into_iter().enumerate() {
        let y = TOP + ROW_HEIGHT * index;
        let end = (TARGET_X + DOUBLING * share.log2()).clamp(LEFT_X + 40.0, 640.0);
        let (x, width) = (end.min(TARGET_X), (end - TARGET_X).abs());
        let (colour, label_x, anchor) = match share <= 1.0 {
            true => ("#2b7bba", end - 4.0, "end"),
            false => ("#d95f02", end + 4.0, "start"),
        };
        writeln!(
            svg,
            r#"<text x="{LEFT_X}" y="{y}" text-anchor="end">{key}</text><rect x="{x:.0}" y="{}" width="{width:.0}" height="14" fill="{colour}"/><text x="{label_x:.0}" y="{y}" text-anchor="{anchor}">{share:.2}</text>"#,
            y - 11
        )?;
    }
    writeln!(
        svg,
        r#"<path d="M{TARGET_X} 26V{height}" stroke="black"/></svg>"#
    )?;
    Ok(svg)
}

#[test]
fn the_chart_shows_the_table_as_it_is() {
    let drawn = draw(include_str!("../../docs/performance.md")).unwrap();
    assert!(
        drawn == include_str!("../../docs/performance.svg"),
        "run: cargo xtask chart"
    );
}
