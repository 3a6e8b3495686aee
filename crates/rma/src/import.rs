//! The importer's side of a region. It checks ranges and rights, and shows nothing of how the bytes travel.

use std::fmt;
use std::io::{Error, ErrorKind, Result};
use std::os::fd::AsFd;
use std::sync::Arc;

use tollfree_rma_protocol::update::Update;
use tollfree_shm::window::{ReadOnly, Window};

use crate::access::Access;
use crate::address::{Address, Reach, ServiceKind, until_found};
use crate::completion::Completion;
use crate::connection::Connection;
use crate::error::{aligned, out_of_bounds, read_only};
use crate::local_import::LocalImport;
use crate::network::names;
use crate::peer::Peer;
use crate::remote::import::RemoteImport;
use crate::remote::node;

/// The right to fetch from another process's [`Region`](crate::Region), and perhaps to send into it.
///
/// A transfer through an import or its clones takes effect after every one whose call had returned before its own was
/// made. The bytes of one transfer move in no particular order, but a transfer of exactly eight bytes, at a multiple of
/// eight and not redirected, is atomic.
///
/// A send that returns has landed. To another host that takes a round trip, which the `start_` forms overlap. Such a
/// send may still land after a deadline, a cancellation or a lost host has made it fail.
///
/// Dropping the last clone unimports the region. Notifications that were sent are still delivered.
#[derive(Clone)]
pub struct Import {
    route: Route,
    access: Access,
    /// The part of the region that this handle reaches.
    start: usize,
    len: usize,
}

#[derive(Clone)]
enum Route {
    Mapped(Arc<LocalImport>),
    Remote(RemoteImport),
}

impl Import {
    /// Imports a region by its address: `NAME` for one of this user's, `UID/NAME`, or `HOST:PORT/NAME`.
    ///
    /// # Errors
    ///
    /// `NotFound` for an unknown name, and `PermissionDenied` if the exporter's rule refuses. [The
    /// module](index.html#errors) has the rest.
    pub fn open(address: &str) -> Result<Self> {
        let address = Address::parse(ServiceKind::Region, address)?;
        Self::open_at(names::reach(&address)?, &address)
    }

    /// As [`open`](Self::open), but it waits until the name is exported, or until the caller's deadline.
    pub fn open_waiting(address: &str) -> Result<Self> {
        until_found(|| Self::open(address))
    }

    fn open_at(reach: Reach, address: &Address<'_>) -> Result<Self> {
        match reach {
            Reach::Here(socket, _) => Self::map(socket, &format!("the {address}")),
            Reach::There(node) => {
                let (import, access, len) = node::import(node, address)?;
                Ok(Self { route: Route::Remote(import), access, start: 0, len })
            }
        }
    }

    /// As `open`, if the region is `owner`'s process's. It connects to no host that the address may name.
    pub(crate) fn open_from(text: &str, owner: Peer) -> Result<Self> {
        let address = Address::parse(ServiceKind::Region, text)?;
        let foreign = || {
            let message = format!("the region {text:?} is not known to be the calling process's");
            Error::new(ErrorKind::PermissionDenied, message)
        };
        let is_owner =
            |peer: &Peer| owner.process.is_some() && (peer.process, peer.user) == (owner.process, owner.user);
        match names::reach_back(&address, owner)? {
            Reach::Here(_, exporter) if !is_owner(&exporter) => Err(foreign()),
            here @ Reach::Here(..) => Self::open_at(here, &address),
            // A process answers for its own names only.
            there => Self::open_at(there, &address)
                .map_err(|error| if error.kind() == ErrorKind::NotFound { foreign() } else { error }),
        }
    }

    /// Imports the region that the far end of a Unix socket gives to [`export_over`](crate::Region::export_over).
    pub fn receive(socket: impl AsFd) -> Result<Self> {
        Self::map(socket, "the exporter")
    }

    fn map(socket: impl AsFd, whom: &str) -> Result<Self> {
        let (connection, file) = Connection::receive(socket.as_fd(), whom)?;
        let mapping = LocalImport::new(connection, file)?;
        Ok(Self { access: mapping.access(), start: 0, len: mapping.size(), route: Route::Mapped(mapping) })
    }

    /// A handle that reaches only these bytes, and counts offsets from their start.
    pub(crate) fn narrow(&self, offset: usize, len: usize) -> Result<Self> {
        Ok(Self { start: self.locate(offset, len)?, len, ..self.clone() })
    }

    /// Whether the export is known to have ended. It never waits.
    pub(crate) fn has_ended(&self) -> bool {
        match &self.route {
            Route::Mapped(mapping) => mapping.check().is_err(),
            Route::Remote(import) => import.has_ended(),
        }
    }

    /// How many bytes it reaches.
    #[allow(clippy::len_without_is_empty)] // As for `Region`.
    pub fn len(&self) -> usize {
        self.len
    }

    /// What the exporter allows.
    pub fn access(&self) -> Access {
        self.access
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
        if self.access == Access::ReadWrite { self.locate(offset, length) } else { Err(read_only()) }
    }

    /// Copies `bytes` to `offset` in the region.
    ///
    /// # Errors
    ///
    /// `InvalidInput` out of bounds, `ReadOnlyFilesystem` without the right, `BrokenPipe` once the region is
    /// unexported, and `ConnectionReset` once its exporter has died.
    #[inline]
    pub fn send(&self, offset: usize, bytes: &[u8]) -> Result<()> {
        let offset = self.locate_to_write(offset, bytes.len())?;
        match &self.route {
            Route::Mapped(mapping) => mapping.send(offset, bytes),
            Route::Remote(import) => import.send(offset, bytes, None),
        }
    }

    /// Fills `buffer` from `offset` in the region.
    ///
    /// # Errors
    ///
    /// Those of [`send`](Self::send), except that it needs no right.
    #[inline]
    pub fn fetch(&self, offset: usize, buffer: &mut [u8]) -> Result<()> {
        let offset = self.locate(offset, buffer.len())?;
        match &self.route {
            Route::Mapped(mapping) => mapping.fetch(offset, buffer),
            Route::Remote(import) => import.fetch(offset, buffer),
        }
    }

    /// Changes the word at `offset`, a multiple of eight, and returns what it held. That is atomic against every other
    /// update, from any host, and the exporting program takes no part.
    ///
    /// # Errors
    ///
    /// Those of [`send`](Self::send). Between hosts, an update that fails may still have taken effect.
    #[inline]
    pub fn update(&self, offset: usize, update: Update) -> Result<u64> {
        let offset = aligned(self.locate_to_write(offset, 8)?)?;
        match &self.route {
            Route::Mapped(mapping) => mapping.update(offset, update),
            Route::Remote(import) => import.update(offset, update),
        }
    }

    /// Sends `bytes`, which may be none, with a [`Notification`](crate::Notification) that carries `word`.
    ///
    /// While the exporter has 8,192 of this import's notifications still to take, it waits, and sends nothing yet.
    pub fn notify(&self, offset: usize, bytes: &[u8], word: u64) -> Result<()> {
        let offset = self.locate_to_write(offset, bytes.len())?;
        match &self.route {
            Route::Mapped(mapping) => mapping.notify(offset, bytes, word),
            Route::Remote(import) => import.send(offset, bytes, Some(word)),
        }
    }

    /// Starts a [`send`](Self::send). It waits only while 1,024 of this import's transfers are under way.
    pub fn start_send<B: AsRef<[u8]> + Send + 'static>(&self, offset: usize, bytes: B) -> Completion<B> {
        match &self.route {
            Route::Mapped(_) => Completion::done(self.send(offset, bytes.as_ref()), bytes),
            Route::Remote(import) => {
                Completion::started(import.start_send(|len| self.locate_to_write(offset, len), bytes, None))
            }
        }
    }

    /// Starts a [`notify`](Self::notify). Like that, it first waits for room in the exporter's queue.
    pub fn start_notify<B: AsRef<[u8]> + Send + 'static>(&self, offset: usize, bytes: B, word: u64) -> Completion<B> {
        match &self.route {
            Route::Mapped(_) => Completion::done(self.notify(offset, bytes.as_ref(), word), bytes),
            Route::Remote(import) => {
                Completion::started(import.start_send(|len| self.locate_to_write(offset, len), bytes, Some(word)))
            }
        }
    }

    /// Starts a [`fetch`](Self::fetch).
    pub fn start_fetch<B: AsMut<[u8]> + Send + 'static>(&self, offset: usize, mut buffer: B) -> Completion<B> {
        match &self.route {
            Route::Mapped(_) => Completion::done(self.fetch(offset, buffer.as_mut()), buffer),
            Route::Remote(import) => Completion::started(import.start_fetch(|len| self.locate(offset, len), buffer)),
        }
    }
}

/// The region's bytes, if it is on this host. They stay mapped for as long as the import lasts.
pub fn mapped_bytes(import: &Import) -> Option<Window<'_, ReadOnly>> {
    let Route::Mapped(mapping) = &import.route else { return None };
    mapping.bytes().part(import.start, import.len)
}

impl fmt::Debug for Import {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.debug_struct("Import").field("len", &self.len).field("access", &self.access()).finish_non_exhaustive()
    }
}
