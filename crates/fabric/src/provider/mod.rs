//! libfabric's objects, as owned values.
//!
//! A domain and all that is made from it must be used by one thread at a time (`FI_THREAD_DOMAIN`). So none of these
//! types is `Send`, and the engine, which holds them all, is.

#![allow(unsafe_code)] // It calls the shim.

mod datagram;
mod signal;
mod sys;
#[cfg(test)]
pub mod tests;

use std::ffi::{CStr, CString, c_char, c_int};
use std::io::{Error, ErrorKind, Result};
use std::net::SocketAddr;
use std::os::fd::{BorrowedFd, RawFd};
use std::ptr::null_mut;
use std::sync::OnceLock;

pub use datagram::{Datagrams, Port, warn_of_fallback};
use rustix::net::SocketAddrAny;
pub use sys::{BATCH, Completion};

use crate::secret::random;

const NO_PROVIDER: &str = "libfabric has no provider of connections for it (see FI_PROVIDER, in which one that has none \
    needs a second, as in efa,tcp)";

const CACHES: &str = "the verbs provider has libfabric's registration cache on, which would give peers every right and \
    keep it after an unexport, and it could not be switched off: set FI_MR_CACHE_MAX_COUNT=0, or FI_PROVIDER=tcp";

/// Who may do what with registered memory. Combine them with `|`.
pub mod rights {
    pub const SOURCE: i32 = 1;
    pub const SINK: i32 = 2;
    pub const PEER_READS: i32 = 4;
    pub const PEER_WRITES: i32 = 8;
}

/// A provider, its two queues, and perhaps a listener. It is never closed.
#[derive(Clone, Copy)]
pub struct Domain {
    raw: sys::Object,
    traits: sys::Traits,
    /// The completion queue's [`signal`], if that has been set aside.
    signal: Option<RawFd>,
}

/// A provider of either kind, as far as memory goes. A registration is good only for that provider's endpoints.
#[derive(Clone, Copy)]
pub struct Registrar(sys::Object);

/// One connection. Dropping it discards what was posted, and the provider then touches those buffers no more.
pub struct Endpoint {
    raw: sys::Object,
    inject_limit: usize,
}

/// A peer's wish to connect, which must be answered.
pub struct Request(sys::Object);

/// Memory that the provider may use, until this is dropped.
pub struct Registration {
    raw: sys::Object,
    descriptor: sys::Object,
    /// What a peer calls its first byte.
    pub place: Place,
}

/// A byte of a peer's registered memory.
#[derive(Clone, Copy)]
pub struct Place {
    pub address: u64,
    pub key: u64,
}

/// What happened to a connection. An endpoint is given by its [`id`](Endpoint::id).
pub enum Event {
    Requested(Request),
    Connected(usize),
    Ended(usize, c_int),
}

/// Why the provider did not take an operation.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Declined {
    ForNow,
    ForGood,
}

/// # Safety
///
/// `text` must be a C string.
unsafe fn copy(text: *const c_char) -> String {
    // SAFETY: the caller answers for it.
    unsafe { CStr::from_ptr(text) }.to_string_lossy().into_owned()
}

/// libfabric's numbers below 256 are the kernel's.
fn checked(result: c_int) -> Result<()> {
    match -result {
        ..=0 => Ok(()),
        libc::ENODATA => Err(Error::new(ErrorKind::Unsupported, NO_PROVIDER)),
        sys::CACHES_REGISTRATIONS => Err(Error::other(CACHES)),
        number @ ..256 => Err(Error::from_raw_os_error(number)),
        // SAFETY: the library is loaded, since it failed, and has a constant text for every number.
        number => Err(Error::other(unsafe { copy(sys::tollfree_shim_explain(number)) })),
    }
}

fn posted(result: c_int) -> std::result::Result<(), Declined> {
    match -result {
        0 => Ok(()),
        libc::EAGAIN => Err(Declined::ForNow),
        _ => Err(Declined::ForGood),
    }
}

fn spell(address: SocketAddr) -> [CString; 2] {
    [address.ip().to_string(), address.port().to_string()].map(|text| CString::new(text).unwrap_or_default())
}

fn load() -> Result<()> {
    static PROBLEM: OnceLock<Option<String>> = OnceLock::new();
    // SAFETY: this runs once, and the shim returns null or the loader's message.
    let problem = PROBLEM.get_or_init(|| unsafe { sys::tollfree_shim_load().as_ref().map(|text| copy(text)) });
    problem.as_ref().map_or(Ok(()), |problem| {
        Err(Error::new(ErrorKind::Unsupported, format!("{problem} (on Debian: apt install libfabric1)")))
    })
}

impl Registrar {
    /// libfabric's name for it.
    pub fn provider(self) -> String {
        // SAFETY: the name lasts as long as the domain.
        unsafe { copy(sys::tollfree_shim_provider(self.0)) }
    }

    /// Registers memory under a random key, unless the provider insists on choosing one.
    ///
    /// # Safety
    ///
    /// If `rights` give a peer any, the memory must stay mapped, with no reference over it, for as long as that peer
    /// may have an operation under way. Otherwise it has none, though a provider may let in a peer that guesses
    /// the key, as `efa` does.
    pub unsafe fn register(self, start: *mut u8, size: usize, rights: i32) -> Result<Registration> {
        let (mut raw, mut descriptor, mut address, mut key) =
            (null_mut(), null_mut(), 0, u64::from_le_bytes(random()?));
        // SAFETY: registering touches nothing, and the caller answers for what a peer does.
        checked(unsafe {
            sys::tollfree_shim_register(self.0, start, size, rights, &mut address, &mut key, &mut raw, &mut descriptor)
        })?;
        Ok(Registration { raw, descriptor, place: Place { address, key } })
    }
}

impl Domain {
    /// Opens the provider that can listen at `address`, or else one that can reach it. If the user prefers one that has
    /// no connections, it opens that too.
    pub fn open(address: SocketAddr, listens: bool) -> Result<(Self, Option<Datagrams>)> {
        load()?;
        let datagrams = Datagrams::open(address, listens)?;
        let ([host, port], mut raw, mut traits) = (spell(address), null_mut(), sys::Traits::default());
        // SAFETY: the library is loaded, and the strings outlive the call.
        checked(unsafe {
            sys::tollfree_shim_open(host.as_ptr(), port.as_ptr(), listens.into(), &mut raw, &mut traits)
        })?;
        let domain = Self { raw, traits, signal: None };
        Ok((Self { signal: signal::set_aside(domain, domain.descriptors()[0]), ..domain }, datagrams))
    }

    pub fn registrar(self) -> Registrar {
        Registrar(self.raw)
    }

    /// The longest message that the provider copies at once.
    pub fn inject_limit(self) -> usize {
        self.traits.inject as usize
    }

    /// What to sleep on, once [`may_sleep`](Self::may_sleep) has agreed.
    pub fn descriptors(self) -> [BorrowedFd<'static>; 3] {
        let [completions, events] = self.traits.descriptors;
        // SAFETY: they are the queues', which are never closed.
        [completions, events, self.signal.unwrap_or(events)]
            .map(|descriptor| unsafe { BorrowedFd::borrow_raw(descriptor) })
    }

    pub fn may_sleep(self) -> bool {
        // SAFETY: the domain is open.
        unsafe { sys::tollfree_shim_may_sleep(self.raw) != 0 }
    }

    /// Where it listens, if it was opened to.
    pub fn address(self) -> Result<SocketAddr> {
        self.ask_address(null_mut(), false)
    }

    /// The addresses of a connection's near end and far end.
    pub fn ends(self, endpoint: &Endpoint) -> Result<[SocketAddr; 2]> {
        Ok([self.ask_address(endpoint.raw, false)?, self.ask_address(endpoint.raw, true)?])
    }

    fn ask_address(self, endpoint: sys::Object, far: bool) -> Result<SocketAddr> {
        // SAFETY: zeros are a valid address of no family, and the shim writes no more than the storage holds.
        let address = unsafe {
            let mut storage: libc::sockaddr_storage = std::mem::zeroed();
            checked(sys::tollfree_shim_address(self.raw, endpoint, far.into(), &raw mut storage))?;
            SocketAddrAny::read((&raw const storage).cast(), size_of_val(&storage) as _)
        };
        Ok(address.try_into()?)
    }

    fn unopened_endpoint(self) -> Endpoint {
        Endpoint { raw: null_mut(), inject_limit: self.inject_limit() }
    }

    /// Starts connecting. An event tells how that ended.
    pub fn connect(self, address: SocketAddr) -> Result<Endpoint> {
        let ([host, port], mut endpoint) = (spell(address), self.unopened_endpoint());
        // SAFETY: the domain is open, and the strings outlive the call.
        checked(unsafe { sys::tollfree_shim_connect(self.raw, host.as_ptr(), port.as_ptr(), &mut endpoint.raw) })?;
        Ok(endpoint)
    }

    /// Starts accepting a request, or rejects it.
    pub fn answer(self, request: Request, accepts: bool) -> Result<Endpoint> {
        let mut endpoint = self.unopened_endpoint();
        // SAFETY: the request came from this domain, and is used up.
        checked(unsafe { sys::tollfree_shim_answer(self.raw, request.0, accepts.then_some(&mut endpoint.raw)) })?;
        Ok(endpoint)
    }

    /// Drives the provider, and takes some of what has completed.
    pub fn complete(self, taken: &mut [Completion; BATCH]) -> &[Completion] {
        // SAFETY: the domain is open, and whoever posted a buffer answers for it.
        let count = unsafe { sys::tollfree_shim_complete(self.raw, taken) };
        &taken[..count as usize]
    }

    pub fn event(self) -> Option<Event> {
        let mut event = sys::Event { kind: 0, error: 0, subject: null_mut() };
        // SAFETY: the domain is open.
        (unsafe { sys::tollfree_shim_event(self.raw, &mut event) } != 0).then(|| match event.kind {
            sys::REQUESTED => Event::Requested(Request(event.subject)),
            sys::CONNECTED => Event::Connected(event.subject.addr()),
            _ => Event::Ended(event.subject.addr(), event.error),
        })
    }
}

/// Registered bytes, and the token that their operation's completion is to carry.
#[derive(Clone, Copy)]
pub struct Posting<'a> {
    pub start: *mut u8,
    pub size: usize,
    pub registration: &'a Registration,
    pub token: u64,
}

/// What an [`Endpoint`] is to do with a [`Posting`].
#[derive(Clone, Copy)]
pub enum Operation {
    Receive,
    Send,
    Read(Place),
    Write(Place),
}

impl Endpoint {
    pub fn id(&self) -> usize {
        self.raw.addr()
    }

    /// Sends a message of at most the inject limit. There is no completion.
    pub fn inject(&self, message: &[u8]) -> std::result::Result<(), Declined> {
        if message.len() > self.inject_limit {
            return Err(Declined::ForGood);
        }
        // SAFETY: the message is within the limit, and the provider is done with the bytes when it returns.
        posted(unsafe { sys::tollfree_shim_inject(self.raw, message.as_ptr(), message.len()) })
    }

    /// # Safety
    ///
    /// The bytes and their registration are the provider's until the completion, or until the endpoint is dropped.
    pub unsafe fn post(&self, operation: Operation, posting: Posting<'_>) -> std::result::Result<(), Declined> {
        let Posting { start, size, registration: &Registration { descriptor, .. }, token } = posting;
        // SAFETY: the caller answers for the bytes.
        posted(unsafe {
            match operation {
                Operation::Receive => sys::tollfree_shim_receive(self.raw, start, size, descriptor, token),
                Operation::Send => sys::tollfree_shim_send(self.raw, start, size, descriptor, token),
                Operation::Read(Place { address, key }) | Operation::Write(Place { address, key }) => {
                    let writes = matches!(operation, Operation::Write(_)).into();
                    sys::tollfree_shim_move(self.raw, start, size, descriptor, token, writes, address, key)
                }
            }
        })
    }
}

impl Drop for Endpoint {
    fn drop(&mut self) {
        // SAFETY: it is null or open, and is not used again.
        unsafe { sys::tollfree_shim_retire(self.raw) }
    }
}

impl Drop for Registration {
    fn drop(&mut self) {
        // SAFETY: it is open, and is not used again.
        unsafe { sys::tollfree_shim_close(self.raw) }
    }
}
