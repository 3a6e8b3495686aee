//! Echo over loopback TCP: the server has one CPU, and the load another.

use std::net::TcpListener;
use std::process::Command;

use anyhow::{Result, ensure};

use super::arena::{self, Arena};
use crate::harness::verdict::{Bound, Verdict};
use crate::harness::{Process, Program};

const CONNECTIONS: usize = 400;
const SERVERS: [&str; 5] = ["tokio", "monoio", "tollfree", "may", "go"];
const GO: Program = Program { name: "go", package: "golang-go" };

pub fn compare(arena: &Arena) -> Result<Vec<Verdict>> {
    let go_server = arena::package("target/echo-go");
    let built =
        Command::new(GO.find()?).args(["build", "-o"]).arg(&go_server).arg(arena::package("echo.go")).status()?;
    ensure!(built.success(), "cannot build the Go server");
    let series = arena.alternate(SERVERS, |who| {
        let port = TcpListener::bind("127.0.0.1:0")?.local_addr()?.port().into();
        let mut command = Arena::command("echo", who, arena.time, &[port]);
        if who == "go" {
            command = Command::new(&go_server);
            command.arg(port.to_string());
        }
        let server = Process::start(&mut command, &arena.cpus[..1])?.ready("listening")?;
        Arena::measure(arena.cpus[1], "load", "-", arena.time, &[port, CONNECTIONS, server.id() as usize])
    })?;
    println!("| server | CPU for each request, µs | requests a second |\n|---|--:|--:|");
    let (mut ours, mut peers) = (None, Vec::new());
    for (who, series) in SERVERS.into_iter().zip(series) {
        println!("| {who} | {} | {} |", series.cell(0), series.cell(1));
        if who == "tollfree" { ours = Some(series) } else { peers.push((who, series)) }
    }
    let verdict = |(who, peer)| {
        let what = format!("echo: CPU for each request over that of {who}");
        Some(Verdict { what, scores: ours.as_ref()?.over(&peer), bound: Bound::AtMost(1.0) })
    };
    Ok(peers.into_iter().filter_map(verdict).collect())
}
