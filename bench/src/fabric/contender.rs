//! The programs that are compared. Each is a server and a client, pinned to a CPU each, on loopback TCP.

use std::path::Path;
use std::process::Command;
use std::time::Duration;
use std::{env, fmt, fs};

use anyhow::{Context, Result, ensure};
use serde_json::Value;

use crate::harness::network::metered;
use crate::harness::{Process, Program, wait_until};
use crate::probe::Endpoint;

const PING_PONG: Program = Program { name: "fi_pingpong", package: "libfabric-bin" };
const IPERF: Program = Program { name: "iperf3", package: "iperf3" };
const UCX: Program = Program { name: "ucx_perftest", package: "ucx-utils" };
const FOLDER: &str = env!("CARGO_MANIFEST_DIR");
const HOST: &str = "127.0.0.1";

#[derive(Clone, Copy)]
pub enum Contender {
    /// With the name of `peer.rs`'s work.
    Tollfree(&'static str),
    PingPong,
    Iperf {
        zero_copy: bool,
    },
    /// With the name of `ucx_perftest`'s test.
    Ucx(&'static str),
}

impl fmt::Display for Contender {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Tollfree(work) => out.write_str(work),
            Self::PingPong => out.write_str(PING_PONG.name),
            Self::Iperf { zero_copy } => write!(out, "iperf3{}", if *zero_copy { " --zerocopy" } else { "" }),
            Self::Ucx(test) => write!(out, "UCX {test}"),
        }
    }
}

/// Builds one of this package's programs that need the feature `fabric`.
pub fn build_peer(name: &str) -> Result<()> {
    let mut cargo = Command::new(env::var_os("CARGO").unwrap_or("cargo".into()));
    // As in the project's own release profile.
    cargo.env("CARGO_PROFILE_RELEASE_LTO", "true").env("CARGO_PROFILE_RELEASE_CODEGEN_UNITS", "1");
    cargo.args(["build", "--release", "--target-dir", "target", "--features", "fabric", "--bin", name]);
    ensure!(cargo.current_dir(FOLDER).status()?.success(), "cannot build with the feature `fabric`");
    Ok(())
}

pub struct Trial {
    pub size: usize,
    pub time: Duration,
    pub cpus: [usize; 2],
}

impl Trial {
    /// The nanoseconds for one transfer.
    pub fn measure(&self, contender: Contender) -> Result<f64> {
        match contender {
            Contender::Tollfree(work) => self.tollfree(work),
            Contender::PingPong => self.counted(|count| self.ping_pong(count)),
            Contender::Iperf { zero_copy } => self.iperf(zero_copy),
            Contender::Ucx(test) => self.counted(|count| self.ucx(test, count)),
        }
    }

    /// For a program that takes a count. A first, short run finds the one that fills the time.
    fn counted(&self, run: impl Fn(usize) -> Result<f64>) -> Result<f64> {
        let guess = run((2000 / (1 + self.size / 65_536)).max(20))?;
        run((self.time.as_nanos() as f64 / guess) as usize + 1)
    }

    /// Starts a server, runs a client once that listens on `port`, and returns the client's output.
    fn converse(&self, port: u16, [mut client, mut server]: [Command; 2], banner: &str) -> Result<String> {
        let _server = Process::start(&mut server, &self.cpus[1..])?.ready(banner)?;
        let is_listening =
            |table: &str| table.lines().any(|row| row.contains(&format!(":{port:04X} 0")) && row.contains(" 0A "));
        let tables = || ["tcp", "tcp6"].map(|name| fs::read_to_string(format!("/proc/net/{name}")).unwrap_or_default());
        wait_until("the server to listen", || Ok(is_listening(&tables().concat())))?;
        Process::start(&mut client, &self.cpus[..1])?.finish(self.time)
    }

    fn tollfree(&self, work: &str) -> Result<f64> {
        // They are free, because the network namespace is new.
        let ports = [7000, 7001];
        let commands = [("near", 0), ("far", 1)].map(|(side, index)| {
            let mut command = Command::new(Path::new(FOLDER).join("target/release/fabric-peer"));
            command.args([side, work, &self.size.to_string(), &self.time.as_secs_f64().to_string()]);
            command.arg(format!("{HOST}:{}", ports[1 - index]));
            command.env("TOLLFREE_LISTEN", format!("{HOST}:{}", ports[index])).env("TOLLFREE_TRANSPORT", "fabric");
            command.env("TOLLFREE_SECRET", "a-private-namespace").env("FI_PROVIDER", "tcp");
            command
        });
        let (output, crossed) = metered(|| self.converse(ports[1], commands, "serving"))?;
        let (nanos, count) = output.split_once(' ').with_context(|| format!("no result in:\n{output}"))?;
        ensure!(crossed >= count.parse::<f64>()? * self.size as f64, "the bytes did not cross the loopback device");
        Ok(nanos.parse()?)
    }

    /// Connected endpoints are the provider's fastest. A round trip counts as two transfers.
    fn ping_pong(&self, count: usize) -> Result<f64> {
        let (port, program) = (Endpoint::unused_port()?, PING_PONG.find()?);
        let commands = [&["-P", &port.to_string(), HOST][..], &["-B", &port.to_string()]].map(|own| {
            let mut command = Command::new(&program);
            command.args([
                "-p",
                "tcp",
                "-e",
                "msg",
                "-S",
                &self.size.to_string(),
                "-I",
                &count.div_ceil(2).to_string(),
            ]);
            command.args(own);
            command
        });
        let output = self.converse(port, commands, "")?;
        let micros = output.split_whitespace().nth_back(1).and_then(|word| word.parse::<f64>().ok());
        Ok(1000.0 * micros.with_context(|| format!("no result in:\n{output}"))?)
    }

    /// It takes only whole seconds.
    fn iperf(&self, zero_copy: bool) -> Result<f64> {
        let (port, seconds) = (Endpoint::unused_port()?, self.time.as_secs_f64().ceil().to_string());
        let (mut client, mut server) = (Command::new(IPERF.find()?), Command::new(IPERF.find()?));
        server.args(["--server", "--one-off", "--bind", HOST, "--port", &port.to_string()]);
        client.args(["--client", HOST, "--port", &port.to_string(), "--json", "--time", &seconds]);
        client.args(["--length", &self.size.to_string()]).args(zero_copy.then_some("--zerocopy"));
        let output = self.converse(port, [client, server], "")?;
        let report: Value = serde_json::from_str(&output)?;
        let bit_rate = report["end"]["sum_received"]["bits_per_second"].as_f64();
        Ok(8e9 * self.size as f64 / bit_rate.with_context(|| format!("no result in:\n{output}"))?)
    }

    fn ucx(&self, test: &str, count: usize) -> Result<f64> {
        let (port, program) = (Endpoint::unused_port()?, UCX.find()?);
        let commands = [&[HOST][..], &[]].map(|host| {
            let mut command = Command::new(&program);
            command.env("UCX_TLS", "tcp").env("UCX_NET_DEVICES", "lo").args(host).args(["-t", test, "-f", "-v"]);
            for (option, number) in [("-p", port.into()), ("-s", self.size), ("-n", count), ("-w", count / 10)] {
                command.args([option, &number.to_string()]);
            }
            command
        });
        let output = self.converse(port, commands, "")?;
        crate::mem::ucx_nanos(&output).with_context(|| format!("no result in:\n{output}"))
    }
}
