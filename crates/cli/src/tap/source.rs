//! One process's queue of records, read through its memory.

use std::fs::File;
use std::io::{self, ErrorKind};
use std::os::unix::fs::FileExt;

use tollfree_observe::tap::{CAPACITY, Header};
use tollfree_observe::{Snapshot, Sockets};
use tollfree_sys::clock::{self, Nanos, SECOND};

use crate::inspect::Target;

/// Recording outlives a tap that is killed, or is stuck on a pipe, by this long.
const LEASE: Nanos = SECOND;

pub struct Source {
    target: Target,
    memory: File,
    /// Tells this tap from every other. It is zero until it has started.
    owner: u64,
    /// How far it has read each page's queue. Only one page of a process ever has records.
    tails: Vec<u64>,
    /// The process's own count of bytes at the start, and at the end.
    counted: (u64, Option<u64>),
    received: u64,
    /// The process has exited, or has a new image.
    pub has_ended: bool,
}

impl Source {
    pub fn open(target: Target) -> io::Result<Self> {
        let refusal = |error: io::Error| match error.kind() {
            ErrorKind::PermissionDenied => {
                format!("you may not trace {}, and so may not tap it: try as root", target.title())
            }
            _ => format!("{}: {error}", target.title()),
        };
        let memory =
            File::open(format!("/proc/{}/mem", target.pid)).map_err(|error| io::Error::other(refusal(error)))?;
        Ok(Self { target, memory, owner: 0, tails: Vec::new(), counted: (0, None), received: 0, has_ended: false })
    }

    fn pages(&self) -> impl Iterator<Item = &Sockets> + Clone {
        self.target.sockets.iter().map(|found| &*found.page)
    }

    pub fn has_page(&self, inode: u64) -> bool {
        self.target.sockets.iter().any(|found| found.inode == inode)
    }

    pub fn start(&mut self) {
        let is_tapped = self.pages().any(|page| page.switches.is_tapped() && page.tap.is_unclaimed());
        self.owner = clock::wall_now();
        self.tails = self.pages().map(|page| page.tap.claim(self.owner)).collect();
        self.renew();
        // A child that inherited the lease has recorded from its first byte.
        self.counted.0 = if is_tapped { 0 } else { self.count() };
    }

    fn renew(&self) {
        for page in self.pages() {
            page.tap.lease(clock::wall_now() + LEASE);
            page.switches.set_tapped(true);
        }
    }

    fn count(&self) -> u64 {
        let rows =
            Snapshot::take(self.pages()).map_or(0, |it| it.totals.by_ring().saturating_add(it.totals.by_kernel()));
        self.pages().map(|page| page.tap.without_row()).fold(rows, u64::saturating_add)
    }

    /// Bytes that the process moves from now on are not missed if they do not come.
    pub fn stop_counting(&mut self) {
        self.counted.1 = Some(self.count());
    }

    pub fn missed(&self) -> u64 {
        self.counted.1.unwrap_or_else(|| self.count()).saturating_sub(self.counted.0).saturating_sub(self.received)
    }

    /// Shows `visit` each new record, and returns how many there were.
    pub fn drain(&mut self, mut visit: impl FnMut(&Header, &[u8]) -> io::Result<()>) -> io::Result<usize> {
        if !self.pages().all(|page| page.tap.is_owned_by(self.owner)) {
            return Err(io::Error::other(format!("another tap has taken {} over", self.target.title())));
        }
        self.renew();
        // A read of memory that is gone gives no bytes, while one of an address that is not mapped gives an error.
        self.has_ended = matches!(self.memory.read_at(&mut [0], 0), Ok(0));
        let mut count = 0;
        for (found, tail) in self.target.sockets.iter().zip(&mut self.tails) {
            let (address, unread) = found.page.tap.unread(*tail);
            let (mut copy, start) = (vec![0; (unread.end - unread.start) as usize], unread.start as usize % CAPACITY);
            let first_size = copy.len().min(CAPACITY - start);
            let (first, rest) = copy.split_at_mut(first_size);
            let read = |into, offset| self.memory.read_exact_at(into, address.wrapping_add(offset as u64)).is_ok();
            let is_copied = read(first, start) && read(rest, 0);
            *tail = unread.end;
            let mut records = if found.page.tap.release(self.owner, unread) && is_copied { &copy[..] } else { &[] };
            while let Some((header, payload)) = Header::split(&mut records) {
                (count, self.received) = (count + 1, self.received + header.size);
                visit(&header, payload)?;
            }
        }
        Ok(count)
    }
}

impl Drop for Source {
    /// The process turns the switch off itself, at its next call, when it also frees the queue.
    fn drop(&mut self) {
        self.pages()
            .filter(|page| self.owner != 0 && page.tap.is_owned_by(self.owner))
            .for_each(|page| page.tap.lease(0));
    }
}
