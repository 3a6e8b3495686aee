//! What the kernel could have answered, judged from a plain byte queue for each direction.
//!
//! A stream's bytes are a function of their position, so its queue is three counts. Calls overlap, so each is judged
//! against the [`Moment`] at which it began and the one at which it returned.

use std::ops::Range;
use std::sync::LazyLock;

use libc::{MSG_PEEK, MSG_WAITALL};
use tollfree_socket::kind::Kind;
use tollfree_sys::clock::{MILLI, NEVER, Nanos};
use tollfree_sys::events::{ERR, IN, OUT, RDHUP};
use tollfree_sys::{Errno, Result};

use crate::random::Random;
use crate::schedule::LONGEST;

/// `LIVENESS_TTL`, and room for a thread to stall between hearing from the kernel and reading the clock.
const DEATH_IS_NOTICED: Nanos = 20 * MILLI;

/// The bytes that an end writes at these positions.
pub fn bytes(end: usize, positions: Range<usize>) -> &'static [u8] {
    const PERIOD: usize = 1_000_003;
    static BYTES: LazyLock<Vec<u8>> = LazyLock::new(|| {
        (0..PERIOD + LONGEST).map(|position| Random::new((position % PERIOD) as u64).next() as u8).collect()
    });
    &BYTES[(positions.start + end * PERIOD / 2) % PERIOD..][..positions.len()]
}

/// What one end has done and been told.
#[derive(Clone, Copy, Debug, Default)]
pub struct History {
    /// The bytes of the writes that have returned.
    pub written: usize,
    /// Those, and the bytes of a write in progress.
    pub offered: usize,
    pub read: usize,
    /// Whether it has begun each kind of `shutdown`, and finished one for writing.
    pub shuts_reading: bool,
    pub shuts_writing: bool,
    pub has_shut_writing: bool,
    /// It has begun to close, or has been killed.
    pub is_leaving: bool,
    is_killed: bool,
    pub closed_at: Option<Nanos>,
    /// It has done what may end in a reset by design.
    pub may_abort: bool,
    pub has_handed_over: bool,
    /// It has had a holder that did not get the channel with the socket.
    pub has_outsiders: bool,
    pub has_plain_holder: bool,
    /// A known gap: its socket was closed while bytes that it had read were being sent again.
    pub has_left_repeats: bool,
    /// It has asked for bytes to be sent again.
    pub has_asked: bool,
    pub has_exported: bool,
    /// A known gap: between hosts, a new holder cannot read the kernel's bytes for a round trip.
    pub has_new_remote_holder: bool,
    /// It has changed the size of its send buffer.
    pub has_resized: bool,
    pub has_hung_up: bool,
    pub stopped_until: Nanos,
    /// It has had an error that stands for a reset, or a call that may have taken one has ended without saying.
    pub is_told: bool,
    /// What it had written when the peer closed. If the peer left any of that unread, the kernel would have reset.
    written_at_close: usize,
    /// How many bytes it had read when a read first returned zero.
    pub ended_at: Option<usize>,
    /// What it had read when `poll` last said that a read would not have to wait, and the time.
    readable_at: Option<(usize, Nanos)>,
    /// What it had written when `poll` last said so of a write.
    writable_at: Option<usize>,
}

/// The incoming stream at one time.
#[derive(Clone, Copy, Debug)]
pub struct Moment {
    pub time: Nanos,
    pub written: usize,
    pub read: usize,
    /// That count, less the bytes that a killed holder may have left after all.
    pub surely_read: usize,
    /// How many sends have been late, unless some bytes are still on their way.
    pub settled: Option<usize>,
    pub has_shut_writing: bool,
}

/// A read or write that has returned.
#[derive(Debug)]
pub struct Outcome {
    pub size: usize,
    pub flags: i32,
    /// How long it might wait.
    pub timeout: Nanos,
    pub span: [Moment; 2],
    /// Whether a handler ran meanwhile, and whether one lacked `SA_RESTART`.
    pub signals: (bool, bool),
    pub result: Result<usize>,
}

impl Outcome {
    fn has_timed_out(&self) -> bool {
        self.span[1].time - self.span[0].time >= self.timeout
    }

    fn may_be_interrupted(&self) -> bool {
        self.timeout > 0 && (self.signals.1 || (self.signals.0 && self.timeout != NEVER))
    }
}

/// Exported bytes that a process has claimed, and not yet marked as read.
#[derive(Debug)]
struct Claim {
    process: usize,
    /// Their offsets among the marks, and the position in the stream of the first.
    offsets: Range<usize>,
    position: usize,
    is_killed: bool,
}

/// How far an end's holders have got with exported bytes.
#[derive(Debug, Default)]
struct Exported {
    /// The offset among the marks of the first byte that nobody has claimed.
    next: usize,
    claims: Vec<Claim>,
}

#[derive(Debug)]
pub struct Oracle {
    pub kind: Kind,
    pub ends: [History; 2],
    exported: [Exported; 2],
    boundaries: [Boundaries; 2],
}

/// Each position at which a read has stopped.
#[derive(Default)]
struct Boundaries(Vec<usize>);

impl std::fmt::Debug for Boundaries {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(formatter, "{} reads", self.0.len())
    }
}

impl Oracle {
    pub fn new(kind: Kind) -> Self {
        Self { kind, ends: Default::default(), exported: Default::default(), boundaries: Default::default() }
    }

    pub fn may_abort(&self) -> bool {
        self.ends.iter().any(|end| end.may_abort)
    }

    /// Whether the connection may have been reset: bytes were sent to an end that will never read them.
    fn may_be_reset(&self) -> bool {
        self.may_abort()
            || [0, 1].into_iter().any(|end| {
                let own = &self.ends[end];
                let refuses = own.is_leaving || (self.kind == Kind::Tcp && own.shuts_reading && own.shuts_writing);
                refuses && (self.ends[end ^ 1].offered > own.read || own.has_left_repeats)
            })
    }

    fn may_have_ended(&self, end: usize) -> bool {
        let peer = &self.ends[end ^ 1];
        self.ends[end].shuts_reading || peer.shuts_writing || peer.is_leaving || self.may_be_reset()
    }

    fn may_refuse_writes(&self, end: usize) -> bool {
        let peer = &self.ends[end ^ 1];
        let is_refused = self.kind == Kind::Unix && (peer.is_leaving || peer.shuts_reading);
        self.ends[end].shuts_writing || is_refused || self.may_be_reset()
    }

    /// How many bytes were there to be read throughout a call.
    pub fn owed(&self, [start, finish]: [Moment; 2]) -> usize {
        let may_be_lost = self.may_abort() || (self.kind == Kind::Tcp && self.may_be_reset());
        let have_arrived = start.settled.is_some() && start.settled == finish.settled && !may_be_lost;
        if have_arrived { start.written.saturating_sub(finish.read) } else { 0 }
    }

    /// Takes the next bytes off an end's incoming queue, as they are copied. Returns their positions.
    pub fn take(&mut self, end: usize, count: usize) -> Range<usize> {
        let (offered, may_abort, own) = (self.ends[end ^ 1].offered, self.may_abort(), &mut self.ends[end]);
        let positions = own.read..own.read + count;
        own.read = positions.end;
        assert!(positions.end <= offered, "more bytes were read than written: {positions:?} of {offered}");
        // A known gap: an abort does not reach another holder's copy of exported bytes.
        let may_follow = own.shuts_reading || (may_abort && own.has_exported && own.is_told);
        assert!(count == 0 || own.ended_at.is_none() || may_follow, "bytes followed the end of the stream");
        self.boundaries[end].0.push(positions.end);
        positions
    }

    /// Notes that a process has locked exported bytes. Those that nobody had claimed leave the queue.
    pub fn claim_exported(&mut self, end: usize, process: usize, offsets: Range<usize>) {
        let Exported { next, claims } = &mut self.exported[end];
        assert!(claims.iter().all(|claim| claim.process != process), "exported bytes were claimed, and then dropped");
        if offsets.is_empty() {
            return;
        }
        assert!(offsets.start <= *next, "exported bytes were skipped: {offsets:?}");
        // A killed holder's claim is free again, for those bytes that nobody has taken since.
        let is_free = |claim: &mut Claim| {
            claim.is_killed && claim.offsets.start < offsets.end && offsets.start < claim.offsets.end
        };
        let freed = Vec::from_iter(claims.extract_if(.., is_free));
        let mut first =
            freed.iter().map(|it| (it.offsets.start, it.position)).min().unwrap_or((*next, self.ends[end].read));
        if first.0 < offsets.start {
            first = (offsets.start, first.1 + offsets.start - first.0);
        }
        for Claim { process, offsets: old, position, .. } in freed.into_iter().filter(|it| it.offsets.end > offsets.end)
        {
            let position = position + offsets.end - old.start;
            claims.push(Claim { process, offsets: offsets.end..old.end, position, is_killed: true });
            self.boundaries[end].0.push(position);
        }
        if first.0 < offsets.end {
            claims.push(Claim { process, offsets: first.0..offsets.end, position: first.1, is_killed: false });
        }
        let fresh = offsets.end.saturating_sub(*next);
        *next += fresh;
        self.take(end, fresh);
    }

    /// Notes that it has marked them as read. Returns their positions.
    pub fn confirm_exported(&mut self, end: usize, process: usize, offsets: Range<usize>) -> Range<usize> {
        let claim = self.exported[end].claims.extract_if(.., |claim| claim.process == process).next();
        let claim = claim.filter(|claim| claim.offsets == offsets).expect("exported bytes were read twice, or lost");
        claim.position..claim.position + offsets.len()
    }

    /// How many bytes can never be read again. A killed holder's claim may be, until a later byte has been.
    pub fn surely_read(&self, end: usize) -> usize {
        let (claims, mut read) = (&self.exported[end].claims, self.ends[end].read);
        while let Some(claim) = claims.iter().find(|claim| claim.position + claim.offsets.len() == read) {
            read = claim.position;
        }
        read
    }

    /// Whether these bytes were the next in the stream at some time since a moment.
    pub fn could_peek(&self, end: usize, since: Moment, shown: &[u8]) -> bool {
        let later = self.boundaries[end].0.iter().rev().copied().filter(|&position| position > since.surely_read);
        later.chain([since.surely_read]).any(|position| {
            let positions = position..position + shown.len();
            positions.end <= self.ends[end ^ 1].offered && shown == bytes(end ^ 1, positions)
        })
    }

    pub fn check_read(&mut self, end: usize, call: &Outcome) {
        let (own, may_have_ended) = (self.ends[end], self.may_have_ended(end));
        let is_possible = match call.result {
            Ok(0) => {
                self.ends[end].ended_at.get_or_insert(own.read);
                may_have_ended && self.owed(call.span) == 0
            }
            Ok(count) if count < call.size && call.flags & (MSG_WAITALL | MSG_PEEK) == MSG_WAITALL => {
                // On a Unix socket, such a read takes the error that ends it.
                self.ends[end].is_told |= self.kind == Kind::Unix && self.may_be_reset();
                may_have_ended || call.has_timed_out() || call.signals.0
            }
            Ok(count) => count <= call.size,
            Err(Errno::AGAIN) => {
                // A known gap: bytes that are sent again leave the ring before a slow network has delivered them.
                let is_settled = call.span[0].settled.is_some() && call.span[0].settled == call.span[1].settled;
                let may_be_late =
                    !is_settled && (own.has_asked || own.has_new_remote_holder || self.ends[end ^ 1].has_resized);
                let was_promised = own
                    .readable_at
                    .is_some_and(|(read, then)| read == own.read && then < call.span[0].time && !may_be_late);
                call.has_timed_out() && self.owed(call.span) == 0 && !was_promised
            }
            Err(Errno::INTR) => call.may_be_interrupted(),
            Err(Errno::CONNRESET) => self.tell(end) && self.owed(call.span) == 0,
            // Aborting disconnects a TCP socket, and shuts it down only afterwards.
            Err(Errno::NOTCONN) => self.kind == Kind::Tcp && self.may_abort(),
            Err(_) => false,
        };
        assert!(is_possible, "no kernel would end a read so: {call:#?} {self:#?}");
    }

    pub fn check_write(&mut self, end: usize, call: &Outcome, may_be_partial: bool) {
        let (own, peer, start) = (self.ends[end], self.ends[end ^ 1], call.span[0]);
        let is_peer_long_gone =
            peer.closed_at.is_some_and(|at| at.max(own.stopped_until) + DEATH_IS_NOTICED < start.time);
        let must_fail = start.has_shut_writing || (self.kind == Kind::Unix && is_peer_long_gone);
        let is_possible = match call.result {
            Ok(count) if must_fail || count == 0 || count > call.size => false,
            Ok(count) if count == call.size || may_be_partial => true,
            Ok(_) => call.has_timed_out() || call.signals.0 || self.may_refuse_writes(end),
            // Bytes that are sent again take room in the kernel.
            Err(Errno::AGAIN) => {
                call.has_timed_out() && (own.writable_at != Some(own.written) || peer.has_asked || own.has_resized)
            }
            Err(Errno::INTR) => call.may_be_interrupted(),
            Err(Errno::PIPE) => self.may_refuse_writes(end),
            Err(Errno::CONNRESET) => self.kind == Kind::Tcp && self.tell(end),
            Err(_) => false,
        };
        assert!(is_possible, "no kernel would end a write so: {call:#?} {self:#?}");
        self.end_write(end, call.result.unwrap_or(0));
    }

    pub fn end_write(&mut self, end: usize, count: usize) {
        let (read, own) = (self.ends[end ^ 1].read, &mut self.ends[end]);
        own.written += count;
        own.offered = own.written;
        assert!(read <= own.written, "a write failed, or was short, although its bytes were delivered");
    }

    fn tell(&mut self, end: usize) -> bool {
        self.ends[end].is_told = true;
        self.may_be_reset()
    }

    pub fn check_poll(&mut self, end: usize, span: [Moment; 2], events: u32, is_writer: bool) {
        let (own, peer) = (self.ends[end], self.ends[end ^ 1]);
        let is_possible = match events & IN {
            0 => self.owed(span) == 0,
            _ => peer.offered > span[0].surely_read || self.may_have_ended(end),
        };
        let is_possible = is_possible
            && (events & RDHUP == 0 || self.may_have_ended(end))
            && (events & ERR == 0 || self.may_be_reset());
        assert!(is_possible, "no kernel would report events {events:#x}: {span:#?} {self:#?}");
        if events & IN != 0 {
            self.ends[end].readable_at = Some((span[0].surely_read, span[1].time));
        }
        if events & OUT != 0 && is_writer {
            self.ends[end].writable_at = Some(own.written);
        }
    }

    pub fn check_unread(&self, end: usize, span: [Moment; 2], count: usize) {
        let possible = self.owed(span)..=self.ends[end ^ 1].offered - span[0].surely_read;
        assert!(possible.contains(&count), "the count of unread bytes is wrong: {count}, and not {possible:?}");
    }

    /// Notes that a holder is killed. A call of its own may have taken an error.
    pub fn kill(&mut self, end: usize, process: usize, is_in_call: bool) {
        self.ends[end].is_killed = true;
        self.ends[end].is_told |= is_in_call;
        self.exported[end].claims.iter_mut().for_each(|claim| claim.is_killed |= claim.process == process);
    }

    /// Notes that the kernel has closed an end's socket. `is_settled` says that all the peer's bytes had arrived.
    pub fn close(&mut self, end: usize, now: Nanos, is_settled: bool) {
        let [own, peer] = self.ends.get_disjoint_mut([end, end ^ 1]).unwrap();
        own.closed_at = Some(now);
        // On TCP, a FIN that came first hides the reset from reads.
        let is_hidden = self.kind == Kind::Tcp && (own.shuts_writing || !is_settled);
        // A known gap: where the writer has to work the reset out, it cannot once it has let go of the channel.
        let is_unseen = (self.kind == Kind::Unix || own.is_killed)
            && (own.has_hung_up || peer.has_handed_over || peer.has_outsiders);
        // A known gap: the writer does not learn how many exported bytes are read.
        // On TCP, the last holder resets the connection, unless a killed one or one without the library hides that it is last.
        let is_exported = own.has_exported && (self.kind == Kind::Unix || own.is_killed || own.has_plain_holder);
        peer.written_at_close =
            if is_hidden || is_unseen || is_exported || peer.ended_at.is_some() { 0 } else { peer.written };
    }

    /// Judges an end whose calls have all returned. One thread may see the end before another reports the reset.
    pub fn check_end(&self, end: usize, has_sent_to_closed: bool) {
        let (own, peer) = (self.ends[end], self.ends[end ^ 1]);
        let Some(ended_at) = own.ended_at.filter(|_| !own.is_told && !own.shuts_reading) else { return };
        // A known gap: a Unix socket cannot be reset, so an abort reaches only those who have the channel.
        if self.kind == Kind::Unix && self.may_abort() && own.has_outsiders {
            return;
        }
        assert!(ended_at >= peer.written, "the stream ended cleanly after a loss: {self:#?}");
        // A known gap: a killed peer's kernel sends a FIN, and answers later bytes with a reset that reads do not show.
        let is_hidden = peer.shuts_writing || (self.kind == Kind::Tcp && peer.is_killed && has_sent_to_closed);
        assert!(
            own.written_at_close <= peer.read || is_hidden,
            "the peer left bytes unread, and there was no reset: {self:#?}"
        );
    }
}
