//! Echo over loopback TCP: the server has one CPU, and the load another.

use std::process::Command;

use anyhow::{Result, ensure};

use super::arena::{self, Arena, Series};
use crate::harness::verdict::{Bound, Verdict};
use crate::harness::{Process, Program, notes};
use crate::probe::Endpoint;

const CONNECTIONS: usize = 400;
const SERVERS: [&str; 5] = ["tokio", "monoio", "tollfree", "may", "go"];
const GO: Program = Program { name: "go", package: "golang-go" };

pub fn compare(arena: &Arena) -> Result<Vec<Verdict>> {
    let go_server = arena::package("target/echo-go");
    let built =
        Command::new(GO.find()?).args(["build", "-o"]).arg(&go_server).arg(arena::package("echo.go")).status()?;
    ensure!(built.success(), "cannot build the Go server");
    let series = arena.alternate(SERVERS, |who| {
        let port = Endpoint::unused_port()?.into();
        let mut command = Arena::command("echo", who, arena.time, &[port]);
        if who == "go" {
            command = Command::new(&go_server);
            command.arg(port.to_string());
        }
        load(arena, &Process::start(&mut command, &arena.cpus[..1])?.ready("listening")?, port)
    })?;
    Ok(report("echo", &SERVERS, &series))
}

/// The default layout of pools against the thesis's own. It has no target.
pub fn layouts(arena: &Arena) -> Result<Vec<Verdict>> {
    let layouts = ["tollfree", "thesis"];
    let series = arena.alternate(layouts, |who| {
        let port = Endpoint::unused_port()?.into();
        let mut command = Arena::command("echo", who, arena.time, &[port]);
        load(arena, &Process::start(&mut command, &arena.cpus[..1])?.ready("listening")?, port)
    })?;
    report("layout", &layouts, &series);
    Ok(Vec::new())
}

/// Gives the server's CPU time for each request, and the requests in a second.
pub fn load(arena: &Arena, server: &Process, port: usize) -> Result<Vec<f64>> {
    Arena::measure(arena.cpus[1], "load", "-", arena.time, &[port, CONNECTIONS, server.id() as usize])
}

/// Prints the table, and compares tollfree's CPU time with each other server's.
pub fn report(row: &str, servers: &[&str], series: &[Series]) -> Vec<Verdict> {
    println!("| server | CPU for each request, µs | requests a second |\n|---|--:|--:|");
    let all = || servers.iter().zip(series);
    all().for_each(|(who, series)| println!("| {who} | {} | {} |", series.cell(0), series.cell(1)));
    let verdict = |(who, peer)| {
        let what = format!("{row}: CPU for each request over that of {who}");
        let (_, ours) = all().find(|it| *it.0 == "tollfree")?;
        notes::gain(&format!("calls/{row}-{who}"), Series::over(peer, ours), None);
        Some(Verdict { what, scores: ours.over(peer), bound: Bound::AtMost(1.0) })
    };
    all().filter(|it| *it.0 != "tollfree").filter_map(verdict).collect()
}
