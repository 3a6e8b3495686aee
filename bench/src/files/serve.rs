//! `tollfree serve` with and without a stream. It uses one only for the first download of each version of a file.

use std::fs::File;
use std::io::{self, BufReader, Write};
use std::net::{Ipv4Addr, TcpStream};
use std::process::Command;
use std::time::{Instant, SystemTime};

use anyhow::{Context, Result, ensure};

use super::{Bench, Sample};
use crate::harness::stats::median;
use crate::harness::{Options, Process, Setup, figure};
use crate::probe::Endpoint;

pub fn compare(bench: &Bench, options: &Options) -> Result<()> {
    let (setup, port) = (Setup::new(options)?, Endpoint::unused_port()?);
    let mut command = Command::new(&setup.launcher);
    command.arg("serve").arg(bench.path.parent().context("no folder")?).args(["--listen", &port.to_string()]);
    let server = Process::start(&mut command, &setup.cpus[..1])?.ready("serving")?;
    let mut rounds = Vec::new();
    for _ in 0..options.rounds {
        File::open(&bench.path)?.set_modified(SystemTime::now())?;
        rounds.push([download(bench, &server, port)?, download(bench, &server, port)?]);
    }
    println!("| | with a stream | through the page cache | ratio |\n|---|--:|--:|--:|");
    let line = |what: &str, part: fn(&Sample) -> f64| {
        let middle = |of: &dyn Fn([f64; 2]) -> f64| {
            figure(median(rounds.iter().map(|round| of(round.each_ref().map(part)))).unwrap_or(f64::NAN))
        };
        println!("| {what} | {} | {} | {} |", middle(&|it| it[0]), middle(&|it| it[1]), middle(&|it| it[0] / it[1]));
    };
    line("MB/s", |sample| sample.mb_per_second);
    line("the server's CPU, ms for a GB", |sample| sample.cpu_ms_per_gb);
    Ok(())
}

fn download(bench: &Bench, server: &Process, port: u16) -> Result<Sample> {
    bench.prepare()?;
    let (start, cpu_before) = (Instant::now(), server.cpu_seconds()?);
    let mut socket = TcpStream::connect((Ipv4Addr::LOCALHOST, port))?;
    socket.write_all(b"GET /file HTTP/1.0\r\n\r\n")?;
    let moved = io::copy(&mut BufReader::with_capacity(256 << 10, socket), &mut io::sink())?;
    ensure!(moved > bench.length as u64, "only {moved} bytes came");
    Ok(Sample::new(bench.length, start.elapsed().as_secs_f64(), server.cpu_seconds()? - cpu_before))
}
