//! Waking the peer through a connection's [doorbell](crate::doorbell).

use tollfree_observe::{Counter, trace};
use tollfree_shm::ring::CAPACITY;
use tollfree_shm::sleep::SleepToken;
use tollfree_sys::RawFd;

use crate::call::ThreadState;
use crate::connection::Connection;
use crate::doorbell::{Doorbell, NO_KEY};
use crate::env::Env;
use crate::layout::Channel;
use crate::state::Input;

impl<E: Env> Connection<'_, E> {
    /// Call this after publishing bytes. Returns whether the doorbell took a wake-up.
    #[inline(always)]
    pub(crate) fn wake_reader(&mut self, channel: &Channel, thread: &ThreadState) -> bool {
        if let Some(token) = channel.own().sleepers.reader.claim() {
            thread.for_bytes.woke_peer.set(true);
            thread.follows_kernel.set(token.key().is_some());
            if !thread.notified.contains(self.shared.peer_pid, token) && self.notify(token) {
                thread.notified.insert(self.shared.peer_pid, token);
                return true;
            }
        }
        false
    }

    /// Call this after reading bytes. A writer that it misses, after a read from the kernel, has a short timer.
    #[inline(always)]
    pub(crate) fn wake_writer(&mut self, channel: &Channel) {
        if channel.peer().sleepers.writer.is_announced() {
            self.wake_writer_unless_crowded(channel);
        }
    }

    #[inline(never)]
    fn wake_writer_unless_crowded(&mut self, channel: &Channel) {
        channel.own().note_cpu(self.env);
        if self.look(channel).span().size() <= CAPACITY / 4 {
            channel.peer().sleepers.writer.claim().map(|token| self.notify(token));
        }
    }

    /// It fails only if the peer is gone, or has hundreds of wake-ups unread.
    #[cold]
    pub(crate) fn notify(&mut self, token: SleepToken) -> bool {
        self.count(Counter::Doorbells, 1);
        self.env.trace(trace::Kind::Doorbell, self.local.socket as u32, 0);
        let key = token.key().unwrap_or(NO_KEY).to_ne_bytes();
        self.local.doorbell.is_some_and(|doorbell| self.env.send(doorbell.fd(), &key).is_ok())
    }

    /// The doorbell, if only its hanging up could show that the peer has been killed, or that a gateway has which a waiting
    /// writer depends on.
    pub fn telling_doorbell(&self) -> Option<RawFd> {
        let is_telling = self.shared.input != Input::Open || (self.is_remote() && !self.shared.tx.takes_ring());
        self.live_doorbell().filter(|_| is_telling).map(Doorbell::fd)
    }

    /// The doorbell, for as long as it can bring news.
    pub fn live_doorbell(&self) -> Option<&'static Doorbell> {
        self.local.doorbell.filter(|doorbell| self.has_rings() && !doorbell.has_hung_up())
    }
}
