//! The proof that the process on a meeting socket holds the far end of a TCP connection.
//!
//! Only the far end decides when its bytes are sent. So the two agree on a key that belongs to this meeting alone, and each
//! holds its next writes back, by some microseconds, to the slots that the [key gives it](super::schedule). A reader that sees
//! the kernel stamp them in those slots knows that its true peer has the key, and so is on this meeting socket.
//!
//! ```text
//!   each end sends     once                                         and with it
//!   greeting           it has called, or has the caller's greeting  a hash of its nonce
//!   nonce              it has the peer's greeting
//!                      -- key = hash(both nonces, the cookie of the listener's end). Writes now keep to their slots. --
//!   report             arrivals have convinced it                   when, and on which CPU, the last of them came
//!   verdict            it has sent one report, and has the other    whether its own writes delivered those bytes
//! ```
//!
//! - **Nothing needs to be secret.** A process that watches the connection's packets still cannot move them.
//! - **Nobody can stand between the ends.** The cookie, which each end learns from the kernel, gives two meetings two keys.
//!   Each end fixes its nonce before it sees the other's, so nobody can search for keys with similar slots.
//! - **A proxy is not the peer**, though a quick one passes the timing on. On one host the kernel delivers a packet inside
//!   the writer's own call, on its CPU. A proxy would need another CPU, or a context switch. So one of the verdicts must
//!   find that most arrivals fell inside their own write, on its CPU, among the writes that saw no switch.
//! - **An end that only writes** has no arrivals to judge. So it also lets a secret number of slots pass before each write,
//!   and believes a peer whose report says which slots it took. A reader reports only to a writer that it believes.
//!
//! A stranger may have sent anything, so the messages are only peeked at until the end: see [`stranger`](crate::stranger).

use core::hint;

use libc::MSG_PEEK;
use rustix::rand::{GetRandomFlags, getrandom};
use sha2::{Digest, Sha256};
use tollfree_shm::array::Array;
use tollfree_sys::clock::{self, Nanos};
use tollfree_sys::events::RDHUP;
use tollfree_sys::fd::Owned;
use tollfree_sys::{Kernel, Linux};

use super::packet::{Arrival, Residence};
use super::schedule::{SLOTS, Schedule, Score, Side};
use crate::discovery::diag::Diagnostics;
use crate::stranger::allow_descriptors;

/// The version of these messages and of the schedule. Every version must keep the greeting's first 12 bytes.
const VERSION: u32 = 1;

/// A report holds this many arrivals.
const REPORTED: usize = 32;
/// An end that has not written reports no fewer, so that the writer's test of them can bear a miss.
const ONE_WAY_REPORT: usize = 28;
/// A writer remembers this many writes.
const REMEMBERED: usize = 128;
/// It gives up after holding this many back, and a reader after judging this many arrivals.
const MOST_WRITES: usize = 256;
const MOST_ARRIVALS: usize = 96;
/// A verdict needs this many deliveries.
const DELIVERIES: usize = 6;

type Word = [u8; 4];
type Hash = [u8; 32];

/// Where each message ends among all that one end sends, in native 32-bit words. A greeting is `tollfree`, the version,
/// the level of the schedule, a time and a hash. A report is a count and that many of its `REPORTED` entries.
const GREETING: usize = 13;
const NONCE: usize = GREETING + 8;
const REPORT: usize = NONCE + 1 + 3 * REPORTED;
const VERDICT: usize = REPORT + 1;

/// What made the two ends meet: a write of the listener's, and its arrival at the caller. Times are by the wall clock.
#[derive(Clone, Copy, Debug)]
pub(super) enum Clue {
    Write { began: Nanos, ended: Nanos },
    Arrival(Nanos),
}

/// Why a proof has ended without success.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Failure {
    /// It ended before any write was held back.
    Unmet,
    /// It was tried in vain.
    Unproven,
}

/// An entry of a report. Offsets and times keep only their low 32 bits here, and in a [`Write`].
#[derive(Clone, Copy)]
struct Entry {
    /// The offset after the last byte that arrived.
    end: u32,
    time: u32,
    cpu: u32,
}

#[derive(Clone, Copy)]
struct Write {
    start: u32,
    size: u32,
    began: u32,
    length: u32,
    /// Its CPU, unless it saw a context switch.
    cpu: Option<u16>,
}

#[derive(Clone, Copy)]
enum Step {
    AwaitGreeting,
    AwaitNonce {
        cookie: [u32; 2],
    },
    /// `delivers` is this end's verdict, once it has the peer's report.
    Timing {
        schedule: Schedule,
        has_reported: bool,
        delivers: Option<bool>,
    },
    AwaitVerdict {
        delivers: bool,
    },
}

/// One end's part in a proof. Its lists are mapped, since the calling thread's stack may be small.
pub(super) struct Proof {
    clue: Clue,
    level: u32,
    nonce: Hash,
    step: Step,
    /// Whether any bytes have come since the key was made.
    has_read: bool,

    /// The latest writes, oldest first, and how many have been held back in all.
    writes: Array<Write>,
    write_count: usize,
    /// The write in progress.
    pending: Option<(Nanos, Option<Residence>)>,

    score: Score,
    /// The latest arrivals that were in their slots.
    hits: Array<Entry>,
    arrival_count: usize,
    /// The frame of the last arrival that was judged, and the offset after the last that was seen.
    last_frame: u64,
    seen: u64,
}

impl Proof {
    /// Begins one, on a meeting socket. The schedule has at least this level.
    pub fn begin(socket: &Owned, clue: Clue, level: u32) -> Option<Self> {
        let mut proof = Self {
            clue,
            level,
            nonce: random()?,
            step: Step::AwaitGreeting,
            has_read: false,
            writes: Array::new(),
            write_count: 0,
            pending: None,
            score: Score::default(),
            hits: Array::new(),
            arrival_count: 0,
            last_frame: 0,
            seen: 0,
        };
        proof.writes.reserve(REMEMBERED).and_then(|()| proof.hits.reserve(REPORTED)).ok()?;
        if let Clue::Arrival(time) = clue {
            proof.greet(socket, time).ok()?;
        }
        Some(proof)
    }

    fn side(&self) -> Side {
        if matches!(self.clue, Clue::Arrival(_)) { Side::Caller } else { Side::Listener }
    }

    pub fn has_called(&self) -> bool {
        self.side() == Side::Caller
    }

    /// How it counts if it ends now.
    pub fn failure(&self) -> Failure {
        if matches!(self.step, Step::AwaitGreeting | Step::AwaitNonce { .. }) {
            Failure::Unmet
        } else {
            Failure::Unproven
        }
    }

    /// Spins until a write may begin.
    pub fn before_write(&mut self) {
        let Step::Timing { schedule, delivers: None, .. } = &self.step else { return };
        if self.write_count >= MOST_WRITES {
            return;
        }
        let secret = if self.has_read { None } else { random::<1>() };
        // Without a secret for every write, a report proves nothing.
        self.has_read |= secret.is_none();
        let (residence, since) = (Residence::now(), clock::wall_now());
        let start = schedule.next_start(self.side(), since, secret.map_or(0, |[byte]| u64::from(byte) % SLOTS));
        // The clock may be set back meanwhile.
        while (since..start).contains(&clock::wall_now()) {
            hint::spin_loop();
        }
        (self.pending, self.write_count) = (Some((clock::wall_now(), residence)), self.write_count + 1);
    }

    /// Notes that the write has sent `size` bytes from this offset.
    pub fn after_write(&mut self, start: u64, size: u64) {
        let Some((began, residence)) = self.pending.take() else { return };
        let length = clock::wall_now().saturating_sub(began).try_into().unwrap_or(u32::MAX);
        let cpu = residence.filter(|_| residence == Residence::now()).and_then(|it| it.cpu.try_into().ok());
        let write = Write { start: start as u32, size: size as u32, began: began as u32, length, cpu };
        keep_latest(&mut self.writes, REMEMBERED, write);
    }

    /// Whether it needs the arrival of the bytes from this offset on.
    pub fn wants_arrival(&self, position: u64) -> bool {
        matches!(self.step, Step::Timing { has_reported: false, .. }) && position >= self.seen
    }

    /// Judges the arrival of bytes from this offset on.
    pub fn note_arrival(&mut self, position: u64, arrival: Arrival) {
        let Step::Timing { schedule, .. } = &self.step else { return };
        (self.seen, self.has_read) = (position + arrival.size, true);
        // Two arrivals in one frame would be one guess, counted twice.
        let frame = schedule.frame(arrival.time);
        if frame <= self.last_frame {
            return;
        }
        let is_hit = schedule.is_in_slot(self.side().other(), arrival.time);
        (self.last_frame, self.arrival_count) = (frame, self.arrival_count + 1);
        self.score.add(is_hit);
        if is_hit {
            let entry = Entry { end: self.seen as u32, time: arrival.time as u32, cpu: arrival.cpu };
            keep_latest(&mut self.hits, REPORTED, entry);
        }
    }

    /// Notes that the program has read bytes.
    pub fn after_read(&mut self) {
        self.has_read |= matches!(self.step, Step::Timing { .. });
    }

    /// Takes whatever steps are possible now. Returns whether the peer is proven, and its messages have been consumed.
    pub fn advance(&mut self, socket: &Owned) -> Result<bool, Failure> {
        // The peer hangs up after its last message, so that is asked first.
        let has_hung_up = Linux.poll([(socket.raw(), RDHUP)], 0) != [0];
        let mut words = [Word::default(); VERDICT];
        let size = Linux.recv(socket.raw(), words.as_flattened_mut(), MSG_PEEK).unwrap_or(0);
        let heard = &words[..size / size_of::<Word>()];

        if let (Step::AwaitGreeting, Some(greeting)) = (self.step, heard.first_chunk()) {
            self.answer_greeting(socket, greeting)?;
        }
        if let (Step::AwaitNonce { cookie }, Some(words)) = (self.step, heard.get(..NONCE)) {
            self.make_key(cookie, words[5..GREETING].as_flattened(), words[GREETING..].as_flattened())?;
        }
        self.exchange_reports(socket, heard.get(NONCE..REPORT))?;
        if let (Step::AwaitVerdict { delivers }, Some(&verdict)) = (self.step, heard.get(REPORT)) {
            let is_consumed = Linux.recv(socket.raw(), words.as_flattened_mut(), 0) == Ok(size);
            return if is_consumed && (delivers || verdict == word(1)) { Ok(true) } else { Err(Failure::Unproven) };
        }
        if has_hung_up { Err(self.failure()) } else { Ok(false) }
    }

    fn greet(&self, socket: &Owned, time: Nanos) -> Result<(), Failure> {
        let mut greeting = [Word::default(); GREETING];
        greeting[..5].copy_from_slice(&[*b"toll", *b"free", word(VERSION), word(self.level), word(time as u32)]);
        greeting[5..].as_flattened_mut().copy_from_slice(&commitment(self.side(), &self.nonce));
        self.send(socket, greeting.as_flattened())
    }

    fn answer_greeting(&mut self, socket: &Owned, greeting: &[Word; GREETING]) -> Result<(), Failure> {
        let [_, _, version, level, time, ..] = greeting.map(u32::from_ne_bytes);
        if greeting[..2] != [*b"toll", *b"free"] || version != VERSION {
            return Err(Failure::Unmet);
        }
        self.level = self.level.max(level);
        if let Clue::Write { began, ended } = self.clue {
            // This turns away, at no cost, nearly every caller that has a similar stream or is behind a proxy.
            let delay = Nanos::from(time.wrapping_sub(began as u32));
            if delay > ended.saturating_sub(began) {
                return Err(Failure::Unmet);
            }
            self.level = self.level.max(Schedule::level_for(delay));
            self.greet(socket, 0)?;
        }
        // The kernel picks a cookie at the first request, from a counter. A peer that knew the nonce by then could pick the key.
        self.step = Step::AwaitNonce { cookie: self.listeners_cookie(socket).ok_or(Failure::Unmet)? };
        self.send(socket, &self.nonce)
    }

    /// Both ends of the meeting socket belong to the caller's network namespace.
    fn listeners_cookie(&self, socket: &Owned) -> Option<[u32; 2]> {
        match self.side() {
            Side::Listener => Linux.option(socket.raw(), libc::SOL_SOCKET, libc::SO_COOKIE).ok(),
            Side::Caller => Diagnostics::open().ok()?.cookie_of_peer(Linux.inode(socket.raw()) as u32),
        }
    }

    fn make_key(&mut self, cookie: [u32; 2], promised: &[u8], nonce: &[u8]) -> Result<(), Failure> {
        if commitment(self.side().other(), nonce) != promised {
            return Err(Failure::Unmet);
        }
        let nonces = if self.has_called() { [&self.nonce, nonce] } else { [nonce, &self.nonce] };
        let key =
            Sha256::new_with_prefix(cookie.map(word).as_flattened()).chain_update(nonces[0]).chain_update(nonces[1]);
        let schedule = Schedule::new(key.finalize().into(), self.level);
        self.step = Step::Timing { schedule, has_reported: false, delivers: None };
        Ok(())
    }

    fn exchange_reports(&mut self, socket: &Owned, report: Option<&[Word]>) -> Result<(), Failure> {
        let Step::Timing { schedule, mut has_reported, mut delivers } = self.step else { return Ok(()) };
        let mut is_convinced =
            self.score.is_convincing() && (self.write_count > 0 || self.hits.len() >= ONE_WAY_REPORT);
        if let (None, Some(report)) = (delivers, report) {
            delivers = Some(self.has_delivered(report));
            if !self.has_read {
                is_convinced = self.knows_secret_slots(report, &schedule);
                if !is_convinced {
                    return Err(Failure::Unproven);
                }
            }
        }
        if !has_reported && is_convinced {
            self.report(socket)?;
            has_reported = true;
        }
        self.step = Step::Timing { schedule, has_reported, delivers };
        let is_reader_spent = self.score.is_hopeless() || self.arrival_count >= MOST_ARRIVALS;
        match (has_reported, delivers) {
            (true, Some(delivers)) => {
                // The peer is believed, and a caller's next message brings the channel's file.
                allow_descriptors(socket, self.side() == Side::Listener);
                self.step = Step::AwaitVerdict { delivers };
                self.send(socket, &word(delivers.into()))
            }
            (false, _) if is_reader_spent => Err(Failure::Unproven),
            (_, None) if self.write_count >= MOST_WRITES => Err(Failure::Unproven),
            _ => Ok(()),
        }
    }

    fn report(&self, socket: &Owned) -> Result<(), Failure> {
        let (mut report, hits) = ([Word::default(); REPORT - NONCE], &self.hits);
        let words = hits.iter().flat_map(|hit| [hit.end, hit.time, hit.cpu]);
        report.iter_mut().zip([hits.len() as u32].into_iter().chain(words)).for_each(|(to, from)| *to = word(from));
        self.send(socket, report.as_flattened())
    }

    /// Each write that a report speaks of, with the first entry that does.
    fn reported_writes(&self, report: &[Word]) -> impl Iterator<Item = (Write, Entry)> {
        let at = |index: usize| report.get(index).copied().map_or(0, u32::from_ne_bytes);
        let entry = move |index| Entry { end: at(1 + 3 * index), time: at(2 + 3 * index), cpu: at(3 + 3 * index) };
        let entries = (0..REPORTED.min(at(0) as usize)).map(entry);
        self.writes.iter().filter_map(move |&write| {
            let holds = |entry: &Entry| entry.end.wrapping_sub(1).wrapping_sub(write.start) < write.size;
            Some((write, entries.clone().find(holds)?))
        })
    }

    fn has_delivered(&self, report: &[Word]) -> bool {
        let (mut undisturbed, mut delivered) = (0, 0);
        for (write, entry) in self.reported_writes(report) {
            let Some(cpu) = write.cpu else { continue };
            undisturbed += 1;
            delivered += usize::from(entry.time.wrapping_sub(write.began) <= write.length && entry.cpu == cpu.into());
        }
        delivered >= DELIVERIES && 4 * delivered >= 3 * undisturbed
    }

    fn knows_secret_slots(&self, report: &[Word], schedule: &Schedule) -> bool {
        let mut score = Score::default();
        for (write, entry) in self.reported_writes(report) {
            score.add(Nanos::from(entry.time.wrapping_sub(write.began)) < schedule.slot_length());
        }
        score.is_convincing()
    }

    fn send(&self, socket: &Owned, bytes: &[u8]) -> Result<(), Failure> {
        if Linux.send(socket.raw(), bytes) == Ok(bytes.len()) { Ok(()) } else { Err(self.failure()) }
    }
}

/// Appends an item to a list that has room for `most`, and drops the oldest if it is full.
fn keep_latest<T: Copy>(list: &mut Array<T>, most: usize, item: T) {
    if list.len() == most {
        list.copy_within(1.., 0);
        list.pop();
    }
    let _ = list.push(item);
}

fn word(value: u32) -> Word {
    value.to_ne_bytes()
}

fn commitment(side: Side, nonce: &[u8]) -> Hash {
    Sha256::new_with_prefix([side as u8]).chain_update(nonce).finalize().into()
}

fn random<const N: usize>() -> Option<[u8; N]> {
    let mut bytes = [0; N];
    (getrandom(&mut bytes, GetRandomFlags::NONBLOCK) == Ok(N)).then_some(bytes)
}
