//! The `mem` suite: `tollfree::mem` and `tollfree::rpc` against the hardware's floor, UCX, iceoryx2 and the kernel.
//!
//! Each measurement is a pair of processes that are pinned to two CPUs, and gives a mean after a warm-up. `contender` says
//! what is timed. `ucx_perftest` listens on every interface, so its rows run only in a private network namespace.

mod bare;
mod contender;
mod library;
mod outside;
mod pair;
mod rows;

use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result, ensure};

use crate::harness::plot::{Axis, Plot};
use crate::harness::stats::{median, quantile};
use crate::harness::{self, Options, cpu, figure, network, notes};
use contender::Contender;
pub use contender::Trial;
pub use outside::{build_iceoryx, iceoryx_frames, overall_nanos as ucx_nanos};
use rows::{Comparison, Curves, Goal, SIZES, Unit};

const HEAD: &str = "\
| row | size | tollfree | ns | against | ns | ratio (range) | target | verdict |
|---|--:|---|--:|---|--:|--:|--:|---|";

struct Run {
    cpus: [usize; 2],
    rounds: usize,
    is_isolated: bool,
}

/// Prints the report on standard output, and progress on standard error. Plots go to `target/plots`.
pub fn run(options: &Options) -> Result<()> {
    let names = rows::COMPARISONS.iter().map(|row| row.name).chain(rows::CURVES.iter().map(|row| row.name));
    let chosen = options.choose(names, |name| (name, ""))?;
    if options.list {
        return Ok(());
    }
    let is_chosen = |name: &str| chosen.contains(&name);
    let comparisons: Vec<_> = rows::COMPARISONS.iter().filter(|row| is_chosen(row.name)).collect();
    let curves: Vec<_> = rows::CURVES.iter().filter(|row| is_chosen(row.name)).collect();
    let mut contenders = comparisons.iter().map(|row| &row.against).chain(curves.iter().flat_map(|row| row.contenders));
    if contenders.any(|&contender| contender == Contender::Iceoryx) {
        // While the network is still there.
        outside::build_iceoryx()?;
    }
    harness::catch_interrupts();
    let run = Run { cpus: cpu::pair()?, rounds: options.rounds.into(), is_isolated: network::isolate()? };
    println!("{}. Rounds: {}, of {} s.", cpu::describe()?, run.rounds, options.time.as_secs_f64());

    let (mut broken, mut missed) = (Vec::new(), Vec::new());
    let mut settle = |name, outcome: Result<bool>| {
        match outcome {
            Ok(is_met) => missed.extend((!is_met).then_some(name)),
            Err(error) => {
                eprintln!("{name}: {error:#}");
                broken.push(name);
            }
        }
        // It fails if that error was an interrupt.
        harness::pause(Duration::from_millis(1))
    };
    if !comparisons.is_empty() {
        println!("\n{HEAD}");
    }
    comparisons.iter().try_for_each(|row| settle(row.name, run.compare(row, options.time)))?;
    curves.iter().try_for_each(|row| settle(row.name, run.sweep(row, options.time / 4).map(|()| true)))?;
    ensure!(broken.is_empty(), "could not run: {}", broken.join(", "));
    ensure!(missed.is_empty() || !options.check, "missed a target: {}", missed.join(", "));
    Ok(())
}

fn size_name(size: usize) -> String {
    match size {
        0..1024 => format!("{size} B"),
        1024..1_048_576 => format!("{} KiB", size >> 10),
        _ => format!("{} MiB", size >> 20),
    }
}

impl Run {
    /// Each contender's nanoseconds in each round. The order reverses every round, so that drift favours nobody.
    fn alternate(&self, contenders: &[Contender], size: usize, time: Duration) -> Result<Vec<Vec<f64>>> {
        let (mut order, mut times): (Vec<_>, _) = ((0..contenders.len()).collect(), vec![Vec::new(); contenders.len()]);
        for _ in 0..self.rounds {
            for &index in &order {
                let trial = Trial { contender: contenders[index], size, time, cpus: self.cpus };
                times[index].push(trial.measure(self.is_isolated).context(trial.contender.name())?);
            }
            order.reverse();
        }
        Ok(times)
    }

    /// Prints a line of the table. Returns whether the target was met.
    fn compare(&self, row: &Comparison, time: Duration) -> Result<bool> {
        let times = self.alternate(&[row.ours, row.against], row.size, time)?;
        let gains = times[0].iter().zip(&times[1]).map(|(ours, theirs)| theirs / ours);
        notes::gain(&format!("mem/{}", row.name), gains, median(times[0].iter().copied()));
        let score = |(ours, theirs): (&f64, &f64)| match row.goal {
            Goal::TimeAtMost(_) => ours / theirs,
            Goal::SpeedAtLeast(_) | Goal::None => theirs / ours,
        };
        let [least, middle, most] =
            [0.0, 0.5, 1.0].map(|share| quantile(times[0].iter().zip(&times[1]).map(score), share).unwrap_or(f64::NAN));
        let (what, target, is_met) = match row.goal {
            Goal::TimeAtMost(bound) => ("the time", format!("≤ {bound}x"), Some(middle <= bound)),
            Goal::SpeedAtLeast(bound) => ("as fast", format!("≥ {bound}x"), Some(middle >= bound)),
            Goal::None => ("as fast", String::new(), None),
        };
        let [ours, theirs] = [0, 1].map(|side| figure(median(times[side].iter().copied()).unwrap_or(f64::NAN)));
        let sides = format!("{} | {ours} | {} | {theirs}", row.ours.name(), row.against.name());
        let ratio = format!("**{}x** {what} ({} to {})", figure(middle), figure(least), figure(most));
        let verdict = is_met.map_or("", |is_met| if is_met { "met" } else { "**MISSED**" });
        println!("| {} | {} | {sides} | {ratio} | {target} | {verdict} |", row.name, size_name(row.size));
        Ok(is_met != Some(false))
    }

    /// Prints a table with a line for each size, and plots it.
    fn sweep(&self, row: &Curves, time: Duration) -> Result<()> {
        let mut curves = vec![Vec::new(); row.contenders.len()];
        let names: Vec<_> = row.contenders.iter().map(|contender| contender.name()).collect();
        println!("\n## {}: {}, in {}\n", row.name, row.title, row.unit.name());
        println!("| size | {} |\n|{}", names.join(" | "), "--:|".repeat(1 + names.len()));
        for size in SIZES {
            print!("| {} |", size_name(size));
            for (curve, times) in curves.iter_mut().zip(self.alternate(row.contenders, size, time)?) {
                let nanos = median(times).unwrap_or(f64::NAN);
                let value = if row.unit == Unit::Nanoseconds { nanos } else { size as f64 / nanos };
                curve.push((size as f64, value));
                print!(" {} |", figure(value));
            }
            println!();
        }
        let y =
            if row.unit == Unit::Nanoseconds { Axis::log("nanoseconds", 10) } else { Axis::linear(row.unit.name()) };
        let plot = Plot::new(row.title, Axis::log("bytes", 2), y);
        let plot = names.iter().zip(curves).fold(plot, |plot, (name, curve)| plot.series(name, curve));
        let path = Path::new(env!("CARGO_MANIFEST_DIR")).with_file_name(format!("target/plots/mem-{}.svg", row.name));
        plot.save(&path).map(|()| eprintln!("wrote {}", path.display()))
    }
}
