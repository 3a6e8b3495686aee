//! A client that gets its connections promoted, and then measures one thing. It checks every reply.

use std::cell::Cell;
use std::io::{Read, Write};
use std::time::{Duration, Instant};
use std::{fs::File, thread};

use anyhow::{Result, ensure};
use serde::{Deserialize, Serialize};

use super::echo::{self, MESSAGE};
use super::{Cost, Endpoint, usage};
use crate::harness::{Sample, network::metered, stats};

#[derive(Clone, Serialize, Deserialize)]
pub struct Client {
    pub endpoint: Endpoint,
    pub server: u32,
    pub protocol: Protocol,
    pub connections: usize,
    /// How many of the connections are used while measuring, in turn.
    pub busy: usize,
    /// How many more are opened first, used once, and left idle.
    pub idle: usize,
    /// Whether both ends run under tollfree, so that promotion is worth waiting for.
    pub launched: bool,
    pub metric: Metric,
    pub time: Duration,
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub enum Protocol {
    Echo,
    /// A GET of the key that redis-benchmark uses, which must hold `xxx`.
    RedisGet,
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub enum Metric {
    /// Nanoseconds for a request and its reply.
    RoundTrip,
    /// The same, with a client that busy-polls.
    PolledRoundTrip,
    /// Microseconds of the server's CPU for each request, at this many a second.
    PacedCpu(u32),
    /// Microseconds of the server's CPU for each second without a request.
    IdleCpu,
    /// KiB that both processes together keep resident for each connection.
    Memory,
    /// The same, 2 seconds after each has echoed a ring's worth.
    MemoryAfterBurst,
    Cost(Cost),
}

impl Protocol {
    pub(super) fn send(self, mut connection: &File) -> Result<()> {
        Ok(connection.write_all(match self {
            Self::Echo => &[b'x'; MESSAGE],
            Self::RedisGet => b"*2\r\n$3\r\nGET\r\n$16\r\nkey:__rand_int__\r\n",
        })?)
    }

    pub(super) fn receive(self, connection: &File) -> Result<()> {
        let expected: &[u8] = match self {
            Self::Echo => &[b'x'; MESSAGE],
            Self::RedisGet => b"$3\r\nxxx\r\n",
        };
        let reply = &mut [0; MESSAGE][..expected.len()];
        let mut done = 0;
        while done < reply.len() {
            let count = echo::read_or_retry(connection, &mut reply[done..])?;
            ensure!(count > 0, "the server has hung up");
            done += count;
        }
        ensure!(reply == expected, "wrong reply: {}", reply.escape_ascii());
        Ok(())
    }

    pub(super) fn ask(self, connection: &File) -> Result<()> {
        self.send(connection)?;
        self.receive(connection)
    }
}

impl Client {
    pub fn run(&self) -> Result<Sample> {
        let resident =
            || Ok::<_, anyhow::Error>(usage::resident_kib(self.server)? + usage::resident_kib(std::process::id())?);
        let resident_before = resident()?;
        let connect = |count| (0..count).map(|_| self.endpoint.connect()).collect::<Result<Vec<_>, _>>();
        let (idle, connections) = (connect(self.idle)?, connect(self.connections)?);
        self.sweep(&idle)?;
        let bytes_when_warm = if connections.is_empty() { 0.0 } else { self.warm_up(&connections)? };
        if let Metric::Cost(cost) = self.metric {
            let (value, preloaded) = (cost.measure(self, &connections)?, usage::is_preloaded()?);
            return Ok(Sample { value, kernel_bytes: bytes_when_warm, preloaded, ..Sample::default() });
        }
        if let Metric::PolledRoundTrip = self.metric {
            connections.iter().try_for_each(echo::set_nonblocking)?;
        }

        let mut busy = connections.iter().step_by(self.connections / self.busy).take(self.busy).cycle();
        let requests = Cell::new(0_u64);
        let mut request = || {
            requests.set(requests.get() + 1);
            busy.next().map_or(Ok(()), |connection| self.protocol.ask(connection))
        };
        if self.busy < self.connections {
            // The warm-up made them all busy, and the rest must have had time to fall idle.
            stats::repeat(Duration::from_millis(100), &mut request)?;
            requests.set(0);
        }
        let ((value, p99_us), bytes) = metered(|| match self.metric {
            Metric::PacedCpu(rate) => self.paced(rate, &mut request),
            Metric::IdleCpu => Ok((self.idle()?, None)),
            Metric::Memory => {
                stats::repeat(self.time, &mut request)?;
                Ok(((resident()? - resident_before) / self.connections as f64, None))
            }
            Metric::MemoryAfterBurst => {
                connections.iter().try_for_each(echo_a_rings_worth)?;
                thread::sleep(Duration::from_secs(2));
                Ok(((resident()? - resident_before) / self.connections as f64, None))
            }
            _ => stats::repeat(self.time, &mut request).map(|timing| (timing.mean_ns, timing.p99_us)),
        })?;
        let requests = requests.get();
        // Idle connections must be promoted too, and only the warm-up used those.
        let kernel_bytes = if requests == 0 { bytes_when_warm } else { bytes_when_warm.max(bytes / requests as f64) };
        Ok(Sample { value, p99_us, kernel_bytes, ..Sample::default() })
    }

    /// Uses every connection until none of them touches the loopback device, or that seems hopeless. Returns the
    /// loopback bytes for each request of the best pass.
    fn warm_up(&self, connections: &[File]) -> Result<f64> {
        let time_limit = Duration::from_secs(2) + Duration::from_millis(3) * connections.len() as u32;
        let start = Instant::now();
        let sweeps = 200_usize.div_ceil(connections.len());
        let pass = || metered(|| (0..sweeps).try_for_each(|_| self.sweep(connections)));
        // The first pass also carries the ends of the TCP handshakes.
        pass()?;
        let (mut rested, mut bytes) = (start, f64::INFINITY);
        loop {
            bytes = bytes.min(pass()?.1);
            if !self.launched || bytes == 0.0 || start.elapsed() > time_limit {
                return Ok(bytes / (sweeps * connections.len()) as f64);
            }
            // Each connection sends one write a second through the kernel, for the firewall. Among thousands, some do so
            // in every pass. After a rest they all do at once, and the passes that follow show what else goes there.
            if rested.elapsed() > Duration::from_secs(2) {
                thread::sleep(Duration::from_millis(1200));
                rested = Instant::now();
            }
        }
    }

    pub(super) fn sweep(&self, connections: &[File]) -> Result<()> {
        // In batches, so that one wake-up of the server serves many connections.
        connections.chunks(64).try_for_each(|chunk| {
            chunk.iter().try_for_each(|connection| self.protocol.send(connection))?;
            chunk.iter().try_for_each(|connection| self.protocol.receive(connection))
        })
    }

    /// Spins between requests: a sleep overshoots, and the requests would then come in cheaper bursts.
    fn paced(&self, rate: u32, mut request: impl FnMut() -> Result<()>) -> Result<(f64, Option<f64>)> {
        let count = (self.time.as_secs_f64() * f64::from(rate)) as u32;
        let mut latencies = Vec::with_capacity(count as usize);
        let (cpu_before, start) = (usage::cpu_us(self.server)?, Instant::now());
        for number in 1..=count {
            while start.elapsed() < Duration::from_secs(number.into()) / rate {}
            let sent = Instant::now();
            request()?;
            latencies.push(sent.elapsed().as_secs_f64() * 1e6);
        }
        Ok(((usage::cpu_us(self.server)? - cpu_before) / f64::from(count), stats::quantile(latencies, 0.99)))
    }

    fn idle(&self) -> Result<f64> {
        // The scheduler books the warm-up's last slice only once the server sleeps.
        thread::sleep(Duration::from_millis(50));
        let before = usage::cpu_us(self.server)?;
        thread::sleep(self.time);
        Ok((usage::cpu_us(self.server)? - before) / self.time.as_secs_f64())
    }
}

fn echo_a_rings_worth(mut connection: &File) -> Result<()> {
    let mut burst = vec![b'x'; 256 << 10];
    connection.write_all(&burst)?;
    Ok(connection.read_exact(&mut burst)?)
}
