//! What the demo's client measured, and the line of text that carries it to the demo.

use std::str::FromStr;
use std::{fmt, io};

/// Both connections of one client and server.
pub(super) struct Pass {
    pub(super) round_trips: Measurement,
    pub(super) stream: Measurement,
}

/// One connection.
pub(super) struct Measurement {
    pub(super) seconds: f64,
    /// User and system time, of both processes.
    pub(super) cpu_seconds: f64,
    pub(super) messages: u64,
    /// The payload, both ways together.
    pub(super) bytes: u64,
    /// What the kernel says that it carried.
    pub(super) kernel_bytes: u64,
    /// The library's reason for leaving the connection in the kernel, or empty.
    pub(super) reason: String,
}

impl Measurement {
    /// The percentage of the payload that crossed the kernel. The kernel also counts the closing messages.
    pub(super) fn kernel_percent(&self) -> f64 {
        100.0 * self.kernel_bytes.min(self.bytes) as f64 / self.bytes as f64
    }
}

impl fmt::Display for Measurement {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { seconds, cpu_seconds, messages, bytes, kernel_bytes, reason } = self;
        write!(out, "{seconds} {cpu_seconds} {messages} {bytes} {kernel_bytes} {reason}")
    }
}

impl FromStr for Measurement {
    type Err = io::Error;

    fn from_str(line: &str) -> io::Result<Self> {
        let mut fields = line.splitn(6, ' ');
        let mut parse = || {
            Some(Self {
                seconds: fields.next()?.parse().ok()?,
                cpu_seconds: fields.next()?.parse().ok()?,
                messages: fields.next()?.parse().ok()?,
                bytes: fields.next()?.parse().ok()?,
                kernel_bytes: fields.next()?.parse().ok()?,
                reason: fields.next()?.to_owned(),
            })
        };
        parse().ok_or_else(|| io::Error::other(format!("the demo's client printed '{line}' instead of its figures")))
    }
}
