//! Waiting for the first of several things.
//!
//! Taking and waiting are apart. A select tries to take from each source. If none has anything, a fiber for each waits
//! until it may have, and takes nothing. The first to end cancels the rest, and the select tries again. So exactly one
//! source gives up a value, and nothing is lost to a race.

use std::cell::Cell;
use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::time::{Duration, Instant};

use rustix::event::PollFlags;
use tollfree_fiber::sync::{Receiver, Sender};
use tollfree_fiber::{self as fiber, JoinHandle, RemoteHandle};

use crate::io::{is_ready, wait_for_any_kind};
use crate::private::on_some_fiber;

/// The argument that keeps [`Source`]'s methods inside the library. A source's wait may run on a fiber of a thread
/// that has never accepted the rules of fibers.
#[derive(Clone, Copy, Debug)]
pub struct Inside;

/// What [`select!`](crate::select!) can wait for. No other type can implement it.
///
/// | source | output |
/// |---|---|
/// | `&Receiver`, `&Server`, `&Region`, `&Signals`, a listener, `&mut Call`, `&mut Child` | what its own wait would give |
/// | a stream, `&UdpSocket`, [`Readable`], [`Writable`], `&Sender` | `()`, once a call on it would not wait |
/// | `&mut JoinHandle`, `&RemoteHandle` | `()`, once the fiber has ended |
/// | `Instant` | `()`, from then on |
/// | `Duration` | `()`, after that long, if no other source is ready |
/// | `Option` of a source | that source's; `None` is never ready |
/// | `Vec` of sources | the index of one, and its output |
pub trait Source {
    /// What it gives.
    type Output;

    /// Takes the output, if that needs no wait. `began` is when the select did.
    fn try_take(&mut self, began: Instant, _: Inside) -> Option<Self::Output>;

    /// Waits until `try_take` is worth another try, and takes nothing.
    fn wait_ready(&mut self, began: Instant, _: Inside) -> io::Result<()>;

    /// Whether it is tried only after the others.
    fn is_timeout(&self, _: Inside) -> bool {
        false
    }
}

/// Waits until one of several [sources](Source) is ready, takes its output, and runs the code of its arm.
///
/// Each arm is `PATTERN = SOURCE => CODE`, with commas between them. Only the chosen source gives anything up. If several
/// are ready, one is chosen at random. The code runs in the caller, so it may use `?`, `break` and `return`.
///
/// The whole is an `io::Result` of the code's value, which is an error after a cancellation or a deadline. It works on
/// plain threads too.
///
/// ```
/// # use tollfree_runtime as tollfree;
/// # use tollfree_fiber::sync::channel;
/// use std::time::Duration;
///
/// let (sender, numbers) = channel(1);
/// sender.send(7)?;
/// let seen = tollfree::select! {
///     number = &numbers => Some(number?),
///     () = Duration::from_secs(1) => None,
/// }?;
/// assert_eq!(seen, Some(7));
/// # std::io::Result::Ok(())
/// ```
#[macro_export]
macro_rules! select {
    // Each step of the recursion makes an `arm` of its own.
    (@arms [$($done:tt)*] $pattern:pat = $source:expr => $code:expr $(, $($rest:tt)*)?) => {
        $crate::select!(@arms [$($done)* (arm, $pattern, $source, $code)] $($($rest)*)?)
    };
    (@arms [$(($arm:ident, $pattern:pat, $source:expr, $code:expr))+]) => {{
        $(let mut $arm = ::core::option::Option::None;)+
        let outcome = $crate::select_arms(&mut [$(&mut ($source, &mut $arm)),+]);
        #[allow(unreachable_code, clippy::diverging_sub_expression)]
        match outcome {
            ::core::result::Result::Err(error) => ::std::io::Result::Err(error),
            ::core::result::Result::Ok(()) => ::std::io::Result::Ok(
                $(if let ::core::option::Option::Some(output) = $arm {
                    let $pattern = output;
                    $code
                } else)+ {
                    ::core::unreachable!("a select has chosen no arm")
                }
            ),
        }
    }};
    ($pattern:pat = $($rest:tt)+) => {
        $crate::select!(@arms [] $pattern = $($rest)+)
    };
}

/// A source, and the place for its output.
pub trait Arm {
    /// Returns whether it has its output.
    fn try_take(&mut self, began: Instant, _: Inside) -> bool;
    /// See [`Source`].
    fn wait_ready(&mut self, began: Instant, _: Inside) -> io::Result<()>;
    /// See [`Source`].
    fn is_timeout(&self, _: Inside) -> bool;
}

impl<S: Source> Arm for (S, &mut Option<S::Output>) {
    fn try_take(&mut self, began: Instant, _: Inside) -> bool {
        *self.1 = self.0.try_take(began, Inside);
        self.1.is_some()
    }

    fn wait_ready(&mut self, began: Instant, _: Inside) -> io::Result<()> {
        self.0.wait_ready(began, Inside)
    }

    fn is_timeout(&self, _: Inside) -> bool {
        self.0.is_timeout(Inside)
    }
}

/// What [`select!`](crate::select!) calls. Returns once exactly one of the arms has its output.
pub fn select_arms(arms: &mut [&mut dyn Arm]) -> io::Result<()> {
    fiber::cooperate();
    let began = Instant::now();
    loop {
        fiber::interrupted()?;
        for timeouts in [false, true] {
            if from_any(arms.len())
                .any(|at| arms[at].is_timeout(Inside) == timeouts && arms[at].try_take(began, Inside))
            {
                return Ok(());
            }
        }
        first_of(arms.iter_mut().map(|arm| || arm.wait_ready(began, Inside)))?;
    }
}

/// Each index once, from a random one on, so that a busy source starves no other.
fn from_any(count: usize) -> impl Iterator<Item = usize> {
    thread_local!(static STATE: Cell<u64> = const { Cell::new(0) });
    // Knuth's linear congruential generator, of which only the high bits are good.
    STATE.set(STATE.get().wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1_442_695_040_888_963_407));
    let first = (((STATE.get() >> 32) * count as u64) >> 32) as usize;
    (first..count).chain(0..first)
}

/// Runs waits side by side until one ends, and returns once the rest have been cancelled. With none, it waits for ever.
pub fn first_of(waits: impl Iterator<Item = impl FnOnce() -> io::Result<()>>) -> io::Result<()> {
    let mut waits = waits.peekable();
    if waits.peek().is_none() {
        return fiber::sleep(Duration::MAX);
    }
    on_some_fiber(|| {
        fiber::scope(|scope| waits.try_for_each(|wait| scope.spawn(move || wait().map(|()| scope.cancel()))))
    })
}

/// Defines a source for one kind of a descriptor's readiness.
macro_rules! readiness {
    ($(#[$doc:meta])* $name:ident: $events:expr) => {
        $(#[$doc])*
        ///
        /// A hang-up or an error counts too. A stream of `net` should be a source itself, since borrowing its descriptor
        /// sends it back to the kernel.
        #[derive(Debug)]
        pub struct $name<F>(pub F);

        impl<F: AsFd> $name<F> {
            /// Waits for that, and for nothing else.
            pub fn wait(&self) -> io::Result<()> {
                wait_for_any_kind(self.0.as_fd(), $events, None).map(drop)
            }
        }

        impl Source for $name<BorrowedFd<'_>> {
            type Output = ();

            fn try_take(&mut self, _: Instant, _: Inside) -> Option<()> {
                is_ready(self.0, $events).then_some(())
            }

            fn wait_ready(&mut self, _: Instant, _: Inside) -> io::Result<()> {
                self.wait()
            }
        }
    };
}

readiness!(/** A descriptor of any kind that is to become readable. */ Readable: PollFlags::IN);
readiness!(/** A descriptor of any kind that is to become writable. */ Writable: PollFlags::OUT);

/// Implements [`Source`] for a type. Each closure gets the source, and the second may wait.
#[macro_export]
macro_rules! source {
    ($(<$generic:ident>)? for $type:ty => $output:ty, |$this:ident| $take:expr, |$same:ident| $wait:expr) => {
        impl$(<$generic>)? $crate::sources::Source for $type {
            type Output = $output;

            fn try_take(&mut self, _: std::time::Instant, _: $crate::sources::Inside) -> Option<$output> {
                let $this = self;
                $take
            }

            fn wait_ready(&mut self, _: std::time::Instant, _: $crate::sources::Inside) -> std::io::Result<()> {
                let $same = self;
                $wait
            }
        }
    };
}

/// The outcome of a call that does not wait, unless that is `WouldBlock`.
pub fn unless_blocked<T>(outcome: io::Result<T>) -> Option<io::Result<T>> {
    Some(outcome).filter(|outcome| !outcome.as_ref().is_err_and(|error| error.kind() == io::ErrorKind::WouldBlock))
}

source!(<T> for &Receiver<T> => io::Result<T>, |it| unless_blocked(it.try_recv()), |it| fiber::await_value(it));
source!(<T> for &Sender<T> => (), |it| fiber::has_room(it).then_some(()), |it| fiber::await_room(it));
source!(<T> for &mut JoinHandle<T> => (), |it| it.is_finished().then_some(()), |it| fiber::watch_end(it));
source!(<T> for &RemoteHandle<T> => (), |it| it.is_finished().then_some(()), |it| fiber::watch_remote_end(it));
source!(for Instant => (), |at| (*at <= Instant::now()).then_some(()), |at| {
    fiber::sleep(at.saturating_duration_since(Instant::now()))
});

impl Source for Duration {
    type Output = ();

    fn try_take(&mut self, began: Instant, _: Inside) -> Option<()> {
        (began.elapsed() >= *self).then_some(())
    }

    fn wait_ready(&mut self, began: Instant, _: Inside) -> io::Result<()> {
        fiber::sleep(self.saturating_sub(began.elapsed()))
    }

    fn is_timeout(&self, _: Inside) -> bool {
        true
    }
}

impl<S: Source> Source for Option<S> {
    type Output = S::Output;

    fn try_take(&mut self, began: Instant, _: Inside) -> Option<S::Output> {
        self.as_mut()?.try_take(began, Inside)
    }

    fn wait_ready(&mut self, began: Instant, _: Inside) -> io::Result<()> {
        self.as_mut().map_or_else(|| fiber::sleep(Duration::MAX), |source| source.wait_ready(began, Inside))
    }

    fn is_timeout(&self, _: Inside) -> bool {
        self.as_ref().is_some_and(|source| source.is_timeout(Inside))
    }
}

impl<S: Source> Source for Vec<S> {
    type Output = (usize, S::Output);

    fn try_take(&mut self, began: Instant, _: Inside) -> Option<Self::Output> {
        from_any(self.len()).find_map(|index| Some((index, self[index].try_take(began, Inside)?)))
    }

    fn wait_ready(&mut self, began: Instant, _: Inside) -> io::Result<()> {
        first_of(self.iter_mut().map(|source| || source.wait_ready(began, Inside)))
    }
}
