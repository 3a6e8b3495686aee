//! How a send gets into a mapped region: straight, or piece by piece to wherever the [`posted`](crate::posted) receives
//! say.

use std::sync::atomic::Ordering::Release;
use std::sync::atomic::fence;

use tollfree_shm::mapping::Mapping;
use tollfree_shm::window::{ReadOnly, Window};

use crate::link::Fault;
use crate::liveness::LivenessWord;
use crate::offer::Offer;
use crate::posted::{Claim, DATA_OFFSET, PIECE, PostedReceives, Route};
use crate::update::{self, Update};

/// One importer's writable mapping of a region.
#[derive(Clone, Copy, Debug)]
pub struct PutTarget<'a> {
    /// The posted receives, then the bytes.
    pub memory: &'a Mapping,
    /// The exporter's.
    pub liveness: &'a LivenessWord<ReadOnly>,
    /// What the importer was told.
    pub offer: &'a Offer,
}

/// Gives its second argument the target for the region with this id, if the sender has imported that region too.
pub trait Others: Fn(u64, &mut dyn FnMut(PutTarget<'_>)) {}
impl<T: Fn(u64, &mut dyn FnMut(PutTarget<'_>))> Others for T {}

impl<'a> PutTarget<'a> {
    #[inline(always)]
    fn bytes(self) -> Window<'a> {
        self.memory.window().skip(DATA_OFFSET)
    }

    /// Has `copy` put `bytes` at `offset`, or where that is redirected to. The range must lie inside the region.
    #[inline(always)]
    pub fn send(
        self,
        copy: impl Fn(Window<'_>, &[u8]) + Copy,
        others: impl Others,
        offset: usize,
        bytes: &[u8],
    ) -> Result<(), Fault> {
        self.liveness.check()?;
        // Release: pairs with the acquire fence after a read or a fetch. Whoever sees these bytes sees earlier sends
        // too.
        fence(Release);
        if bytes.len() <= PIECE && PostedReceives::of(self.memory).is_empty() {
            copy(self.bytes().skip(offset), bytes);
        } else {
            self.send_in_pieces(copy, others, offset, bytes);
        }
        // An unexport may have begun meanwhile, and copied the pages without these bytes.
        self.liveness.check_after_writes()
    }

    /// Changes the word at `offset`, and returns what it held. No redirection applies.
    #[inline]
    pub fn update(self, offset: usize, update: Update) -> Result<u64, Fault> {
        self.liveness.check()?;
        let old = update::apply(update, self.bytes(), offset).ok_or(Fault::Garbage)?;
        self.liveness.check_after_writes().map(|()| old)
    }

    #[inline(never)]
    fn send_in_pieces(
        self,
        copy: impl Fn(Window<'_>, &[u8]) + Copy,
        others: impl Others,
        mut offset: usize,
        mut bytes: &[u8],
    ) {
        let (posted, end) = (PostedReceives::of(self.memory), offset + bytes.len());
        while offset < end {
            let (size, redirected) = match posted.route(offset..end, self.offer.peer_token) {
                Route::Default(size) => (size, false),
                Route::Posted(claim) => (claim.size(), self.redirect(copy, &others, claim, bytes)),
            };
            if !redirected {
                copy(self.bytes().skip(offset), &bytes[..size]);
            }
            (offset, bytes) = (offset + size, &bytes[size..]);
        }
    }

    /// Copies the claimed piece, with which `bytes` start. Returns whether the sender could write its destination.
    fn redirect(self, copy: impl Fn(Window<'_>, &[u8]), others: &impl Others, claim: Claim<'_>, bytes: &[u8]) -> bool {
        // An unexport waits only for the claims that were made before it closed its liveness word.
        if self.liveness.check().is_err() {
            return false;
        }
        let mut has_arrived = false;
        let mut put = |destination: PutTarget<'_>| {
            let destination_range = PostedReceives::of(destination.memory).destination_range(claim.destination.key);
            let place = destination_range.and_then(|destination_range| {
                destination.bytes().slice(destination_range)?.part(claim.distance, claim.size())
            });
            if let Some(place) = place {
                copy(place, &bytes[..claim.size()]);
                has_arrived = destination.liveness.check_after_writes().is_ok();
            }
        };
        if claim.destination.region == self.offer.id {
            put(self)
        } else {
            others(claim.destination.region, &mut put)
        }
        if has_arrived {
            claim.commit();
        }
        has_arrived
    }
}
