//! The options of `cargo xtask bench`.

use std::{path::PathBuf, time::Duration};

use anyhow::{Result, ensure};

#[derive(Clone, clap::Args)]
pub struct Options {
    /// Fail if a row misses its target or its proof
    #[arg(long)]
    pub check: bool,
    /// Run only the rows whose name contains one of these
    #[arg(long, value_name = "SUBSTRING,...", value_delimiter = ',')]
    pub only: Vec<String>,
    /// List the rows and run nothing
    #[arg(long)]
    pub list: bool,
    /// How often each side of a row is run
    #[arg(long, value_name = "N", default_value_t = 3, value_parser = clap::value_parser!(u16).range(1..))]
    pub rounds: u16,
    /// How long one run is measured
    #[arg(long = "seconds", value_name = "S", default_value = "1", value_parser = seconds)]
    pub time: Duration,
    /// The `tollfree` command to measure [default: build target/release/tollfree]
    #[arg(long, value_name = "PATH")]
    pub launcher: Option<PathBuf>,
}

impl Options {
    /// The rows that `--only` leaves, which `--list` prints. `describe` gives a row's name and its work.
    pub fn choose<T>(
        &self,
        rows: impl IntoIterator<Item = T>,
        describe: impl Fn(&T) -> (&str, &str),
    ) -> Result<Vec<T>> {
        let mut rows = Vec::from_iter(rows);
        for part in &self.only {
            ensure!(
                rows.iter().any(|row| describe(row).0.contains(part)),
                "no row's name contains `{part}`; see --list"
            );
        }
        rows.retain(|row| self.only.is_empty() || self.only.iter().any(|part| describe(row).0.contains(part)));
        if self.list {
            rows.iter().map(describe).for_each(|(name, work)| println!("{name:24}{work}"));
        }
        Ok(rows)
    }
}

fn seconds(text: &str) -> Result<Duration, &'static str> {
    let seconds = text.parse().ok().filter(|seconds| (0.05..=3600.0).contains(seconds));
    seconds.map(Duration::from_secs_f64).ok_or("expected a number from 0.05 to 3600")
}
