//! Sorts `SIZE` keys of 32 bits, a byte at a time. The workers scatter keys all over each other's pages.

use std::io::Result;

use super::workers::{Kernel, Worker, mix};

pub const KERNEL: Kernel = Kernel { name: "sort", parts, prepare, run, is_right };

const DIGITS: usize = 256;
/// The first two parts take turns to hold the keys.
const COUNTS: usize = 2;

fn parts(size: usize, workers: usize) -> Result<Vec<usize>> {
    Ok(vec![4 * size, 4 * size, workers * DIGITS * size_of::<usize>()])
}

fn prepare(worker: &Worker<'_>) {
    let share = worker.share(worker.size);
    // SAFETY: it is this worker's share.
    let keys = unsafe { worker.write::<u32>(0, share.clone()) };
    keys.iter_mut().zip(share).for_each(|(key, index)| *key = mix(index as u64) as u32);
}

fn run(worker: &Worker<'_>) -> Result<()> {
    for pass in 0..4 {
        let digit = |key: u32| usize::from(key.to_le_bytes()[pass]);
        // SAFETY: this pass only reads that part, and each worker has its own counts.
        let (keys, own) = unsafe {
            let own = worker.write::<usize>(COUNTS, worker.share(worker.count * DIGITS));
            (worker.read::<u32>(pass % 2, worker.share(worker.size)), own)
        };
        own.fill(0);
        keys.iter().for_each(|&key| own[digit(key)] += 1);
        worker.barrier()?;

        // SAFETY: nobody counts again before the next barrier.
        let counts = unsafe { worker.read::<[usize; DIGITS]>(COUNTS, 0..worker.count) };
        let (mut next, mut total) = ([0; DIGITS], 0);
        for (digit, next) in next.iter_mut().enumerate() {
            let sum = |workers: &[[usize; DIGITS]]| workers.iter().map(|counts| counts[digit]).sum::<usize>();
            (*next, total) = (total + sum(&counts[..worker.id]), total + sum(counts));
        }
        for &key in keys {
            let place = &mut next[digit(key)];
            // SAFETY: the counts give each place to one key.
            unsafe { worker.write::<u32>(1 - pass % 2, *place..*place + 1)[0] = key };
            *place += 1;
        }
        worker.barrier()?;
    }
    Ok(())
}

fn is_right(answer: &[u8], size: usize) -> bool {
    let mut keys: Vec<_> = (0..size).map(|index| mix(index as u64) as u32).collect();
    keys.sort_unstable();
    keys.iter().flat_map(|key| key.to_ne_bytes()).eq(answer.iter().copied())
}
