//! How an import reaches a region on this host: by mapping it. `Import` has checked each range and right by now.

use std::collections::BTreeMap;
use std::io::Result;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::fence;
use std::sync::{Arc, Mutex, Weak};

use tollfree_rma_protocol::landing::Landing;
use tollfree_rma_protocol::link::{Fault, Want};
use tollfree_rma_protocol::offer::Verdict;
use tollfree_rma_protocol::record::Notice;
use tollfree_shm::mapping::Mapping;
use tollfree_shm::window::Window;
use tollfree_sys::arch::MAX_PAGE_SIZE as PAGE;

use super::connection::{Connection, unmappable};
use super::error::export_fault;
use super::{Access, fill, lock};

/// This process's writable imports, by their region's id and their own address. Redirections may lead to any of them.
static WRITABLE: Mutex<BTreeMap<(u64, usize), Weak<LocalImport>>> = Mutex::new(BTreeMap::new());

pub struct LocalImport {
    memory: Mapping,
    connection: Connection,
    pub access: Access,
}

impl LocalImport {
    pub fn new(connection: Connection, file: Option<OwnedFd>) -> Result<Arc<Self>> {
        let size = (connection.offer.size as usize).checked_add(PAGE).filter(|&size| size > PAGE);
        let (memory, access) = match (connection.offer.verdict, file.zip(size)) {
            (Verdict::Read, Some((file, size))) => (Mapping::open_protected(file.as_fd(), size), Access::Read),
            (Verdict::ReadWrite, Some((file, size))) => (Mapping::open(file.as_fd(), size), Access::ReadWrite),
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
    pub fn check(&self) -> Result<()> {
        self.connection.bell.home.check()?;
        self.connection.beacon.check().map_err(export_fault)
    }

    #[inline(always)]
    pub fn fetch(&self, offset: usize, buffer: &mut [u8]) -> Result<()> {
        // SeqCst: pairs with this fence in another importer's `fetch`. The processor would otherwise let these loads
        // overtake an earlier send's stores.
        fence(SeqCst);
        self.check().map(|()| self.bytes().skip(offset).read(buffer))
    }

    #[inline(always)]
    pub fn send(&self, offset: usize, bytes: &[u8]) -> Result<()> {
        self.connection.bell.home.check()?;
        self.send_by(|place, bytes| place.write(bytes), offset, bytes)
    }

    #[inline(always)]
    fn landing(&self) -> Landing<'_> {
        Landing { memory: &self.memory, beacon: &self.connection.beacon, offer: &self.connection.offer }
    }

    #[inline(always)]
    fn send_by(&self, copy: impl Fn(Window<'_>, &[u8]) + Copy, offset: usize, bytes: &[u8]) -> Result<()> {
        let others = |id: u64, land: &mut dyn FnMut(Landing<'_>)| {
            let other = lock(&WRITABLE).range((id, 0)..=(id, usize::MAX)).find_map(|(_, import)| import.upgrade());
            other.inspect(|other| land(other.landing()));
        };
        self.landing().send(copy, others, offset, bytes).map_err(export_fault)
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

impl Drop for LocalImport {
    fn drop(&mut self) {
        lock(&WRITABLE).remove(&self.key());
    }
}
