//! Runs a kernel on threads, or on nodes.

use std::io::Result;
use std::ops::Range;
use std::sync::{Barrier, Mutex};
use std::time::{Duration, Instant};
use std::{ptr, slice, thread};

use tollfree::job::{Paging, Reduction, Space, Team};

/// A parallel program. It leaves its answer in its first part.
pub struct Kernel {
    pub name: &'static str,
    /// The bytes of each part of its memory, given its size and the number of workers.
    pub parts: fn(usize, usize) -> Result<Vec<usize>>,
    /// Writes this worker's share of the input.
    pub prepare: fn(&Worker<'_>),
    pub run: fn(&Worker<'_>) -> Result<()>,
    /// Checks an answer by other means, given the size.
    pub is_right: fn(&[u8], usize) -> bool,
}

enum Peers<'a> {
    Threads(&'a Barrier, &'a Mutex<()>),
    Nodes(&'a Space),
}

/// A thread or a node.
pub struct Worker<'a> {
    pub id: usize,
    pub count: usize,
    pub size: usize,
    /// Their addresses and lengths.
    parts: &'a [Range<usize>],
    peers: Peers<'a>,
}

impl Worker<'_> {
    /// This worker's share of so many items.
    pub fn share(&self, items: usize) -> Range<usize> {
        items * self.id / self.count..items * (self.id + 1) / self.count
    }

    pub fn barrier(&self) -> Result<()> {
        match self.peers {
            Peers::Threads(barrier, _) => drop(barrier.wait()),
            Peers::Nodes(space) => space.barrier()?,
        }
        Ok(())
    }

    pub fn locked(&self, work: impl FnOnce()) -> Result<()> {
        let _guard = match self.peers {
            Peers::Threads(_, mutex) => (Some(mutex.lock()), None),
            Peers::Nodes(space) => (None, Some(space.lock(0)?)),
        };
        work();
        Ok(())
    }

    fn items<T>(&self, part: usize, range: Range<usize>) -> *mut [T] {
        assert!(range.end * size_of::<T>() <= self.parts[part].len());
        let start = ptr::with_exposed_provenance_mut::<T>(self.parts[part].start);
        ptr::slice_from_raw_parts_mut(start.wrapping_add(range.start), range.len())
    }

    /// # Safety
    ///
    /// Any bits must be a `T`, and no worker may write these items while the result lasts.
    pub unsafe fn read<T>(&self, part: usize, range: Range<usize>) -> &[T] {
        // SAFETY: the caller answers for it.
        unsafe { &*self.items(part, range) }
    }

    /// # Safety
    ///
    /// Any bits must be a `T`, and nothing else may use these items while the result lasts.
    #[allow(clippy::mut_from_ref)] // The memory is not the worker's.
    pub unsafe fn write<T>(&self, part: usize, range: Range<usize>) -> &mut [T] {
        // SAFETY: the caller answers for it.
        unsafe { &mut *self.items(part, range) }
    }
}

/// A number that looks random, and depends only on `seed`.
pub fn mix(seed: u64) -> u64 {
    let step = |bits: u64, factor: u64| (bits ^ bits >> 31).wrapping_mul(factor);
    step(step(seed.wrapping_add(1).wrapping_mul(0x9e37_79b9_7f4a_7c15), 0xbf58_476d_1ce4_e5b9), 0x94d0_49bb_1331_11eb)
        >> 11
}

/// As `mix`, from -1 to 1.
pub fn mix_real(seed: usize) -> f64 {
    mix(seed as u64) as f64 / (1_u64 << 52) as f64 - 1.0
}

pub fn reals(bytes: &[u8]) -> Vec<f64> {
    bytes.as_chunks().0.iter().map(|&bytes| f64::from_ne_bytes(bytes)).collect()
}

pub fn on_threads(kernel: &Kernel, size: usize, count: usize) -> Result<Vec<u8>> {
    let lens = (kernel.parts)(size, count)?;
    let mut memory: Vec<_> = lens.iter().map(|len| vec![0_u64; len.div_ceil(8)]).collect();
    let starts = memory.iter_mut().map(|words| words.as_mut_ptr().expose_provenance());
    let parts: Vec<_> = starts.zip(&lens).map(|(start, len)| start..start + len).collect();
    let (barrier, mutex) = (Barrier::new(count), Mutex::new(()));
    let work = |id| {
        let worker = Worker { id, count, size, parts: &parts, peers: Peers::Threads(&barrier, &mutex) };
        (kernel.prepare)(&worker);
        worker.barrier().and_then(|()| (kernel.run)(&worker))
    };
    thread::scope(|scope| {
        let threads: Vec<_> = (0..count).map(|id| scope.spawn(move || work(id))).collect();
        threads.into_iter().try_for_each(|thread| thread.join().expect("no kernel panics"))
    })?;
    // SAFETY: the words have that many bytes, and the threads have ended.
    Ok(unsafe { slice::from_raw_parts(memory[0].as_ptr().cast(), lens[0]) }.to_vec())
}

/// What a kernel's `run` took, on all nodes together.
pub struct Run {
    pub answer: Vec<u8>,
    pub time: Duration,
    pub faults: u64,
    /// Of pages and diffs.
    pub bytes: u64,
}

/// Only the team's first node gets a result.
pub fn on_nodes(kernel: &Kernel, size: usize, team: &Team) -> Result<Option<Run>> {
    let (id, count) = (team.place(), team.nodes().len());
    let lens = (kernel.parts)(size, count)?;
    let space = Space::new(team, &lens)?;
    let starts = (0..lens.len()).map(|part| space.part(part).expose_provenance());
    let parts: Vec<_> = starts.zip(&lens).map(|(start, len)| start..start + len).collect();
    let worker = Worker { id, count, size, parts: &parts, peers: Peers::Nodes(&space) };
    let costs = |paging: Paging| [paging.read_faults + paging.write_faults, paging.fetched_bytes + paging.diff_bytes];

    (kernel.prepare)(&worker);
    space.barrier()?;
    let (before, start) = (costs(space.paging()), Instant::now());
    (kernel.run)(&worker)?;
    space.barrier()?;
    let (time, after) = (start.elapsed(), costs(space.paging()));

    let mut costs = [after[0] - before[0], after[1] - before[1]];
    team.all_reduce(&mut costs, Reduction::Sum)?;
    // SAFETY: no worker writes any more.
    let answer = (id == 0).then(|| unsafe { worker.read(0, 0..lens[0]) }.to_vec());
    space.close()?;
    Ok(answer.map(|answer| Run { answer, time, faults: costs[0], bytes: costs[1] }))
}
