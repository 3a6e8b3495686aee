//! The page of a group of fibers, version 2: its pools' settings, a row for each client, and its events.

use std::prelude::rust_2024::*;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicI32, AtomicU8, AtomicU32, AtomicU64};
use std::time::Duration;

use crate::page::Layout;
use crate::trace::Trace;

/// The names of the sets of calls. A pool's `calls` has a bit for each, in this order.
pub const SETS: [&str; 3] = ["net", "file", "blocking"];
/// The names of the single calls. A pool's `calls` has a bit for each, after those of the sets.
pub const CALLS: [&str; 10] =
    ["accept", "connect", "send", "receive", "open", "read", "write", "sync", "close", "other"];
/// Batches are counted by size: one call, then up to 2, 4 and so on. The last class has no upper bound.
pub const BATCH_CLASSES: usize = 12;
/// A client's fibers hog it when they run for this long without letting it cross.
pub const HOG: Duration = Duration::from_millis(20);

/// A group's counters.
#[derive(Debug)]
#[repr(C)]
pub struct Group {
    magic: AtomicU64,
    /// How many clients it has. It is zero until the rest has been filled in.
    clients_in_use: AtomicU32,
    /// Goes up after each change to a pool's settings.
    changes: AtomicU32,
    /// The group's name.
    pub name: Text,
    /// The clients' own ring first, then the others.
    pub pools: [Pool; 2 + CALLS.len()],
    clients: [Client; 4096],
    sites_in_use: AtomicU32,
    /// The places where traced fibers were spawned.
    sites: [Text; 1024],
    /// What `tollfree trace` reads.
    pub trace: Trace,
}

#[allow(unsafe_code)] // Only this file knows the fields.
// SAFETY: it is `repr(C)`, holds only atomics, and starts with the magic.
unsafe impl Layout for Group {
    const NAME: &'static str = "tollfree-group";
    const MAGIC: [u8; 8] = *b"tollgrp\x02";
    const MOST: usize = 64;
}

impl Group {
    /// Shows the group to readers, once its name and pools are filled in.
    pub fn publish(&self, clients: usize) {
        // Release: pairs with `clients`.
        self.clients_in_use.store(clients.min(self.clients.len()) as u32, Release);
    }

    /// The clients' rows. There are none until the group is published.
    pub fn clients(&self) -> &[Client] {
        // Acquire: pairs with `publish`.
        &self.clients[..self.clients.len().min(self.clients_in_use.load(Acquire) as usize)]
    }

    /// Tells the group to read its pools' settings again.
    pub fn announce_change(&self) {
        // Release: pairs with `changes`.
        self.changes.fetch_add(1, Release);
    }

    /// A number that differs after each change.
    #[inline]
    pub fn changes(&self) -> u32 {
        // Acquire: pairs with `announce_change`.
        self.changes.load(Acquire)
    }

    /// Stores the name of a place in the source, and returns its number. Zero means that there is no room.
    pub fn add_site(&self, name: &str) -> u32 {
        let number = self.sites_in_use.fetch_add(1, Relaxed).saturating_add(1);
        self.sites.get(number as usize).map(|site| site.set(name)).map_or(0, |()| number)
    }

    /// The name with this number, which is empty if there is none.
    pub fn site(&self, number: u32) -> String {
        self.sites.get(number as usize).map(Text::get).unwrap_or_default()
    }
}

/// A name of up to 127 bytes.
#[derive(Debug)]
#[repr(C)]
pub struct Text {
    length: AtomicU8,
    bytes: [AtomicU8; 127],
}

impl Text {
    /// Stores a name, or the end of a longer one.
    pub fn set(&self, text: &str) {
        let fits = |&start: &usize| text.is_char_boundary(start) && text.len() - start <= self.bytes.len();
        let kept = &text.as_bytes()[(0..=text.len()).find(fits).unwrap_or(text.len())..];
        self.bytes.iter().zip(kept).for_each(|(cell, &byte)| cell.store(byte, Relaxed));
        self.length.store(kept.len() as u8, Relaxed);
    }

    /// The name.
    pub fn get(&self) -> String {
        let bytes = self.bytes.iter().take(self.length.load(Relaxed).into()).map(|cell| cell.load(Relaxed));
        String::from_utf8_lossy(&bytes.collect::<Vec<_>>()).into_owned()
    }
}

/// Where a pool's calls are carried out.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Place {
    /// On the client's own ring.
    Ring = 1,
    /// On the client's epoll set, because the program asked for that.
    Epoll = 2,
    /// On the client's epoll set, because io_uring was refused.
    Refused = 3,
    /// On a polled ring.
    Polled = 4,
    /// On worker threads.
    Threads = 5,
}

/// How a client waits for a pool.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Wait {
    /// As the load suggests.
    Adaptive,
    /// Without sleeping.
    None,
    /// For this many results, or for this long.
    Some(u32, Duration),
}

impl Wait {
    /// The count that stands for every call in flight.
    pub const ALL: u32 = (1 << 22) - 1;
    /// The longest time-out that a page can hold. It holds whole microseconds.
    pub const LONGEST: Duration = Duration::from_micros((1 << 40) - 1);
}

/// One pool. The group fills it in, and an operator may then change its settings.
#[derive(Debug)]
#[repr(C)]
pub struct Pool {
    place: AtomicU32,
    /// The [sets](SETS) of which any call is routed to it, and those [calls](CALLS).
    pub calls: AtomicU32,
    wait: AtomicU64,
    /// How many workers it keeps.
    pub threads: AtomicU32,
    /// How many may run at once.
    pub concurrency: AtomicU32,
    /// Their priority.
    pub nice: AtomicI32,
    /// The error number with which a worker last failed to take on the settings, or zero.
    pub refusal: AtomicI32,
    cpus: [AtomicU64; 16],
}

impl Pool {
    /// Where its calls go, unless the row is not in use.
    pub fn place(&self) -> Option<Place> {
        let places = [Place::Ring, Place::Epoll, Place::Refused, Place::Polled, Place::Threads];
        places.into_iter().find(|&place| place as u32 == self.place.load(Relaxed))
    }

    /// Sets what [`place`](Self::place) says.
    pub fn set_place(&self, place: Place) {
        self.place.store(place as u32, Relaxed);
    }

    /// The pool's wait mode.
    pub fn wait(&self) -> Wait {
        match self.wait.load(Relaxed) {
            0 => Wait::Adaptive,
            1 => Wait::None,
            word => Wait::Some((word >> 2) as u32 & Wait::ALL, Duration::from_micros(word >> 24)),
        }
    }

    /// Sets what [`wait`](Self::wait) says.
    pub fn set_wait(&self, wait: Wait) {
        let word = match wait {
            Wait::Adaptive => 0,
            Wait::None => 1,
            Wait::Some(count, time) => {
                2 | u64::from(count.min(Wait::ALL)) << 2 | (time.min(Wait::LONGEST).as_micros() as u64) << 24
            }
        };
        self.wait.store(word, Relaxed);
    }

    /// The CPUs that it is confined to. None means any.
    pub fn cpus(&self) -> Vec<usize> {
        (0..64 * self.cpus.len()).filter(|cpu| self.cpus[cpu / 64].load(Relaxed) >> (cpu % 64) & 1 != 0).collect()
    }

    /// Sets what [`cpus`](Self::cpus) says.
    pub fn set_cpus(&self, cpus: &[usize]) {
        for (index, word) in self.cpus.iter().enumerate() {
            word.store(
                cpus.iter().filter(|&cpu| cpu / 64 == index).fold(0, |bits, cpu| bits | 1 << (cpu % 64)),
                Relaxed,
            );
        }
    }
}

/// A count that one thread writes, and so without a locked instruction.
#[derive(Debug, Default)]
#[repr(transparent)]
pub struct Count(AtomicU64);

impl Count {
    /// The count's value.
    #[inline(always)]
    pub fn get(&self) -> u64 {
        self.0.load(Relaxed)
    }

    /// Replaces its value.
    #[inline(always)]
    pub fn set(&self, value: u64) {
        self.0.store(value, Relaxed);
    }

    /// Adds one.
    #[inline(always)]
    pub fn bump(&self) {
        self.set(self.get().wrapping_add(1));
    }
}

/// One client's row.
#[derive(Debug, Default)]
#[repr(C, align(128))]
pub struct Client {
    /// The client's thread, as its own process numbers it.
    pub thread: Count,
    /// How many fibers it had at the end of its last round.
    pub fibers: Count,
    /// The calls that its fibers have made.
    pub calls: Count,
    /// How often it has entered the kernel to make them and to wait.
    pub crossings: Count,
    /// Goes up when it starts to give turns and again when it stops, so it is odd while fibers run.
    pub rounds: Count,
    /// How many rounds lasted for [`HOG`] or more.
    pub hogged: Count,
    /// The longest of those, in nanoseconds.
    pub longest_round: Count,
    /// How many batches it has sent, by [class](BATCH_CLASSES).
    pub batches: [Count; BATCH_CLASSES],
    /// The address, in its process, of the thread's pointer to its running fiber, or zero. A turn costs nothing more for it.
    pub running: Count,
    /// Where such a fiber has its [`Label`].
    pub label_offset: Count,
}

/// What names a fiber to a reader of its process's memory: its serial number, and where it was spawned, as the address and
/// length of a file's name and a line.
pub type Label = [u64; 4];

impl Client {
    /// Counts a batch of this many calls, which is not zero.
    #[inline]
    pub fn count_batch(&self, size: u64) {
        self.batches[((u64::BITS - size.saturating_sub(1).leading_zeros()) as usize).min(BATCH_CLASSES - 1)].bump();
    }
}
