//! The reading side: another process's counters at one moment.

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::FileExt;

use crate::Reason;
use crate::layout::{Counter, MAGIC, NAME, OPEN, ROWS, ROWS_IN_USE, WORDS};

type Row = [u64; WORDS];

/// The values of every [`Counter`].
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Counts {
    /// Bytes read from rings.
    pub ring_in: u64,
    /// Bytes written to rings.
    pub ring_out: u64,
    /// Bytes read from the kernel.
    pub kernel_in: u64,
    /// Bytes written to the kernel.
    pub kernel_out: u64,
    /// System calls made to wake a peer.
    pub doorbells: u64,
}

impl Counts {
    fn sum(rows: &[Row]) -> Self {
        let sum = |counter: Counter| rows.iter().fold(0, |sum: u64, row| sum.wrapping_add(row[counter as usize]));
        Self {
            ring_in: sum(Counter::RingIn),
            ring_out: sum(Counter::RingOut),
            kernel_in: sum(Counter::KernelIn),
            kernel_out: sum(Counter::KernelOut),
            doorbells: sum(Counter::Doorbells),
        }
    }
}

/// An open connection that the process has used.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Connection {
    /// One of its descriptor numbers.
    pub fd: i32,
    /// Why it is in the kernel, or `None` if it is promoted.
    pub reason: Option<Reason>,
    /// What it has carried.
    pub counts: Counts,
}

/// A process's counters.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Snapshot {
    /// The sum over all connections, closed ones too.
    pub totals: Counts,
    /// The open connections.
    pub connections: Vec<Connection>,
}

impl Snapshot {
    /// Reads a process's counters. `None` means that it keeps none: it is not launched, or has used no connection.
    pub fn of(pid: u32) -> io::Result<Option<Self>> {
        let wanted = format!("/memfd:{NAME} (deleted)");
        for entry in fs::read_dir(format!("/proc/{pid}/fd"))? {
            let path = entry?.path();
            match fs::read_link(&path) {
                Ok(target) if target.as_os_str() == wanted.as_str() => return Self::read(&File::open(path)?).map(Some),
                Err(error) if error.kind() != io::ErrorKind::NotFound => return Err(error),
                _ => {}
            }
        }
        Ok(None)
    }

    fn read(file: &File) -> io::Result<Self> {
        let header = read_rows(file, 1)?[0];
        if header[0] != MAGIC {
            return Err(io::Error::new(io::ErrorKind::InvalidData, "the counters are of another tollfree version"));
        }
        let rows = read_rows(file, (header[ROWS_IN_USE] as usize).clamp(1, ROWS))?;
        let connection = |row: &Row| {
            let code = (row[0] >> 32) as u8;
            let reason = (code != 0).then(|| Reason::from_code(code));
            Connection { fd: row[0] as i32, reason, counts: Counts::sum(&[*row]) }
        };
        let connections = rows[1..].iter().filter(|row| row[0] & OPEN != 0).map(connection).collect();
        Ok(Self { totals: Counts::sum(&rows), connections })
    }
}

fn read_rows(file: &File, count: usize) -> io::Result<Vec<Row>> {
    let mut bytes = vec![0; count * size_of::<Row>()];
    file.read_exact_at(&mut bytes, 0)?;
    let (words, _) = bytes.as_chunks::<8>();
    Ok(words.as_chunks::<WORDS>().0.iter().map(|row| row.map(u64::from_ne_bytes)).collect())
}
