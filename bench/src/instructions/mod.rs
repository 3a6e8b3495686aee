//! The `instructions` suite: the exact length of a promoted call's common path, which no noise can blur.
//!
//! The `Exchange` probe repeats three calls on a promoted connection, and `stepper` follows it through each of them.

mod listing;
mod stepper;

use std::fmt::Write;
use std::{env, fs, path::Path, process::Command};

use anyhow::{Context, Result, ensure};

use crate::harness::{Options, Process, Setup, cpu};
use crate::probe::{Probe, exchange};
use stepper::{Call, Stepper};

struct Row {
    name: &'static str,
    work: &'static str,
    /// The most instructions that the call may take.
    target: usize,
}

/// In the order of the probe's calls.
const ROWS: [Row; 3] = [
    Row { name: "write", work: "64 bytes to an open ring, whose reader is awake", target: 328 },
    Row { name: "epoll_wait", work: "one promoted connection, ready and level-triggered", target: 796 },
    Row { name: "read", work: "64 bytes that are waiting in the ring", target: 285 },
];

/// Calls of each kind that are not counted, in which the checks that were due when the clock stopped are made.
const WARM_UP: usize = 8;
const COUNTED: usize = 32;

pub fn run(options: &Options) -> Result<()> {
    let chosen = options.choose(ROWS.iter().enumerate(), |(_, row)| (row.name, row.work))?;
    if options.list {
        return Ok(());
    }
    let (mut calls, maps) = measure(&Setup::new(options)?)?;
    let listings = Path::new(env!("CARGO_MANIFEST_DIR")).with_file_name("target/instructions");
    fs::create_dir_all(&listings)?;

    let mut table =
        "| row | work | instructions (range) | clock reads | system calls | target | verdict |\n".to_owned();
    table += "|---|---|--:|--:|--:|--:|---|\n";
    let mut failed = false;
    for (index, Row { name, work, target }) in chosen {
        let calls = &mut calls[index];
        calls.sort_by_key(|call| call.instructions.len());
        let [least, median, most] = [0, COUNTED / 2, COUNTED - 1].map(|rank| calls[rank].instructions.len());
        let Call { instructions, clock_reads, system_calls } = &calls[COUNTED / 2];
        // The probe checks each result, and only the ring can give it without a system call.
        let verdict = match (*system_calls == 0, median <= *target) {
            (false, _) => "**PROOF FAILED**",
            (true, false) => "**MISSED**",
            (true, true) => "met",
        };
        failed |= verdict != "met";
        let result = format!("**{median}** ({least} to {most})");
        writeln!(table, "| {name} | {work} | {result} | {clock_reads} | {system_calls} | ≤ {target} | {verdict} |")?;
        fs::write(listings.join(format!("{name}.txt")), listing::describe(instructions, &maps)?)?;
    }
    println!("{}.\n\n{table}", cpu::describe()?);
    eprintln!("each call's instructions are listed in {}", listings.display());
    ensure!(!(failed && options.check), "the check failed");
    Ok(())
}

/// The counted calls of each row, and the probe's memory map.
fn measure(setup: &Setup) -> Result<([Vec<Call>; 3], String)> {
    let probe = start_probe(setup)?.ready(exchange::BANNER)?;
    let output = probe.last_lines()?;
    let (_, entries) = output.split_once(exchange::BANNER).context("the probe gave no addresses")?;
    let entries: exchange::Entries = serde_json::from_str(entries)?;
    let maps = fs::read_to_string(format!("/proc/{}/maps", probe.id()))?;

    let mut stepper = Stepper::attach(probe.id(), entries.clock_gettime)?;
    let mut calls = [const { Vec::new() }; 3];
    for turn in 0..WARM_UP + COUNTED {
        for (calls, entry) in calls.iter_mut().zip([entries.write, entries.epoll_wait, entries.read]) {
            let call = stepper.next_call(entry).with_context(|| probe.last_lines().unwrap_or_default())?;
            if turn >= WARM_UP {
                calls.push(call);
            }
        }
    }
    Ok((calls, maps))
}

/// On one CPU, so that the library never sees it move. `--launcher` may name a bare library too.
fn start_probe(setup: &Setup) -> Result<Process> {
    let cpus = &setup.cpus[..1];
    if setup.launcher.extension().is_some_and(|extension| extension == "so") {
        let mut command = Command::new(env::current_exe()?);
        return Probe::Exchange.start_as(command.env("LD_PRELOAD", &setup.launcher), cpus);
    }
    Probe::Exchange.start(setup, Some(&[]), cpus)
}
