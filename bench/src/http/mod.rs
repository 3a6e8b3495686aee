//! The `http` suite: `tollfree serve` against nginx, and its models against each other.
//!
//! The server has one CPU, and the load the other. Any failed request fails the row. nginx is one process, with
//! `open_file_cache` and no access log, and the better of its runs with and without `sendfile` counts. A server's CPU
//! time includes the loopback delivery that the kernel does inside its sends. wrk's p99 covers its whole run.

mod joined;
mod load;
mod rounds;
mod server;
mod sweep;
mod targets;
mod traced;

use anyhow::{Result, ensure};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use crate::harness::{self, Options, Setup, cpu, network};

struct Row {
    name: &'static str,
    work: &'static str,
    measure: fn(&Run) -> Result<Report>,
}

const ROWS: [Row; 7] = [
    Row { name: "busy", work: "a 4,729-byte page at 400 connections", measure: targets::busy },
    Row { name: "crossings", work: "system calls at 400 connections", measure: targets::crossings },
    Row { name: "lone", work: "one connection", measure: targets::lone },
    Row { name: "joined", work: "64 connections, with wrk under `run`", measure: joined::compare },
    Row { name: "traced", work: "400 connections while `tollfree trace` records", measure: traced::compare },
    Row {
        name: "sweep-wrk",
        work: "1 to 2,000 connections, kept alive",
        measure: |run| sweep::sweep(run, "wrk", "wrk: connections are kept alive", load::wrk),
    },
    Row {
        name: "sweep-ab",
        work: "1 to 2,000 connections, one request each",
        measure: |run| sweep::sweep(run, "ab", "ab: a connection for each request", load::ab),
    },
];

struct Run<'a> {
    setup: &'a Setup,
    rounds: usize,
}

/// What a row found, as Markdown.
struct Report {
    text: String,
    has_miss: bool,
}

impl From<String> for Report {
    fn from(text: String) -> Self {
        Self { text, has_miss: false }
    }
}

/// Prints the report on standard output, and progress on standard error.
pub fn run(options: &Options) -> Result<()> {
    let rows = options.choose(&ROWS, |row| (row.name, row.work))?;
    if options.list {
        return Ok(());
    }
    let setup = Setup::new(options)?;
    harness::catch_interrupts();
    let maximum = getrlimit(Resource::Nofile).maximum;
    setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum })?;
    let network = if network::isolate()? { "private" } else { "shared (other loopback traffic spoils the counts)" };
    println!("{}. Network namespace: {network}.", cpu::describe()?);

    let (mut broken, mut missed) = (Vec::new(), Vec::new());
    for row in rows {
        eprintln!("{}: {}", row.name, row.work);
        match (row.measure)(&Run { setup: &setup, rounds: options.rounds.into() }) {
            Ok(report) => {
                print!("\n## {}: {}\n\n{}", row.name, row.work, report.text);
                missed.extend(report.has_miss.then_some(row.name));
            }
            Err(error) => {
                eprintln!("{}: {error:#}", row.name);
                broken.push(row.name);
            }
        }
    }
    ensure!(broken.is_empty(), "could not run: {}", broken.join(", "));
    ensure!(missed.is_empty() || !options.check, "missed a target: {}", missed.join(", "));
    Ok(())
}
