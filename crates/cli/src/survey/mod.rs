//! `tollfree survey`: which local pairs would gain, on a host where nothing has been launched.
//!
//! `watch` gathers what the kernel knows, `pairs` joins the sockets to their peers and programs, `estimate` turns a pair's
//! figures into a saving, and `judge` adds what stands in the way. `hosts` takes the sockets that have no peer here.

mod estimate;
mod hosts;
mod judge;
mod pairs;
mod report;
mod watch;

use std::io;
use std::time::Duration;

use clap::Args;

use crate::inspect::Gateway;
use crate::text;

/// What follows `tollfree survey`.
#[derive(Args)]
pub struct Options {
    /// How long to watch
    #[arg(long, alias = "for", value_name = "N", default_value = "3", value_parser = text::parse_period)]
    seconds: Duration,

    /// Print JSON
    #[arg(long)]
    json: bool,
}

pub fn survey(options: &Options) -> io::Result<()> {
    let host = watch::watch(options.seconds)?;
    let ((mut pairs, elsewhere), gateways) = (pairs::find(&host), Gateway::on_host([]));
    pairs.retain(|pair| !pair.involves(&gateways));
    let unseen = report::unseen(&host, &pairs, elsewhere.len());
    let (rows, hosts) = (judge::all(pairs), hosts::find(&host, &elsewhere, &gateways));
    match options.json {
        true => text::print_json(report::json(&rows, &hosts, &gateways, &unseen, host.seconds)),
        false => text::print(&report::text(&rows, &hosts, &gateways, &unseen, host.seconds)),
    }
}
