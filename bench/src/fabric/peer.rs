//! One of tollfree's two processes in the `fabric` suite: `fabric-peer near|far WORK SIZE SECONDS OTHER`.
//!
//! It is a program of its own so that the other suites need no libfabric, and measure the default build.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use tollfree::mem::{Access, Import, Region};
use tollfree::rpc::{Client, Server};

/// How many transfers a stream of them keeps under way.
const DEPTH: usize = 4;

fn main() -> Result<()> {
    let words: Vec<_> = std::env::args().skip(1).collect();
    let [side, work, size, seconds, other] = &words[..] else { bail!("run `cargo xtask bench fabric` instead") };
    let (size, time) = (size.parse()?, Duration::from_secs_f64(seconds.parse()?));
    let (region, other) = (Region::new(size, Access::ReadWrite)?, format!("{other}/bench"));
    region.write(0, &vec![0; size])?;
    region.export(&format!("bench-{side}"))?;
    if side == "far" {
        far(work, &region, &format!("{other}-near"))
    } else {
        near(work, &region, &format!("{other}-far"), time)
    }
}

/// It never ends by itself.
fn far(work: &str, region: &Region, near: &str) -> Result<()> {
    let server = Server::bind("bench-far")?;
    println!("serving");
    ensure!(region.wait()?.sender().is_remote(), "the peer came through shared memory");
    match work {
        "ping-pong" => {
            let import = Import::open(near)?;
            for round in 1_u64.. {
                while region.load(0)? != round {}
                import.send(0, &round.to_le_bytes())?;
            }
        }
        "call" => loop {
            let request = server.receive()?;
            let bytes = request.bytes().to_vec();
            request.reply(&bytes)?;
        },
        _ => loop {
            std::thread::park();
        },
    }
    Ok(())
}

/// Prints the nanoseconds for one transfer, and how many there were.
fn near(work: &str, region: &Region, far: &str, time: Duration) -> Result<()> {
    let (import, mut bytes) = (Import::open(far)?, vec![1; region.len()]);
    let client = (work == "call").then(|| Client::connect(far)).transpose()?;
    import.notify(0, &[], 0)?;
    let (mut round, mut under_way) = (0_u64, VecDeque::new());
    // Like the peers' programs, it sends one buffer over and over.
    let shared: &'static [u8] = bytes.clone().leak();
    let mut step = || {
        match work {
            "ping-pong" => {
                round += 1;
                import.send(0, &round.to_le_bytes())?;
                while region.load(0)? != round {}
            }
            "send" => import.send(0, shared)?,
            "fetch" => import.fetch(0, &mut bytes)?,
            "call" => ensure!(client.as_ref().context("no client")?.call(shared)? == shared, "the echo is wrong"),
            "stream" => {
                under_way.push_back(import.start_send(0, shared));
                if under_way.len() == DEPTH {
                    under_way.pop_front().map(|mut send| send.wait()).transpose()?;
                }
            }
            _ => bail!("there is no work called {work}"),
        }
        Ok(())
    };
    let mut repeat = |time| -> Result<(f64, f64)> {
        let (start, mut count) = (Instant::now(), 0.0);
        while start.elapsed() < time {
            (0..16).try_for_each(|_| step())?;
            count += if work == "ping-pong" { 32.0 } else { 16.0 };
        }
        Ok((start.elapsed().as_nanos() as f64 / count, count))
    };
    let (nanos, count) = repeat(time / 10).and_then(|_| repeat(time))?;
    println!("{nanos} {count}");
    Ok(())
}
