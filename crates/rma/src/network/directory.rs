//! This process's names, as other hosts ask for them. No other process's can be reached through it.

use std::collections::BTreeMap;
use std::io::Result;
use std::os::fd::OwnedFd;
use std::sync::Mutex;

use rustix::process::geteuid;
use tollfree_fabric::Caller;
use tollfree_fiber::lock;
use tollfree_sys::unix;

use crate::address::ServiceKind;
use crate::network::members;
use crate::network::settings::settings;
use crate::peer::Peer;

/// The process is part of the key, since a forked child has none of its parent's acceptors.
type Key = (u32, u64, String);
type OnRequest = Box<dyn Fn(OwnedFd, Peer) + Send>;

struct Entry {
    on_request: OnRequest,
    /// An extent has been made of it. A process that does not listen offers no other name to those that it dials.
    is_shared: bool,
}

static ENTRIES: Mutex<BTreeMap<Key, Entry>> = Mutex::new(BTreeMap::new());

/// A name's entry, which lasts until this is dropped.
pub struct Published(Key);

/// Lets other hosts ask for a name that this process has taken.
///
/// `on_request` must not wait. It is given each peer that asks, and the socket for its offer.
pub fn publish(service: ServiceKind, name: String, on_request: impl Fn(OwnedFd, Peer) + Send + 'static) -> Published {
    let key = (std::process::id(), service as u64, name);
    let _old = lock(&ENTRIES).insert(key.clone(), Entry { on_request: Box::new(on_request), is_shared: false });
    Published(key)
}

impl Drop for Published {
    fn drop(&mut self) {
        let _old = lock(&ENTRIES).remove(&self.0);
    }
}

/// Lets servers on other hosts ask for the region at `address`.
pub fn share_with_servers(address: &str) {
    if settings().is_ok_and(|settings| !settings.listens()) {
        let name = address.rsplit('/').next().unwrap_or(address);
        let key = (std::process::id(), ServiceKind::Region as u64, name.to_owned());
        lock(&ENTRIES).entry(key).and_modify(|entry| entry.is_shared = true);
    }
}

/// Returns the socket on which the acceptor's offer will come. `None` if there is no such name.
pub fn request_offer(service: u64, name: &str, caller: Caller) -> Option<Result<OwnedFd>> {
    let (settings, entries) = (settings().ok()?, lock(&ENTRIES));
    let entry = entries.get(&(std::process::id(), service, name.to_owned()));
    let Entry { on_request, .. } = entry.filter(|entry| entry.is_shared || settings.listens())?;
    // The peer itself says what its process is, which only a test may believe.
    let process = caller.process.filter(|_| settings.is_forced);
    let node = members::node_of(caller.claim);
    let peer = Peer { number: 0, node, user: Some(geteuid().as_raw()), process, session: caller.session };
    Some(unix::pair().map_err(Into::into).map(|(near, far)| {
        on_request(far.into(), peer);
        near.into()
    }))
}
