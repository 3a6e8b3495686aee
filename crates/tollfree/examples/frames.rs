//! A producer sends video frames straight into a consumer's memory.
//!
//! The consumer exports room for a few frames. The producer exports a small region, on which it hears that a slot is
//! free again. `cargo run --example frames` starts both processes.

use std::env;
use std::io::{Error, Result};
use std::process::{self, Command};
use std::time::{Duration, Instant};

use tollfree::mem::{Access, Import, Region};

const FRAME: usize = 640 * 360 * 4;
const SLOTS: u64 = 3;
const FRAMES: u64 = 120;
/// Tells this program to be the producer, and for whom.
const CONSUMER: &str = "FRAMES_CONSUMER";

/// A white bar that moves down a grey screen.
fn draw(number: u64, frame: &mut [u8]) {
    frame.fill(number as u8);
    frame[number as usize % 360 * 640 * 4..][..640 * 4].fill(255);
}

fn produce(consumer: &str) -> Result<()> {
    let freed = Region::new(1, Access::ReadWrite)?;
    freed.export(&format!("{consumer}-freed"))?;
    let screen = Import::open(consumer)?;
    let mut frame = vec![0; FRAME];
    for number in 0..FRAMES {
        draw(number, &mut frame);
        if number >= SLOTS {
            freed.wait()?;
        }
        screen.notify((number % SLOTS) as usize * FRAME, &frame, number)?;
    }
    // Stay until the last frames were shown.
    (0..SLOTS).try_for_each(|_| freed.wait().map(drop))
}

fn consume(screen: &Region, name: &str) -> Result<()> {
    // A frame has come, so the producer has exported its own region by now.
    let mut first = Some(screen.wait()?);
    let freed = Import::open(&format!("{name}-freed"))?;
    let (mut frame, mut expected) = (vec![0; FRAME], vec![0; FRAME]);
    for number in 0..FRAMES {
        let arrival = first.take().map_or_else(|| screen.wait(), Ok)?;
        screen.read(arrival.range().start, &mut frame)?;
        freed.notify(0, &[], number)?;
        draw(number, &mut expected);
        if arrival.word() != number || frame != expected {
            return Err(Error::other(format!("frame {number} is wrong")));
        }
    }
    Ok(())
}

fn main() -> Result<()> {
    if let Ok(consumer) = env::var(CONSUMER) {
        return produce(&consumer);
    }
    let (screen, name) = (Region::new(SLOTS as usize * FRAME, Access::ReadWrite)?, format!("frames-{}", process::id()));
    screen.export(&name)?;
    let mut producer = Command::new(env::current_exe()?).env(CONSUMER, &name).spawn()?;
    tollfree::with_deadline(Instant::now() + Duration::from_secs(60), || consume(&screen, &name))?;
    if !producer.wait()?.success() {
        return Err(Error::other("the producer failed"));
    }
    println!("{FRAMES} frames of {FRAME} bytes arrived intact");
    Ok(())
}
