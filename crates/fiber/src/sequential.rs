//! The sequential mode, for debugging.

use std::cell::Cell;

use crate::running::with_running;

thread_local! {
    static THREAD_IS_SEQUENTIAL: Cell<bool> = const { Cell::new(false) };
}

fn with_mode<T>(f: impl Fn(&Cell<bool>) -> T) -> T {
    with_running(|fiber| f(&fiber.sequential)).unwrap_or_else(|| THREAD_IS_SEQUENTIAL.with(f))
}

pub(crate) fn is_sequential() -> bool {
    with_mode(Cell::get)
}

/// Runs `f` with no concurrency of its own: a scope calls each fiber's work at the moment that it is spawned, and a
/// parallel loop runs its chunks in order on the caller. That needs no group.
///
/// A wait for a flag, a counter or a barrier that would block fails instead, with [`Deadlock`], and names its place in
/// the source. If none does, and the program shares data only in the order that its flags and counters impose, then
/// every parallel run of it ends with this same result.
///
/// ```
/// # use tollfree_fiber as tollfree;
/// let answer = tollfree::sync::Flag::new();
/// let outcome = tollfree::sequentially(|| {
///     tollfree::scope(|scope| {
///         scope.spawn(|| answer.wait().map(drop))?;
///         scope.spawn(|| answer.set(42))
///     })
/// });
/// assert_eq!(outcome.unwrap_err().kind(), std::io::ErrorKind::Deadlock);
/// ```
///
/// [`Deadlock`]: std::io::ErrorKind::Deadlock
pub fn sequentially<T>(f: impl FnOnce() -> T) -> T {
    struct Restore(bool);
    impl Drop for Restore {
        fn drop(&mut self) {
            with_mode(|mode| mode.set(self.0));
        }
    }
    let _outer = Restore(with_mode(|mode| mode.replace(true)));
    f()
}
