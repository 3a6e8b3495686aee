//! A provider whose endpoints have no connections, as owned values.

use std::ffi::CString;
use std::fmt;
use std::io::{Error, ErrorKind, Result};
use std::net::SocketAddr;
use std::ptr::null_mut;
use std::sync::Once;

use crate::provider::objects::{Declined, Endpoint, Operation, Place, Posting, Registrar, checked, posted, spell};
use crate::provider::sys::{self, BATCH, Completion};

/// The longest address of an endpoint. Those of EFA have 32 bytes.
const NAME: usize = 256;

/// A provider of reliable datagrams. It is never closed.
#[derive(Clone, Copy)]
pub struct Datagrams(Registrar);

/// An endpoint for one peer, with queues of its own. Dropping it is as dropping an [`Endpoint`].
///
/// Nothing that is posted keeps any order, and nothing moves unless both ends call [`complete`](Self::complete).
pub struct Port {
    raw: sys::Object,
    /// What the peer is to [`aim`](Self::aim) at.
    pub name: Vec<u8>,
}

/// Says on standard error, once in a process, that data does not take the provider that the user asked for.
pub fn warn_of_fallback(why: fmt::Arguments<'_>) {
    static WARNED: Once = Once::new();
    WARNED.call_once(|| {
        let line = format!("tollfree: data takes a later provider than the first in FI_PROVIDER: {why}\n");
        // The engine's lock may be held, and a thread that has locked `Stderr` may be waiting for it.
        let _ = rustix::io::write(std::io::stderr(), line.as_bytes());
    });
}

impl Datagrams {
    /// Opens the provider that `FI_PROVIDER` names first, if it has only such endpoints. The library must be loaded.
    pub(super) fn open(address: SocketAddr, listens: bool) -> Result<Option<Self>> {
        let names = std::env::var("FI_PROVIDER").unwrap_or_default();
        // A list that starts with `^` names those to leave out.
        let Some((first, _)) = names.split_once(',').filter(|_| !names.starts_with(['^', ','])) else {
            return Ok(None);
        };
        let (provider, [host, _], mut raw) = (CString::new(first)?, spell(address), null_mut());
        // SAFETY: the library is loaded, and the strings outlive the call.
        match checked(unsafe {
            sys::tollfree_shim_datagrams(provider.as_ptr(), host.as_ptr(), listens.into(), &mut raw)
        }) {
            Err(error) if error.raw_os_error() == Some(sys::HAS_CONNECTIONS) => Ok(None),
            Err(error) if error.kind() == ErrorKind::Unsupported => {
                warn_of_fallback(format_args!("libfabric does not offer {first:?} on this host"));
                Ok(None)
            }
            Err(error) if error.raw_os_error() == Some(libc::ENOPROTOOPT) => Err(Error::new(
                ErrorKind::Unsupported,
                "efa needs libfabric 2.5 or later: install that, or take efa out of FI_PROVIDER",
            )),
            opened => opened.map(|()| Some(Self(Registrar(raw)))),
        }
    }

    pub fn registrar(self) -> Registrar {
        self.0
    }

    /// Whether it may serve a peer under the same kernel. `efa` has such a peer copy from this process's memory, and
    /// closing the port is not known to stop that.
    pub fn serves_neighbours(self) -> bool {
        self.0.provider() != "efa"
    }

    /// Whether any host that guesses a 32-bit key can reach registered memory, with no connection and no secret.
    pub fn exposes_registrations(self) -> bool {
        self.0.provider() == "efa"
    }

    /// Opens a port. If it has an IP address, that is the connection's own.
    pub fn port(self, connection: &Endpoint) -> Result<Port> {
        let (mut port, mut size) = (Port { raw: null_mut(), name: vec![0; NAME] }, NAME);
        // SAFETY: the domain and the connection are open, and the name has room for `size` bytes.
        checked(unsafe {
            sys::tollfree_shim_port_open(self.0.0, connection.raw, &mut port.raw, port.name.as_mut_ptr(), &mut size)
        })?;
        port.name.truncate(size);
        Ok(port)
    }
}

impl Port {
    /// Gives it its peer. That must come before any send, read or write.
    pub fn aim(&mut self, name: &[u8]) -> Result<()> {
        // The provider takes the length from the bytes, so there are zeros after them.
        let mut padded = [0; NAME + 1];
        padded.iter_mut().zip(name.iter().take(NAME)).for_each(|(to, from)| *to = *from);
        // SAFETY: the port is open, and no address is longer than this.
        checked(unsafe { sys::tollfree_shim_port_aim(self.raw, padded.as_ptr()) })
    }

    /// A message goes to the receive that has its `tag`. A send or a write completes when its bytes are with the peer.
    ///
    /// # Safety
    ///
    /// As for [`Endpoint::post`].
    pub unsafe fn post(
        &self,
        operation: Operation,
        posting: Posting<'_>,
        tag: u64,
    ) -> std::result::Result<(), Declined> {
        let (Posting { start, size, token, .. }, descriptor) = (posting, posting.registration.descriptor);
        // SAFETY: the caller answers for the bytes.
        posted(unsafe {
            match operation {
                Operation::Receive => sys::tollfree_shim_port_receive(self.raw, start, size, descriptor, token, tag),
                Operation::Send => sys::tollfree_shim_port_send(self.raw, start, size, descriptor, token, tag),
                Operation::Read(Place { address, key }) | Operation::Write(Place { address, key }) => {
                    let writes = matches!(operation, Operation::Write(_)).into();
                    sys::tollfree_shim_port_move(self.raw, start, size, descriptor, token, writes, address, key)
                }
            }
        })
    }

    /// Drives the port, and takes some of what has completed.
    pub fn complete<'a>(&self, taken: &'a mut [Completion; BATCH]) -> &'a [Completion] {
        // SAFETY: the port is open, and whoever posted a buffer answers for it.
        let count = unsafe { sys::tollfree_shim_port_complete(self.raw, taken) };
        &taken[..count as usize]
    }
}

impl Drop for Port {
    fn drop(&mut self) {
        // SAFETY: it is null or open, and is not used again.
        unsafe { sys::tollfree_shim_port_close(self.raw) }
    }
}
