//! The cost of a call that does nothing, in batches.

use std::time::Duration;

use anyhow::{Result, bail, ensure};
use io_uring::{IoUring, opcode};
use tollfree::{Calls, Group, Pool};

use crate::on_fibers;
use crate::timing::{Race, Stopwatch};

pub fn measure(who: &str, time: Duration, batch: usize, other_cpu: usize) -> Result<Vec<f64>> {
    let pool = match who {
        "direct" => return Ok(vec![direct(time)?]),
        "bare" => return Ok(vec![bare_uring(time, batch)?]),
        "inline" => Pool::inline(),
        "polled" => Pool::polled().cpus([other_cpu]),
        "workers" => Pool::threads(1).cpus([other_cpu]),
        _ => bail!("unknown contestant: {who}"),
    };
    let group = Group::new().pool(Calls::NET, pool);
    let counters = group.counters();
    let nanoseconds = on_fibers(group, || Race::of_fibers(time, batch, tollfree_runtime::io::nop))?;
    Ok(vec![nanoseconds, counters.calls() as f64 / counters.crossings().max(1) as f64])
}

fn direct(time: Duration) -> Result<f64> {
    Stopwatch::repeat(time, 1, || {
        let _ = rustix::process::getppid();
        Ok(())
    })
}

/// A loop with no fibers, on a uring with the fastest settings.
fn bare_uring(time: Duration, batch: usize) -> Result<f64> {
    let mut uring: IoUring = IoUring::builder().setup_single_issuer().setup_defer_taskrun().build(batch as u32)?;
    let (mut submitter, mut calls, mut results) = uring.split();
    submitter.register_ring_fd()?;
    Stopwatch::repeat(time, batch, || {
        for number in 0..batch {
            // SAFETY: the entry refers to nothing.
            unsafe { calls.push(&opcode::Nop::new().build().user_data(number as u64)) }?;
        }
        calls.sync();
        submitter.submit_and_wait(batch)?;
        calls.sync();
        results.sync();
        ensure!(results.by_ref().filter(|answer| answer.result() == 0).count() == batch, "a call failed");
        results.sync();
        Ok(())
    })
}
