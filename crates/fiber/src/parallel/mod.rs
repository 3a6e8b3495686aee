//! A loop across the clients of a group.

#![allow(unsafe_code)] // Lending out the parts of a slice.

pub mod chunks;
mod run;

use std::ops::Range;
use std::panic::Location;
use std::{io, slice};

use crate::deadline::interrupted;
use crate::group::Member;
use crate::parallel::chunks::{Chunks, Partition};
use crate::parallel::run::Body;
use crate::running::on_fiber;
use crate::scheduler::{self, Scheduler};
use crate::sequential::is_sequential;

/// The start of a slice whose parts go to other threads.
struct Items<T>(*mut T);

// SAFETY: each item is lent to one thread, as a `&mut T` could be.
unsafe impl<T: Send> Sync for Items<T> {}

impl<T> Items<T> {
    fn at(&self, index: usize) -> *mut T {
        self.0.wrapping_add(index)
    }
}

/// Cuts `items` into chunks, and has the clients of the caller's group call `body` with each chunk and the index of its
/// first item. For a loop over indices alone, pass `&mut vec![(); count]`, which takes no memory.
///
/// Each client runs its chunks on one new fiber, which yields between them. As in a [`scope`](crate::scope()), a failure
/// cancels the rest and is reported, the caller's cancellation and deadline reach them, and all have ended when this
/// returns. No chunk begins once the loop has been stopped, so only `Ok` says that all have run.
///
/// Off a fiber, and under [`sequentially`](crate::sequentially), the caller runs the chunks in order.
///
/// ```
/// # use tollfree_fiber as tollfree;
/// let mut squares = vec![0; 1000];
/// tollfree::parallel_for(&mut squares, tollfree::Chunks::Dynamic(64), |first, chunk| {
///     (first..).zip(chunk).for_each(|(index, square)| *square = index * index);
///     Ok(())
/// })?;
/// assert_eq!(squares[999], 998_001);
/// # std::io::Result::Ok(())
/// ```
///
/// # Errors
///
/// `InvalidInput` for chunks of size 0. Otherwise the first error of `body`, the cancellation or the deadline, or that
/// a client has no room for a stack.
///
/// # Panics
///
/// If `body` panics.
#[track_caller]
pub fn parallel_for<T: Send>(
    items: &mut [T],
    chunks: Chunks,
    body: impl Fn(usize, &mut [T]) -> io::Result<()> + Sync,
) -> io::Result<()> {
    let len = items.len();
    let items = Items(items.as_mut_ptr());
    // SAFETY: `over_ranges` gives ranges within `len` that do not overlap, each once, and only until it returns.
    let lend = |range: Range<usize>| unsafe { slice::from_raw_parts_mut(items.at(range.start), range.len()) };
    over_ranges(len, chunks, &|range| body(range.start, lend(range)), Location::caller())
}

fn over_ranges(len: usize, chunks: Chunks, body: &Body<'_>, at: &'static Location<'static>) -> io::Result<()> {
    let group_size = |own: &Scheduler| own.member().map(Member::group_size);
    let clients = if on_fiber() { scheduler::with(group_size).flatten() } else { None };
    let partition = Partition::new(len, chunks, clients.unwrap_or(1))?;
    match clients {
        Some(_) if !is_sequential() => run::run(partition, body, at),
        _ => (0..partition.count).try_for_each(|number| {
            interrupted()?;
            body(partition.range(number))
        }),
    }
}
