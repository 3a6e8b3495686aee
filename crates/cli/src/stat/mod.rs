//! `tollfree stat`: what a process's counters say now.

mod gateways;
mod host;
mod ledger;
mod plain;
mod prometheus;

use std::io;
use std::path::PathBuf;

use clap::Args;

pub use self::gateways::{link_state, pieces_per_message, summary};
pub use self::plain::{pool_line, state};
use crate::inspect::{self, Gateway, Sample, Subject, Target};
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
    let (samples, gateways) = match &options.subject {
        Some(subject) => of_subject(subject, options.alone)?,
        None if options.prometheus => return text::print(&host::render(options.state.as_deref())?),
        None => of_host(),
    };
    if !options.prometheus {
        return print(&samples, &gateways, options.json);
    }
    let mut lines = prometheus::of_processes(&samples);
    gateways::add_metrics(&mut lines, &gateways);
    text::print(&lines.finish())
}

/// A subject's processes, and the gateways that serve them or are among them.
fn of_subject(subject: &Subject, alone: bool) -> io::Result<(Vec<Sample>, Vec<Gateway>)> {
    let family = inspect::open_all(subject, alone)?;
    let pids = Vec::from_iter(family.iter().map(|target| target.pid));
    if family.iter().any(Target::has_pages) {
        return Ok((Sample::take_all(&inspect::owners(family)), Gateway::serving(&pids)));
    }
    let gateways = Gateway::among(pids);
    if gateways.is_empty() { Err(inspect::not_in_use(&family[0])) } else { Ok((Vec::new(), gateways)) }
}

/// Every process and gateway that this user may inspect.
pub fn of_host() -> (Vec<Sample>, Vec<Gateway>) {
    let samples = Sample::take_all(&inspect::everything());
    let gateways = Gateway::on_host(samples.iter().map(|sample| sample.pid));
    (samples, gateways)
}

/// Prints samples as text or as JSON.
pub fn print(samples: &[Sample], gateways: &[Gateway], json: bool) -> io::Result<()> {
    if json {
        let (mut processes, mut gateways) = (samples.iter().map(Sample::json), gateways.iter().map(Gateway::json));
        return text::print_json_lists(&mut [("processes", &mut processes), ("gateways", &mut gateways)]);
    }
    let parts = samples.iter().map(plain::render).chain(gateways.iter().map(gateways::render));
    text::print(&Vec::from_iter(parts).join("\n"))
}
