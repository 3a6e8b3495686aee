//! PostgreSQL under pgbench.

use std::os::unix::{fs::chown, process::CommandExt};
use std::path::PathBuf;
use std::{fs, process::Command};

use anyhow::{Context, Result};

use super::Placement;
use super::run::{End, Run};
use crate::harness::{Process, Program, Sample, Setup, Side, Usage, stats};
use crate::probe::Endpoint;

const INITDB: Program = Program { name: "initdb", package: "postgresql" };
const POSTGRES: Program = Program { name: "postgres", package: "postgresql" };
const PGBENCH: Program = Program { name: "pgbench", package: "postgresql" };

/// Transactions a second. pgbench has no warm-up, so its runs are twice as long as the others.
pub fn select(run: &Run, clients: u32) -> Result<Sample> {
    let cluster = Cluster::open(run.setup)?;
    let _server = cluster.start(run)?;
    let time = run.setup.whole_seconds(2.0);
    let threads = if run.placement == Placement::OneCore { 1 } else { clients.min(2) };
    let logs = tempfile::tempdir_in(&run.setup.scratch)?;
    let mut command = cluster.pgbench(run)?;
    command.args(["--select-only", "--protocol=prepared", "--no-vacuum", "--log", "--sampling-rate=0.05"]);
    command.args([format!("--client={clients}"), format!("--jobs={threads}"), format!("--time={}", time.as_secs())]);
    let (output, usage) = Usage::of(|| run.start(End::Client, command.current_dir(&logs))?.finish(time))?;

    let (count, value) = count_and_rate(&output).with_context(|| format!("no result from pgbench:\n{output}"))?;
    let log = fs::read_dir(&logs)?.map(|file| fs::read_to_string(file?.path())).collect::<Result<String, _>>()?;
    Ok(usage.rate(value, count, stats::quantile(latencies(&log), 0.99)))
}

/// A database in the scratch folder, made on first use.
pub struct Cluster {
    home: PathBuf,
    /// User and group, if they are not ours: PostgreSQL refuses to run as root.
    owner: Option<(u32, u32)>,
    port: String,
}

impl Cluster {
    pub fn open(setup: &Setup) -> Result<Self> {
        let owner = if rustix::process::geteuid().is_root() { Some(unprivileged_user()?) } else { None };
        let cluster =
            Self { home: setup.scratch.path().join("postgres"), owner, port: Endpoint::unused_port()?.to_string() };
        if !cluster.home.exists() {
            cluster.create(setup).inspect_err(|_| drop(fs::remove_dir_all(&cluster.home)))?;
        }
        Ok(cluster)
    }

    fn create(&self, setup: &Setup) -> Result<()> {
        fs::create_dir(&self.home)?;
        chown(&self.home, self.owner.map(|(uid, _)| uid), self.owner.map(|(_, gid)| gid))?;
        let mut initdb = Command::new(INITDB.find()?);
        initdb.args(["--pgdata=data", "--username=bench", "--auth=trust", "--no-sync"]);
        Process::start(self.as_owner(&mut initdb), &[])?.finish(setup.time)?;
        // The checkout may be closed to the owner.
        fs::copy(&setup.launcher, self.home.join("tollfree"))?;

        let plain = Run::new(setup, Side::Unix, Placement::Unpinned);
        let _server = self.start(&plain)?;
        plain.start(End::Client, self.pgbench(&plain)?.arg("--initialize"))?.finish(setup.time).map(drop)
    }

    pub fn start(&self, run: &Run) -> Result<Process> {
        let mut command = Setup::command_with(&self.home.join("tollfree"), run.launch(End::Server), POSTGRES.find()?);
        command.args(["-D", "data", "-h", "127.0.0.1", "-p", &self.port, "-k"]).arg(&self.home);
        command.args(["--fsync=off", "--autovacuum=off", "--jit=off", "--update_process_title=off"]);
        run.start(End::Server, self.as_owner(&mut command))?.ready("ready to accept connections")
    }

    fn pgbench(&self, run: &Run) -> Result<Command> {
        let mut command = run.command(End::Client, &PGBENCH)?;
        self.point_at(run, &mut command);
        Ok(command)
    }

    /// Has a client that uses libpq connect to it.
    pub fn point_at<'a>(&self, run: &Run, command: &'a mut Command) -> &'a mut Command {
        let host = if run.side == Side::Unix { self.home.as_os_str() } else { "127.0.0.1".as_ref() };
        command.env("PGHOST", host).env("PGPORT", &self.port).env("PGUSER", "bench").env("PGDATABASE", "postgres");
        // These two would win over the settings above.
        command.env_remove("PGHOSTADDR").env_remove("PGSERVICE").env("PGSSLMODE", "disable")
    }

    fn as_owner<'a>(&self, command: &'a mut Command) -> &'a mut Command {
        if let Some((uid, gid)) = self.owner {
            command.uid(uid).gid(gid).env("HOME", &self.home).env_remove("XDG_CACHE_HOME");
        }
        command.current_dir(&self.home)
    }
}

fn unprivileged_user() -> Result<(u32, u32)> {
    let users = fs::read_to_string("/etc/passwd")?;
    let ids = |name| {
        let mut fields = users.lines().find_map(|line| line.strip_prefix(name))?.split(':').skip(1);
        Some((fields.next()?.parse().ok()?, fields.next()?.parse().ok()?))
    };
    ids("postgres:").or_else(|| ids("nobody:")).context("PostgreSQL needs a user named postgres or nobody")
}

fn count_and_rate(output: &str) -> Option<(f64, f64)> {
    let after = |label| output.split_once(label)?.1.split_whitespace().next()?.parse().ok();
    Some((after("transactions actually processed:")?, after("tps =")?))
}

/// Microseconds, from the third column of the transaction log.
fn latencies(log: &str) -> impl Iterator<Item = f64> {
    log.lines().filter_map(|line| line.split(' ').nth(2)?.parse().ok())
}

#[test]
fn reads_the_summary_and_the_log() {
    let summary = "number of transactions actually processed: 4200\ntps = 2100.5 (without initial connection time)";
    assert_eq!(count_and_rate(summary), Some((4200.0, 2100.5)));
    assert_eq!(latencies("0 17 48 0 1700000000 5\n3 9 51 0 1700000000 9\n").collect::<Vec<_>>(), [48.0, 51.0]);
}
