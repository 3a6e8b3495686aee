//! Ending the redirected calls that are parked on a descriptor when a sibling closes it. They fail with `EBADF`.

use std::cell::RefCell;
use std::io;
use std::ops::RangeInclusive;
use std::os::fd::RawFd;

use tollfree_fiber::{self as fiber, FiberId};
use tollfree_sys::{Errno, Kernel, Linux};

/// What a client knows of one descriptor number.
#[derive(Default)]
struct Number {
    parked: Vec<FiberId>,
    closes: u32,
}

thread_local! {
    /// It reaches as far as the highest open descriptor that a redirected call has used.
    static NUMBERS: RefCell<Vec<Number>> = const { RefCell::new(Vec::new()) };
}

/// `None` for a number that is not open, which may be huge.
#[inline]
fn with_number<T>(fd: RawFd, f: impl FnOnce(&mut Number) -> T) -> Option<T> {
    let index = usize::try_from(fd).ok()?;
    NUMBERS.with_borrow_mut(|numbers| {
        if index >= numbers.len() {
            Linux.is_close_on_exec(fd).ok()?;
            numbers.resize_with(index + 1, Number::default);
        }
        Some(f(&mut numbers[index]))
    })
}

/// A count that changes when this thread closes `fd`.
pub fn closes(fd: RawFd) -> u32 {
    with_number(fd, |number| number.closes).unwrap_or(0)
}

/// Makes a call that parks on `fd`. A result that beats the close is still delivered.
#[inline]
pub fn parked_on<T>(fd: RawFd, call: impl FnOnce() -> io::Result<T>) -> io::Result<T> {
    let Some(id) = fiber::current_id() else { return call() };
    with_number(fd, |number| number.parked.push(id));
    let outcome = fiber::expirable(call);
    // `before_close` has emptied the list if the fiber is no longer in it.
    let was_closed = with_number(fd, |number| {
        number.parked.iter().position(|&parked| parked == id).map(|at| number.parked.swap_remove(at)).is_none()
    });
    outcome.map_err(|error| if was_closed == Some(true) { Errno::BADF.into() } else { error })
}

/// Like [`parked_on`], for a wait after which the caller would try again, on whatever has the number by then.
#[inline]
pub fn waiting_for<T>(fd: RawFd, wait: impl FnOnce() -> io::Result<T>) -> io::Result<T> {
    let before = closes(fd);
    let outcome = parked_on(fd, wait)?;
    if closes(fd) == before { Ok(outcome) } else { Err(Errno::BADF.into()) }
}

/// Interrupts the calls that are parked on these numbers.
pub fn before_close(closed: RangeInclusive<usize>) {
    // The runtime's own closes come here too, and so do those of a thread that is ending.
    let _ = NUMBERS.try_with(|numbers| {
        let Ok(mut numbers) = numbers.try_borrow_mut() else { return };
        for number in numbers.iter_mut().take(closed.end().saturating_add(1)).skip(*closed.start()) {
            number.closes = number.closes.wrapping_add(1);
            number.parked.drain(..).for_each(fiber::expire);
        }
    });
}
