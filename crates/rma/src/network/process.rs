//! The one [`Fabric`] of a process: started on first use, never used by a forked child, and left at exit.

#![allow(unsafe_code)] // It registers a handler for `exit`.

use std::io::{Error, ErrorKind, Result};
use std::net::SocketAddr;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Mutex, OnceLock};

use rustix::process::{Pid, getpid};
use tollfree_fabric::{Fabric, Hooks};
use tollfree_fiber::lock;
use tollfree_sys::fork::{self, Handlers, Outcome, Stage};

use crate::error::invalid;
use crate::fork::Uninherited;
use crate::network::settings::{self, settings};
use crate::network::{directory, members};
use crate::switches::follow_switches;
use crate::threads;

static FABRIC: OnceLock<(&Fabric, Pid)> = OnceLock::new();
/// Set in a forked child, whose engine is a copy that shares its parent's sockets. Relaxed: it has one thread then.
static IS_INHERITED: AtomicBool = AtomicBool::new(false);

const HOOKS: Hooks = Hooks {
    spawn: |name, work| threads::spawn(name, work).map(drop),
    request_offer: directory::request_offer,
    close_on_fork: |socket| Box::new(Uninherited::new(socket)),
    claim: members::own_claim,
    on_refusal: members::on_refusal,
};

/// The fabric, if this very process has started it.
pub fn own() -> Option<&'static Fabric> {
    FABRIC.get().filter(|(_, creator)| *creator == getpid()).map(|(fabric, _)| *fabric)
}

/// Starts the fabric, unless that was done. A process that does not listen needs a `peer` to choose a provider by.
pub fn start(peer: Option<SocketAddr>) -> Result<&'static Fabric> {
    static STARTING: Mutex<()> = Mutex::new(());
    if FABRIC.get().is_none() {
        tollfree_runtime::blocking(|| {
            let _alone = lock(&STARTING);
            if FABRIC.get().is_none() {
                let fabric = launch(peer)?;
                fork::register_with_libc(Stage::Fabric, &Handlers { before: || (), after: after_fork });
                FABRIC.get_or_init(|| (fabric, getpid()));
                // SAFETY: the handler lives for ever. It runs before libfabric's destructor, which was loaded earlier.
                unsafe { libc::atexit(leave) };
            }
            Result::Ok(())
        })?;
    }
    own().ok_or_else(forked)
}

fn after_fork(outcome: Outcome) {
    if outcome == Outcome::Child {
        IS_INHERITED.store(true, Relaxed);
    }
}

fn forked() -> Error {
    Error::new(ErrorKind::Unsupported, "a forked child cannot use the network after its parent has")
}

/// Fails in a forked child. Unlike [`own`], it makes no system call.
#[inline]
pub fn check_not_forked() -> Result<()> {
    if IS_INHERITED.load(Relaxed) { Err(forked()) } else { Ok(()) }
}

fn launch(peer: Option<SocketAddr>) -> Result<&'static Fabric> {
    follow_switches();
    let (listen, job) = (settings()?.address()?, settings()?.job()?);
    let address = listen.or(peer).ok_or_else(no_address)?;
    let (secret, timeout, registration_limit) =
        (settings::secret()?, settings::timeout()?, settings::registration_limit()?);
    let settings = tollfree_fabric::Settings { listen, secret, timeout, job, registration_limit };
    Fabric::start(settings, address, HOOKS).map_err(|error| {
        Error::new(
            error.kind(),
            format!("cannot {} {address}: {error}", if listen.is_some() { "listen at" } else { "reach" }),
        )
    })
}

pub fn no_address() -> Error {
    invalid("this process has no address: set TOLLFREE_LISTEN, or TOLLFREE_ROOT for a job, to HOST:PORT")
}

extern "C" fn leave() {
    if let Some(fabric) = own() {
        unredirected(|| fabric.leave());
    }
}

/// Calls into the fabric, if it has been started, and not by the parent of this process.
#[inline]
pub fn with_fabric(call: impl FnOnce(&Fabric)) {
    if let Some((fabric, _)) = FABRIC.get()
        && !IS_INHERITED.load(Relaxed)
    {
        unredirected(|| call(fabric));
    }
}

/// Keeps libfabric's calls to libc from parking a fiber, which would then hold the engine's lock.
#[inline]
pub fn unredirected<T>(call: impl FnOnce() -> T) -> T {
    let sets = tollfree_fiber::replace_redirected(0);
    let result = call();
    tollfree_fiber::replace_redirected(sets);
    result
}

/// The registration cache's hits, misses, evictions and bytes.
pub fn cache_counts() -> [u64; 4] {
    let counts = own().map(|fabric| unredirected(|| fabric.counts())).unwrap_or_default();
    [counts.hits, counts.misses, counts.evictions, counts.bytes]
}
