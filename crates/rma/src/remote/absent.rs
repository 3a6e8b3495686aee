//! What stands in for `remote` without the feature `fabric`: nothing can be made, and asking says how to get it.

use std::convert::Infallible;
use std::env;
use std::io::{Error, ErrorKind, Result};
use std::net::SocketAddr;
use std::os::fd::OwnedFd;

use super::address::Name;
use super::connection::Connection;
use super::{Access, Address, Completion, Peer, Reach, Registrations};

fn missing(what: &str) -> Error {
    let message = format!(
        "{what} needs tollfree's cargo feature `fabric`: install libfabric's headers (on Debian: apt install \
         libfabric-dev), and build with `features = [\"fabric\"]` on the dependency, or with `--features fabric`"
    );
    Error::new(ErrorKind::Unsupported, message)
}

pub fn take(address: &Address<'_>) -> Result<Name> {
    match ["TOLLFREE_LISTEN", "TOLLFREE_ROOT"]
        .into_iter()
        .find(|name| env::var_os(name).is_some_and(|it| !it.is_empty()))
    {
        Some(variable) => Err(missing(&format!("listening for other hosts, as {variable} asks,"))),
        None => address.take_here(),
    }
}

pub fn reach(address: &Address<'_>) -> Result<Reach> {
    match address.host {
        Some(_) => Err(missing(&format!("reaching the {address}"))),
        None => address.connect(address.name).map(|(socket, owner)| Reach::Here(socket, owner)),
    }
}

pub fn reach_back(address: &Address<'_>, _: Peer) -> Result<Reach> {
    reach(address)
}

pub fn join() -> Result<(usize, Vec<SocketAddr>)> {
    Err(missing("joining a job"))
}

pub fn registrations() -> Registrations {
    Registrations::default()
}

pub fn share_with_servers(_: &str) {}

pub struct Published;

impl Published {
    pub fn new(_: &Address<'_>) -> Self {
        Self
    }

    pub fn publish(&self, _: impl Fn(OwnedFd, Peer)) {}
}

/// It is never on.
#[derive(Debug, Default)]
pub struct Poller(());

impl Poller {
    pub fn enable_if(&self, _: bool) {}

    #[inline(always)]
    pub fn is_enabled(&self) -> bool {
        false
    }

    #[inline(always)]
    pub fn poll(&self) -> bool {
        false
    }

    #[inline(always)]
    pub fn flush(&self) {}

    pub fn spin<T>(&self, _: impl FnMut() -> Option<T>) -> Option<T> {
        None
    }
}

pub enum Node {}

impl Node {
    pub fn import(self, _: &Address<'_>) -> Result<(Import, Access, usize)> {
        match self {}
    }

    pub fn connect(self, _: &Address<'_>) -> Result<Connection> {
        match self {}
    }
}

#[derive(Clone)]
pub enum Import {}

impl Import {
    pub fn has_ended(&self) -> bool {
        match *self {}
    }

    pub fn send(&self, _: usize, _: &[u8], _: Option<u64>) -> Result<()> {
        match *self {}
    }

    pub fn fetch(&self, _: usize, _: &mut [u8]) -> Result<()> {
        match *self {}
    }

    pub fn start_send<B>(&self, _: impl FnOnce(usize) -> Result<usize>, _: B, _: Option<u64>) -> Completion<B> {
        match *self {}
    }

    pub fn start_fetch<B>(&self, _: impl FnOnce(usize) -> Result<usize>, _: B) -> Completion<B> {
        match *self {}
    }
}

pub struct PendingTransfer<B>(Infallible, B);

impl<B> PendingTransfer<B> {
    pub fn is_done(&self) -> bool {
        match self.0 {}
    }

    pub fn wait(&self) -> Result<()> {
        match self.0 {}
    }

    pub fn into_buffer(self) -> B {
        self.1
    }
}
