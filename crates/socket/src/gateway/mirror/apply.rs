//! Bringing a channel in line with the far gateway's updates.

use core::sync::atomic::Ordering::{Relaxed, Release};

use tollfree_shm::ring::Corrupt;
use tollfree_sys::clock::Nanos;

use crate::gateway::ending::Rings;
use crate::layout::flags;
use crate::order::{self, Claim, KEPT};
use crate::resend::{self, RESEND_TIMEOUT};

use super::{Answering, Asking, CAUSES, MIRRORED, Mirror, URGENT, Update, signs};

impl Mirror {
    /// Takes the far gateway's next update, and the bytes that came with it. What cannot be true breaks the channel.
    #[inline]
    pub fn apply(&mut self, update: Update, bytes: &[u8], now: Nanos) {
        if !self.has_ended() && (update.signs & signs::BROKEN != 0 || self.try_apply(update, bytes, now).is_err()) {
            self.break_off();
        }
    }

    #[inline]
    fn try_apply(&mut self, update: Update, bytes: &[u8], now: Nanos) -> Result<(), Corrupt> {
        let Rings { outgoing, incoming } = self.rings();
        let is_sealed = update.signs & signs::SEALED != 0;
        if is_sealed {
            // This comes before the head moves, so that nothing overwrites bytes which several holders may be reading.
            incoming.declare(update.flags & CAUSES);
            self.rings().seal();
        }
        if outgoing.ring.count() != update.count {
            outgoing.ring.set_count(update.count);
        }
        if update.signs & signs::INVITED != 0 && !order::has_invitation(outgoing.ring.state()) {
            order::invite_for_gateway(outgoing);
        }
        self.move_head(update, now)?;
        if !bytes.is_empty() {
            self.deliver(bytes)?;
        }
        let incoming = self.channel.own();
        // Relaxed: only this gateway writes it.
        let is_granted = update.grant > incoming.extension.sent.load(Relaxed);
        if is_granted {
            // Release: pairs with the load in `Receiver::next`, which must then find the bytes above.
            incoming.extension.sent.store(update.grant, Release);
            order::close_for_gateway(incoming);
        }
        let changes = (incoming.declared() ^ update.flags) & MIRRORED;
        if changes != 0 {
            incoming.declare(changes & update.flags);
            incoming.withdraw(changes & !update.flags & flags::DETACHED);
        }
        if is_granted || changes & update.flags & URGENT != 0 {
            self.announce_news();
        }
        if is_sealed {
            self.apply_ending(update, now)?;
        }
        Ok(())
    }

    /// Gives the writer back what the far program has read, or asks it for the rest.
    #[inline]
    fn move_head(&mut self, update: Update, now: Nanos) -> Result<(), Corrupt> {
        let (outgoing, asks) = (self.channel.peer(), update.signs & signs::ASKS != 0);
        if asks && self.answering != Answering::NotYet {
            return Ok(());
        }
        let old = outgoing.ring.head();
        let (step, unread) = (update.head.wrapping_sub(old.position()), self.sent.wrapping_sub(old.position()));
        // A resend has moved this head ahead of the far one.
        let is_ahead = (step as i32) < 0;
        if step > unread && !is_ahead {
            return Err(Corrupt);
        }
        let claim = if asks && Claim::of(old) == Claim::None { Claim::Asked } else { Claim::of(old) };
        if !is_ahead && claim.at(update.head) != old {
            // It fails only if a writer has just answered an earlier gateway.
            let _ = outgoing.ring.move_head(old, claim.at(update.head));
        }
        if asks {
            self.answering = Answering::Waiting { from: update.head, until: now + RESEND_TIMEOUT };
            self.announce_news();
        }
        Ok(())
    }

    #[inline]
    fn deliver(&mut self, bytes: &[u8]) -> Result<(), Corrupt> {
        let incoming = self.channel.own();
        // Several holders may read a sealed ring, and each takes a head that it has loaded to be at its old place.
        if self.producer.unconsumed(&incoming.ring)?.size() == 0 && !order::is_sealed(incoming) {
            self.producer.room(&incoming.ring, bytes.len())?;
        }
        let room = self.producer.last_room(bytes.len());
        if room.size() < bytes.len() {
            return Err(Corrupt);
        }
        let [first, rest] = self.channel.outgoing(room);
        first.write(&bytes[..first.size()]);
        rest.write(&bytes[first.size()..]);
        self.is_spread |= room.offset() + room.size() > KEPT;
        self.has_news_for_program = true;
        order::publish_for_gateway(incoming, &mut self.producer, bytes.len())
    }

    #[cold]
    fn apply_ending(&mut self, update: Update, now: Nanos) -> Result<(), Corrupt> {
        let Rings { outgoing, incoming } = self.rings();
        if update.flags & flags::SAW_END != 0 {
            outgoing.declare(flags::ENDED);
        }
        if update.signs & signs::FINAL != 0 && !outgoing.has_declared(flags::ARRIVED) {
            order::finalize(incoming);
            outgoing.declare(flags::ARRIVED);
            self.announce_news();
        }
        if let (Asking::From(position), true) = (self.asking, update.signs & signs::ANSWERS != 0) {
            let unread = self.arrived().wrapping_sub(position);
            if update.resent > unread {
                return Err(Corrupt);
            }
            resend::answer(self.channel.own(), position, unread as usize, update.resent as usize);
            self.asking = Asking::Over;
            self.announce_news();
        }
        self.advance(now);
        Ok(())
    }
}
