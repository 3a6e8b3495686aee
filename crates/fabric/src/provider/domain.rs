//! The provider of connections: its queues, its listener and its events.

use std::ffi::c_int;
use std::io::{Error, ErrorKind, Result};
use std::net::SocketAddr;
use std::os::fd::{BorrowedFd, RawFd};
use std::ptr::null_mut;
use std::sync::OnceLock;

use rustix::net::SocketAddrAny;

use crate::provider::datagram::Datagrams;
use crate::provider::objects::{Endpoint, Registrar, checked, copy, spell};
use crate::provider::signal;
use crate::provider::sys::{self, BATCH, Completion};

/// A provider, its two queues, and perhaps a listener. It is never closed.
#[derive(Clone, Copy)]
pub struct Domain {
    raw: sys::Object,
    traits: sys::Traits,
    /// The completion queue's [`signal`], if that has been set aside.
    pub(super) signal: Option<RawFd>,
}

/// A peer's wish to connect, which must be answered.
pub struct Request(sys::Object);

/// What happened to a connection. An endpoint is given by its [`id`](Endpoint::id).
pub enum Event {
    Requested(Request),
    Connected(usize),
    Ended(usize, c_int),
}

fn load() -> Result<()> {
    static PROBLEM: OnceLock<Option<String>> = OnceLock::new();
    // SAFETY: this runs once, and the shim returns null or the loader's message.
    let problem = PROBLEM.get_or_init(|| unsafe { sys::tollfree_shim_load().as_ref().map(|text| copy(text)) });
    problem.as_ref().map_or(Ok(()), |problem| {
        Err(Error::new(ErrorKind::Unsupported, format!("{problem} (on Debian: apt install libfabric1)")))
    })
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
        // SAFETY: the domain has just been opened, and that is its completion queue.
        let signal = unsafe { signal::set_aside(raw, domain.descriptors()[0]) };
        Ok((Self { signal, ..domain }, datagrams))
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
