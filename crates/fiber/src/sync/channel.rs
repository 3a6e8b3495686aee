//! A bounded channel with any number of senders and receivers.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex};
use std::{error, fmt, io, mem};

use crate::budget::{admit, cooperate};
use crate::lock;
use crate::sync::waiters::{WaitKind, Waiters};

struct State<T> {
    values: VecDeque<T>,
    capacity: usize,
    senders: usize,
    receivers: usize,
    want_room: Waiters,
    want_value: Waiters,
    /// Those that wait for a change and may then take nothing, so that waking one would not do.
    watchers: Waiters,
}

/// The sending end of a [`channel`].
pub struct Sender<T>(Arc<Mutex<State<T>>>);

/// The receiving end of a [`channel`]. Each value goes to one receiver.
pub struct Receiver<T>(Arc<Mutex<State<T>>>);

/// A value that was not sent, and why.
#[non_exhaustive]
pub struct SendError<T> {
    /// The value.
    pub value: T,
    /// `BrokenPipe` if no receiver is left. Otherwise the cancellation, the deadline, or `WouldBlock`.
    pub error: io::Error,
}

/// A queue that holds up to `capacity` values.
///
/// # Panics
///
/// If `capacity` is zero.
#[track_caller]
pub fn channel<T>(capacity: usize) -> (Sender<T>, Receiver<T>) {
    assert!(capacity > 0, "a channel's capacity must be at least 1");
    let [want_room, want_value, watchers] = [const { Waiters::new() }; 3];
    let state = State { values: VecDeque::new(), capacity, senders: 1, receivers: 1, want_room, want_value, watchers };
    let state = Arc::new(Mutex::new(state));
    (Sender(state.clone()), Receiver(state))
}

fn closed() -> io::Error {
    io::Error::new(io::ErrorKind::BrokenPipe, "the channel's other end is closed")
}

/// Like [`Sender::send`], but yields only if it has to wait. C has no other way to send under a thread's lock.
///
/// This and the next few are not methods, because every public method of a channel is part of `tollfree`'s API.
pub fn send_within_turn<T>(sender: &Sender<T>, value: T) -> Result<(), SendError<T>> {
    sender.add(value, true)
}

/// Whether a receive would return at once.
pub fn has_value<T>(receiver: &Receiver<T>) -> bool {
    lock(&receiver.0).can_receive()
}

/// Whether a send would return at once.
pub fn has_room<T>(sender: &Sender<T>) -> bool {
    lock(&sender.0).can_send()
}

/// Waits until [`has_value`], and takes nothing.
pub fn await_value<T>(receiver: &Receiver<T>) -> io::Result<()> {
    watch(&receiver.0, State::can_receive)
}

/// Waits until [`has_room`].
pub fn await_room<T>(sender: &Sender<T>) -> io::Result<()> {
    watch(&sender.0, State::can_send)
}

fn watch<T>(channel: &Mutex<State<T>>, is_ready: fn(&State<T>) -> bool) -> io::Result<()> {
    let mut state = lock(channel);
    while !is_ready(&state) {
        let entry = state.watchers.join(1);
        drop(state);
        let outcome;
        (state, outcome) = entry.wait(channel, |state| &mut state.watchers, WaitKind::Interruptible);
        outcome?;
    }
    Ok(())
}

impl<T> State<T> {
    fn can_receive(&self) -> bool {
        !self.values.is_empty() || self.senders == 0
    }

    fn can_send(&self) -> bool {
        self.values.len() < self.capacity || self.receivers == 0
    }
}

impl<T> Sender<T> {
    /// Adds a value, waiting while the channel is full.
    ///
    /// # Errors
    ///
    /// If no receiver is left, or the wait is cancelled or reaches a deadline. The error gives the value back.
    pub fn send(&self, value: T) -> Result<(), SendError<T>> {
        cooperate();
        self.add(value, true)
    }

    /// Adds a value, or fails with `WouldBlock` if the channel is full.
    pub fn try_send(&self, value: T) -> Result<(), SendError<T>> {
        self.add(value, false)
    }

    fn add(&self, value: T, may_wait: bool) -> Result<(), SendError<T>> {
        let mut state = lock(&self.0);
        let room = state.capacity - state.values.len();
        if may_wait
            && room > 0
            && state.receivers > 0
            && let Err(interrupt) = admit(&state.want_room, || room)
        {
            return Err(SendError { value, error: interrupt.into() });
        }
        while state.receivers > 0 {
            if state.values.len() < state.capacity {
                state.values.push_back(value);
                state.want_value.wake_one();
                state.watchers.wake_all();
                return Ok(());
            }
            if !may_wait {
                return Err(SendError { value, error: io::ErrorKind::WouldBlock.into() });
            }
            let entry = state.want_room.join(1);
            drop(state);
            match entry.wait(&self.0, |state| &mut state.want_room, WaitKind::Interruptible) {
                (locked, Ok(())) => state = locked,
                (_, Err(interrupt)) => return Err(SendError { value, error: interrupt.into() }),
            }
        }
        Err(SendError { value, error: closed() })
    }
}

impl<T> Receiver<T> {
    /// Takes the oldest value, waiting for one.
    ///
    /// # Errors
    ///
    /// `BrokenPipe` once there is no value and no sender is left; or the wait's cancellation or deadline.
    pub fn recv(&self) -> io::Result<T> {
        cooperate();
        self.take(true)
    }

    /// Like [`recv`](Self::recv), but fails with `WouldBlock` instead of waiting.
    pub fn try_recv(&self) -> io::Result<T> {
        self.take(false)
    }

    /// Receives until that fails: at the end of the channel, a cancellation or a deadline.
    pub fn iter(&self) -> impl Iterator<Item = T> + '_ {
        std::iter::from_fn(|| self.recv().ok())
    }

    fn take(&self, may_wait: bool) -> io::Result<T> {
        let mut state = lock(&self.0);
        if may_wait && !state.values.is_empty() {
            admit(&state.want_value, || state.values.len())?;
        }
        loop {
            if let Some(value) = state.values.pop_front() {
                state.want_room.wake_one();
                state.watchers.wake_all();
                return Ok(value);
            }
            if state.senders == 0 {
                return Err(closed());
            }
            if !may_wait {
                return Err(io::ErrorKind::WouldBlock.into());
            }
            let entry = state.want_value.join(1);
            drop(state);
            let outcome;
            (state, outcome) = entry.wait(&self.0, |state| &mut state.want_value, WaitKind::Interruptible);
            outcome?;
        }
    }
}

impl<T> Clone for Sender<T> {
    fn clone(&self) -> Self {
        lock(&self.0).senders += 1;
        Self(self.0.clone())
    }
}

impl<T> Clone for Receiver<T> {
    fn clone(&self) -> Self {
        lock(&self.0).receivers += 1;
        Self(self.0.clone())
    }
}

impl<T> Drop for Sender<T> {
    fn drop(&mut self) {
        let mut state = lock(&self.0);
        state.senders -= 1;
        if state.senders == 0 {
            state.want_value.wake_all();
            state.watchers.wake_all();
        }
    }
}

impl<T> Drop for Receiver<T> {
    fn drop(&mut self) {
        let mut state = lock(&self.0);
        state.receivers -= 1;
        if state.receivers == 0 {
            state.want_room.wake_all();
            state.watchers.wake_all();
            // Their destructors may wait, or use this channel, so they run after the unlock.
            let unread = mem::take(&mut state.values);
            drop(state);
            drop(unread);
        }
    }
}

impl<T> fmt::Debug for Sender<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Sender").finish_non_exhaustive()
    }
}

impl<T> fmt::Debug for Receiver<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Receiver").finish_non_exhaustive()
    }
}

impl<T> fmt::Debug for SendError<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("SendError").field("error", &self.error).finish_non_exhaustive()
    }
}

impl<T> fmt::Display for SendError<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.error.fmt(f)
    }
}

impl<T> error::Error for SendError<T> {}

impl<T> From<SendError<T>> for io::Error {
    fn from(unsent: SendError<T>) -> Self {
        unsent.error
    }
}
