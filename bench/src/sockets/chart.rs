//! The README's chart. It is drawn from the suite's table as printed, so the two cannot disagree.

use std::{fs, path::Path};

use anyhow::{Context, Result, ensure};

use crate::harness::plot::{self, Bar};
use crate::harness::report::figure;

const CHECKOUT: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/..");
const PAGE: &str = "docs/performance.md";
const CHART: &str = "docs/plots/sockets.svg";

/// The rows that it shows, and what it calls them: every program that can also use a Unix socket, the free alternative.
const ROWS: [(&str, &str); 6] = [
    ("redis-1-apart", "Redis GET, 1 client"),
    ("redis-50-unpinned", "Redis GET, 50 clients"),
    ("redis-1-one-core", "Redis GET, both on one core"),
    ("pgbench-1-unpinned", "PostgreSQL selects, 1 client"),
    ("pgbench-32-unpinned", "PostgreSQL selects, 32 clients"),
    ("application", "nginx, Python, Redis, PostgreSQL"),
];

/// Draws a fresh table into `target/plots`.
pub fn plot(table: &str) -> Result<()> {
    plot::save(&draw(table)?, &Path::new(CHECKOUT).join("target/plots/sockets.svg"))
}

/// Draws the manual's table, over the manual's chart.
pub fn redraw() -> Result<()> {
    plot::save(&draw(&read(PAGE)?)?, &Path::new(CHECKOUT).join(CHART))
}

fn read(name: &str) -> Result<String> {
    fs::read_to_string(Path::new(CHECKOUT).join(name)).with_context(|| format!("cannot read {name}"))
}

fn draw(table: &str) -> Result<String> {
    let bars = ROWS.iter().map(|(row, name)| bar(table, row, name).with_context(|| format!("the row {row}")));
    let title = "Unmodified programs: their rate over that on loopback TCP";
    plot::bars(title, "1x: loopback TCP", ["Unix socket", "tollfree run"], &bars.collect::<Result<Vec<_>>>()?)
}

fn bar(table: &str, row: &str, name: &str) -> Result<Bar> {
    let line = table.lines().find(|line| line.starts_with(&format!("| {row} |"))).context("it is not in the table")?;
    let cells: Vec<_> = line.trim_matches('|').split('|').map(str::trim).collect();
    let [_, _, unit, kernel, unix, _, ours, result, _, _, verdict] =
        cells.try_into().ok().context("it does not have the columns that the suite prints")?;
    ensure!(!verdict.contains("PROOF"), "it failed its proof");
    // A p99 or a range follows each figure.
    let [kernel, unix, ours, result] =
        [kernel, unix, ours, result].map(|cell| cell.split(' ').next().unwrap_or_default());
    let number =
        |cell: &str| cell.replace([',', '*', 'x'], "").parse::<f64>().with_context(|| format!("`{cell}` is no number"));
    let ratios = [number(unix)? / number(kernel)?, number(result)?].map(|times| (times, format!("{}x", figure(times))));
    Ok(Bar { name: name.into(), detail: format!("{kernel} → {ours} {unit}"), ratios })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::harness::{Sample, Side, report};

    /// What the suite prints if each row triples its rate, and leaves this share of its bytes in the kernel.
    fn table(share: f64) -> String {
        let sample = |value, kernel_bytes| Sample { value, kernel_bytes, p99_us: Some(9.0), ..Sample::default() };
        let rounds = [[
            (Side::Kernel, sample(1000.0, 1.0)),
            (Side::Unix, sample(1500.0, 0.0)),
            (Side::Tollfree, sample(3000.0, share)),
        ]
        .into()];
        crate::sockets::suite().rows.iter().map(|row| report::line(row, &rounds, 0.0)).collect()
    }

    #[test]
    fn a_bar_has_the_figures_that_the_suite_printed() {
        let bar = bar(&table(0.0), "redis-1-apart", "Redis").unwrap();
        assert_eq!(bar.ratios, [(1.5, "1.50x".into()), (3.0, "3.00x".into())]);
        assert_eq!(bar.detail, "1,000 → 3,000 requests/s");
    }

    #[test]
    fn a_row_that_is_missing_or_unproven_is_not_drawn() {
        let error = |table: &str| format!("{:#}", draw(table).unwrap_err());
        assert_eq!(error(""), "the row redis-1-apart: it is not in the table");
        assert_eq!(error(&table(1.0)), "the row redis-1-apart: it failed its proof");
    }

    #[test]
    fn the_manuals_chart_shows_the_manuals_table() {
        assert!(draw(&read(PAGE).unwrap()).unwrap() == read(CHART).unwrap(), "run `cargo xtask chart`");
    }
}
