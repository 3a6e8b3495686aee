//! How an import reaches a region on this host: by mapping it. `Import` has checked each range and right by now.

use std::collections::BTreeMap;
use std::io::{Error, Result};
use std::os::fd::{AsFd, OwnedFd};
use std::sync::{Arc, Mutex, Weak};

use tollfree_fiber::lock;
use tollfree_rma_protocol::link::{Fault, Want};
use tollfree_rma_protocol::put::PutTarget;
use tollfree_rma_protocol::record::Notice;
use tollfree_rma_protocol::region_view::RegionView;
use tollfree_rma_protocol::update::Update;
use tollfree_shm::window::{ReadOnly, Window};

use crate::access::Access;
use crate::connection::{Connection, unmappable};
use crate::copy::fill;
use crate::error::{export_fault, read_only};

/// This process's writable imports, by their region's id and their own address. Redirections may lead to any of them.
static WRITABLE: Mutex<BTreeMap<(u64, usize), Weak<LocalImport>>> = Mutex::new(BTreeMap::new());

pub struct LocalImport {
    view: RegionView,
    connection: Connection,
}

impl LocalImport {
    pub fn new(connection: Connection, file: Option<OwnedFd>) -> Result<Arc<Self>> {
        let file = file.ok_or_else(|| export_fault(Fault::Garbage))?;
        let view =
            RegionView::open(file.as_fd(), connection.offer).map_err(|error| unmappable(error, "the exporter"))?;
        let mapping = Arc::new(Self { view, connection });
        if mapping.access() == Access::ReadWrite {
            lock(&WRITABLE).insert(mapping.key(), Arc::downgrade(&mapping));
        }
        Ok(mapping)
    }

    fn key(&self) -> (u64, usize) {
        (self.connection.offer.id, self.view.bytes().as_ptr().addr())
    }

    pub fn access(&self) -> Access {
        if self.view.writable().is_some() { Access::ReadWrite } else { Access::Read }
    }

    pub fn size(&self) -> usize {
        self.view.bytes().size()
    }

    #[inline(always)]
    pub fn check(&self) -> Result<()> {
        self.connection.wait_set.creator.check()?;
        self.connection.liveness.check().map_err(|fault| self.explain(fault))
    }

    #[cold]
    fn explain(&self, fault: Fault) -> Error {
        self.connection.blame(export_fault(fault))
    }

    pub fn bytes(&self) -> Window<'_, ReadOnly> {
        self.view.bytes()
    }

    #[inline]
    pub fn update(&self, offset: usize, update: Update) -> Result<u64> {
        self.connection.wait_set.creator.check()?;
        self.put_target().ok_or_else(read_only)?.update(offset, update).map_err(|fault| self.explain(fault))
    }

    #[inline(always)]
    pub fn fetch(&self, offset: usize, buffer: &mut [u8]) -> Result<()> {
        self.check()?;
        self.view.fetch(offset, buffer);
        Ok(())
    }

    #[inline(always)]
    pub fn send(&self, offset: usize, bytes: &[u8]) -> Result<()> {
        self.connection.wait_set.creator.check()?;
        self.send_by(|place, bytes| place.write(bytes), offset, bytes)
    }

    #[inline(always)]
    fn put_target(&self) -> Option<PutTarget<'_>> {
        Some(PutTarget {
            memory: self.view.writable()?,
            liveness: &self.connection.liveness,
            offer: &self.connection.offer,
        })
    }

    #[inline(always)]
    fn send_by(&self, copy: impl Fn(Window<'_>, &[u8]) + Copy, offset: usize, bytes: &[u8]) -> Result<()> {
        let others = |id: u64, land: &mut dyn FnMut(PutTarget<'_>)| {
            let other = lock(&WRITABLE).range((id, 0)..=(id, usize::MAX)).find_map(|(_, import)| import.upgrade());
            if let Some(put_target) = other.as_deref().and_then(Self::put_target) {
                land(put_target);
            }
        };
        self.put_target().ok_or_else(read_only)?.send(copy, others, offset, bytes).map_err(|fault| self.explain(fault))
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
        let Connection { wait_set, link, .. } = &self.connection;
        wait_set.wait(&**link, Want::Room, || self.try_notify(offset, bytes, word))?
    }
}

impl Drop for LocalImport {
    fn drop(&mut self) {
        lock(&WRITABLE).remove(&self.key());
    }
}
