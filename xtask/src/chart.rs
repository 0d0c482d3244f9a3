//! `cargo xtask chart`: draws a chart from the table of benchmarks in `docs/performance.md`, so
//! that each result is written in only one place.
//!
//! `cargo xtask bench` prints that table. Its columns are the benchmark's *key* (its short name), a
//! description, belljar's result, the result of the *peer* that belljar is compared with, the ratio
//! of the two, the target, and whether the target is met.

use std::fmt::Write;
use std::fs;
use std::path::Path;

use anyhow::{Result, ensure};

const ROW_HEIGHT: usize = 20;
const FIRST_ROW_Y: usize = 44;
/// The x position of the target line. Each bar starts there.
const TARGET_X: f64 = 440.0;
/// The scale is logarithmic: a bar grows by this much each time that its result doubles.
const PIXELS_PER_DOUBLING: f64 = 64.0;
const ROW_LABEL_X: f64 = 150.0;

/// Rewrites `docs/performance.svg`.
pub fn run() -> Result<()> {
    let docs = Path::new(env!("CARGO_MANIFEST_DIR")).with_file_name("docs");
    let svg = draw_svg(&fs::read_to_string(docs.join("performance.md"))?)?;
    Ok(fs::write(docs.join("performance.svg"), svg)?)
}

/// Returns a table row's key, and its result divided by its target, so that 1 or less meets the
/// target. Returns `None` for any other line, and for a row without a measurement or a target.
///
/// The target's form says which result it limits: `1 ms more` limits ours minus the peer's, `60
/// MiB` limits ours, and a bare number limits the ratio.
fn parse_row(line: &str) -> Option<(&str, f64)> {
    let cells: Vec<&str> = line.split('|').map(str::trim).collect();
    let [_, key, _, ours, peer, ratio, target, "yes" | "no", _] = cells[..] else {
        return None;
    };
    let number = |cell: &str| cell.split(' ').next()?.parse::<f64>().ok();
    let result = if target.ends_with("more") {
        number(ours)? - number(peer)?
    } else if target.contains(' ') {
        // The target has a unit, so it is an absolute value.
        number(ours)?
    } else {
        number(ratio)?
    };
    Some((key.trim_matches('`'), result / number(target)?))
}

/// Returns an SVG with one bar for each measured row of the Markdown `page`, and fails if there is
/// none. Leaves out the `-growth` rows, which compare belljar with itself on a smaller workload.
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
        // The limits keep the bar and its number clear of the row's label and the right edge.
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
