//! The connection between an exporter and one peer: a [`Channel`] and its doorbell.
//!
//! The channel is mirrored, so a stretch that wraps is still contiguous and can be used in place.
//!
//! A side that leaves in good order says so in the rings' tags. A socket that hangs up without that is a death.

use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::sync::atomic::Ordering::{Acquire, Release};
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Mutex, OnceLock, PoisonError};

use rustix::io::{self, Errno};
use rustix::net::{self, AddressFamily, Shutdown};
use rustix::process::{Pid, getpid};
use tollfree_shm::channel::{self, Channel, Extension, Half};
use tollfree_shm::mapping::Mapping;
use tollfree_shm::policy::Peer;
use tollfree_shm::ring::{Consumer, Corrupt, Producer, SPARE, Span};
use tollfree_shm::sleep::{SleepToken, Sleeper};
use tollfree_shm::window::{ReadOnly, Window};
use tollfree_sys::{CachePadded, Kernel, Linux, arch, unix};

use crate::{overflow, seqlock};

/// The one flag in a ring's tag. Either end may raise it, and nothing is published afterwards.
const ENDED: u32 = 1;
/// The one flag in a side's status: it has opened the link.
const JOINED: u32 = 1;

/// Beside each tail lies a copy of the last record, under a [`seqlock`]. The stamp is that record's position, plus one
/// if it fit.
const STAMP: usize = 4;
const SHORT: usize = SPARE - STAMP;

/// Why nothing more will come from a peer, or go to it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fault {
    /// One side left in good order.
    Closed,
    /// The peer's process ended.
    Died,
    /// The peer broke the protocol.
    Garbage,
}

impl From<Corrupt> for Fault {
    fn from(_: Corrupt) -> Self {
        Self::Garbage
    }
}

/// What a sleeper is to be woken for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Want {
    /// Bytes to read.
    Bytes,
    /// Room to write.
    Room,
    /// Whichever comes first.
    Either,
}

/// A link adds one word to each half of the channel's header, whose meaning is its user's.
#[derive(Debug)]
struct Layout(CachePadded<AtomicU64>);

// SAFETY: it is one atomic.
#[allow(unsafe_code)]
unsafe impl Extension for Layout {
    const MIRRORED: bool = true;
}

/// One side of a link. The caller keeps the positions, so that threads can lock the two directions apart.
#[derive(Debug)]
pub struct Link {
    channel: Channel<Layout>,
    /// The doorbell.
    socket: OwnedFd,
    hung_up: AtomicBool,
    /// The process that may end it, unless it was abandoned.
    creator: Option<Pid>,
    /// Set if this side takes an [`overflow`]. The lock covers reading the socket, so no thread has one half taken.
    overflow: OnceLock<Mutex<Option<Mapping<ReadOnly>>>>,
}

impl Link {
    /// Makes one side, and the file and the socket from which a peer can [`open`](Self::open) the other.
    pub fn create() -> io::Result<(Self, [OwnedFd; 2])> {
        let (channel, file) = Channel::create(c"tollfree-link")?;
        let (near, far) = unix::pair()?;
        Ok((Self::new(channel, near.into()), [file.into(), far.into()]))
    }

    /// Joins a link that a peer made. What is not one is refused with `INVAL`.
    pub fn open(file: BorrowedFd<'_>, socket: OwnedFd) -> io::Result<Self> {
        if net::sockopt::socket_domain(&socket) != Ok(AddressFamily::UNIX) {
            return Err(Errno::INVAL);
        }
        let link = Self::new(Channel::open(file, 1)?, socket);
        link.outgoing().declare(JOINED);
        // The maker may be waiting for this. The fence in `wake` orders it after the flag.
        link.wake(&link.outgoing().sleepers.reader);
        Ok(link)
    }

    fn new(channel: Channel<Layout>, socket: OwnedFd) -> Self {
        channel.own().note_cpu(&Linux);
        let (hung_up, overflow) = Default::default();
        Self { channel, socket, hung_up, creator: Some(getpid()), overflow }
    }

    #[inline]
    fn outgoing(&self) -> &Half<Layout> {
        self.channel.own()
    }

    #[inline]
    fn incoming(&self) -> &Half<Layout> {
        self.channel.peer()
    }

    #[inline]
    fn outgoing_window(&self, span: Span) -> Window<'_> {
        self.channel.outgoing(span)[0]
    }

    /// Where the next bytes go: `most` of them or as many as fit, and `None` until `least` do.
    #[inline]
    pub fn room(&self, producer: &mut Producer, least: usize, most: usize) -> Result<Option<Window<'_>>, Fault> {
        let hung_up = self.has_hung_up();
        if let Some(fault) = ending(producer.tag(&self.outgoing().ring)?, hung_up) {
            return Err(fault);
        }
        let span = producer.room(&self.outgoing().ring, most)?;
        Ok((span.size() >= least).then(|| self.outgoing_window(span)))
    }

    /// As `room`, for a record that is published at once.
    ///
    /// While there is room, it leaves `publish` to find out whether the peer has left. Looking first would fetch the
    /// tail's cache line twice, once to read it and once to write it.
    #[inline]
    pub fn room_for_record(&self, producer: &mut Producer, size: usize) -> Result<Option<Window<'_>>, Fault> {
        match producer.room(&self.outgoing().ring, size) {
            Ok(span) if span.size() == size && !self.has_hung_up() => Ok(Some(self.outgoing_window(span))),
            _ => self.room(producer, size, size),
        }
    }

    /// The first `size` bytes of the last `room` again, for a writer that fills it in several steps.
    pub fn last_room(&self, producer: &Producer, size: usize) -> Window<'_> {
        self.outgoing_window(producer.last_room(size))
    }

    /// How many of the bytes that were published the peer has still to consume.
    pub fn unconsumed(&self, producer: &mut Producer) -> Result<usize, Fault> {
        Ok(producer.unconsumed(&self.outgoing().ring)?.size())
    }

    /// Publishes the first `count` bytes of the last `room`. Returns whether that woke the peer.
    #[inline]
    pub fn publish(&self, producer: &mut Producer, count: usize) -> Result<bool, Fault> {
        let half = self.outgoing();
        if !producer.publish(&half.ring, count, 0, 0) {
            return Err(ending(producer.tag(&half.ring)?, false).unwrap_or(Fault::Garbage));
        }
        Ok(self.wake(&half.sleepers.reader))
    }

    /// The bytes that have come and, if no more will, why.
    #[inline]
    pub fn unread(&self, consumer: &Consumer) -> Result<(Window<'_>, Option<Fault>), Fault> {
        // In this order, the last bytes of a peer that died are never missed.
        let (hung_up, ring) = (self.has_hung_up(), &self.incoming().ring);
        let state = ring.state();
        Ok((self.channel.incoming(consumer.unread(ring, state)?)[0], ending(state.tag(), hung_up)))
    }

    /// How many bytes have come. A peer that broke the protocol has sent none.
    pub fn unread_size(&self, consumer: &Consumer) -> usize {
        self.unread(consumer).map_or(0, |(unread, _)| unread.size())
    }

    /// As `publish`, for a record that fills `size` bytes of `room` and of which the first `used` matter.
    ///
    /// A short one is also copied beside the tail, which saves a reader that was waiting for it a second cache miss.
    /// A ring must carry only records or none, and their sizes must be even.
    #[inline]
    pub fn publish_record(&self, producer: &mut Producer, room: Window<'_>, used: usize) -> Result<bool, Fault> {
        let (spare, is_short) = (self.outgoing().ring.spare(), used <= SHORT);
        let stamp = producer.position() | u32::from(is_short);
        let write_copy = || {
            if is_short {
                spare.skip(STAMP).copy_from(room.take(used));
            }
        };
        seqlock::write(|| spare.write(&stamp.to_le_bytes()), write_copy);
        self.publish(producer, room.size())
    }

    /// Consumes the next record, if one has come. Also returns whether that woke the peer.
    ///
    /// `decode` copies a record out of the start of a window, and gives its size. It may be shown a torn one first.
    #[inline(always)]
    pub fn take_record<T>(
        &self,
        consumer: &mut Consumer,
        decode: impl Fn(Window<'_>) -> Result<(T, usize), Fault>,
    ) -> Result<Option<(T, bool)>, Fault> {
        let spare = self.incoming().ring.spare();
        // The second line then travels beside the tail's, and not after it.
        arch::prefetch(spare.as_ptr().addr() + 64);
        let (unread, fault) = self.unread(consumer)?;
        if unread.size() == 0 {
            return fault.map_or(Ok(None), Err);
        }
        let is_copied = || {
            let mut stamp = [0; STAMP];
            spare.read(&mut stamp);
            u32::from_le_bytes(stamp) == consumer.position() | 1
        };
        let (record, size) = match seqlock::read(is_copied, || decode(spare.skip(STAMP))) {
            Some(decoded) => decoded?,
            None => decode(unread)?,
        };
        if size > unread.size() {
            return Err(Fault::Garbage);
        }
        Ok(Some((record, self.consume(consumer, size))))
    }

    /// Gives back the first `count` unread bytes. Returns whether that woke the peer.
    #[inline]
    pub fn consume(&self, consumer: &mut Consumer, count: usize) -> bool {
        consumer.consume(&self.incoming().ring, count);
        self.wake(&self.incoming().sleepers.writer)
    }

    /// This side's word, and the peer's. Both start as zero, and a proxy carries neither.
    #[inline]
    pub fn words(&self) -> [&AtomicU64; 2] {
        [&self.outgoing().extension.0, &self.incoming().extension.0]
    }

    /// Wakes a peer that wants bytes, after a change outside the ring. Returns whether it was asleep.
    #[inline]
    pub fn wake_reader(&self) -> bool {
        self.wake(&self.outgoing().sleepers.reader)
    }

    /// Wakes the peer if it has announced a sleep, and returns whether it had.
    #[inline]
    fn wake(&self, sleeper: &Sleeper) -> bool {
        self.outgoing().note_cpu(&Linux);
        let is_asleep = sleeper.claim().is_some();
        if is_asleep {
            self.notify();
        }
        is_asleep
    }

    #[cold]
    fn notify(&self) {
        channel::notify(&Linux, self.socket.as_raw_fd());
    }

    /// Asks for a wake-up. Call [`fence`](tollfree_shm::sleep::fence), look again, and then wait for the socket.
    pub fn announce(&self, want: Want) {
        if want != Want::Room {
            self.incoming().sleepers.reader.announce(SleepToken::ALWAYS);
        }
        if want != Want::Bytes {
            self.outgoing().sleepers.writer.announce(SleepToken::ALWAYS);
        }
    }

    /// Withdraws every announcement of this side.
    pub fn retract(&self) {
        for sleeper in [&self.incoming().sleepers.reader, &self.outgoing().sleepers.writer] {
            if sleeper.is_announced() {
                sleeper.retract(SleepToken::ALWAYS);
            }
        }
    }

    /// Reads the wake-ups that are in the doorbell.
    pub fn drain_doorbell(&self) {
        match self.overflow.get() {
            Some(kept) => {
                overflow::receive(self.as_fd(), &mut kept.lock().unwrap_or_else(PoisonError::into_inner));
            }
            None => _ = channel::drain(&Linux, self.socket.as_raw_fd()),
        }
    }

    /// Has this side keep an [`overflow`] that comes, and not discard it. Call it before the first `drain_doorbell`.
    pub fn expect_overflow(&self) {
        self.overflow.get_or_init(Mutex::default);
    }

    /// The records that follow the ring's last, if there are any. Call it once the peer has closed.
    #[cold]
    pub fn take_overflow(&self) -> Option<Mapping<ReadOnly>> {
        let mut kept = self.overflow.get()?.lock().unwrap_or_else(PoisonError::into_inner);
        // A socket holds a few hundred wake-ups. A peer that goes on sending them must not keep the caller here.
        for _ in 0..1024 {
            if kept.is_some() || !overflow::receive(self.as_fd(), &mut kept) {
                break;
            }
        }
        kept.take()
    }

    /// A number that changes when the peer writes or reads.
    pub(crate) fn progress(&self) -> u32 {
        self.incoming().ring.state().tail().wrapping_add(self.outgoing().ring.head_hint())
    }

    /// Asks the kernel whether the socket hung up, and records it.
    #[cold]
    pub fn probe(&self) {
        if Linux.poll([(self.socket.as_raw_fd(), libc::POLLRDHUP as u32)], 0) != [0] {
            self.note_hang_up();
        }
    }

    /// Records that the socket hung up.
    pub fn note_hang_up(&self) {
        // Release: pairs with `has_hung_up`.
        self.hung_up.store(true, Release);
    }

    /// Whether a hang-up was recorded.
    #[inline]
    pub fn has_hung_up(&self) -> bool {
        // Acquire: pairs with `note_hang_up`, so all that the peer published is seen.
        self.hung_up.load(Acquire)
    }

    /// Whether the peer ever opened its side. Opening it wakes a sleeper that wants bytes.
    pub fn was_joined(&self) -> bool {
        self.incoming().has_declared(JOINED)
    }

    /// What a waiter can hope of the peer, given whether this thread has just woken one.
    #[inline]
    pub fn peer_state(&self, woke_peer: bool) -> Peer {
        self.channel.peer_state(&Linux, woke_peer)
    }

    /// Says that this side will write no more.
    pub fn finish_writing(&self) {
        self.end(self.outgoing(), &self.outgoing().sleepers.reader);
    }

    /// Refuses whatever the peer has not published yet.
    pub fn finish_reading(&self) {
        self.end(self.incoming(), &self.incoming().sleepers.writer);
    }

    fn end(&self, half: &Half<Layout>, sleeper: &Sleeper) {
        // A forked child that drops its copy must not end its parent's link.
        if Some(getpid()) == self.creator {
            half.ring.raise(ENDED);
            self.wake(sleeper);
        }
    }

    /// Leaves in good order. What has come already can still be read.
    pub fn close(&self) {
        self.finish_writing();
        self.finish_reading();
        if Some(getpid()) == self.creator {
            let _ = net::shutdown(&self.socket, Shutdown::Both);
        }
    }

    /// Breaks the protocol, on behalf of a peer that did.
    pub fn break_protocol(&self) {
        self.outgoing().ring.raise(!ENDED);
        self.wake(&self.outgoing().sleepers.reader);
    }

    /// Leaves as a process that dies would, on behalf of one that did.
    pub fn abandon(mut self) {
        self.creator = None;
        let _ = net::shutdown(&self.socket, Shutdown::Both);
    }
}

#[inline]
fn ending(tag: u32, hung_up: bool) -> Option<Fault> {
    match tag {
        0 => hung_up.then_some(Fault::Died),
        ENDED => Some(Fault::Closed),
        _ => Some(Fault::Garbage),
    }
}

impl AsFd for Link {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}

impl Drop for Link {
    fn drop(&mut self) {
        self.close();
    }
}
