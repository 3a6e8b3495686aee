//! tollfree's side of the `job` suite: `job-peer SECONDS WORK...`, once for each node.
//!
//! Node 0 prints a line for each work: its name, its nanoseconds, and for shared memory its faults and bytes.

#[path = "../../../crates/job/examples/shared_memory/main.rs"]
#[allow(dead_code)] // It has a `main` of its own.
mod shared_memory;

use std::hint::black_box;
use std::time::{Duration, Instant};
use std::{env, thread};

use anyhow::{Context, Result, ensure};
use rustix::time::{ClockId, clock_gettime};
use tollfree::job::{Job, Publisher, Reduction, SlowReader, Subscriber};

const MIB: usize = 1 << 20;
const WINDOW: usize = 8;
const FRAME: usize = 4_000_000;
const FRAME_INTERVAL: Duration = Duration::from_millis(5);
/// In the order of the kernels: keys, complex numbers and bodies.
const SIZES: [usize; 3] = [1 << 22, 1 << 20, 8192];

/// The nanoseconds of one step. Each run has twice the steps of the last, until one takes half the time.
fn measure(job: &Job, time: f64, mut step: impl FnMut() -> Result<()>) -> Result<f64> {
    let (team, mut count) = (job.all(), 1);
    loop {
        team.barrier()?;
        let start = Instant::now();
        (0..count).try_for_each(|_| step())?;
        let mut took = start.elapsed().as_secs_f64().to_ne_bytes();
        team.broadcast(0, &mut took)?;
        if f64::from_ne_bytes(took) >= time / 2.0 {
            return Ok(1e9 * f64::from_ne_bytes(took) / f64::from(count));
        }
        count *= 2;
    }
}

fn ping_pong(job: &Job, time: f64, size: usize) -> Result<f64> {
    let (own, mut buffer) = (job.node(), vec![1; size]);
    let round_trip = measure(job, time, || {
        if own == 0 {
            job.send(1, 0, &buffer)?;
        }
        job.receive(Some(1 - own), Some(0), &mut buffer)?;
        Ok(if own == 1 { job.send(0, 0, &buffer) } else { Ok(()) }?)
    });
    Ok(round_trip? / 2.0)
}

fn stream(job: &Job, time: f64) -> Result<f64> {
    let (is_sender, mut buffers) = (job.node() == 0, vec![vec![1; MIB]; WINDOW]);
    let window = measure(job, time, || {
        let start =
            |buffer| if is_sender { job.start_send(1, 0, buffer) } else { job.start_receive(Some(0), Some(0), buffer) };
        for mut pending in buffers.drain(..).map(start).collect::<Vec<_>>() {
            pending.wait()?;
            buffers.push(pending.into_buffer());
        }
        Ok(if is_sender { job.receive(Some(1), Some(1), &mut []).map(drop) } else { job.send(0, 1, &[]) }?)
    });
    Ok(window? / WINDOW as f64)
}

fn all_reduce(job: &Job, time: f64, size: usize) -> Result<f64> {
    let (team, mut values) = (job.all(), vec![1.0_f64; size / 8]);
    measure(job, time, || Ok(team.all_reduce(&mut values, Reduction::Sum)?))
}

/// Each node publishes 64 bytes when it has polled the other's. The result is half a round trip.
fn echo_frames(job: &Job, time: f64) -> Result<f64> {
    let mut publisher = Publisher::new(&job.name("echo"), 64, 8, SlowReader::Misses)?;
    let mut subscriber = Subscriber::open_waiting(&job.address(1 - job.node(), "echo")?)?;
    let (is_first, mut message) = (job.node() == 0, [1; 64]);
    let mut publish = |bytes: &[u8]| {
        let mut loan = publisher.loan()?;
        loan.copy_from_slice(bytes);
        loan.publish(64).map(drop)
    };
    let round_trip = measure(job, time, || {
        if is_first {
            publish(&message)?;
        }
        loop {
            let Some(frame) = subscriber.poll()? else { continue };
            if is_first {
                black_box(&mut message).copy_from_slice(&frame)
            } else {
                publish(&frame)?
            }
            return Ok(());
        }
    });
    Ok(round_trip? / 2.0)
}

/// The CPU time of node 0's whole process for each frame, which it fills by a copy. Every other node reads all of it.
fn frames(job: &Job, time: f64) -> Result<f64> {
    let (count, warm_up) = ((time / FRAME_INTERVAL.as_secs_f64()) as u32 + 1, 10);
    if job.node() > 0 {
        let mut subscriber = Subscriber::open_waiting(&job.address(0, "frames")?)?;
        for _ in 0..warm_up + count {
            let frame = subscriber.receive()?;
            ensure!(frame.missed() == 0 && frame.iter().fold(0, |bits, byte| bits | byte) == 1, "a frame is wrong");
        }
        return Ok(0.0);
    }
    let (mut publisher, picture) =
        (Publisher::new(&job.name("frames"), FRAME, 4, SlowReader::HoldsBack)?, vec![1; FRAME]);
    publisher.wait_for_readers(job.count() - 1)?;
    let mut publish = |count| {
        let used = || Duration::try_from(clock_gettime(ClockId::ProcessCPUTime)).unwrap_or_default();
        let start = used();
        for _ in 0..count {
            let mut loan = publisher.loan()?;
            loan.copy_from_slice(&picture);
            loan.publish(FRAME)?;
            thread::sleep(FRAME_INTERVAL);
        }
        Ok((used() - start).as_nanos() as f64 / f64::from(count))
    };
    publish(warm_up).and_then(|_| publish(count))
}

fn figures(job: &Job, time: f64, work: &str) -> Result<Vec<f64>> {
    let team = job.all();
    Ok(vec![match work {
        "latency-8" => ping_pong(job, time, 8),
        "ping-pong-1m" => ping_pong(job, time, MIB),
        "bandwidth-1m" => stream(job, time),
        "barrier" => measure(job, time, || Ok(team.barrier()?)),
        "all-reduce-8" => all_reduce(job, time, 8),
        "all-reduce-1m" => all_reduce(job, time, MIB),
        "fan-out-64" => echo_frames(job, time),
        "fan-out-4m" => frames(job, time),
        _ => {
            let mut kernels = shared_memory::KERNELS.iter().zip(SIZES);
            let (kernel, size) = kernels.find(|(kernel, _)| kernel.name == work).context("there is no such work")?;
            let Some(run) = shared_memory::workers::on_nodes(kernel, size, &team)? else { return Ok(Vec::new()) };
            ensure!((kernel.is_right)(&run.answer, size), "the answer is wrong");
            return Ok(vec![run.time.as_nanos() as f64, run.faults as f64, run.bytes as f64]);
        }
    }?])
}

fn main() -> Result<()> {
    let mut arguments = env::args().skip(1);
    let (time, job) = (arguments.next().context("expected SECONDS WORK...")?.parse()?, Job::join()?);
    for work in arguments {
        let figures: Vec<_> = figures(&job, time, &work).context(work.clone())?.iter().map(f64::to_string).collect();
        if job.node() == 0 {
            println!("{work} {}", figures.join(" "));
        }
    }
    job.all().barrier()?;
    job.leave();
    Ok(())
}
