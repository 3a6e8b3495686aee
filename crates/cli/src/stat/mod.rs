//! `tollfree stat`: what a process's counters say now.

mod host;
mod ledger;
mod plain;
mod prometheus;

use std::io;
use std::path::PathBuf;

use clap::Args;

pub use self::plain::{pool_line, state};
use crate::inspect::{self, Sample, Subject};
use crate::text;

/// What follows `tollfree stat`.
#[derive(Args)]
pub struct Options {
    /// The process, unit, container or program
    #[arg(value_name = Subject::SPELLING, value_parser = Subject::parse, required_unless_present = "all")]
    subject: Option<Subject>,

    /// Show every process that you may inspect; with --prometheus, summed by service
    #[arg(long, conflicts_with_all = ["subject", "alone"])]
    all: bool,

    /// Leave out its descendants
    #[arg(long)]
    alone: bool,

    /// Print JSON
    #[arg(long)]
    json: bool,

    /// Print Prometheus's text format
    #[arg(long, conflicts_with = "json")]
    prometheus: bool,

    /// Where --all --prometheus keeps its sums between runs [default: tollfree-sums-UID in /run for root, else in /dev/shm]
    #[arg(long, value_name = "FILE", requires = "prometheus", conflicts_with = "subject")]
    state: Option<PathBuf>,
}

pub fn show(options: &Options) -> io::Result<()> {
    let samples = Sample::take_all(&match &options.subject {
        Some(subject) => inspect::in_use(subject, options.alone)?,
        None if options.prometheus => return text::print(&host::render(options.state.as_deref())?),
        None => inspect::everything(),
    });
    if options.prometheus { text::print(&prometheus::render(&samples)) } else { print(&samples, options.json) }
}

/// Prints samples as text or as JSON.
pub fn print(samples: &[Sample], json: bool) -> io::Result<()> {
    match json {
        true => text::print_json_list("processes", samples.iter().map(Sample::json)),
        false => text::print(&samples.iter().map(plain::render).collect::<Vec<_>>().join("\n")),
    }
}
