//! A compute-bound loop on two CPUs, against rayon.

use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use rayon::prelude::*;
use rustix::thread::{CpuSet, sched_setaffinity};
use tollfree::{Chunks, Group, parallel_for};

/// The steps of the mean item, which take about a microsecond.
const STEPS: usize = 512;
/// The items in a chunk, for those that take a size.
const CHUNK: usize = 8;

#[derive(Clone, Copy)]
struct Work {
    items: usize,
    /// At 0 all items cost the same. At 1 their cost rises from nothing to twice the mean.
    slope: usize,
}

impl Work {
    /// Every side runs this one copy.
    #[inline(never)]
    fn fill(self, first: usize, chunk: &mut [u64]) {
        for (item, index) in chunk.iter_mut().zip(first..) {
            let steps = STEPS * (1 - self.slope) + 2 * STEPS * self.slope * index / self.items;
            *item =
                (0..steps).fold(index as u64 + 1, |word, _| (word ^ word >> 29).wrapping_mul(0x2545_f491_4f6c_dd1d));
        }
    }

    /// Repeats `run`, checks what it computes, and returns the microseconds that it took each time.
    fn time(self, time: Duration, run: impl Fn(&mut [u64]) -> Result<()>) -> Result<f64> {
        let (mut items, mut expected) = (vec![0; self.items], vec![0; self.items]);
        self.fill(0, &mut expected);
        let mut repeat = |time| {
            let (start, mut runs) = (Instant::now(), 0.0);
            items.fill(0);
            while start.elapsed() < time {
                run(&mut items)?;
                runs += 1.0;
            }
            let each = start.elapsed().as_secs_f64() * 1e6 / runs;
            ensure!(items == expected, "a wrong result");
            Ok(each)
        };
        repeat(time / 4).and_then(|_| repeat(time))
    }
}

/// Microseconds for each loop. Both sides pin a thread to each CPU, and start the loop from one of those threads.
pub fn measure(who: &str, time: Duration, items: usize, slope: usize, cpus: [usize; 2]) -> Result<f64> {
    ensure!(items > 0 && slope <= 1, "a loop needs items, and a slope of 0 or 1");
    let work = Work { items, slope };
    match who {
        "serial" => work.time(time, |items| {
            work.fill(0, items);
            Ok(())
        }),
        "rayon" => on_rayon(work, time, CHUNK, cpus),
        "rayon-halves" => on_rayon(work, time, items.div_ceil(2), cpus),
        "blocked" => on_clients(work, time, Chunks::Blocked, cpus),
        "cyclic" => on_clients(work, time, Chunks::Cyclic(CHUNK), cpus),
        "dynamic" => on_clients(work, time, Chunks::Dynamic(CHUNK), cpus),
        _ => bail!("unknown contestant: {who}"),
    }
}

fn on_rayon(work: Work, time: Duration, size: usize, cpus: [usize; 2]) -> Result<f64> {
    let pin = move |thread: usize| {
        let mut set = CpuSet::new();
        set.set(cpus[thread]);
        sched_setaffinity(None, &set).expect("the CPU is available");
    };
    rayon::ThreadPoolBuilder::new().num_threads(2).start_handler(pin).build()?.install(|| {
        work.time(time, |items| {
            items.par_chunks_mut(size).enumerate().for_each(|(number, chunk)| work.fill(number * size, chunk));
            Ok(())
        })
    })
}

fn on_clients(work: Work, time: Duration, chunks: Chunks, cpus: [usize; 2]) -> Result<f64> {
    let fill = |first, chunk: &mut [u64]| {
        work.fill(first, chunk);
        Ok(())
    };
    let lead = || work.time(time, |items| Ok(parallel_for(items, chunks, fill)?));
    // SAFETY: nothing here keeps a reference in a thread-local.
    let results = unsafe { Group::new().clients(2).cpus(cpus).run(|client| (client == 0).then(lead)) }?;
    results.into_iter().flatten().next().context("no client ran")?
}
