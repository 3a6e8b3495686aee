//! What all rows of one invocation share.

use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::{ffi::OsStr, fs::Permissions, process::Command, time::Duration};

use anyhow::{Context, Result, ensure};
use tempfile::TempDir;

use super::{Options, cpu};

pub struct Setup {
    pub launcher: PathBuf,
    /// How long one run is measured.
    pub time: Duration,
    /// The two CPUs that pinned rows use.
    pub cpus: [usize; 2],
    /// Removed at the end. Other users can enter it, because some servers drop root.
    pub scratch: TempDir,
}

impl Setup {
    pub fn new(options: &Options) -> Result<Self> {
        let launcher = options.launcher.clone().map_or_else(build_launcher, Ok)?;
        let launcher = launcher.canonicalize().with_context(|| format!("no launcher at {}", launcher.display()))?;
        let scratch = TempDir::with_prefix("tollfree-bench-")?;
        std::fs::set_permissions(&scratch, Permissions::from_mode(0o755))?;
        Ok(Self { launcher, time: options.time, cpus: cpu::pair()?, scratch })
    }

    /// `program` alone, or under `tollfree run` if there are `options` for that.
    pub fn command(&self, options: Option<&[&str]>, program: impl AsRef<OsStr>) -> Command {
        Self::command_with(&self.launcher, options, program)
    }

    /// As `command`, with another copy of the launcher.
    pub fn command_with(launcher: &Path, options: Option<&[&str]>, program: impl AsRef<OsStr>) -> Command {
        let Some(options) = options else { return Command::new(program) };
        let mut command = Command::new(launcher);
        command.arg("run").args(options).arg("--").arg(program);
        command
    }

    /// `factor` times the length of a run, for programs that take only whole seconds.
    pub fn whole_seconds(&self, factor: f64) -> Duration {
        Duration::from_secs((self.time.as_secs_f64() * factor).ceil() as u64)
    }
}

fn build_launcher() -> Result<PathBuf> {
    let root = Path::new(env!("CARGO_MANIFEST_DIR")).parent().context("the benchmarks are not in a checkout")?;
    let mut cargo = Command::new(std::env::var_os("CARGO").unwrap_or("cargo".into()));
    cargo.args(["build", "--release", "--target-dir", "target"]).current_dir(root);
    ensure!(cargo.status()?.success(), "cannot build tollfree");
    Ok(root.join("target/release/tollfree"))
}
