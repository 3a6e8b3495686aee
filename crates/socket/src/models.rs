//! Epochs and resending under loom, which tries every interleaving and permitted stale load.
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
use crate::order::{Next, Receiver, Route, Sender};
use crate::resend::{self, ASKED, DONE, IDLE, SENDING};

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
            Route::Invited => sender.open(&self.half).unwrap(),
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
        let sent = self.sent.load(Relaxed);
        put(&self.kernel[sent], byte);
        self.sent.store(sent + 1, Release);
        sender.sent_by_kernel(Some(&self.half), 1);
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

    /// Takes a byte if there is one, as `gather` does. Only a look that `asks` the kernel finds an uncounted byte.
    fn read(&mut self, stream: &Stream, asks: bool) -> bool {
        let is_queued = asks && stream.sent.load(Acquire) > self.from_kernel;
        let may_receive = match self.receiver.next(&stream.half).unwrap() {
            Next::Ring(span) => {
                self.bytes.push(get(&stream.ring[span.offset()]));
                self.receiver.consume(&stream.half, 1);
                return true;
            }
            Next::Nothing => false,
            Next::Spilled(known) => known > 0 || is_queued,
            Next::Before(..) | Next::Kernel => true,
        };
        let receives = may_receive && stream.sent.load(Acquire) > self.from_kernel;
        if receives {
            self.bytes.push(get(&stream.kernel[self.from_kernel]));
            self.from_kernel += 1;
            self.receiver.received_from_kernel(1);
        }
        receives
    }

    fn expect_in_all(mut self, stream: &Stream, count: u8) {
        while self.read(stream, true) {}
        assert_eq!(self.bytes, Vec::from_iter(0..count));
    }
}

/// A writer goes from the ring to the kernel and back, while the reader does this.
fn alternate(race: fn(&mut Reader, &Stream)) {
    let mut model = loom::model::Builder::new();
    model.preemption_bound = Some(3);
    model.check(move || {
        let stream = Arc::new(Stream::default());
        let (mut reader, far) = (Reader::invited(&stream), stream.clone());
        let racer = thread::spawn(move || {
            race(&mut reader, &far);
            reader
        });
        let sender = &mut Sender::default();
        stream.write(sender, 0);
        stream.spill(sender, 1);
        stream.write(sender, 2);
        stream.spill(sender, 3);
        racer.join().unwrap().expect_in_all(&stream, 4);
    });
}

#[test]
fn bytes_keep_their_order_across_epochs() {
    alternate(|reader, stream| (0..2).for_each(|_| _ = reader.read(stream, false)));
    alternate(|reader, stream| (0..2).for_each(|_| _ = reader.read(stream, true)));
}

#[test]
fn bytes_keep_their_order_across_a_seal() {
    alternate(|reader, stream| {
        reader.read(stream, false);
        reader.receiver.seal(&stream.half);
        reader.read(stream, false);
    });
}

#[test]
fn a_request_to_resend_is_withdrawn_or_served_from_the_readers_head() {
    loom::model(|| {
        let stream = Arc::new(Stream::default());
        let (mut reader, mut sender, far) = (Reader::invited(&stream), Sender::default(), stream.clone());
        (0..2).for_each(|byte| stream.write(&mut sender, byte));
        let writer = thread::spawn(move || {
            if resend::step(&far.half, ASKED, SENDING) {
                sender.seal(&far.half);
                let unread = sender.unconsumed(&far.half).unwrap();
                (0..unread.size()).for_each(|index| far.spill(&mut sender, get(&far.ring[unread.offset() + index])));
                resend::answer(&far.half, unread.size());
            }
        });
        // The seal comes first, so that only the request releases the head.
        reader.receiver.seal(&stream.half);
        assert!(reader.read(&stream, false) && resend::step(&stream.half, IDLE, ASKED));
        thread::yield_now();
        if !resend::step(&stream.half, ASKED, IDLE) {
            let answer = loop {
                match resend::state(&stream.half).checked_sub(DONE) {
                    Some(answer) => break answer,
                    None => thread::yield_now(),
                }
            };
            // The answer must not come before the byte.
            assert_eq!((answer, get(&stream.kernel[0])), (1, 1));
            reader.receiver.resent(&stream.half, answer as usize);
        }
        reader.read(&stream, false);
        writer.join().unwrap();
        reader.expect_in_all(&stream, 2);
    });
}
