//! The one list of fork handlers.
//!
//! Before a `fork` the [stages](Stage) run from the first to the last, and afterwards from the last to the first. So an
//! outer stage may use all that the inner ones look after, whichever was registered first.

#![allow(unsafe_code)] // The list holds references as atomic pointers.

use core::ptr;
use core::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use core::sync::atomic::{AtomicPtr, AtomicU32};

/// What a handler looks after, from the outermost to the innermost.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stage {
    /// Rust's streams go back to the kernel, which may wait for their peers.
    Streams,
    /// A child must not hold the sockets of its parent's exports and imports open.
    MappedMemory,
    /// A child has no part in its parent's connections to other hosts.
    Fabric,
    /// A child stops counting in its parent's page.
    Counters,
    /// A child is a plain thread, whatever fiber forked it.
    Fibers,
    /// The descriptor table. It is locked inside libc's own locks, whose holders may be about to call a wrapper.
    Descriptors,
}

impl Stage {
    /// The stages that libc runs, among the program's own handlers.
    pub const OUTER: &[Self] = &[Self::Streams, Self::MappedMemory, Self::Fabric, Self::Counters, Self::Fibers];
    /// The stages that a front end runs, directly around the system call.
    pub const INNER: &[Self] = &[Self::Descriptors];
}

/// Which process a handler finds itself in.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Outcome {
    /// The parent. Under libc's handlers, the `fork` may have failed too.
    Parent,
    /// The child, which has only the thread that forked.
    Child,
    /// The parent, and there is no child.
    Failed,
}

/// One stage's work.
#[derive(Debug)]
pub struct Handlers {
    /// Runs before the process is copied.
    pub before: fn(),
    /// Runs afterwards, also if the stage was registered too late for `before`. The outcome must be the true one.
    pub after: unsafe fn(Outcome),
}

const STAGES: usize = Stage::OUTER.len() + Stage::INNER.len();

static LIST: [AtomicPtr<Handlers>; STAGES] = [const { AtomicPtr::new(ptr::null_mut()) }; STAGES];

/// Relaxed: it changes only in a process that has one thread.
static GENERATION: AtomicU32 = AtomicU32::new(0);

/// A number that differs between a process and its forked descendants.
#[inline]
pub fn generation() -> u32 {
    GENERATION.load(Relaxed)
}

/// Gives a stage its handlers. Doing so again changes nothing.
pub fn register(stage: Stage, handlers: &'static Handlers) {
    // Release: pairs with `handlers`.
    LIST[stage as usize].store(ptr::from_ref(handlers).cast_mut(), Release);
}

fn handlers(stage: &Stage) -> Option<&'static Handlers> {
    // SAFETY: it is null, or came from a `'static` reference. Acquire: pairs with `register`.
    unsafe { LIST[*stage as usize].load(Acquire).as_ref() }
}

/// Runs these stages' handlers for a `fork` that is about to happen.
pub fn before(stages: &[Stage]) {
    stages.iter().filter_map(handlers).for_each(|handlers| (handlers.before)());
}

/// Runs these stages' handlers for a `fork` that has happened.
///
/// # Safety
///
/// This thread must just have forked, with this outcome.
pub unsafe fn after(stages: &[Stage], outcome: Outcome) {
    GENERATION.fetch_add((outcome == Outcome::Child).into(), Relaxed);
    // SAFETY: the caller answers for the outcome.
    stages.iter().rev().filter_map(handlers).for_each(|handlers| unsafe { (handlers.after)(outcome) });
}

/// Like [`register`], for one of the [outer](Stage::OUTER) stages, which it has libc's `fork` run.
#[cfg(feature = "libc")]
pub fn register_with_libc(stage: Stage, handlers: &'static Handlers) {
    extern crate std;

    extern "C" fn prepare() {
        before(Stage::OUTER);
    }

    unsafe extern "C" fn finish<const IS_CHILD: bool>() {
        // SAFETY: libc calls each form in the process that it is for.
        unsafe { after(Stage::OUTER, if IS_CHILD { Outcome::Child } else { Outcome::Parent }) };
    }

    static INSTALL: std::sync::Once = std::sync::Once::new();
    register(stage, handlers);
    INSTALL.call_once(|| {
        // SAFETY: the handlers are ordinary functions that last as long as the process.
        unsafe { libc::pthread_atfork(Some(prepare), Some(finish::<false>), Some(finish::<true>)) };
    });
}
