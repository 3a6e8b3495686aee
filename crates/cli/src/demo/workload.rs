//! What the demo's client and server say to each other: blocking `std` sockets, with every byte checked.
//!
//! The client sends numbered messages until its time is up, then one of zeros. The server answers that with the CPU time
//! that it used.

use std::io::{self, Read, Write};
use std::net::TcpStream;
use std::time::{Duration, Instant};
use std::{iter, process};

use rustix::time::{ClockId, clock_gettime};
use tollfree_observe::Snapshot;

use super::measurement::Measurement;
use super::tcp_info;

const DURATION: Duration = Duration::from_millis(1500);
/// How many messages pass before one repeats. It is prime, so no ring's size hides a stale message.
const PERIOD: usize = 4093;

/// One connection's traffic.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Work {
    /// The server echoes each 64-byte message.
    RoundTrips,
    /// The server only reads 64 KiB blocks.
    Stream,
}

impl Work {
    fn message_size(self) -> usize {
        match self {
            Self::RoundTrips => 64,
            Self::Stream => 64 << 10,
        }
    }

    /// Plays the client.
    pub(super) fn measure(self, mut socket: TcpStream) -> io::Result<Measurement> {
        socket.set_nodelay(true)?;
        let (noise, mut buffer) = (noise(self.message_size()), vec![0; self.message_size()]);
        let (mut messages, started, cpu_before) = (0, Instant::now(), cpu_time());
        for message in noise.windows(buffer.len()).cycle() {
            socket.write_all(message)?;
            if self == Self::RoundTrips {
                socket.read_exact(&mut buffer)?;
                if buffer != message {
                    return Err(garbled(messages));
                }
            }
            messages += 1;
            // Reading the clock every time would be a good part of a promoted round trip.
            if messages.is_multiple_of(16) && started.elapsed() >= DURATION {
                break;
            }
        }
        buffer.fill(0);
        socket.write_all(&buffer)?;
        let mut server_cpu = [0; 8];
        socket.read_exact(&mut server_cpu)?;
        let directions = if self == Self::RoundTrips { 2 } else { 1 };
        Ok(Measurement {
            seconds: started.elapsed().as_secs_f64(),
            cpu_seconds: cpu_time() - cpu_before + f64::from_le_bytes(server_cpu),
            messages,
            bytes: messages * directions * buffer.len() as u64,
            kernel_bytes: tcp_info::bytes_carried(&socket)?,
            reason: why_not_promoted(),
        })
    }

    /// Plays the server.
    pub(super) fn serve(self, mut socket: TcpStream) -> io::Result<()> {
        socket.set_nodelay(true)?;
        let (noise, mut buffer) = (noise(self.message_size()), vec![0; self.message_size()]);
        let cpu_before = cpu_time();
        for (number, expected) in (0..).zip(noise.windows(buffer.len()).cycle()) {
            socket.read_exact(&mut buffer)?;
            if buffer != expected {
                if buffer.iter().all(|&byte| byte == 0) {
                    break;
                }
                return Err(garbled(number));
            }
            if self == Self::RoundTrips {
                socket.write_all(&buffer)?;
            }
        }
        socket.write_all(&(cpu_time() - cpu_before).to_le_bytes())?;
        // Stay until the client has read its connection's counters and closed it.
        io::copy(&mut socket, &mut io::sink()).map(drop)
    }
}

/// Bytes without a pattern, the same at both ends. Each message is a window on them, one byte after the last.
fn noise(message_size: usize) -> Vec<u8> {
    let states = iter::successors(Some(1_u32), |state| Some(state.wrapping_mul(1_664_525).wrapping_add(1_013_904_223)));
    states.map(|state| (state >> 24) as u8).take(message_size + PERIOD - 1).collect()
}

fn garbled(number: u64) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, format!("message {number} arrived with the wrong bytes"))
}

fn cpu_time() -> f64 {
    let time = clock_gettime(ClockId::ProcessCPUTime);
    time.tv_sec as f64 + time.tv_nsec as f64 / 1e9
}

/// What the library says about this process's one connection, or nothing.
fn why_not_promoted() -> String {
    let reason = Snapshot::of(process::id()).ok().flatten().and_then(|counters| counters.connections.first()?.reason);
    reason.map(|reason| reason.to_string()).unwrap_or_default()
}
