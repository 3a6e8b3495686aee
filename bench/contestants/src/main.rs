//! One side of one comparison: `contestant WORK WHO SECONDS [NUMBER...]`.
//!
//! A measurement prints its figure. Where calls are batched, it then prints how many went in each system call.

mod echo;
mod fibers;
mod load;
mod loops;
mod nop;
mod policies;
mod proxy;
mod timing;

use std::time::Duration;

use anyhow::{Context, Result, bail};

fn main() -> Result<()> {
    let words: Vec<_> = std::env::args().skip(1).collect();
    let [work, who, seconds, numbers @ ..] = &words[..] else {
        bail!("usage: contestant WORK WHO SECONDS [NUMBER...]")
    };
    let time = Duration::try_from_secs_f64(seconds.parse()?)?;
    let numbers = numbers.iter().map(|number| number.parse()).collect::<Result<Vec<usize>, _>>()?;
    let figures = match (work.as_str(), &numbers[..]) {
        ("nop", &[batch, other_cpu]) => nop::measure(who, time, batch, other_cpu)?,
        ("yield", &[count]) => vec![fibers::yields(who, time, count)?],
        ("spawn", &[count]) => vec![fibers::spawns(who, time, count)?],
        ("park", &[count]) => vec![fibers::parked_kib(count)?],
        ("loop", &[items, slope, one, other]) => vec![loops::measure(who, time, items, slope, [one, other])?],
        ("turn", &[count]) => vec![policies::turn(who, time, count)?],
        ("shares", &[fibers, turn, other_fibers, other_turn]) => {
            vec![policies::shares(time, [(fibers, turn), (other_fibers, other_turn)])?]
        }
        ("late", &[busy]) => policies::lateness(who, time, busy)?,
        ("echo", &[port]) => return echo::serve(who, port.try_into()?),
        ("proxy", &[port, upstream]) => return proxy::serve(who, [port.try_into()?, upstream.try_into()?]),
        ("load", &[port, connections, server]) => load::measure(time, port.try_into()?, connections, server)?,
        _ => bail!("unknown work: {work} with {} numbers", numbers.len()),
    };
    println!("{}", figures.iter().map(f64::to_string).collect::<Vec<_>>().join(" "));
    Ok(())
}

/// Runs `main` on a group's only client.
fn on_fibers<T: Send>(group: tollfree::Group, main: impl Fn() -> Result<T> + Sync) -> Result<T> {
    // SAFETY: nothing here keeps a reference in a thread-local.
    unsafe { group.run(|_| main()) }?.pop().context("no client ran")?
}
