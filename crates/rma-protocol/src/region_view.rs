//! An importer's mapping of a region's file.

use std::os::fd::BorrowedFd;
use std::sync::atomic::Ordering::{Acquire, SeqCst};
use std::sync::atomic::fence;

use rustix::io::{Errno, Result};
use tollfree_shm::mapping::Mapping;
use tollfree_shm::window::{ReadOnly, Window};

use crate::offer::{Offer, Verdict};
use crate::posted::DATA_OFFSET;

/// A region's file, mapped with the rights that the offer gave.
#[derive(Debug)]
pub enum RegionView {
    /// For fetches only.
    Read(Mapping<ReadOnly>),
    /// For sends too.
    ReadWrite(Mapping),
}

impl RegionView {
    /// Maps the file that came with an offer. An offer or a file that is not a region's is refused with `INVAL`.
    pub fn open(file: BorrowedFd<'_>, offer: Offer) -> Result<Self> {
        match (offer.verdict, (offer.size as usize).checked_add(DATA_OFFSET)) {
            _ if offer.size == 0 => Err(Errno::INVAL),
            (Verdict::Read, Some(size)) => Mapping::open_protected(file, size).map(Self::Read),
            (Verdict::ReadWrite, Some(size)) => Mapping::open(file, size).map(Self::ReadWrite),
            _ => Err(Errno::INVAL),
        }
    }

    /// The program's bytes.
    #[inline(always)]
    pub fn bytes(&self) -> Window<'_, ReadOnly> {
        match self {
            Self::Read(mapping) => mapping.window().skip(DATA_OFFSET),
            Self::ReadWrite(mapping) => mapping.window().read_only().skip(DATA_OFFSET),
        }
    }

    /// The whole file, if this importer may write.
    #[inline(always)]
    pub fn writable(&self) -> Option<&Mapping> {
        match self {
            Self::Read(_) => None,
            Self::ReadWrite(mapping) => Some(mapping),
        }
    }

    /// Copies out the bytes at `offset`, after all of this thread's earlier transfers and before its later ones.
    #[inline(always)]
    pub fn fetch(&self, offset: usize, buffer: &mut [u8]) {
        // SeqCst: pairs with this fence in another importer's fetch. The loads could otherwise overtake the stores of
        // an earlier send.
        fence(SeqCst);
        self.bytes().skip(offset).read(buffer);
        // Acquire: pairs with the release fence before a send, and before the exporter's own write.
        fence(Acquire);
    }
}
