//! Registrations, endpoints and operations, and the meaning of the shim's results.

use std::ffi::{CStr, CString, c_char, c_int};
use std::io::{Error, ErrorKind, Result};
use std::net::SocketAddr;
use std::ptr::null_mut;

use crate::provider::sys;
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

/// A provider of either kind, as far as memory goes. A registration is good only for that provider's endpoints.
#[derive(Clone, Copy)]
pub struct Registrar(pub(super) sys::Object);

/// One connection. Dropping it discards what was posted, and the provider then touches those buffers no more.
pub struct Endpoint {
    pub(super) raw: sys::Object,
    pub(super) inject_limit: usize,
}

/// Memory that the provider may use, until this is dropped.
pub struct Registration {
    raw: sys::Object,
    pub(super) descriptor: sys::Object,
    /// What a peer calls its first byte.
    pub place: Place,
}

/// A byte of a peer's registered memory.
#[derive(Clone, Copy)]
pub struct Place {
    pub address: u64,
    pub key: u64,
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
pub(super) unsafe fn copy(text: *const c_char) -> String {
    // SAFETY: the caller answers for it.
    unsafe { CStr::from_ptr(text) }.to_string_lossy().into_owned()
}

/// libfabric's numbers below 256 are the kernel's.
pub(super) fn checked(result: c_int) -> Result<()> {
    match -result {
        ..=0 => Ok(()),
        libc::ENODATA => Err(Error::new(ErrorKind::Unsupported, NO_PROVIDER)),
        sys::CACHES_REGISTRATIONS => Err(Error::other(CACHES)),
        number @ ..256 => Err(Error::from_raw_os_error(number)),
        // SAFETY: the library is loaded, since it failed, and has a constant text for every number.
        number => Err(Error::other(unsafe { copy(sys::tollfree_shim_explain(number)) })),
    }
}

pub(super) fn posted(result: c_int) -> std::result::Result<(), Declined> {
    match -result {
        0 => Ok(()),
        libc::EAGAIN => Err(Declined::ForNow),
        _ => Err(Declined::ForGood),
    }
}

pub(super) fn spell(address: SocketAddr) -> [CString; 2] {
    [address.ip().to_string(), address.port().to_string()].map(|text| CString::new(text).unwrap_or_default())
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
