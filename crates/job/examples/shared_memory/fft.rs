//! Transforms `SIZE` complex numbers, a power of four, by the six-step method. They form a square, whose rows the
//! workers share out. Only the three transpositions read other workers' rows.

use std::f64::consts::TAU;
use std::io::{Error, Result};

use super::workers::{Kernel, Worker, mix_real, reals};

pub const KERNEL: Kernel = Kernel { name: "fft", parts, prepare, run, is_right };

type Complex = [f64; 2];

const OUTPUT: usize = 0;
const INPUT: usize = 1;
/// A transposition goes by bands of this many columns, which keeps it within the cache.
const BAND: usize = 16;

fn parts(size: usize, _: usize) -> Result<Vec<usize>> {
    if !size.is_power_of_two() || size.ilog2() % 2 == 1 || size < 4 {
        return Err(Error::other(format!("{size} is no power of four")));
    }
    Ok(vec![size * size_of::<Complex>(); 2])
}

fn sample(index: usize) -> Complex {
    [mix_real(2 * index), mix_real(2 * index + 1)]
}

fn times([a, b]: Complex, [c, d]: Complex) -> Complex {
    [a * c - b * d, a * d + b * c]
}

/// The `power`th power of the `order`th root of unity.
fn root(power: usize, order: usize) -> Complex {
    let (sine, cosine) = (-TAU * (power % order) as f64 / order as f64).sin_cos();
    [cosine, sine]
}

fn prepare(worker: &Worker<'_>) {
    let share = worker.share(worker.size);
    // SAFETY: it is this worker's share.
    let input = unsafe { worker.write(INPUT, share.clone()) };
    input.iter_mut().zip(share).for_each(|(value, index)| *value = sample(index));
}

fn transform(row: &mut [Complex], roots: &[Complex]) {
    let len = row.len();
    for index in 0..len {
        row.swap(index, index.max(index.reverse_bits() >> (usize::BITS - len.ilog2())));
    }
    for half in (0..len.ilog2()).map(|step| 1 << step) {
        for (low, high) in row.chunks_exact_mut(2 * half).map(|pair| pair.split_at_mut(half)) {
            for ((low, high), &root) in low.iter_mut().zip(high).zip(roots.iter().step_by(len / 2 / half)) {
                let ([a, b], [c, d]) = (*low, times(*high, root));
                (*low, *high) = ([a + c, b + d], [a - c, b - d]);
            }
        }
    }
}

fn run(worker: &Worker<'_>) -> Result<()> {
    let (size, side) = (worker.size, worker.size.isqrt());
    let (rows, roots) = (worker.share(side), (0..side / 2).map(|power| root(power, side)).collect::<Vec<_>>());
    for (step, (from, to)) in [(INPUT, OUTPUT), (OUTPUT, INPUT), (INPUT, OUTPUT)].into_iter().enumerate() {
        // SAFETY: until the barrier, all only read the one part, and each writes its own rows of the other.
        let (source, own) = unsafe {
            (worker.read::<Complex>(from, 0..size), worker.write::<Complex>(to, rows.start * side..rows.end * side))
        };
        for band in (0..side).step_by(BAND) {
            for (row, values) in rows.clone().zip(own.chunks_exact_mut(side)) {
                (band..side.min(band + BAND)).for_each(|column| values[column] = source[column * side + row]);
            }
        }
        for (row, values) in rows.clone().zip(own.chunks_exact_mut(side)).filter(|_| step < 2) {
            transform(values, &roots);
            if step == 0 {
                values
                    .iter_mut()
                    .enumerate()
                    .for_each(|(column, value)| *value = times(*value, root(row * column, size)));
            }
        }
        worker.barrier()?;
    }
    Ok(())
}

/// Compares a few frequencies with the sums that define them.
fn is_right(answer: &[u8], size: usize) -> bool {
    let answer = reals(answer);
    [0, 1, size / 3, size - 1].into_iter().all(|frequency| {
        let terms = (0..size).map(|index| times(sample(index), root(index * frequency, size)));
        let [real, imaginary] = terms.fold([0.0; 2], |[a, b], [c, d]| [a + c, b + d]);
        (real - answer[2 * frequency]).hypot(imaginary - answer[2 * frequency + 1]) < 1e-6
    })
}
