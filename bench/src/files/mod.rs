//! The `files` suite: sequential file streams, against fio at its best setting and a loop of plain calls.
//!
//! The file is in `target`, and has 1 GiB for each of `--seconds`. fio first runs once at each request size and depth, and
//! its fastest settings go on to the rounds. A write is timed until the file is on the disk. fio's time leaves out its
//! set-up, while a stream's includes making its buffers.

mod fio;
mod own;
mod serve;

use std::fs::{self, File};
use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use rustix::fs::{Advice, fadvise};

use crate::harness::plot::{Axis, Plot};
use crate::harness::stats::median;
use crate::harness::verdict::{self, Bound, Verdict};
use crate::harness::{self, Options, cpu, figure, notes};
use fio::Setting;
use own::Manner;

const TARGET: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../target");
const SIZES: [usize; 5] = [16 << 10, 64 << 10, 256 << 10, 1 << 20, 4 << 20];
const DEPTHS: [usize; 4] = [1, 4, 16, 64];
/// One pass picks its winner partly by luck, so this many of fio's settings go on to the rounds.
const FINALISTS: usize = 3;

#[derive(Clone, Copy, PartialEq)]
enum Work {
    Cold,
    Cached,
    Write,
    Serve,
}

const ROWS: [(&str, &str, Work); 4] = [
    ("cold", "reading a file that is not cached", Work::Cold),
    ("cached", "reading a file that is cached", Work::Cached),
    ("write", "writing a new file, until it is on the disk", Work::Write),
    ("serve", "a download from `tollfree serve` of a file that is not cached", Work::Serve),
];

struct Bench {
    path: PathBuf,
    length: usize,
    work: Work,
}

#[derive(Clone, Copy)]
struct Sample {
    mb_per_second: f64,
    cpu_ms_per_gb: f64,
}

impl Sample {
    fn new(bytes: usize, seconds: f64, cpu_seconds: f64) -> Self {
        Self { mb_per_second: bytes as f64 / 1e6 / seconds, cpu_ms_per_gb: cpu_seconds * 1e12 / bytes as f64 }
    }
}

#[derive(Clone, Copy, PartialEq)]
enum Side {
    Fio(Setting),
    Own(Manner),
}

/// Prints the report on standard output. Plots go to `target/plots`.
pub fn run(options: &Options) -> Result<()> {
    let rows = options.choose(ROWS, |(name, work, _)| (name, work))?;
    if options.list {
        return Ok(());
    }
    harness::catch_interrupts();
    fs::create_dir_all(TARGET)?;
    let folder = tempfile::tempdir_in(TARGET)?;
    let length = ((options.time.as_secs_f64() * 256.0) as usize) << 22;
    println!("{}. Rounds: {}, of {} MiB.", cpu::describe()?, options.rounds, length >> 20);
    let mut verdicts = Vec::new();
    for (name, about, work) in rows {
        println!("\n## {name}: {about}\n");
        let bench = Bench { path: folder.path().join("file"), length, work };
        own::write(&bench, Manner::Loop)?;
        if work == Work::Serve {
            serve::compare(&bench, options)?;
            continue;
        }
        let finalists = bench.sweep(name, about)?;
        verdicts.extend(bench.compare(name, &finalists, options.rounds)?);
    }
    if !verdicts.is_empty() {
        println!("\n## Targets\n\n{}", verdict::table(&verdicts));
    }
    ensure!(!options.check || verdicts.iter().all(Verdict::is_met), "the check failed");
    Ok(())
}

impl Bench {
    fn prepare(&self) -> Result<()> {
        match self.work {
            Work::Cold | Work::Serve => fadvise(File::open(&self.path)?, 0, None, Advice::DontNeed)?,
            Work::Cached => _ = own::read(self, Manner::Loop)?,
            Work::Write => fs::remove_file(&self.path)?,
        }
        // What the last run left for the disk to do must not slow this one.
        Ok(rustix::fs::syncfs(File::open(TARGET)?)?)
    }

    fn measure(&self, side: Side) -> Result<Sample> {
        self.prepare()?;
        match side {
            Side::Fio(setting) => fio::run(self, setting),
            Side::Own(manner) if self.work == Work::Write => own::write(self, manner),
            Side::Own(manner) => own::read(self, manner),
        }
    }

    /// Runs fio once at each setting, and returns the fastest.
    fn sweep(&self, name: &str, about: &str) -> Result<Vec<Setting>> {
        println!("| fio, MB/s | {} |", SIZES.map(|size| format!("{} KiB", size >> 10)).join(" | "));
        println!("|---|{}", "--:|".repeat(SIZES.len()));
        let mut plot = Plot::new(&format!("fio {about}"), Axis::log("bytes in a request", 2), Axis::linear("MB/s"));
        let is_direct = self.work != Work::Cached;
        let mut all = Vec::new();
        for (is_direct, depth) in is_direct.then_some((false, 1)).into_iter().chain(DEPTHS.map(|it| (is_direct, it))) {
            let settings = SIZES.map(|size| Setting { size, depth, is_direct });
            let rates = settings.iter().map(|&setting| Ok(self.measure(Side::Fio(setting))?.mb_per_second));
            let (rates, line) = (rates.collect::<Result<Vec<_>>>()?, settings[0].manner());
            println!("| {line} | {} |", rates.iter().map(|&rate| figure(rate)).collect::<Vec<_>>().join(" | "));
            plot = plot.series(&line, SIZES.iter().map(|&size| size as f64).zip(rates.iter().copied()));
            all.extend(settings.into_iter().zip(rates));
        }
        plot.save(&Path::new(TARGET).join(format!("plots/files-{name}.svg")))?;
        all.sort_by(|one, other| other.1.total_cmp(&one.1));
        Ok(all[..FINALISTS].iter().map(|&(setting, _)| setting).collect())
    }

    fn compare(&self, name: &str, finalists: &[Setting], rounds: u16) -> Result<Vec<Verdict>> {
        let sides = finalists.iter().copied().map(Side::Fio).chain(Manner::ALL.map(Side::Own));
        let mut results: Vec<_> = sides.map(|side| (side, Vec::new())).collect();
        for round in 0..rounds {
            for turn in 0..results.len() {
                let index = if round % 2 == 0 { turn } else { results.len() - 1 - turn };
                let sample = self.measure(results[index].0)?;
                results[index].1.push(sample);
            }
        }
        let middle =
            |samples: &[Sample], part: fn(&Sample) -> f64| median(samples.iter().map(part)).unwrap_or(f64::NAN);
        let (rate, cpu) = (|it: &Sample| it.mb_per_second, |it: &Sample| it.cpu_ms_per_gb);
        println!("\n| by | MB/s | CPU, ms for a GB |\n|---|--:|--:|");
        for (side, samples) in &results {
            let by = match side {
                Side::Fio(setting) => format!("fio, {} KiB, {}", setting.size >> 10, setting.manner()),
                Side::Own(manner) => manner.describe().into(),
            };
            println!("| {by} | {} | {} |", figure(middle(samples, rate)), figure(middle(samples, cpu)));
        }
        let (fio, own) = results.split_at(finalists.len());
        let best = fio.iter().map(|(_, samples)| samples).max_by(|a, b| middle(a, rate).total_cmp(&middle(b, rate)));
        let over = |samples: &[Sample], others: &[Sample], part: fn(&Sample) -> f64| -> Vec<f64> {
            samples.iter().zip(others).map(|(sample, other)| part(sample) / part(other)).collect()
        };
        let (mut verdicts, ((_, plain_loop), streams)) = (Vec::new(), own.split_first().expect("the loop is first"));
        // The first stream is the plain one on a fiber.
        notes::gain(&format!("files/{name}"), over(&streams[0].1, best.expect("fio has run"), rate), None);
        for (manner, (_, samples)) in Manner::ALL[1..].iter().zip(streams) {
            let (manner, scores) = (manner.describe(), over(samples, best.expect("fio has run"), rate));
            let what = format!("{name}, {manner}: rate over fio's best");
            verdicts.push(Verdict { what, scores, bound: Bound::AtLeast(0.95) });
            if self.work == Work::Cold {
                let what = format!("{name}, {manner}: CPU over the loop's");
                verdicts.push(Verdict { what, scores: over(samples, plain_loop, cpu), bound: Bound::AtMost(0.5) });
            }
        }
        Ok(verdicts)
    }
}
