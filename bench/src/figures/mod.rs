//! The figures in the README and in `docs/performance.md`, which all come from `bench/figures.jsonl`.
//!
//! `cargo xtask bench --record` puts a run's rows into that file, and `cargo xtask figures` writes the pages from it.
//! A page asks for one of the `tables` by name, and what lies between these two lines is replaced:
//!
//! ```text
//! <!-- figures: NAME -->
//! <!-- end -->
//! ```

mod chart;
mod records;
mod tables;

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};

use crate::harness::{Options, cpu, notes};
use records::{Record, Records};

const DATA: &str = "bench/figures.jsonl";
const PAGES: [&str; 2] = ["README.md", "docs/performance.md"];
const START: &str = "<!-- figures: ";
const END: &str = "<!-- end -->";

/// Keeps the rows that this process has measured in the place of their earlier figures, and writes the pages.
pub fn record(options: &Options) -> Result<()> {
    let (mut records, machine) = (Records::parse(&read(DATA)?)?, cpu::describe()?);
    let (rounds, seconds) = (options.rounds, options.time.as_secs_f64());
    for (row, figures) in notes::take() {
        records.insert(Record { row, figures, rounds, seconds, machine: machine.clone() });
    }
    save(DATA, &records.text()?)?;
    write()
}

/// Writes the tables and the charts.
pub fn write() -> Result<()> {
    files()?.iter().try_for_each(|(name, text)| save(name, text))
}

/// Each file that shows figures, as it should be.
fn files() -> Result<Vec<(&'static str, String)>> {
    let records = Records::parse(&read(DATA)?)?;
    let pages = PAGES.map(|page| Ok((page, fill(&read(page)?, &records).context(page)?)));
    let charts = chart::ALL.map(|chart| Ok((chart.file, chart.draw(&records).context(chart.file)?)));
    pages.into_iter().chain(charts).collect()
}

fn fill(page: &str, records: &Records) -> Result<String> {
    let mut parts = page.split(START);
    let mut filled = parts.next().unwrap_or_default().to_owned();
    for part in parts {
        let (name, rest) = part.split_once(" -->\n").context("a table's name has no end")?;
        let (_, rest) = rest.split_once(END).with_context(|| format!("`{END}` does not follow the table {name}"))?;
        filled += &format!("{START}{name} -->\n{}{END}{rest}", tables::text(name, records)?);
    }
    Ok(filled)
}

fn path(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).with_file_name(name)
}

fn read(name: &str) -> Result<String> {
    fs::read_to_string(path(name)).with_context(|| format!("cannot read {name}"))
}

fn save(name: &str, text: &str) -> Result<()> {
    fs::write(path(name), text).with_context(|| format!("cannot write {name}"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_manual_shows_the_recorded_figures() {
        for (name, text) in files().unwrap() {
            assert!(read(name).unwrap() == text, "{name} is out of date: run `cargo xtask figures`");
        }
    }

    #[test]
    fn only_what_lies_between_the_marks_is_replaced() {
        let records = Records::parse(r#"{"row":"a","figures":{},"rounds":3,"seconds":1,"machine":"One"}"#).unwrap();
        let fill = |page| fill(page, &records).map_err(|error| error.to_string());
        let filled = fill("A\n<!-- figures: machine -->\nold\n<!-- end -->\nB\n").unwrap();
        assert_eq!(filled, "A\n<!-- figures: machine -->\nMeasured on: One.\n<!-- end -->\nB\n");
        assert_eq!(
            fill("<!-- figures: machine -->\nB\n").unwrap_err(),
            "`<!-- end -->` does not follow the table machine"
        );
        assert_eq!(fill("<!-- figures: typo -->\n<!-- end -->").unwrap_err(), "no table is called typo");
    }
}
