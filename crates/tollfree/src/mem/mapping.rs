//! How an import reaches a region on this host: by mapping it. `Import` has checked each range and right by now.

use std::collections::BTreeMap;
use std::io::Result;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::atomic::{Ordering::SeqCst, fence};
use std::sync::{Arc, Mutex, Weak};

use tollfree_mem::board::{Board, Claim, PIECE, Route};
use tollfree_mem::link::{Fault, Want};
use tollfree_mem::offer::Verdict;
use tollfree_mem::record::Notice;
use tollfree_mem::region::{PAGE, Region};
use tollfree_mem::window::Window;

use super::connection::{Connection, unmappable};
use super::error::export_fault;
use super::{Access, fill, lock};

/// This process's writable imports, by their region's id and their own address. Redirections may lead to any of them.
static WRITABLE: Mutex<BTreeMap<(u64, usize), Weak<Mapping>>> = Mutex::new(BTreeMap::new());

pub struct Mapping {
    memory: Region,
    connection: Connection,
    pub access: Access,
}

impl Mapping {
    pub fn new(connection: Connection, file: Option<OwnedFd>) -> Result<Arc<Self>> {
        let size = (connection.offer.size as usize).checked_add(PAGE).filter(|&size| size > PAGE);
        let (memory, access) = match (connection.offer.verdict, file.zip(size)) {
            (Verdict::Read, Some((file, size))) => (Region::open_protected(file.as_fd(), size), Access::Read),
            (Verdict::ReadWrite, Some((file, size))) => (Region::open(file.as_fd(), size), Access::ReadWrite),
            _ => return Err(export_fault(Fault::Garbage)),
        };
        let memory = memory.map_err(|error| unmappable(error, "the exporter"))?;
        let mapping = Arc::new(Self { memory, connection, access });
        if access == Access::ReadWrite {
            lock(&WRITABLE).insert(mapping.key(), Arc::downgrade(&mapping));
        }
        Ok(mapping)
    }

    fn key(&self) -> (u64, usize) {
        (self.connection.offer.id, self.memory.as_ptr().addr())
    }

    #[inline(always)]
    fn bytes(&self) -> Window<'_> {
        self.memory.window().skip(PAGE)
    }

    pub fn size(&self) -> usize {
        self.bytes().size()
    }

    #[inline(always)]
    fn check(&self) -> Result<()> {
        self.connection.beacon.check().map_err(export_fault)
    }

    #[inline(always)]
    pub fn fetch(&self, offset: usize, buffer: &mut [u8]) -> Result<()> {
        // SeqCst: the processor would otherwise let these loads overtake an earlier send's stores.
        fence(SeqCst);
        self.check().map(|()| self.bytes().skip(offset).read(buffer))
    }

    #[inline(always)]
    pub fn send(&self, offset: usize, bytes: &[u8]) -> Result<()> {
        self.send_by(|place, bytes| place.write(bytes), offset, bytes)
    }

    #[inline(always)]
    fn send_by(&self, copy: impl Fn(Window<'_>, &[u8]) + Copy, offset: usize, bytes: &[u8]) -> Result<()> {
        self.check()?;
        if bytes.len() <= PIECE && Board::of(&self.memory).is_blank() {
            copy(self.bytes().skip(offset), bytes);
        } else {
            self.send_in_pieces(copy, offset, bytes);
        }
        // An unexport may have begun meanwhile, and copied the pages without these bytes.
        self.check()
    }

    #[inline(never)]
    fn send_in_pieces(&self, copy: impl Fn(Window<'_>, &[u8]) + Copy, mut offset: usize, mut bytes: &[u8]) {
        let (board, end) = (Board::of(&self.memory), offset + bytes.len());
        while offset < end {
            let (size, redirected) = match board.route(offset..end, self.connection.offer.badge) {
                Route::Default(size) => (size, false),
                Route::Posted(claim) => (claim.size(), self.redirect(copy, claim, bytes).is_some()),
            };
            if !redirected {
                copy(self.bytes().skip(offset), &bytes[..size]);
            }
            (offset, bytes) = (offset + size, &bytes[size..]);
        }
    }

    /// Copies the claimed piece, with which `bytes` start, if this process can write its destination.
    fn redirect(&self, copy: impl Fn(Window<'_>, &[u8]) + Copy, claim: Claim<'_>, bytes: &[u8]) -> Option<()> {
        // An unexport waits only for the claims that were made before its beacon went out.
        self.connection.beacon.check().ok()?;
        let id = claim.target.region;
        let other;
        let destination = if id == self.connection.offer.id {
            self
        } else {
            other = lock(&WRITABLE).range((id, 0)..=(id, usize::MAX)).find_map(|(_, import)| import.upgrade())?;
            &*other
        };
        let granted = Board::of(&destination.memory).granted(claim.target.ticket)?;
        copy(destination.bytes().slice(granted)?.part(claim.distance, claim.size())?, &bytes[..claim.size()]);
        destination.connection.beacon.check().ok().map(|()| claim.commit())
    }

    /// Sends and notifies, or does neither if the exporter's queue is full.
    #[inline]
    pub fn try_notify(&self, offset: usize, bytes: &[u8], word: u64) -> Option<Result<()>> {
        self.connection.try_write((Notice::SIZE, Notice::SIZE), export_fault, |room| {
            self.send_by(fill, offset, bytes).map(|()| Notice { offset, length: bytes.len(), word }.write(room))
        })
    }

    #[inline]
    pub fn notify(&self, offset: usize, bytes: &[u8], word: u64) -> Result<()> {
        let Connection { bell, link, .. } = &self.connection;
        bell.wait(&**link, Want::Room, || self.try_notify(offset, bytes, word))?
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        lock(&WRITABLE).remove(&self.key());
    }
}
