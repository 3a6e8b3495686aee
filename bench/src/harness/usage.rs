//! What the whole machine spent on a piece of work.

use std::{fs, time::Instant};

use anyhow::{Context, Result};

use super::{Sample, network::metered};

#[derive(Clone, Copy)]
pub struct Usage {
    /// As [`metered`] counts them.
    pub kernel_bytes: f64,
    /// Of all CPUs. Nothing else runs meanwhile, so this covers every program of a row, and the kernel's own threads.
    pub cpu_us: f64,
}

impl Usage {
    /// Runs `work`, and also returns what it used.
    pub fn of<T>(work: impl FnOnce() -> Result<T>) -> Result<(T, Self)> {
        let read = || idle_ticks(&fs::read_to_string("/proc/stat")?).context("cannot read /proc/stat");
        let ((before, cpus), start) = (read()?, Instant::now());
        let (result, kernel_bytes) = metered(work)?;
        let idle = (read()?.0 - before) / rustix::param::clock_ticks_per_second() as f64;
        Ok((result, Self { kernel_bytes, cpu_us: (start.elapsed().as_secs_f64() * cpus - idle) * 1e6 }))
    }

    /// The sample for a rate, whose work came to `count` units.
    pub fn rate(self, value: f64, count: f64, p99_us: Option<f64>) -> Sample {
        let (kernel_bytes, cpu_us) = (self.kernel_bytes / count, Some(self.cpu_us / count));
        Sample { value, p99_us, kernel_bytes, cpu_us, ..Sample::default() }
    }
}

/// The ticks that were idle or stolen, and the number of CPUs. The kernel times those exactly, and only samples the rest.
fn idle_ticks(stat: &str) -> Option<(f64, f64)> {
    let ticks: Vec<f64> = stat.lines().next()?.split_whitespace().filter_map(|word| word.parse().ok()).collect();
    let cpus = stat.lines().filter(|line| line.starts_with("cpu")).count() - 1;
    Some((ticks.get(3)? + ticks.get(4)? + ticks.get(7)?, cpus as f64))
}

#[test]
fn waiting_and_stolen_time_count_as_idle() {
    assert_eq!(idle_ticks("cpu  1 2 4 800 16 32 64 128 0 0\ncpu0 1\ncpu1 1\nintr 5\n"), Some((944.0, 2.0)));
}
