//! The bell: a byte on the side socket ends the peer's sleep, and its hanging up says that the peer is gone.
//!
//! Threads sleep on it by level, so it must be emptied after it rings. Emptying it under a thread that has not woken
//! yet would swallow that thread's wake-up. So the last sleeper to wake empties it, and until then newcomers doze on a
//! timer. Epoll sets watch it by edge, and are told through `news` whenever it is emptied.

use std::os::fd::RawFd;
use std::sync::atomic::Ordering::Relaxed;

use rustix::net::{RecvFlags, SendFlags, recv, send};
use tollfree_mem::clock;
use tollfree_mem::ring::CAPACITY;
use tollfree_mem::sleep::Rung;
use tollfree_observe::trace::Kind;
use tollfree_observe::{Counter, Reason};

use crate::end::Stream;
use crate::lane::Next;
use crate::link::View;
use crate::{events, sys};

/// What a thread remembers from one write to the next: the bells that it rang, and the time. All zeros is a new one.
#[derive(Clone, Debug, Default)]
pub struct Ringer {
    rung: Rung,
    pub(crate) clock: clock::Recent,
    /// Set by each bell. The waiter clears it.
    pub just_rang: bool,
}

/// How a thread that is about to sleep will be woken by the ring.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Wake {
    /// By this descriptor becoming readable.
    Bell(RawFd),
    /// By nothing: the bell is still ringing for others, so the sleep must be short.
    Doze,
    /// It need not be: whatever comes next comes through the real socket.
    Socket,
}

impl Stream<'_> {
    #[inline(always)]
    pub(crate) fn wake_reader(&mut self, view: View, ringer: &mut Ringer) {
        if let Some(nap) = view.outgoing().requests.sleeper.claim() {
            ringer.just_rang = true;
            if !ringer.rung.covers(self.end.peer, nap) && self.ring_bell() {
                ringer.rung.record(self.end.peer, nap);
            }
        }
    }

    /// Wakes a writer that sleeps for room, once there is plenty. No fence guards this: that writer has a short timer.
    #[inline(always)]
    pub(crate) fn offer_room(&mut self, view: View) {
        // Relaxed, here and below: a missed request costs only that timer.
        if view.incoming().requests.wants_room.load(Relaxed) != 0 {
            self.wake_writer(view);
        }
    }

    #[inline(never)]
    fn wake_writer(&mut self, view: View) {
        view.note_cpu();
        if !matches!(self.look(view), Next::Ring(span) if span.size() > CAPACITY / 2) {
            view.incoming().requests.wants_room.store(0, Relaxed);
            self.ring_bell();
        }
    }

    /// Asks the reader to ring when it has made room, or withdraws that.
    pub fn want_room(&mut self, wanted: bool) {
        if let Some(view) = self.view() {
            view.outgoing().requests.wants_room.store(wanted.into(), Relaxed);
        }
    }

    #[cold]
    pub(crate) fn ring_bell(&mut self) -> bool {
        self.count(Counter::Doorbells, 1);
        self.host.trace(Kind::Doorbell, self.holder.socket as u32, 0);
        let flags = SendFlags::DONTWAIT | SendFlags::NOSIGNAL;
        self.holder.bell().is_some_and(|bell| send(sys::borrow(bell), &[0], flags).is_ok())
    }

    /// The bell, while its hanging up would still be news.
    pub fn live_bell(&self) -> Option<RawFd> {
        self.holder.bell().filter(|_| self.is_linked() && !self.end.bell_hung_up)
    }

    /// Joins the threads that sleep on the bell. Follow it with [`end_sleep`](Self::end_sleep).
    pub fn begin_sleep(&mut self) -> Wake {
        match self.live_bell().filter(|_| self.holder.hears_bell) {
            Some(_) if self.holder.ringing => Wake::Doze,
            Some(bell) => {
                self.holder.sleepers += 1;
                Wake::Bell(bell)
            }
            None => Wake::Socket,
        }
    }

    /// Leaves the sleepers, given the events that the kernel reported on the bell.
    pub fn end_sleep(&mut self, wake: Wake, bell: u32) {
        if let Wake::Bell(fd) = wake {
            self.holder.sleepers = self.holder.sleepers.saturating_sub(1);
            // An old edge must not leave it ringing for sleepers whom nothing will wake.
            let is_rung = || self.holder.sleepers == 0 || sys::poll([(fd, events::IN)], 0) != [0];
            if self.holder.ringing || bell & events::IN != 0 && is_rung() {
                self.holder.ringing = true;
                self.silence_bell();
            }
        }
    }

    /// Empties the bell unless a thread sleeps on it. A socket holds a few hundred rings, and then refuses more.
    pub fn silence_bell(&mut self) {
        if let Some(bell) = self.holder.bell().filter(|_| self.holder.sleepers == 0 && self.holder.hears_bell) {
            if recv(sys::borrow(bell), &mut [0; 512], RecvFlags::DONTWAIT) == Ok((0, 0)) {
                // It would stay readable for ever.
                self.end.bell_hung_up = true;
                self.leave(Reason::PeerLeft);
            }
            self.holder.ringing = false;
            self.holder.news = true;
        }
    }

    /// Whether any thread sleeps on the bell.
    pub fn has_sleepers(&self) -> bool {
        self.holder.sleepers > 0
    }
}
