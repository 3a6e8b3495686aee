//! Publishers and subscribers.

use std::ffi::{c_char, c_int};
use std::io;

use libc::EINVAL;
use tollfree::job::{Frame, Loan, Publisher, SlowReader, Subscriber};

use super::calls::{answer, handle, polling, status, waiting};
use crate::arguments::{Out, free, given, text};
use crate::failure::{Result, refuse};

export!(tollfree_publisher_new, tollfree_publisher_free, tollfree_publisher_loan, tollfree_publisher_publish);
export!(tollfree_publisher_wait_for_readers, tollfree_publisher_flush);
export!(tollfree_subscriber_open, tollfree_subscriber_open_waiting, tollfree_subscriber_free);
export!(tollfree_subscriber_receive, tollfree_subscriber_poll, tollfree_subscriber_release);

/// An owner, and the one borrow of it that C may be holding.
struct Lender<O, B> {
    borrow: Option<B>,
    owner: *mut O,
}

type CPublisher = Lender<Publisher, Loan<'static>>;
type CSubscriber = Lender<Subscriber, Frame<'static>>;

impl<O, B> Lender<O, B> {
    fn new(owner: O) -> Self {
        Self { borrow: None, owner: Box::into_raw(Box::new(owner)) }
    }

    /// Ends the borrow. What the caller borrows from the result must go into `borrow`, or end with the call.
    #[inline]
    unsafe fn owner(&mut self) -> &'static mut O {
        self.borrow = None;
        &mut *self.owner
    }
}

impl<O, B> Drop for Lender<O, B> {
    fn drop(&mut self) {
        self.borrow = None;
        // SAFETY: it came from a box, and nothing borrows it any more.
        drop(unsafe { Box::from_raw(self.owner) });
    }
}

/// `tollfree_frame`.
#[repr(C)]
struct CFrame {
    bytes: *const u8,
    length: usize,
    sequence: u64,
    missed: u64,
}

unsafe extern "C" fn tollfree_publisher_new(
    name: *const c_char,
    length: usize,
    depth: usize,
    slow: c_int,
) -> *mut CPublisher {
    handle(|| {
        let slow_reader = match slow {
            1 => SlowReader::HoldsBack,
            2 => SlowReader::Misses,
            _ => return refuse(EINVAL, format!("slow_reader is {slow}, which is none of the header's")),
        };
        Ok(Lender::new(Publisher::new(text(name, "name")?, length, depth, slow_reader)?))
    })
}

extern "C" fn tollfree_publisher_free(publisher: Option<Box<CPublisher>>) -> c_int {
    free(publisher, "publisher")
}

unsafe extern "C" fn tollfree_publisher_loan(publisher: Option<&mut CPublisher>) -> *mut u8 {
    answer(|| {
        let publisher = given(publisher, "publisher")?;
        let loan = waiting(|| publisher.owner().loan())?;
        Ok(publisher.borrow.insert(loan).as_mut_ptr())
    })
}

extern "C" fn tollfree_publisher_publish(publisher: Option<&mut CPublisher>, length: usize) -> i64 {
    answer(|| match given(publisher, "publisher")?.borrow.take() {
        Some(loan) => Ok(loan.publish(length)?.cast_signed()),
        None => refuse(EINVAL, "the publisher has no buffer on loan"),
    })
}

unsafe extern "C" fn tollfree_publisher_wait_for_readers(publisher: Option<&mut CPublisher>, count: usize) -> c_int {
    answer(|| {
        let publisher = given(publisher, "publisher")?.owner();
        waiting(|| publisher.wait_for_readers(count)).map(|()| publisher.readers() as c_int)
    })
}

unsafe extern "C" fn tollfree_publisher_flush(publisher: Option<&mut CPublisher>) -> c_int {
    status(|| given(publisher, "publisher").and_then(|publisher| waiting(|| publisher.owner().flush())))
}

unsafe fn subscribe(address: *const c_char, open: fn(&str) -> io::Result<Subscriber>) -> *mut CSubscriber {
    handle(|| text(address, "address").and_then(|address| waiting(|| open(address))).map(Lender::new))
}

unsafe extern "C" fn tollfree_subscriber_open(address: *const c_char) -> *mut CSubscriber {
    subscribe(address, Subscriber::open)
}

unsafe extern "C" fn tollfree_subscriber_open_waiting(address: *const c_char) -> *mut CSubscriber {
    subscribe(address, Subscriber::open_waiting)
}

extern "C" fn tollfree_subscriber_free(subscriber: Option<Box<CSubscriber>>) -> c_int {
    free(subscriber, "subscriber")
}

#[inline]
unsafe fn next_frame(
    subscriber: Option<&mut CSubscriber>,
    place: Out<CFrame>,
    take: impl FnOnce(&'static mut Subscriber) -> Result<Frame<'static>>,
) -> c_int {
    status(|| {
        let (subscriber, place) = (given(subscriber, "subscriber")?, given(place, "frame")?);
        let frame = take(subscriber.owner())?;
        place.write(CFrame {
            bytes: frame.as_ptr(),
            length: frame.len(),
            sequence: frame.sequence(),
            missed: frame.missed(),
        });
        subscriber.borrow = Some(frame);
        Ok(())
    })
}

unsafe extern "C" fn tollfree_subscriber_receive(subscriber: Option<&mut CSubscriber>, frame: Out<CFrame>) -> c_int {
    next_frame(subscriber, frame, |subscriber| waiting(|| subscriber.receive()))
}

unsafe extern "C" fn tollfree_subscriber_poll(subscriber: Option<&mut CSubscriber>, frame: Out<CFrame>) -> c_int {
    next_frame(subscriber, frame, |subscriber| polling(|| subscriber.poll()))
}

extern "C" fn tollfree_subscriber_release(subscriber: Option<&mut CSubscriber>) -> c_int {
    status(|| given(subscriber, "subscriber").map(|subscriber| subscriber.borrow = None))
}
