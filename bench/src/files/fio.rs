//! fio on io_uring, with its files and buffers registered.

use std::fs::File;
use std::process::Command;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use serde_json::Value;

use super::{Bench, Sample, Work};
use crate::harness::{Process, Program};

const FIO: Program = Program { name: "fio", package: "fio" };

#[derive(Clone, Copy, PartialEq)]
pub struct Setting {
    pub size: usize,
    pub depth: usize,
    pub is_direct: bool,
}

impl Setting {
    pub fn manner(self) -> String {
        format!("{}, depth {}", if self.is_direct { "direct" } else { "buffered" }, self.depth)
    }
}

pub fn run(bench: &Bench, setting: Setting) -> Result<Sample> {
    let way = if bench.work == Work::Write { "write" } else { "read" };
    let mut command = Command::new(FIO.find()?);
    // fio's buffers get huge pages, as the streams' do.
    command.env("GLIBC_TUNABLES", "glibc.malloc.hugetlb=1");
    // fio would split a whole path at its colons.
    command.current_dir(bench.path.parent().context("no folder")?);
    command.arg("--name=bench").arg("--filename").arg(bench.path.file_name().context("no name")?);
    command.args(["--ioengine=io_uring", "--fixedbufs", "--registerfiles", "--gtod_reduce=1", "--scramble_buffers=0"]);
    command.args(["--invalidate=0", "--output-format=json", &format!("--rw={way}")]);
    let Setting { size, depth, is_direct } = setting;
    let numbers = [("size", bench.length), ("bs", size), ("iodepth", depth), ("direct", is_direct.into())];
    command.args(numbers.map(|(name, value)| format!("--{name}={value}")));
    let output = Process::start(&mut command, &[])?.finish(Duration::from_secs(bench.length as u64 >> 24))?;
    // With a deep queue, the time that fio reports often lacks that of its own `end_fsync`.
    let ended = Instant::now();
    if bench.work == Work::Write {
        File::open(&bench.path)?.sync_data()?;
    }
    let syncing = ended.elapsed().as_secs_f64();

    let report: Value = serde_json::from_str(&output).with_context(|| format!("unexpected output: {output}"))?;
    let job = &report["jobs"][0];
    let number = |value: &Value| value.as_f64().with_context(|| format!("unexpected output: {output}"));
    ensure!(number(&job[way]["io_bytes"])? == bench.length as f64, "fio did not move the whole file");
    let seconds = bench.length as f64 / number(&job[way]["bw_bytes"])?;
    let busy = (number(&job["usr_cpu"])? + number(&job["sys_cpu"])?) / 100.0;
    Ok(Sample::new(bench.length, seconds + syncing, seconds * busy))
}
