//! This process's names, as other hosts ask for them. No other process's can be reached through it.

use std::collections::BTreeMap;
use std::io::Result;
use std::os::fd::OwnedFd;
use std::sync::Mutex;

use rustix::process::geteuid;
use tollfree_fabric::Caller;
use tollfree_sys::unix;

use super::settings::settings;
use crate::address::Service;
use crate::{Address, Peer, lock};

/// The process is part of the key, since a forked child has none of its parent's doors.
type Key = (u32, u64, String);
type Introduce = Box<dyn Fn(OwnedFd, Peer) + Send>;

struct Door {
    introduce: Introduce,
    /// An extent has been made of it. A process that does not listen offers no other name to those that it dials.
    is_lent: bool,
}

static DOORS: Mutex<BTreeMap<Key, Door>> = Mutex::new(BTreeMap::new());

/// A name's entry, from when it is published until this is dropped. Only the name's holder has one.
pub struct Listing(Key);

impl Listing {
    pub fn new(address: &Address<'_>) -> Self {
        Self((std::process::id(), address.service as u64, address.name.to_owned()))
    }

    /// `introduce` must not wait. It is given each peer that asks, and the socket for its offer.
    pub fn publish(&self, introduce: impl Fn(OwnedFd, Peer) + Send + 'static) {
        let _old = lock(&DOORS).insert(self.0.clone(), Door { introduce: Box::new(introduce), is_lent: false });
    }
}

impl Drop for Listing {
    fn drop(&mut self) {
        let _old = lock(&DOORS).remove(&self.0);
    }
}

/// Lets servers on other hosts ask for the region at `address`.
pub fn lend(address: &str) {
    if settings().is_ok_and(|settings| !settings.listens()) {
        let name = address.rsplit('/').next().unwrap_or(address);
        let key = (std::process::id(), Service::Region as u64, name.to_owned());
        lock(&DOORS).entry(key).and_modify(|door| door.is_lent = true);
    }
}

/// Returns the socket on which the door's offer will come. `None` if there is no such name.
pub fn knock(service: u64, name: &str, caller: Caller) -> Option<Result<OwnedFd>> {
    let (settings, doors) = (settings().ok()?, lock(&DOORS));
    let door = doors.get(&(std::process::id(), service, name.to_owned()));
    let Door { introduce, .. } = door.filter(|door| door.is_lent || settings.listens())?;
    // The peer itself says what its process is, which only a test may believe.
    let process = caller.process.filter(|_| settings.is_forced);
    let peer = Peer { number: 0, user: Some(geteuid().as_raw()), process, session: caller.session };
    Some(unix::pair().map_err(Into::into).map(|(near, far)| {
        introduce(far.into(), peer);
        near.into()
    }))
}
