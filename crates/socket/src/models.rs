//! The order of bytes, several readers and resending under loom, which tries every interleaving and permitted stale load.
//!
//! Run them with `RUSTFLAGS="--cfg loom" cargo test -p tollfree-socket --lib models`. The bytes of a stream are their own
//! positions, so one that is lost, repeated or out of order shows.

#![allow(unsafe_code)] // loom's cell checks each access that is made through it.

use std::prelude::rust_2024::*;

use loom::cell::UnsafeCell;
use loom::sync::Arc;
use loom::sync::atomic::AtomicUsize;
use loom::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use loom::thread;

use crate::layout::Half;
use crate::order::{Claim, Next, Receiver, Route, Sender};
use crate::resend;

/// One direction of a connection.
#[derive(Default)]
struct Stream {
    half: Half,
    ring: [UnsafeCell<u8>; 4],
    kernel: [UnsafeCell<u8>; 4],
    /// How many bytes the kernel has taken. Release and acquire, as the socket's lock would be.
    sent: AtomicUsize,
}

fn put(cell: &UnsafeCell<u8>, byte: u8) {
    // SAFETY: loom fails the test if this races.
    cell.with_mut(|cell| unsafe { *cell = byte });
}

fn get(cell: &UnsafeCell<u8>) -> u8 {
    // SAFETY: loom fails the test if this races.
    cell.with(|cell| unsafe { *cell })
}

impl Stream {
    /// Writes by the ring if it is open or can be opened, and otherwise by the kernel.
    fn write(&self, sender: &mut Sender, byte: u8) {
        let is_open = match sender.route(&self.half).unwrap() {
            Route::Ring => true,
            Route::Invited => self.half.ring.count() == sender.kernel_position() && sender.open(&self.half),
            Route::Kernel => false,
        };
        if is_open {
            put(&self.ring[sender.room(&self.half, 1).unwrap().offset()], byte);
        }
        if !is_open || !sender.publish(&self.half, 1) {
            self.spill(sender, byte);
        }
    }

    fn spill(&self, sender: &mut Sender, byte: u8) {
        sender.close(&self.half);
        // Relaxed: only the writer stores it.
        let sent = self.sent.load(Relaxed);
        put(&self.kernel[sent], byte);
        self.sent.store(sent + 1, Release);
        sender.sent_by_kernel(1);
    }
}

#[derive(Default)]
struct Reader {
    receiver: Receiver,
    from_kernel: usize,
    bytes: Vec<u8>,
}

impl Reader {
    fn invited(stream: &Stream) -> Self {
        let mut reader = Self::default();
        reader.receiver.invite(&stream.half);
        reader
    }

    /// Takes a byte from the ring, unless another is quicker. Returns what it found.
    fn read_ring(&mut self, stream: &Stream) -> Next {
        let next = self.receiver.next(&stream.half).unwrap();
        if let Next::Ring(span) = next {
            let byte = get(&stream.ring[span.offset()]);
            self.bytes.extend(self.receiver.take(&stream.half, 1).then_some(byte));
        }
        next
    }

    /// Takes a byte if there is one, as `gather` does.
    fn read(&mut self, stream: &Stream) {
        if self.read_ring(stream) == Next::Kernel {
            self.receiver.withdraw(&stream.half);
            if self.read_ring(stream) == Next::Kernel && stream.sent.load(Acquire) > self.from_kernel {
                self.bytes.push(get(&stream.kernel[self.from_kernel]));
                self.from_kernel += 1;
                self.receiver.received_from_kernel(1);
            }
            if !self.receiver.is_sealed() {
                self.receiver.invite(&stream.half);
            }
        } else if let Claim::Repeated(count) = self.receiver.claim() {
            // Relaxed: the answer must have released the bytes.
            assert!(stream.sent.load(Relaxed) >= count as usize, "the answer came before its bytes");
            assert!(self.receiver.change_claim(&stream.half, Claim::None));
            self.from_kernel += count as usize;
        }
    }

    fn expect_in_all(mut self, stream: &Stream, count: u8) {
        (0..=count).for_each(|_| self.read(stream));
        assert_eq!(self.bytes, Vec::from_iter(0..count));
    }
}

fn check(model: impl Fn() + Send + Sync + 'static) {
    let mut builder = loom::model::Builder::new();
    builder.preemption_bound = Some(3);
    builder.check(model);
}

/// A writer puts each byte into the kernel if it `spills`, and else into the ring if it can, while the reader does this.
fn alternate<const COUNT: usize>(spills: [bool; COUNT], race: fn(&mut Reader, &Stream)) {
    check(move || {
        let stream = Arc::new(Stream::default());
        let (mut reader, far) = (Reader::invited(&stream), stream.clone());
        let racer = thread::spawn(move || {
            race(&mut reader, &far);
            reader
        });
        let sender = &mut Sender::default();
        for (byte, spills) in (0..).zip(spills) {
            if spills { stream.spill(sender, byte) } else { stream.write(sender, byte) }
        }
        racer.join().unwrap().expect_in_all(&stream, COUNT as u8);
    });
}

#[test]
fn bytes_keep_their_order_as_the_ring_opens_and_closes() {
    alternate([false, true, false, true], |reader, stream| (0..2).for_each(|_| reader.read(stream)));
    alternate([true, false, true], |reader, stream| (0..2).for_each(|_| reader.read(stream)));
}

#[test]
fn bytes_keep_their_order_across_a_seal() {
    alternate([false, false, true], |reader, stream| {
        reader.read(stream);
        reader.receiver.seal(&stream.half);
        reader.read(stream);
    });
}

/// A reader that withdraws and then finds the ring empty sleeps in the kernel, where only the kernel's bytes can wake it.
#[test]
fn no_byte_takes_the_ring_after_a_withdrawal() {
    check(|| {
        let stream = Arc::new(Stream::default());
        let (mut reader, far) = (Reader::invited(&stream), stream.clone());
        let writer = thread::spawn(move || {
            let sender = &mut Sender::default();
            (0..2).for_each(|byte| far.write(sender, byte));
        });
        reader.receiver.withdraw(&stream.half);
        let seen = reader.receiver.next(&stream.half).unwrap().span().size();
        writer.join().unwrap();
        // Relaxed: the join has ordered it.
        assert_eq!(seen + stream.sent.load(Relaxed), 2);
        reader.expect_in_all(&stream, 2);
    });
}

#[test]
fn two_readers_of_a_sealed_ring_get_each_byte_once() {
    check(|| {
        let stream = Arc::new(Stream::default());
        let (mut first, mut sender, far) = (Reader::invited(&stream), Sender::default(), stream.clone());
        (0..3).for_each(|byte| stream.write(&mut sender, byte));
        let second = thread::spawn(move || {
            let mut second = Reader { receiver: Receiver::take_over(&far.half), ..Reader::default() };
            (0..2).for_each(|_| _ = second.read_ring(&far));
            second.bytes
        });
        (0..2).for_each(|_| _ = first.read_ring(&stream));
        let mut bytes = second.join().unwrap();
        while first.read_ring(&stream) != Next::Kernel {}
        assert!(bytes.is_sorted() && first.bytes.is_sorted());
        bytes.extend(first.bytes);
        bytes.sort_unstable();
        assert_eq!(bytes, [0, 1, 2]);
    });
}

/// The kernel takes up to `room` of two bytes that are sent again, and then a third, while the reader reads.
fn resend_beside_a_read(room: usize) {
    check(move || {
        let stream = Arc::new(Stream::default());
        let (mut reader, mut sender, far) = (Reader::invited(&stream), Sender::default(), stream.clone());
        (0..2).for_each(|byte| stream.write(&mut sender, byte));
        let writer = thread::spawn(move || {
            sender.seal(&far.half);
            let head = Claim::update(&far.half, |_| Some(Claim::Resending)).unwrap();
            let unread = sender.producer().since(head.position()).unwrap();
            let resent = unread.size().min(room);
            (0..resent).for_each(|index| far.spill(&mut sender, get(&far.ring[unread.offset() + index])));
            resend::answer(&far.half, head.position(), unread.size(), resent);
            far.spill(&mut sender, 2);
        });
        (0..3).for_each(|_| reader.read(&stream));
        writer.join().unwrap();
        reader.expect_in_all(&stream, 3);
    });
}

#[test]
fn a_resend_that_races_a_read_repeats_and_loses_nothing() {
    (0..=2).for_each(resend_beside_a_read);
}
