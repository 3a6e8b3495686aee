//! The options of `cargo xtask bench`.

use std::{path::PathBuf, time::Duration};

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

fn seconds(text: &str) -> Result<Duration, &'static str> {
    let seconds = text.parse().ok().filter(|seconds| (0.05..=3600.0).contains(seconds));
    seconds.map(Duration::from_secs_f64).ok_or("expected a number from 0.05 to 3600")
}
