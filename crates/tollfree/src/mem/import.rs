//! The importer's side of a region. It checks ranges and rights, and shows nothing of how the bytes travel.

use std::fmt;
use std::io::Result;
use std::os::fd::AsFd;
use std::sync::Arc;

use super::connection::Connection;
use super::error::{out_of_bounds, read_only};
use super::mapping::Mapping;
use super::{Access, Address, Completion, Peer, Service};

/// The right to fetch from another process's [`Region`](super::Region), and perhaps to send into it.
///
/// A transfer through an import or its clones takes effect after every one whose call had returned before its own was
/// made. The bytes of one transfer move in no particular order, but a transfer of exactly eight bytes, at a multiple of
/// eight and not redirected, is atomic.
///
/// A send that returns has freed its buffer, and has landed once a later fetch returns. On one host it lands at once.
///
/// Dropping the last clone unimports the region. Notifications that were sent are still delivered.
#[derive(Clone)]
pub struct Import {
    mapping: Arc<Mapping>,
    /// The part of the region that this handle reaches.
    start: usize,
    len: usize,
}

impl Import {
    /// Imports a region by its address: `NAME` for one of this user's, or `UID/NAME`.
    pub fn open(address: &str) -> Result<Self> {
        Self::open_from(address, |_| Ok(()))
    }

    /// As `open`, if `vet` accepts the exporter.
    pub(crate) fn open_from(address: &str, vet: impl FnOnce(Peer) -> Result<()>) -> Result<Self> {
        let address = Address::parse(Service::Region, address)?;
        let (socket, exporter) = address.connect()?;
        vet(exporter)?;
        let (connection, file) = Connection::receive(socket.as_fd(), &format!("the {address}"))?;
        Mapping::new(connection, file).map(Self::whole)
    }

    /// Imports the region that the far end of a Unix socket gives to [`export_over`](super::Region::export_over).
    pub fn receive(socket: impl AsFd) -> Result<Self> {
        let (connection, file) = Connection::receive(socket.as_fd(), "the exporter")?;
        Mapping::new(connection, file).map(Self::whole)
    }

    fn whole(mapping: Arc<Mapping>) -> Self {
        Self { start: 0, len: mapping.size(), mapping }
    }

    /// A handle that reaches only these bytes, and counts offsets from their start.
    pub(crate) fn narrow(&self, offset: usize, len: usize) -> Result<Self> {
        Ok(Self { start: self.locate(offset, len)?, len, mapping: self.mapping.clone() })
    }

    /// How many bytes it reaches.
    #[allow(clippy::len_without_is_empty)] // As for `Region`.
    pub fn len(&self) -> usize {
        self.len
    }

    /// What the exporter allows.
    pub fn access(&self) -> Access {
        self.mapping.access
    }

    #[inline(always)]
    fn locate(&self, offset: usize, length: usize) -> Result<usize> {
        match offset.checked_add(length) {
            Some(end) if end <= self.len => Ok(self.start + offset),
            _ => Err(out_of_bounds(offset, length, self.len)),
        }
    }

    #[inline(always)]
    fn locate_to_write(&self, offset: usize, length: usize) -> Result<usize> {
        if self.mapping.access == Access::ReadWrite { self.locate(offset, length) } else { Err(read_only()) }
    }

    /// Copies `bytes` to `offset` in the region.
    #[inline]
    pub fn send(&self, offset: usize, bytes: &[u8]) -> Result<()> {
        self.mapping.send(self.locate_to_write(offset, bytes.len())?, bytes)
    }

    /// Fills `buffer` from `offset` in the region.
    #[inline]
    pub fn fetch(&self, offset: usize, buffer: &mut [u8]) -> Result<()> {
        self.mapping.fetch(self.locate(offset, buffer.len())?, buffer)
    }

    /// Sends `bytes`, which may be none, with a [`Notification`](super::Notification) that carries `word`.
    ///
    /// While the exporter has 8,192 of this import's notifications still to take, it waits, and sends nothing yet.
    pub fn notify(&self, offset: usize, bytes: &[u8], word: u64) -> Result<()> {
        self.mapping.notify(self.locate_to_write(offset, bytes.len())?, bytes, word)
    }

    /// Starts a [`send`](Self::send).
    pub fn start_send<B: AsRef<[u8]> + Send + 'static>(&self, offset: usize, bytes: B) -> Completion<B> {
        Completion::done(self.send(offset, bytes.as_ref()), bytes)
    }

    /// Starts a [`notify`](Self::notify). Like that, it first waits for room in the exporter's queue.
    pub fn start_notify<B: AsRef<[u8]> + Send + 'static>(&self, offset: usize, bytes: B, word: u64) -> Completion<B> {
        Completion::done(self.notify(offset, bytes.as_ref(), word), bytes)
    }

    /// Starts a [`fetch`](Self::fetch).
    pub fn start_fetch<B: AsMut<[u8]> + Send + 'static>(&self, offset: usize, mut buffer: B) -> Completion<B> {
        Completion::done(self.fetch(offset, buffer.as_mut()), buffer)
    }
}

impl fmt::Debug for Import {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.debug_struct("Import").field("len", &self.len).field("access", &self.access()).finish_non_exhaustive()
    }
}
