//! A gateway's side of one channel. Nothing here touches a socket, and the program is not trusted.
//!
//! One gateway [collects](Mirror::collect) an [`Update`] and the ring's new bytes, and the other [applies](Mirror::apply)
//! them. An update is the whole state, so none has to be repeated after a link has failed.
//!
//! ```text
//!   either ring is sealed --> both are, at both hosts --> FINAL: all bytes are sent --> ARRIVED: they are in the far ring
//!                         --> DONE: the reader has no more to report or ask --> both are DONE: the channel is OVER
//! ```
//!
//! A reader that asks for a resend sees its gateway as the writer, and the writer sees its own as the reader.

mod apply;
mod closing;

use core::sync::atomic::Ordering::{Acquire, Relaxed};

use tollfree_shm::channel::Watch;
use tollfree_shm::ring::{CAPACITY, Consumer, Head, Producer, Span};
use tollfree_shm::sleep::SleepToken;
use tollfree_shm::window::Window;
use tollfree_sys::Kernel;
use tollfree_sys::clock::{MILLI, NEVER, Nanos};

use super::ending::{self, Rings};
use crate::layout::{Channel, flags};
use crate::order::{self, Claim};
use crate::trim;

/// The flags that say why the rings are sealed, and so must be known by then.
const CAUSES: u32 = flags::AGAIN | flags::SHUT;
/// The flags that a waiting program must look at.
const URGENT: u32 = flags::RESET | flags::CLOSED | flags::HUNG_UP | flags::ENDED | flags::ARRIVED;
/// The flags that cross to the other host.
const MIRRORED: u32 = CAUSES | URGENT | flags::ATTACHED | flags::DETACHED | flags::SAW_END | flags::DONE | flags::HURRY;

/// A head that has moved by less waits for other news.
const HEAD_STEP: u32 = CAPACITY as u32 / 8;

/// What only an [`Update`] says.
pub mod signs {
    /// The program has invited the far one to the ring.
    pub const INVITED: u32 = 1;
    /// Its rings are sealed.
    pub const SEALED: u32 = 2;
    /// No byte follows this update's.
    pub const FINAL: u32 = 4;
    /// It asks for its unread bytes through the kernel.
    pub const ASKS: u32 = 8;
    /// It has answered such a request.
    pub const ANSWERS: u32 = 16;
    /// The channel is broken, and the connection is to be reset.
    pub const BROKEN: u32 = 32;
}

/// What one host says of its channel.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Update {
    /// Some of the program's [`flags`].
    pub flags: u32,
    /// See [`signs`].
    pub signs: u32,
    /// How far it has read the ring or, while it [asks](signs::ASKS), had read by then.
    pub head: u32,
    /// How many bytes it has sent again, once it [answers](signs::ANSWERS).
    pub resent: u32,
    /// How many of the kernel's bytes it has read.
    pub count: i64,
    /// How many of the kernel's bytes it has granted.
    pub grant: i64,
}

/// A channel at one moment.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
struct Look {
    update: Update,
    tail: u32,
    /// Of the outgoing ring, and of the incoming.
    claims: [u32; 2],
    is_poked: bool,
}

/// This program's one request for a resend.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Asking {
    NotYet,
    From(u32),
    Over,
}

/// The far program's.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Answering {
    NotYet,
    Waiting { from: u32, until: Nanos },
    Resent(u32),
}

/// A channel, as its gateway holds it.
pub struct Mirror {
    channel: Channel,
    producer: Producer,
    /// How much of the program's ring the far gateway has been sent.
    sent: u32,
    /// What it has been told since the two last met.
    told: Option<Look>,
    asking: Asking,
    answering: Answering,
    /// When the far program's last byte was here.
    finalized: Nanos,
    timeout: Nanos,
    is_spread: bool,
    has_news_for_program: bool,
}

impl Mirror {
    /// Takes up side 0 of a new channel. Its `id` tells it from the two hosts' others, and a program waits for
    /// its gateway for at most `timeout`.
    pub fn new(channel: Channel, id: u64, timeout: Nanos) -> Self {
        // Relaxed: sending the channel's file publishes it.
        channel.own().extension.id.store(id, Relaxed);
        Self::resume(channel, timeout)
    }

    /// Takes up side 0 of a channel that an earlier gateway has served.
    pub fn resume(channel: Channel, timeout: Nanos) -> Self {
        let mut mirror = Self {
            producer: Producer::resume(&channel.own().ring),
            channel,
            sent: 0,
            told: None,
            asking: Asking::NotYet,
            answering: Answering::NotYet,
            finalized: NEVER,
            timeout,
            is_spread: false,
            has_news_for_program: false,
        };
        // Relaxed: either value will do.
        mirror.channel.own().extension.timeout.store((timeout / MILLI) as u32, Relaxed);
        // Only the dead gateway knew from where the bytes were asked for.
        if Claim::of(mirror.channel.own().ring.head()) == Claim::Resending {
            mirror.break_off();
        }
        order::close_for_gateway(mirror.channel.own());
        mirror.welcome();
        mirror
    }

    /// Tells the program that this gateway serves the channel.
    pub fn welcome(&mut self) {
        self.channel.own().withdraw(flags::UNSERVED);
        self.announce_news();
    }

    fn rings(&self) -> Rings<'_> {
        Rings { outgoing: self.channel.peer(), incoming: self.channel.own() }
    }

    fn announce_news(&mut self) {
        order::announce_news(self.channel.own());
        self.has_news_for_program = true;
    }

    /// The id of a channel, as the program has left it.
    pub fn id_of(channel: &Channel) -> u64 {
        // Relaxed: it never changes.
        channel.own().extension.id.load(Relaxed)
    }

    /// The key of the doorbell that the program has chosen, once it has.
    pub fn doorbell_key(&self) -> Option<u32> {
        // Relaxed: it publishes nothing.
        Some(self.channel.peer().extension.answer[0].load(Relaxed)).filter(|&key| key != 0)
    }

    /// The program's ring as it is now, for a wait.
    pub fn watch(&self) -> Watch<'_> {
        self.channel.watch(|_| None)
    }

    /// How far the far program's bytes have arrived. The far gateway [restarts](Self::restart) from there.
    pub fn arrived(&self) -> u32 {
        self.producer.position()
    }

    /// Begins or resumes the updates, given how far this program's bytes have arrived at the far host.
    pub fn restart(&mut self, arrived: u32) {
        let (head, tail) = (self.channel.peer().ring.head().position(), self.channel.peer().ring.state().tail());
        (self.sent, self.told) = (arrived, None);
        if arrived.wrapping_sub(head) > tail.wrapping_sub(head) {
            self.break_off();
        }
    }

    /// Whether it can wait for the far program to reach a new gateway, however long that program makes no call.
    pub fn may_await_peer(&self) -> bool {
        self.channel.own().has_declared(flags::ATTACHED) && !self.is_sealed()
    }

    /// Whether [`advance`](Self::advance) has a step that is due within moments.
    pub fn has_timer(&self) -> bool {
        matches!(self.answering, Answering::Waiting { .. }) && !self.has_ended()
    }

    /// Whether the connection is leaving the channel, or has left it.
    pub fn is_sealed(&self) -> bool {
        order::is_sealed(self.channel.peer())
    }

    /// Whether the program has closed the socket, or its doorbell.
    fn is_abandoned(&self) -> bool {
        self.channel.peer().has_declared(flags::CLOSED | flags::HUNG_UP)
    }

    /// Whether there is no more to do, once the far gateway has had the [news](Self::has_news).
    pub fn has_ended(&self) -> bool {
        self.rings().has_ended()
    }

    /// Whether it has ended in a reset.
    pub fn is_broken(&self) -> bool {
        self.channel.own().has_declared(flags::BROKEN)
    }

    /// Starts returning the connection to the kernel, from where it may come back.
    pub fn give_back(&mut self) {
        self.rings().give_back();
    }

    /// The same, and neither gateway waits for a reader to take its last bytes.
    pub fn drain(&mut self) {
        self.channel.peer().declare(flags::HURRY);
        self.give_back();
    }

    /// Call this when the program's doorbell has hung up.
    pub fn note_hung_up(&mut self) {
        self.give_back();
        self.channel.peer().declare(flags::HUNG_UP);
    }

    /// Ends it without the far gateway, by a reset if a byte may be missing.
    pub fn give_up(&mut self) {
        if !self.has_ended() {
            ending::give_up(self.rings());
            self.has_news_for_program = true;
        }
    }

    /// Ends it on the word of a far gateway that has no such channel any more. Unless that one `was_broken`, each program has
    /// all the other's bytes.
    pub fn follow_end(&mut self, was_broken: bool) {
        if !self.has_ended() && !was_broken {
            self.give_back();
            self.channel.own().declare(flags::ARRIVED);
            order::finalize(self.channel.own());
        }
        self.give_up();
    }

    fn break_off(&mut self) {
        self.rings().break_off();
        self.has_news_for_program = true;
    }

    /// Each load that follows another here is of a word that the program wrote before that one, or must be no older.
    #[inline]
    fn look(&self) -> Look {
        let Rings { outgoing, incoming } = self.rings();
        let declared = outgoing.declared();
        // Acquire: pairs with the store in `grant`, so that the tail below covers the bytes that come before those granted.
        let grant = outgoing.extension.sent.load(Acquire);
        let (written, head, count) = (outgoing.ring.state(), incoming.ring.head(), incoming.ring.count());
        let read = incoming.ring.state();
        let is_sealed = order::has_seal(written) || order::has_seal(read);
        let resent = if let Answering::Resent(count) = self.answering { Some(count) } else { None };
        let signs = [
            (order::has_invitation(read) && !is_sealed, signs::INVITED),
            (is_sealed, signs::SEALED),
            (order::has_seal(written), signs::FINAL),
            (matches!(self.asking, Asking::From(_)), signs::ASKS),
            (resent.is_some(), signs::ANSWERS),
            (is_sealed && self.is_broken(), signs::BROKEN),
        ];
        let update = Update {
            flags: (declared | if is_sealed { outgoing.declared() & CAUSES } else { 0 }) & MIRRORED,
            signs: signs.into_iter().fold(0, |all, (holds, sign)| if holds { all | sign } else { all }),
            head: match (self.asking, Claim::of(head)) {
                (Asking::From(position), _) => position,
                (_, Claim::Exported(_)) => read.tail(),
                _ => head.position(),
            },
            resent: resent.unwrap_or(0),
            count,
            grant,
        };
        let claims = [if is_sealed { outgoing.ring.head().claim() } else { 0 }, head.claim()];
        Look { update, tail: written.tail(), claims, is_poked: declared & flags::POKE != 0 }
    }

    /// Whether [`collect`](Self::collect) has anything to do. A head that has moved a little counts only if it is `thorough`.
    #[inline]
    pub fn has_news(&self, thorough: bool) -> bool {
        let (Some(told), look) = (self.told, self.look()) else { return true };
        let may_wait = !thorough
            && look.update.signs & signs::SEALED == 0
            && look.update.head.wrapping_sub(told.update.head) < HEAD_STEP;
        let head = if may_wait { told.update.head } else { look.update.head };
        Look { update: Update { head, ..look.update }, ..look } != told
    }

    /// Gives the next update, and at most `most` bytes to go with it. They stay as they are until the next `apply`.
    #[inline]
    pub fn collect(&mut self, now: Nanos, most: usize) -> (Update, [Window<'_>; 2]) {
        let mut look = self.look();
        if look.update.signs & signs::SEALED != 0 || look.is_poked {
            self.advance(now);
            look = self.look();
        }
        let ring = &self.channel.peer().ring;
        let unsent = Consumer::at(Head::new(self.sent, 0)).unread(ring, ring.state());
        let Ok(span) = unsent.map(|unsent| unsent.take(most.min(look.tail.wrapping_sub(self.sent) as usize))) else {
            self.break_off();
            self.told = Some(self.look());
            return (Update { signs: signs::BROKEN, ..look.update }, self.channel.incoming(Span::EMPTY));
        };
        self.sent = self.sent.wrapping_add(span.size() as u32);
        if self.sent != look.tail {
            // These speak of what follows the ring's bytes.
            look.update.grant = self.told.map_or(0, |told| told.update.grant);
            look.update.signs &= !signs::FINAL;
        }
        // A step may have become due since `advance` looked.
        let is_settled = look.update.signs & signs::SEALED == 0 || !self.has_step();
        self.told = Some(Look { tail: self.sent, is_poked: !is_settled, ..look });
        (look.update, self.channel.incoming(span))
    }

    /// The wake-up that the program is owed, if any. Call it after any change.
    #[inline]
    pub fn take_wakeup(&mut self, kernel: &impl Kernel) -> Option<SleepToken> {
        let incoming = self.channel.own();
        core::mem::take(&mut self.has_news_for_program).then(|| {
            incoming.note_cpu(kernel);
            incoming.sleepers.reader.claim()
        })?
    }

    /// Gives back the pages of the ring that the program reads, if that is empty. The program sees to the other ring.
    pub fn trim(&mut self, kernel: &impl Kernel) {
        let incoming = self.channel.own();
        let is_empty = incoming.ring.head().position() == self.arrived() && !order::is_sealed(incoming);
        if self.is_spread && is_empty {
            self.is_spread = false;
            trim::free(kernel, incoming, self.channel.outgoing_buffer());
            let _ = self.producer.room(&incoming.ring, CAPACITY);
        }
    }
}
