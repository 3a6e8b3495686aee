//! Whether other programs took the CPUs that the demo needs.

use std::fs;
use std::time::Instant;

use rustix::thread::sched_getaffinity;

use crate::inspect::processes;

/// The client and the server each want a CPU. The figures suffer once they have less than this between them.
const NEEDED: f64 = 1.75;

/// The CPU time so far, in ticks.
pub(super) struct Reading {
    at: Instant,
    cpus: usize,
    /// Of everything on the CPUs that this process may use.
    all: u64,
    /// Of this process and the children that it has waited for.
    own: u64,
}

impl Reading {
    pub(super) fn take() -> Option<Self> {
        let (allowed, table) = (sched_getaffinity(None).ok()?, fs::read_to_string("/proc/stat").ok()?);
        let busy = |line: &str| {
            let (cpu, times) = line.strip_prefix("cpu")?.split_once(' ')?;
            cpu.parse().ok().filter(|&cpu| cpu < rustix::thread::CpuSet::MAX_CPU && allowed.is_set(cpu))?;
            let times: Vec<u64> = times.split(' ').filter_map(|time| time.parse().ok()).collect();
            let [user, nice, system, _idle, _waiting, irq, softirq, steal] = *times.first_chunk()?;
            Some(user + nice + system + irq + softirq + steal)
        };
        let (busy, own) = (Vec::from_iter(table.lines().filter_map(busy)), processes::stat(std::process::id())?);
        let own = own.utime + own.stime + (own.cutime + own.cstime) as u64;
        Some(Self { at: Instant::now(), cpus: busy.len(), all: busy.iter().sum(), own })
    }

    /// A remark, if the machine has been crowded since this reading.
    pub(super) fn remark(&self) -> Option<String> {
        let now = Self::take()?;
        let others = now.all.saturating_sub(self.all).saturating_sub(now.own - self.own);
        remark(now.cpus, others as f64 / procfs::ticks_per_second() as f64 / (now.at - self.at).as_secs_f64())
    }
}

fn remark(cpus: usize, others: f64) -> Option<String> {
    match cpus {
        1 => {
            Some("The client and the server had to share one CPU, so the gains are smaller than with one each.".into())
        }
        2.. if cpus as f64 - others < NEEDED => Some(format!(
            "The machine was crowded: other programs used {others:.1} of its {cpus} CPUs, which spoils these figures. Try again \
             when two are free."
        )),
        _ => None,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_is_crowded_when_less_than_two_cpus_are_left() {
        assert_eq!([remark(2, 0.1), remark(16, 12.0)], [None, None]);
        assert!(remark(2, 0.9).unwrap().contains("0.9 of its 2 CPUs") && remark(16, 15.0).is_some());
        assert!(remark(1, 0.0).unwrap().contains("one CPU"));
    }
}
