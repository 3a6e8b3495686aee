//! Blocking hiredis clients on fibers, against the same code on threads. They have one CPU, and Redis another.

use std::path::PathBuf;
use std::process::Command;

use anyhow::{Context, Result, ensure};

use super::arena::{self, Arena};
use crate::harness::verdict::{Bound, Verdict};
use crate::harness::{Process, Program, Setup, figure, notes};
use crate::probe::Endpoint;

const CLIENTS: &str = "1000";
const REDIS: Program = Program { name: "redis-server", package: "redis-server" };
const COMPILER: Program = Program { name: "cc", package: "gcc" };
/// A request and its reply take about 150 bytes on the loopback device. A promoted run may leave a tenth of that.
const MOST_KERNEL_BYTES: f64 = 15.0;

const THREADS: &str = "threads";
const FIBERS: &str = "fibers";
const MAPPED_FIBERS: &str = "fibers, Redis under `run`";
const SIDES: [&str; 3] = [FIBERS, THREADS, MAPPED_FIBERS];

pub fn compare(arena: &Arena) -> Result<Vec<Verdict>> {
    let setup = Setup::new(&arena.options)?;
    let [on_threads, on_fibers] = build(&setup)?;
    let series = arena.alternate(SIDES, |side| {
        let is_mapped = side == MAPPED_FIBERS;
        let port = Endpoint::unused_port()?.to_string();
        let mut redis = setup.command(is_mapped.then_some(&[]), REDIS.find()?);
        redis.args(["--save", "", "--bind", "127.0.0.1", "--port", &port, "--tcp-backlog", "2000"]);
        let redis = Process::start(redis.current_dir(&setup.scratch), &arena.cpus[1..])?.ready("ready to accept")?;

        let mut clients = Command::new(if side == THREADS { &on_threads } else { &on_fibers });
        clients.args([&port, CLIENTS, &arena.time.as_secs_f64().to_string(), &redis.id().to_string()]);
        let output = Process::start(clients.env_remove("TOLLFREE_BACKEND"), &arena.cpus[..1])?.finish(arena.time)?;
        let figures = output.split(' ').map(str::parse).collect::<Result<Vec<f64>, _>>().ok();
        let figures = figures.filter(|all| all.len() == 4).with_context(|| format!("unexpected output: {output}"))?;
        ensure!(!is_mapped || figures[3] <= MOST_KERNEL_BYTES, "{} bytes a request stayed in the kernel", figures[3]);
        Ok(figures)
    })?;
    println!("| clients | requests per CPU second | with Redis's CPU | requests a second |\n|---|--:|--:|--:|");
    for (side, series) in SIDES.into_iter().zip(&series) {
        println!("| {side} | {} |", [0, 1, 2].map(|index| figure(series.median(index))).join(" | "));
    }
    let [fibers, threads, mapped_fibers] = &series;
    notes::gain("calls/hiredis", fibers.over(threads), None);
    notes::gain("calls/hiredis-mapped", mapped_fibers.over(threads), None);
    let verdict = |how, scores, bound| {
        let what = format!("hiredis: requests per CPU second over that of threads, {how}");
        Verdict { what, scores, bound: Bound::AtLeast(bound) }
    };
    Ok(vec![
        verdict("in the kernel", fibers.over(threads), 1.4),
        verdict("with Redis under `run`", mapped_fibers.over(threads), 8.0),
    ])
}

/// The program for threads, which has no tollfree in it, and the one for fibers.
fn build(setup: &Setup) -> Result<[PathBuf; 2]> {
    let prefix = setup.scratch.path();
    let mut install = Command::new(&setup.launcher);
    Process::start(install.args(["install", "--prefix"]).arg(prefix).env_remove("DESTDIR"), &[])?.finish(setup.time)?;
    let compile = |name: &str, options: &[&str]| {
        let mut command = Command::new(COMPILER.find()?);
        command.args(["-O2", "-pthread", "-o", name]).arg(arena::package("hiredis.c")).args(options).arg("-lhiredis");
        let compiled = Process::start(command.current_dir(prefix), &[])?.finish(setup.time);
        compiled.context("cannot build the clients (on Debian: apt install libhiredis-dev)")?;
        anyhow::Ok(prefix.join(name))
    };
    let with_tollfree = ["-DFIBERS", "-Iinclude", "-Llib", "-Wl,-rpath,$ORIGIN/lib", "-ltollfree"];
    Ok([compile("threads", &[])?, compile("fibers", &with_tollfree)?])
}
