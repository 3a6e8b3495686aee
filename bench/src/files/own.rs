//! The sides that run in this process: the streams, and a loop of plain calls.
#![expect(unsafe_code, reason = "`Group::run`")]

use std::fs::File;
use std::io::{self, BufRead, Read, Write};
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use rustix::time::{ClockId, clock_gettime};
use tollfree::Group;
use tollfree::fs::{Reader, Writer};

use super::{Bench, Sample};

const PART: usize = 64 << 10;

#[derive(Clone, Copy, PartialEq)]
pub enum Manner {
    Loop,
    Fiber,
    Thread,
    /// Through `Read` or `Write`, with the loop's buffer. The others use `BufRead`, or write a megabyte at a time.
    Parts,
}

impl Manner {
    pub const ALL: [Self; 4] = [Self::Loop, Self::Fiber, Self::Thread, Self::Parts];

    pub fn describe(self) -> &'static str {
        match self {
            Self::Loop => "a loop of 64 KiB calls",
            Self::Fiber => "stream on a fiber",
            Self::Thread => "stream on a thread",
            Self::Parts => "stream on a fiber, copying 64 KiB at a time",
        }
    }
}

pub fn read(bench: &Bench, manner: Manner) -> Result<Sample> {
    let in_parts = |source: &mut dyn Read| {
        let mut room = vec![0; 2 * PART];
        let start = room.as_ptr().align_offset(rustix::param::page_size());
        count(|| source.read(&mut room[start..][..PART]))
    };
    let work = || match manner {
        Manner::Loop => in_parts(&mut File::open(&bench.path)?),
        Manner::Parts => in_parts(&mut Reader::open(&bench.path)?),
        Manner::Fiber | Manner::Thread => {
            let mut reader = Reader::open(&bench.path)?;
            count(|| reader.fill_buf().map(<[u8]>::len).inspect(|&length| reader.consume(length)))
        }
    };
    // SAFETY: the work uses no thread-local and no lock.
    unsafe { timed(bench, manner, work) }
}

fn count(mut next: impl FnMut() -> io::Result<usize>) -> io::Result<usize> {
    std::iter::from_fn(|| Some(next()).filter(|outcome| !matches!(outcome, Ok(0)))).sum()
}

pub fn write(bench: &Bench, manner: Manner) -> Result<Sample> {
    let size = if matches!(manner, Manner::Loop | Manner::Parts) { PART } else { 1 << 20 };
    // Like fio's, these bytes do not compress.
    let mut part = vec![0; size];
    File::open("/dev/urandom")?.read_exact(&mut part)?;
    let fill = |sink: &mut dyn Write| (0..bench.length / size).try_for_each(|_| sink.write_all(&part));
    let work = || {
        if manner == Manner::Loop {
            let mut file = File::create(&bench.path)?;
            fill(&mut file).and_then(|()| file.sync_data())?;
        } else {
            let mut writer = Writer::create(&bench.path)?;
            fill(&mut writer).and_then(|()| writer.finish())?;
        }
        Ok(bench.path.metadata()?.len() as usize)
    };
    // SAFETY: the work uses no thread-local and no lock.
    unsafe { timed(bench, manner, work) }
}

/// Times `work`, which returns how many bytes it moved. The CPU time is that of all threads, io_uring's included.
///
/// # Safety
///
/// `work` must keep the rules of [`Group::run`].
unsafe fn timed(bench: &Bench, manner: Manner, work: impl Fn() -> io::Result<usize> + Sync) -> Result<Sample> {
    let cpu = || Duration::try_from(clock_gettime(ClockId::ProcessCPUTime)).unwrap_or_default();
    let measure = || {
        let (start, cpu_before) = (Instant::now(), cpu());
        work().map(|moved| (moved, start.elapsed(), cpu() - cpu_before))
    };
    let (moved, time, cpu) = match manner {
        Manner::Loop | Manner::Thread => measure(),
        // SAFETY: the caller answers for `work`, and the rest only reads clocks.
        Manner::Fiber | Manner::Parts => unsafe { Group::new().run(|_| measure()) }?.remove(0),
    }?;
    ensure!(moved == bench.length, "{moved} bytes moved, of {}", bench.length);
    Ok(Sample::new(moved, time.as_secs_f64(), cpu.as_secs_f64()))
}
