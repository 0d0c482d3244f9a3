//! `cargo xtask chart`: draws a chart from the table in `docs/performance.md`, so that each figure
//! is written in only one place.

use std::fmt::Write;
use std::fs;
use std::path::Path;

use anyhow::{Result, ensure};

const ROW_HEIGHT: usize = 20;
const FIRST_ROW_Y: usize = 44;
/// The x position of the target line. Each bar starts there.
const TARGET_X: f64 = 440.0;
const PIXELS_PER_DOUBLING: f64 = 64.0;
const ROW_LABEL_X: f64 = 150.0;

/// Rewrites `docs/performance.svg`.
pub fn run() -> Result<()> {
    let docs = Path::new(env!("CARGO_MANIFEST_DIR")).with_file_name("docs");
    let svg = draw_svg(&fs::read_to_string(docs.join("performance.md"))?)?;
    Ok(fs::write(docs.join("performance.svg"), svg)?)
}

/// Returns a table row's key, and its result as a multiple of its target. Returns `None` for any
/// other line, and for a row that was not measured.
fn parse_row(line: &str) -> Option<(&str, f64)> {
    let cells: Vec<&str> = line.split('|').map(str::trim).collect();
    let [_, key, _, ours, peer, ratio, target, "yes" | "no", _] = cells[..] else {
        return None;
    };
    let number = |cell: &str| cell.split(' ').next()?.parse::<f64>().ok();
    let figure = if target.ends_with("more") {
        number(ours)? - number(peer)?
    } else if target.contains(' ') {
        // The target has a unit, so it is an absolute value.
        number(ours)?
    } else {
        number(ratio)?
    };
    Some((key.trim_matches('`'), figure / number(target)?))
}

/// Returns an SVG with one bar for each measured row of the Markdown `page`.
fn draw_svg(page: &str) -> Result<String> {
    let rows = page.lines().filter_map(parse_row);
    let rows: Vec<_> = rows.filter(|(key, _)| !key.ends_with("-growth")).collect();
    ensure!(!rows.is_empty(), "the page has no measured row");
    let height = FIRST_ROW_Y + ROW_HEIGHT * rows.len();
    let mut svg = format!(
        r#"<svg xmlns="http://www.w3.org/2000/svg" width="680" height="{height}" font-family="sans-serif" font-size="12">
<rect width="100%" height="100%" fill="white"/>
<text x="{TARGET_X}" y="16" text-anchor="middle">Each figure as a multiple of its target, on a log scale. Left of the line meets it.</text>
"#
    );
    for (index, (key, multiple)) in rows.into_iter().enumerate() {
        let y = FIRST_ROW_Y + ROW_HEIGHT * index;
        let end =
            (TARGET_X + PIXELS_PER_DOUBLING * multiple.log2()).clamp(ROW_LABEL_X + 40.0, 640.0);
        let x = end.min(TARGET_X);
        let width = (end - TARGET_X).abs();
        let (colour, label_x, anchor) = if multiple <= 1.0 {
            ("#2b7bba", end - 4.0, "end")
        } else {
            ("#d95f02", end + 4.0, "start")
        };
        writeln!(
            svg,
            r#"<text x="{ROW_LABEL_X}" y="{y}" text-anchor="end">{key}</text><rect x="{x:.0}" y="{}" width="{width:.0}" height="14" fill="{colour}"/><text x="{label_x:.0}" y="{y}" text-anchor="{anchor}">{multiple:.2}</text>"#,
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
fn chart_is_up_to_date() {
    let drawn = draw_svg(include_str!("../../docs/performance.md")).unwrap();
    assert!(
        drawn == include_str!("../../docs/performance.svg"),
        "run: cargo xtask chart"
    );
}
