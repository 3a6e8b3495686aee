//! The exporter's side of a region: its memory, and who can reach it.

use std::io::{Error, ErrorKind, Result};
use std::ops::Range;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU64, fence};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};
use std::{fmt, thread};

use rustix::net::{AddressFamily, sockopt};
use rustix::process::{Pid, getpid};
use rustix::thread::{MembarrierCommand, membarrier};
use tollfree_fiber::{lock, sync};
use tollfree_rma_protocol::offer::{Offer, Verdict};
use tollfree_rma_protocol::posted::{DATA_OFFSET, PostedReceives, SLOTS};
use tollfree_rma_protocol::update::{self, Update};
use tollfree_shm::mapping::Mapping;
use tollfree_shm::window::Window;

use crate::acceptor::{Acceptor, Export};
use crate::access::Access;
use crate::address::{Address, ServiceKind};
use crate::error::{aligned, invalid, out_of_bounds, within};
use crate::inbox::Inbox;
use crate::network::names;
use crate::peer::Peer;
use crate::peer_table::{PeerTable, same_user};
use crate::random::secret;

/// How long an unexport waits for a sender that is not running.
const UNEXPORT_TIMEOUT: Duration = Duration::from_millis(500);

/// Memory that other processes can import. Dropping it unexports it.
pub struct Region {
    pub(crate) shared: Arc<Shared>,
    /// A handler's view of the region does not keep it exported.
    pub(crate) is_owner: bool,
}

pub(crate) struct Shared {
    /// The posted receives, then the program's bytes.
    pub memory: Mapping,
    pub access: Access,
    pub peers: Arc<PeerTable<Inbox>>,
    /// Names the present pages in redirections. Like the flag below, it changes only under `export`.
    pub id: AtomicU64,
    /// Whether the last export has ended, and no other has begun.
    pub unexported: AtomicBool,
    /// Shared by those who write here, so that a change of pages loses nothing.
    pub pages: sync::RwLock<()>,
    pub posts: Mutex<Posts>,
    export: sync::Mutex<ExportState>,
    creator: Pid,
}

/// The exporter's own record of its posted receives, which senders can overwrite.
#[derive(Default)]
pub(crate) struct Posts {
    pub buffers: [Option<Range<usize>>; SLOTS],
    /// A bit for each destination in use.
    pub destinations: u32,
    /// A bit for each post whose holder was cut off by an unexport, and may still be copying.
    pub abandoned: u32,
}

struct ExportState {
    file: Arc<OwnedFd>,
    acceptor: Option<Acceptor<Inbox>>,
    /// Whether an importer may map `file`, even if the acceptor has stopped.
    given_out: bool,
    /// The first name, in the form that every user can import.
    address: Option<String>,
}

fn allocate(size: usize, access: Access) -> Result<(Mapping, OwnedFd)> {
    let create = if access == Access::Read { Mapping::create_protected } else { Mapping::create };
    create(c"tollfree-region", size).map(|(memory, file)| (memory, file.into())).map_err(|error| {
        Error::new(Error::from(error).kind(), format!("cannot make a region of {} bytes: {error}", size - DATA_OFFSET))
    })
}

#[allow(clippy::len_without_is_empty)] // No region is empty.
impl Region {
    /// Makes `len` bytes of zeros, aligned to a page. They take memory only as they are touched.
    ///
    /// # Errors
    ///
    /// `InvalidInput` if `len` is zero; or the kernel's refusal, as for more than the address space holds.
    pub fn new(len: usize, access: Access) -> Result<Self> {
        if !(1..=isize::MAX as usize / 2).contains(&len) {
            return Err(invalid(format!("a region cannot have {len} bytes")));
        }
        let (memory, file) = allocate(DATA_OFFSET + len, access)?;
        let shared = Shared {
            memory,
            access,
            peers: PeerTable::new(Inbox::new(access, len), same_user)?,
            id: AtomicU64::new(secret()),
            unexported: AtomicBool::new(false),
            pages: sync::RwLock::new(()),
            posts: Mutex::default(),
            creator: getpid(),
            export: sync::Mutex::new(ExportState {
                file: Arc::new(file),
                acceptor: None,
                given_out: false,
                address: None,
            }),
        };
        Ok(Self { shared: Arc::new(shared), is_owner: true })
    }

    /// Its length in bytes.
    pub fn len(&self) -> usize {
        self.bytes().size()
    }

    /// Replaces the rule for who may import, which at first admits only this user. Earlier importers stay.
    ///
    /// For imports by name, the rule runs on a thread of the library's. Other importers wait for it, so keep it short.
    pub fn allow(&self, rule: impl Fn(&Peer) -> bool + Send + Sync + 'static) {
        self.shared.peers.set_rule(rule);
    }

    /// Lets processes import it by `name`: up to 64 ASCII letters, digits, `.`, `_` and `-`. It may have several.
    ///
    /// # Errors
    ///
    /// `InvalidInput` for a malformed name, `AddrInUse` for one that is taken, and `Unsupported` in a forked child.
    pub fn export(&self, name: &str) -> Result<()> {
        let name = names::take(&Address::own(ServiceKind::Region, name)?)?;
        let (mut export, address) = (self.lock_export()?, name.address.clone());
        self.acceptor(&mut export)?.state.listen(name)?;
        export.address.get_or_insert(address);
        Ok(())
    }

    /// Offers it to the far end of a connected Unix socket, which calls [`Import::receive`](crate::Import::receive).
    ///
    /// This writes one message, and the socket is not needed afterwards. The rule sees whoever made that end.
    pub fn export_over(&self, socket: impl AsFd) -> Result<()> {
        let socket = socket.as_fd();
        if sockopt::socket_domain(socket) != Ok(AddressFamily::UNIX) {
            return Err(invalid("a region can be exported only over a Unix socket"));
        }
        loop {
            let offered = self.acceptor(&mut *self.lock_export()?)?.state.make_offer(socket);
            match offered {
                Err(error) if error.kind() == ErrorKind::WouldBlock => tollfree_runtime::wait_writable(socket, None)?,
                _ => return offered,
            };
        }
    }

    fn lock_export(&self) -> Result<sync::MutexGuard<'_, ExportState>> {
        if getpid() != self.shared.creator {
            return Err(Error::new(
                ErrorKind::Unsupported,
                "a forked child cannot export or unexport its parent's region",
            ));
        }
        Ok(self.shared.export.lock())
    }

    fn acceptor<'a>(&self, export: &'a mut ExportState) -> Result<&'a Acceptor<Inbox>> {
        let Shared { peers, access, id, unexported, .. } = &*self.shared;
        let acceptor = export.acceptor.take().map(Ok).unwrap_or_else(|| {
            let verdict = if *access == Access::Read { Verdict::Read } else { Verdict::ReadWrite };
            let offer = Offer { id: id.load(Relaxed), size: self.len() as u64, ..Offer::bare(verdict) };
            Acceptor::open(peers, Export { offer, region: Some(export.file.clone()) })
        })?;
        // Relaxed: clearing it publishes nothing.
        unexported.store(false, Relaxed);
        export.given_out = true;
        Ok(export.acceptor.insert(acceptor))
    }

    /// Gives up every name, and takes the memory back from every importer, willing or not.
    ///
    /// The bytes and their address stay, with every send that had landed. So do notifications that were not taken yet.
    /// It costs a copy of the touched pages. The region can be exported again.
    pub fn unexport(&self) -> Result<()> {
        let shared = &*self.shared;
        let mut export = self.lock_export()?;
        if !export.given_out {
            return Ok(());
        }
        let ((fresh, file), id) = (allocate(shared.memory.size(), shared.access)?, secret());
        if let Some(acceptor) = &export.acceptor {
            acceptor.close_liveness_word();
        }
        tollfree_runtime::blocking(|| self.close_posts());
        let had_importers = self.end_export(&mut export);
        let (_writers, old) = (shared.pages.write(), export.file.as_fd());
        tollfree_runtime::blocking(|| {
            // Pairs with `LivenessWord::check_after_writes`, whose compiler fence this turns into a full one.
            if had_importers && shared.access == Access::ReadWrite && membarrier(MembarrierCommand::Global).is_err() {
                // Where the call is refused, no processor holds a store back for this long.
                thread::sleep(Duration::from_millis(10));
            }
            shared.memory.move_to(old, fresh)
        })?;
        (export.file, export.given_out) = (Arc::new(file), false);
        shared.id.store(id, Relaxed);
        Ok(())
    }

    /// Returns whether there were importers.
    fn end_export(&self, export: &mut ExportState) -> bool {
        (export.acceptor, export.address) = (None, None);
        let had_importers = self.shared.peers.close_all();
        // Release: pairs with `is_unexported`.
        self.shared.unexported.store(true, Release);
        self.shared.peers.wait_set.wake_all();
        had_importers
    }

    #[inline]
    pub(crate) fn is_unexported(&self) -> bool {
        // Acquire: pairs with `end_export`, so a later scan finds every notification that there will be.
        self.shared.unexported.load(Acquire)
    }

    pub(crate) fn with_posted<T>(&self, change: impl FnOnce(&PostedReceives, &mut Posts) -> T) -> T {
        let _pages = self.shared.pages.read();
        change(PostedReceives::of(&self.shared.memory), &mut lock(&self.shared.posts))
    }

    /// Closes every post before an unexport, and waits a while for their holders. The liveness word must be closed.
    fn close_posts(&self) {
        let start = Instant::now();
        let held = |posted: &PostedReceives, posts: &mut Posts| {
            let held = (0..SLOTS).filter(|&slot| posts.buffers[slot].is_some() && !self.close_post(posted, slot));
            let held = held.fold(0, |bits, slot| bits | 1 << slot);
            let is_late = start.elapsed() > UNEXPORT_TIMEOUT;
            posts.abandoned |= if is_late { held } else { 0 };
            held != 0 && !is_late
        };
        while self.with_posted(held) {
            thread::sleep(Duration::from_millis(1));
        }
    }

    /// Closes a post. Returns whether no living sender holds it.
    pub(crate) fn close_post(&self, posted: &PostedReceives, slot: usize) -> bool {
        posted.close(slot).is_none_or(|holder| !self.shared.peers.is_present(holder))
    }

    pub(crate) fn address(&self) -> Option<String> {
        self.shared.export.lock().address.clone()
    }

    #[inline(always)]
    pub(crate) fn bytes(&self) -> Window<'_> {
        self.shared.memory.window().skip(DATA_OFFSET)
    }

    /// Copies out the bytes at `offset`.
    #[inline]
    pub fn read(&self, offset: usize, buffer: &mut [u8]) -> Result<()> {
        within(self.bytes(), offset, buffer.len())?.read(buffer);
        // Acquire: pairs with the release fence before a send, and in `write`.
        fence(Acquire);
        Ok(())
    }

    /// Copies `bytes` to `offset`. Importers see writes in order.
    #[inline]
    pub fn write(&self, offset: usize, bytes: &[u8]) -> Result<()> {
        let _pages = self.shared.pages.read();
        // Release: pairs with the acquire fence after a fetch, and in `read`.
        fence(Release);
        within(self.bytes(), offset, bytes.len()).map(|place| place.write(bytes))
    }

    /// Reads the little-endian word at `offset`, a multiple of eight, atomically.
    ///
    /// Whoever sees a word that was sent also sees all that its importer sent before.
    #[inline]
    pub fn load(&self, offset: usize) -> Result<u64> {
        // A program that polls a word for another host may as well drive the network.
        self.shared.peers.wait_set.poller.poll();
        let mut word = [0; 8];
        self.read(aligned(offset)?, &mut word).map(|()| u64::from_le_bytes(word))
    }

    /// Writes the little-endian word at `offset`, a multiple of eight, atomically and after every earlier write.
    #[inline]
    pub fn store(&self, offset: usize, word: u64) -> Result<()> {
        self.write(aligned(offset)?, &word.to_le_bytes())
    }

    /// Changes the word at `offset`, a multiple of eight, and returns what it held. That is atomic, also against
    /// [importers' updates](crate::Import::update) from any host.
    #[inline]
    pub fn update(&self, offset: usize, update: Update) -> Result<u64> {
        let _pages = self.shared.pages.read();
        update::apply(update, self.bytes(), aligned(offset)?).ok_or_else(|| out_of_bounds(offset, 8, self.len()))
    }

    /// Its first byte, which never moves.
    ///
    /// A reference to bytes that an importer can write is sound only if that importer is trusted to keep off them. A
    /// write through the pointer during [`unexport`](Self::unexport) may be lost.
    pub fn as_ptr(&self) -> *mut u8 {
        self.bytes().as_ptr()
    }
}

impl Drop for Region {
    fn drop(&mut self) {
        // The pages are about to go, so there is no need to take them back.
        if self.is_owner
            && let Ok(mut export) = self.lock_export()
        {
            self.end_export(&mut export);
        }
    }
}

impl fmt::Debug for Region {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.debug_struct("Region")
            .field("len", &self.len())
            .field("access", &self.shared.access)
            .finish_non_exhaustive()
    }
}
