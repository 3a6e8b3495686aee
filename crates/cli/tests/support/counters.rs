//! Proofs of who carried the bytes, from tollfree's counters and from the kernel's.

use std::fs;
use std::thread;

use tollfree_observe::{Counts, Reason, Snapshot};

use super::process::Process;
use super::watchdog::eventually;

/// The counters of some processes at one moment. They vanish at exit, so take them early and judge them last.
#[derive(Debug)]
pub struct Counters(Vec<Snapshot>);

impl Counters {
    /// The counters of a live process.
    pub fn of(process: &Process) -> Self {
        Self::of_all(&[process.pid()])
    }

    /// The counters of several live processes, taken together.
    pub fn of_all(pids: &[u32]) -> Self {
        Self(pids.iter().filter_map(|&pid| Snapshot::of(pid).unwrap()).collect())
    }

    /// Lets a program run to its successful end, and gives its output and the last counters seen on the way.
    pub fn until_the_end(process: Process) -> (String, Self) {
        let (pid, mut last) = (process.pid(), None);
        let finishing = thread::spawn(move || process.finish());
        eventually("the program ends", || {
            last = Snapshot::of(pid).ok().flatten().or(last.take());
            finishing.is_finished()
        });
        (finishing.join().unwrap(), Self(last.into_iter().collect()))
    }

    /// One counter, summed over open and closed connections.
    pub fn total(&self, counter: impl Fn(&Counts) -> u64) -> u64 {
        self.0.iter().map(|snapshot| counter(&snapshot.totals)).sum()
    }

    /// Bytes that went through rings, either way.
    pub fn by_ring(&self) -> u64 {
        self.total(|counts| counts.ring_in + counts.ring_out)
    }

    /// How many open connections are in the kernel for this reason or, with `None`, promoted.
    pub fn connections(&self, reason: Option<Reason>) -> usize {
        self.0.iter().flat_map(|snapshot| &snapshot.connections).filter(|open| open.reason == reason).count()
    }

    /// Rings carried bytes both ways.
    #[track_caller]
    pub fn assert_promoted(&self) {
        let both_ways = self.total(|counts| counts.ring_in) > 0 && self.total(|counts| counts.ring_out) > 0;
        assert!(both_ways, "not promoted both ways: {self:?}");
    }

    /// An open connection is promoted now, and rings have carried most of its bytes each way.
    #[track_caller]
    pub fn assert_still_promoted(&self) {
        let mostly_by_ring = |counts: &Counts| counts.ring_in > counts.kernel_in && counts.ring_out > counts.kernel_out;
        let mut open = self.0.iter().flat_map(|snapshot| &snapshot.connections);
        let found = open.any(|open| open.reason.is_none() && mostly_by_ring(&open.counts));
        assert!(found, "not promoted to the end: {self:?}");
    }

    /// No ring carried anything, and an open connection gives this reason.
    #[track_caller]
    pub fn assert_in_kernel(&self, reason: Reason) {
        assert!(
            self.by_ring() == 0 && self.connections(Some(reason)) > 0,
            "not left in the kernel as {reason:?}: {self:?}"
        );
    }
}

/// The kernel's count of the bytes that a live process gave to `write`, `writev` and `sendfile`; not to `send`.
pub fn kernel_written(pid: u32) -> u64 {
    let counts = fs::read_to_string(format!("/proc/{pid}/io")).unwrap();
    counts.lines().find_map(|line| line.strip_prefix("wchar: ")).unwrap().parse().unwrap()
}
