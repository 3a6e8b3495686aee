//! What a process knows of a socket's other [holders](crate::holders).

use core::sync::atomic::Ordering::SeqCst;
use core::sync::atomic::{AtomicBool, AtomicU32, AtomicU64};

use tollfree_shm::relatives::Relatives;
use tollfree_sys::fd::Owned;

use crate::marks::Token;

/// What the relatives that hold one socket share. Each access is SeqCst, and pairs with the others: whoever finds that a
/// holder has left also finds the token that it made.
#[derive(Debug, Default)]
#[repr(C)]
pub struct Family {
    /// How many they are.
    pub holders: AtomicU32,
    /// One of them was using the socket when it forked, and has not marked it yet.
    pub(crate) is_reserved: AtomicBool,
    /// One of them may have forked without counting the child.
    pub(crate) is_passed_over: AtomicBool,
    /// How many channels they have promoted without leaving them in a locker.
    pub(crate) unparked: AtomicU32,
    /// Their token, or zero.
    pub(crate) token: AtomicU64,
}

/// What a process must do before its next call.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum Turn {
    /// Nothing, since it is the only holder.
    #[default]
    Sole,
    /// Look whether another has sealed the rings. It has the user's mark.
    Taken,
    /// Take its turn. Until another has, the rings are still its own.
    Due,
    /// The same, and it has reserved the socket meanwhile.
    Reserved,
    /// Take its turn. Whatever it knows of the rings is its parent's.
    Inherited,
}

/// A process's place among the holders.
#[derive(Debug, Default)]
pub(crate) struct Sharing {
    pub turn: Turn,
    pub family: Option<&'static Family>,
    /// The token, while there is no family to keep it.
    pub token: Option<Token>,
    pub locker: Option<Owned>,
    /// Any of these may hold it too, although no family counts them.
    pub uncounted: Option<Relatives>,
    /// This process has the holder's mark on the socket.
    pub is_announced: bool,
    /// The family's count of unparked channels, from when this process last ceased to be a holder.
    pub(crate) unparked: u32,
    /// That count went up before it became one again, so the next bytes may be in a ring that it cannot find.
    pub(crate) has_missed: bool,
}

impl Sharing {
    pub const SOLE: Self = Self {
        turn: Turn::Sole,
        family: None,
        token: None,
        locker: None,
        uncounted: None,
        is_announced: false,
        unparked: 0,
        has_missed: false,
    };

    pub fn token(&self) -> Option<Token> {
        self.family.map_or(self.token, |family| Token::from_bits(family.token.load(SeqCst)))
    }

    pub fn has_relatives(&self) -> bool {
        self.family.is_some_and(|family| family.holders.load(SeqCst) > 1)
    }

    pub fn has_uncounted_holders(&self) -> bool {
        self.uncounted.is_some_and(|relatives| !relatives.is_alone())
    }

    pub fn count_unparked(&self, more: u32) -> u32 {
        self.family.map_or(0, |family| family.unparked.fetch_add(more, SeqCst))
    }

    pub fn is_reserved(&self) -> bool {
        self.turn == Turn::Reserved || self.family.is_some_and(|family| family.is_reserved.load(SeqCst))
    }
}
