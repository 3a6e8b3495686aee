//! Building the contestants, and running them in turn.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;

use anyhow::{Context, Result, ensure};

use crate::harness::plot::Plot;
use crate::harness::{Options, Process, cpu, figure, stats};

const BENCH: &str = env!("CARGO_MANIFEST_DIR");

pub struct Arena {
    /// How long one run is measured.
    pub time: Duration,
    /// The contestant's CPU, and that of its load or its pool.
    pub cpus: [usize; 2],
    pub options: Options,
}

/// One side's figures, for each round.
pub struct Series(Vec<Vec<f64>>);

impl Series {
    /// The first figure of each round.
    pub fn values(&self) -> impl Iterator<Item = f64> {
        self.0.iter().map(|figures| figures[0])
    }

    /// The median of the figure at `index`.
    pub fn median(&self, index: usize) -> f64 {
        stats::median(self.0.iter().filter_map(|figures| figures.get(index).copied())).unwrap_or(f64::NAN)
    }

    pub fn cell(&self, index: usize) -> String {
        figure(self.median(index))
    }

    /// Its first figure over `other`'s, round by round.
    pub fn over(&self, other: &Self) -> Vec<f64> {
        self.values().zip(other.values()).map(|(own, other)| own / other).collect()
    }
}

/// A path in the contestants' package.
pub fn package(path: &str) -> PathBuf {
    Path::new(BENCH).join("contestants").join(path)
}

pub fn save(plot: Plot, name: &str) -> Result<()> {
    plot.save(&Path::new(BENCH).join(format!("../target/plots/{name}.svg")))
}

impl Arena {
    pub fn build(options: &Options) -> Result<Self> {
        let mut cargo = Command::new(std::env::var_os("CARGO").unwrap_or("cargo".into()));
        cargo.args(["build", "--release", "--target-dir", "target"]).current_dir(package(""));
        ensure!(cargo.status()?.success(), "cannot build the contestants");
        Ok(Self { time: options.time, cpus: cpu::pair()?, options: options.clone() })
    }

    pub fn command(work: &str, who: &str, time: Duration, numbers: &[usize]) -> Command {
        let mut command = Command::new(package("target/release/contestant"));
        command.args([work, who, &time.as_secs_f64().to_string()]).args(numbers.iter().map(usize::to_string));
        command.env_remove("TOLLFREE_BACKEND");
        command
    }

    /// Runs one measurement on `cpu`, and returns its figures.
    pub fn measure(cpu: usize, work: &str, who: &str, time: Duration, numbers: &[usize]) -> Result<Vec<f64>> {
        Self::measure_on(&[cpu], work, who, time, numbers)
    }

    pub fn measure_on(cpus: &[usize], work: &str, who: &str, time: Duration, numbers: &[usize]) -> Result<Vec<f64>> {
        let output = Process::start(&mut Self::command(work, who, time, numbers), cpus)?.finish(time)?;
        output
            .split(' ')
            .map(str::parse)
            .collect::<Result<_, _>>()
            .with_context(|| format!("unexpected output: {output}"))
    }

    /// Runs each side once a round, in an order that reverses every round, so that drift favours none.
    pub fn alternate<const N: usize>(
        &self,
        sides: [&str; N],
        run: impl Fn(&str) -> Result<Vec<f64>>,
    ) -> Result<[Series; N]> {
        let (mut series, mut order) = (sides.map(|_| Series(Vec::new())), Vec::from_iter(0..N));
        for _ in 0..self.options.rounds {
            for &index in &order {
                series[index].0.push(run(sides[index]).with_context(|| format!("{} failed", sides[index]))?);
            }
            order.reverse();
        }
        Ok(series)
    }
}
