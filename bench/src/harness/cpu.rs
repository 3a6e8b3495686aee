//! Which CPUs a program may use.

use std::{fs, io};

use anyhow::{Context, Result};
use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};

/// Two CPUs that this process may use, on separate cores: sibling threads share a cache and would flatter a ring.
pub fn pair() -> Result<[usize; 2]> {
    let allowed = sched_getaffinity(None)?;
    let core = |cpu| fs::read_to_string(format!("/sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list")).ok();
    let cpus: Vec<_> = (0..CpuSet::MAX_CPU).filter(|&cpu| allowed.is_set(cpu)).collect();
    let (&first, others) = cpus.split_first().context("no CPU is allowed")?;
    let second = others.iter().find(|&&cpu| core(cpu) != core(first)).or(others.first());
    Ok([first, *second.context("the benchmarks need two CPUs")?])
}

/// Confines the calling thread to `cpus`; an empty list changes nothing. Safe to call between `fork` and `exec`.
pub fn confine(cpus: &[usize]) -> io::Result<()> {
    if !cpus.is_empty() {
        let mut set = CpuSet::new();
        cpus.iter().for_each(|&cpu| set.set(cpu));
        sched_setaffinity(None, &set)?;
    }
    Ok(())
}

/// The processor, the number of CPUs and the kernel, for the head of a report.
pub fn describe() -> Result<String> {
    let info = fs::read_to_string("/proc/cpuinfo")?;
    let model = info.lines().find_map(|line| line.strip_prefix("model name")?.split_once(": "));
    Ok(format!(
        "{}, {} CPUs, Linux {}",
        model.map_or("unknown processor", |(_, model)| model),
        sched_getaffinity(None)?.count(),
        rustix::system::uname().release().to_string_lossy()
    ))
}
