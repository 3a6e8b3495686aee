//! The sequential mode, for debugging.

use std::cell::Cell;

use crate::local::{LocalKey, existing_local};
use crate::running::with_running;

/// For a plain thread, or another copy's fiber.
static IS_SEQUENTIAL: LocalKey<Cell<bool>> = LocalKey::new(Cell::default);

fn replace_mode(is_sequential: bool) -> bool {
    with_running(|fiber| fiber.sequential.replace(is_sequential))
        .unwrap_or_else(|| IS_SEQUENTIAL.with(|mode| mode.replace(is_sequential)))
}

pub(crate) fn is_sequential() -> bool {
    with_running(|fiber| fiber.sequential.get())
        .unwrap_or_else(|| existing_local(&IS_SEQUENTIAL).is_some_and(|mode| mode.get()))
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
    in_mode(true, f)
}

/// Runs `f` with scopes that start real fibers, for the runtime's own waits.
pub fn concurrently<T>(f: impl FnOnce() -> T) -> T {
    in_mode(false, f)
}

fn in_mode<T>(is_sequential: bool, f: impl FnOnce() -> T) -> T {
    struct Restore(bool);
    impl Drop for Restore {
        fn drop(&mut self) {
            replace_mode(self.0);
        }
    }
    let _outer = Restore(replace_mode(is_sequential));
    f()
}
