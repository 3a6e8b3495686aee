//! Remote memory access: what `tollfree::mem` and `tollfree::rpc` re-export.

pub(crate) mod acceptor;
mod address;
mod completion;
pub(crate) mod connection;
pub(crate) mod error;
mod event;
mod fork;
mod handler;
mod import;
mod local_import;
mod nodes;
mod notification;
mod peer;
pub(crate) mod peer_table;
mod read_state;
mod redirect;
mod region;
mod registrations;
#[cfg_attr(not(feature = "fabric"), path = "remote/absent.rs")]
pub(crate) mod remote;
pub mod rpc;
pub mod stream;
mod switches;
pub(crate) mod wait_set;

use std::cell::RefCell;

pub(crate) use tollfree_fiber::lock;
use tollfree_shm::bulk::{Chooser, LONG};
use tollfree_shm::window::Window;

pub use address::exports;
pub(crate) use address::{Address, Reach, ServiceKind};
pub use completion::Completion;
pub use event::{Departure, Event};
pub use handler::{Handler, Mask};
pub use import::Import;
pub use nodes::Nodes;
pub use notification::Notification;
pub use peer::Peer;
pub use redirect::Redirect;
pub use region::{Access, Region};
pub use registrations::Registrations;

/// Copies `bytes` to where another CPU is about to read them.
#[inline]
pub(crate) fn fill(room: Window<'_>, bytes: &[u8]) {
    thread_local! {
        static CHOOSER: RefCell<Chooser> = RefCell::default();
    }
    if bytes.len() < LONG {
        room.write(bytes)
    } else {
        CHOOSER.with_borrow_mut(|chooser| room.write_by(chooser, bytes))
    }
}

/// A private copy of all of `window`.
#[inline(always)]
#[allow(unsafe_code)] // It fills a vector without zeroing it first.
pub(crate) fn copy_out<A: Copy>(window: Window<'_, A>) -> Vec<u8> {
    let mut bytes = Vec::with_capacity(window.size());
    // SAFETY: a window is readable, the vector has room, and the copy initialises that room.
    unsafe {
        tollfree_sys::arch::copy_untorn(window.as_ptr(), bytes.as_mut_ptr(), window.size());
        bytes.set_len(window.size());
    }
    bytes
}

/// A number that no peer can guess from those that it has seen.
pub(crate) fn secret() -> u64 {
    // Each state has new keys for its hash.
    std::hash::BuildHasher::hash_one(&std::hash::RandomState::new(), ())
}

/// Implements `Debug` for handles that have nothing to show.
macro_rules! opaque_debug {
    ($($name:ident),*) => {$(
        impl std::fmt::Debug for $name {
            fn fmt(&self, out: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                out.debug_struct(stringify!($name)).finish_non_exhaustive()
            }
        }
    )*};
}
pub(crate) use opaque_debug;
