//! Waking the peer, and draining the doorbell after its wake-ups.
//!
//! Threads poll the doorbell by level, as [`Sleepers`] describes. Epoll sets watch it by edge, and are told through the
//! dirty flag whenever it is drained.

use tollfree_observe::{Counter, Reason, trace};
use tollfree_shm::channel;
use tollfree_shm::ring::CAPACITY;
use tollfree_sys::RawFd;
use tollfree_sys::events::IN;
use tollfree_sys::fd::Owned;

use crate::call::ThreadState;
use crate::connection::Connection;
use crate::env::Env;
use crate::layout::Channel;
use crate::order::Next;
use crate::state::{Doorbell, Sleepers};

impl<E: Env> Connection<'_, E> {
    /// Call this after publishing bytes.
    #[inline(always)]
    pub(crate) fn wake_reader(&mut self, channel: &Channel, thread: &ThreadState) {
        if let Some(token) = channel.own().sleepers.reader.claim() {
            thread.for_bytes.woke_peer.set(true);
            if !thread.notified.contains(self.shared.peer_pid, token) && self.notify() {
                thread.notified.insert(self.shared.peer_pid, token);
            }
        }
    }

    /// Call this after consuming bytes. It spends no fence: a writer that it misses has a short timer.
    #[inline(always)]
    pub(crate) fn wake_writer(&mut self, channel: &Channel) {
        if channel.peer().sleepers.writer.is_announced() {
            self.wake_writer_if_half_empty(channel);
        }
    }

    #[inline(never)]
    fn wake_writer_if_half_empty(&mut self, channel: &Channel) {
        channel.own().note_cpu(self.env);
        let is_crowded = matches!(self.look(channel), Next::Ring(span) if span.size() > CAPACITY / 2);
        if !is_crowded && channel.peer().sleepers.writer.claim().is_some() {
            self.notify();
        }
    }

    #[cold]
    pub(crate) fn notify(&mut self) -> bool {
        self.count(Counter::Doorbells, 1);
        self.env.trace(trace::Kind::Doorbell, self.local.socket as u32, 0);
        self.local.doorbell.as_ref().is_some_and(|doorbell| channel::notify(self.env, doorbell.raw()))
    }

    /// The doorbell, for as long as its hanging up would be news.
    pub fn live_doorbell(&self) -> Option<RawFd> {
        let is_live = self.has_rings() && self.shared.doorbell == Doorbell::Connected;
        self.local.doorbell.as_ref().map(Owned::raw).filter(|_| is_live)
    }

    /// Lets this process's threads sleep on the doorbell, now that no other process uses the connection.
    pub fn take_doorbell(&mut self) {
        if self.local.sleepers == Sleepers::Barred {
            self.local.sleepers = Sleepers::Asleep(0);
        }
    }

    pub(crate) fn leave_sleepers(&mut self, events: u32) {
        let doorbell = self.local.doorbell.as_ref().map_or(-1, Owned::raw);
        // An old edge must not leave it waking for sleepers whom nothing will wake.
        let is_readable = |rest| events & IN != 0 && (rest == 0 || self.env.poll([(doorbell, IN)], 0) != [0]);
        self.local.sleepers = self.local.sleepers.leave(is_readable);
        if self.local.sleepers == Sleepers::Waking(0) {
            self.drain_doorbell();
        }
    }

    /// Drains the doorbell unless a thread sleeps on it. A socket holds a few hundred wake-ups, and then refuses more.
    pub fn drain_doorbell(&mut self) {
        if let (Some(doorbell), Sleepers::Asleep(0) | Sleepers::Waking(0)) = (&self.local.doorbell, self.local.sleepers)
        {
            if !channel::drain(self.env, doorbell.raw()) {
                // It would stay readable for ever.
                self.shared.doorbell = Doorbell::HungUp;
                self.demote(Reason::PeerLeft);
            }
            (self.local.sleepers, self.local.dirty) = (Sleepers::Asleep(0), true);
        }
    }

    /// Whether any thread sleeps on the doorbell.
    pub fn has_sleepers(&self) -> bool {
        self.local.sleepers.count() > 0
    }
}
