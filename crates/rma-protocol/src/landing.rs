//! How a send gets into a mapped region: straight, or piece by piece to wherever the [`board`](crate::board) says.

use std::sync::atomic::Ordering::Release;
use std::sync::atomic::fence;

use tollfree_shm::mapping::Mapping;
use tollfree_shm::window::{ReadOnly, Window};

use crate::beacon::Beacon;
use crate::board::{Board, Claim, DATA_OFFSET, PIECE, Route};
use crate::link::Fault;
use crate::offer::Offer;

/// One importer's writable mapping of a region.
#[derive(Clone, Copy, Debug)]
pub struct Landing<'a> {
    /// The board's page, then the bytes.
    pub memory: &'a Mapping,
    /// The exporter's.
    pub beacon: &'a Beacon<ReadOnly>,
    /// What the importer was told.
    pub offer: &'a Offer,
}

/// Shows the landing in the region with this id, if the sender has imported that region too.
pub trait Others: Fn(u64, &mut dyn FnMut(Landing<'_>)) {}
impl<T: Fn(u64, &mut dyn FnMut(Landing<'_>))> Others for T {}

impl<'a> Landing<'a> {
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
        self.beacon.check()?;
        // Release: pairs with the acquire fence after a read or a fetch. Whoever sees these bytes sees earlier sends too.
        fence(Release);
        if bytes.len() <= PIECE && Board::of(self.memory).is_blank() {
            copy(self.bytes().skip(offset), bytes);
        } else {
            self.send_in_pieces(copy, others, offset, bytes);
        }
        // An unexport may have begun meanwhile, and copied the pages without these bytes.
        self.beacon.check_after_writes()
    }

    #[inline(never)]
    fn send_in_pieces(
        self,
        copy: impl Fn(Window<'_>, &[u8]) + Copy,
        others: impl Others,
        mut offset: usize,
        mut bytes: &[u8],
    ) {
        let (board, end) = (Board::of(self.memory), offset + bytes.len());
        while offset < end {
            let (size, redirected) = match board.route(offset..end, self.offer.badge) {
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
        // An unexport waits only for the claims that were made before its beacon went out.
        if self.beacon.check().is_err() {
            return false;
        }
        let mut has_landed = false;
        let mut land = |destination: Landing<'_>| {
            let granted = Board::of(destination.memory).granted(claim.target.ticket);
            let place =
                granted.and_then(|granted| destination.bytes().slice(granted)?.part(claim.distance, claim.size()));
            if let Some(place) = place {
                copy(place, &bytes[..claim.size()]);
                has_landed = destination.beacon.check_after_writes().is_ok();
            }
        };
        if claim.target.region == self.offer.id {
            land(self)
        } else {
            others(claim.target.region, &mut land)
        }
        if has_landed {
            claim.commit();
        }
        has_landed
    }
}
