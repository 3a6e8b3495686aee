//! Runs the chosen rows of a suite.

use anyhow::{Context, Result, ensure};

use super::row::{self, Outcome, Round, Row, Sample};
use super::{Options, Setup, cpu, interrupt, network, notes, report};

pub struct Suite {
    /// Measures what no row can beat on this machine, as Markdown.
    pub floors: fn(&Setup) -> Result<String>,
    /// Measures whether the two CPUs share a cache now.
    pub shares_cache: fn(&Setup) -> Result<bool>,
    /// The baseline against itself. It always runs, and no verdict is finer than its noise.
    pub control: Row,
    pub rows: Vec<Row>,
    /// Builds what the chosen rows need, while the network can still be reached.
    pub prepare: fn(&[&Row]) -> Result<()>,
}

/// Prints the report on standard output, and progress on standard error.
pub fn run(suite: &Suite, options: Options) -> Result<()> {
    let rows = options.choose(&suite.rows, |row| (&row.name, &row.work))?;
    if options.list {
        return Ok(());
    }
    let setup = Setup::new(&options)?;
    (suite.prepare)(&rows)?;
    interrupt::install();
    let network = if network::isolate()? { "private" } else { "shared (other loopback traffic can spoil a proof)" };
    let floors = (suite.floors)(&setup)?;

    let control = alternate(suite, &setup, &suite.control, options.rounds)?;
    let noise = row::noise(&control);
    let mut table = report::HEAD.to_owned() + &report::line(&suite.control, &control, noise);
    let (mut broken, mut failed) = (Vec::new(), Vec::new());
    for row in rows {
        match alternate(suite, &setup, row, options.rounds) {
            Ok(rounds) => {
                table += &report::line(row, &rounds, noise);
                notes::rounds(row, &rounds);
                let outcome = row.target.outcome(&rounds, noise).min(row.target.p99_outcome(&rounds, noise));
                if outcome == Outcome::Missed || !row.proof.holds(&rounds) {
                    failed.push(row.name.as_str());
                }
            }
            Err(error) => {
                interrupt::check()?;
                eprintln!("{}: {error:#}", row.name);
                broken.push(row.name.as_str());
            }
        }
    }
    println!("\n{}. Network namespace: {network}.", cpu::describe()?);
    let (rounds, seconds) = (options.rounds, setup.time.as_secs_f64());
    println!("Rounds: {rounds}, of {seconds} s.\n\n{floors}\n{table}");
    if !failed.is_empty() {
        eprintln!("FAILED target or proof: {}", failed.join(", "));
    }
    ensure!(broken.is_empty(), "could not run: {}", broken.join(", "));
    ensure!(failed.is_empty() || !options.check, "the check failed");
    Ok(())
}

/// Runs each side once a round, in an order that reverses every round, so that drift favours neither.
fn alternate(suite: &Suite, setup: &Setup, row: &Row, rounds: u16) -> Result<Vec<Round>> {
    let mut sides = row.sides.to_vec();
    let mut round = |number| {
        let run = |&side| {
            let shared_cache = (suite.shares_cache)(setup)?;
            let sample = (row.measure)(setup, side).with_context(|| format!("{side:?} side"))?;
            Ok((side, Sample { shared_cache, ..sample }))
        };
        let round = sides.iter().map(run).collect::<Result<Round>>()?;
        eprintln!("{} {number}/{rounds}: {}", row.name, report::progress(row, &round));
        sides.reverse();
        Ok(round)
    };
    (1..=rounds).map(&mut round).collect()
}
