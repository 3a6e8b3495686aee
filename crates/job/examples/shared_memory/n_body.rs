//! Moves `SIZE` bodies of equal mass under each other's gravity. In each step, every worker reads all positions and
//! writes its own. The step's length follows the greatest acceleration, which they find under a lock.

use std::array;
use std::io::Result;

use super::workers::{Kernel, Worker, mix_real, reals};

pub const KERNEL: Kernel = Kernel { name: "n-body", parts, prepare, run, is_right };

type Vector = [f64; 3];

const VELOCITIES: usize = 0;
const POSITIONS: usize = 1;
/// One for each step.
const PEAKS: usize = 2;
const STEPS: usize = 4;
/// Keeps close encounters finite.
const SOFTENING: f64 = 1e-3;

fn parts(size: usize, _: usize) -> Result<Vec<usize>> {
    Ok(vec![size * size_of::<Vector>(), size * size_of::<Vector>(), STEPS * size_of::<f64>()])
}

fn prepare(worker: &Worker<'_>) {
    let share = worker.share(worker.size);
    // SAFETY: it is this worker's share.
    let positions = unsafe { worker.write::<Vector>(POSITIONS, share.clone()) };
    positions
        .iter_mut()
        .zip(share)
        .for_each(|(position, body)| *position = array::from_fn(|axis| mix_real(3 * body + axis)));
}

fn square(vector: Vector) -> f64 {
    vector.iter().map(|part| part * part).sum()
}

fn acceleration(own: Vector, all: &[Vector]) -> Vector {
    let pull = all.iter().fold([0.0; 3], |sum: Vector, other| {
        let way: Vector = array::from_fn(|axis| other[axis] - own[axis]);
        let distance = (square(way) + SOFTENING).sqrt();
        let weight = 1.0 / (distance * distance * distance);
        array::from_fn(|axis| sum[axis] + way[axis] * weight)
    });
    pull.map(|part| part / all.len() as f64)
}

fn run(worker: &Worker<'_>) -> Result<()> {
    let share = worker.share(worker.size);
    for step in 0..STEPS {
        // SAFETY: nobody moves a body before the barrier.
        let all = unsafe { worker.read::<Vector>(POSITIONS, 0..worker.size) };
        let accelerations: Vec<_> = all[share.clone()].iter().map(|&own| acceleration(own, all)).collect();
        let own_peak = accelerations.iter().copied().map(square).fold(0.0, f64::max);
        worker.locked(|| {
            // SAFETY: this worker has the lock.
            let peak = unsafe { &mut worker.write::<f64>(PEAKS, step..step + 1)[0] };
            *peak = peak.max(own_peak);
        })?;
        worker.barrier()?;

        // SAFETY: this step's peak is final, and until the barrier each worker uses only its own bodies.
        let (peak, velocities, positions) = unsafe {
            let peak = worker.read::<f64>(PEAKS, step..step + 1)[0];
            (peak, worker.write::<Vector>(VELOCITIES, share.clone()), worker.write::<Vector>(POSITIONS, share.clone()))
        };
        let time = 0.01 / (1.0 + peak).sqrt();
        for ((velocity, position), acceleration) in velocities.iter_mut().zip(positions).zip(accelerations) {
            *velocity = array::from_fn(|axis| velocity[axis] + acceleration[axis] * time);
            *position = array::from_fn(|axis| position[axis] + velocity[axis] * time);
        }
        worker.barrier()?;
    }
    Ok(())
}

/// The bodies began at rest, so they must move, and their momentum must still be zero.
fn is_right(answer: &[u8], size: usize) -> bool {
    let velocities = reals(answer);
    let momentum = array::from_fn(|axis| velocities.iter().skip(axis).step_by(3).sum());
    square(momentum) < 1e-18 && (size < 2 || velocities.iter().any(|part| part.abs() > 1e-6))
}
