//! `tollfree stat`: what a process's counters say now.

mod plain;
mod prometheus;

use std::io;

use clap::Args;
use serde_json::{Value, json};

pub use self::plain::{pool_line, state};
use crate::inspect::{self, Sample};
use crate::text;

/// What follows `tollfree stat`.
#[derive(Args)]
pub struct Options {
    /// The process
    #[arg(value_parser = text::parse_pid)]
    pid: u32,

    /// Leave out its descendants
    #[arg(long)]
    alone: bool,

    /// Print JSON
    #[arg(long)]
    json: bool,

    /// Print Prometheus's text format
    #[arg(long, conflicts_with = "json")]
    prometheus: bool,
}

pub fn show(options: &Options) -> io::Result<()> {
    let samples = Sample::take_all(&inspect::family_in_use(options.pid, options.alone)?);
    if options.prometheus { text::print(&prometheus::render(&samples)) } else { print(&samples, options.json) }
}

/// Prints samples as text or as JSON.
pub fn print(samples: &[Sample], json: bool) -> io::Result<()> {
    match json {
        true => text::print_json(json!({"processes": samples.iter().map(Sample::json).collect::<Value>()})),
        false => text::print(&samples.iter().map(plain::render).collect::<Vec<_>>().join("\n")),
    }
}
