//! A file's descriptor, and whether the program has had a chance to lock it.

use std::os::fd::{AsFd, AsRawFd, BorrowedFd, RawFd};
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::{fmt, fs, io};

use super::shared_sync::SharedSync;

/// Lending the descriptor through `AsFd` or `AsRawFd` marks it as exposed, for good. The crate's own calls use `std`.
pub struct Handle {
    pub std: fs::File,
    shared: Arc<Shared>,
}

/// What clones share, as they do the open file.
struct Shared {
    /// Relaxed: it orders nothing.
    is_exposed: AtomicBool,
    syncs: SharedSync,
}

impl Handle {
    pub fn new(std: fs::File, is_exposed: bool) -> Self {
        Self { std, shared: Arc::new(Shared { is_exposed: is_exposed.into(), syncs: SharedSync::default() }) }
    }

    pub fn syncs(&self) -> &SharedSync {
        &self.shared.syncs
    }

    pub fn is_exposed(&self) -> bool {
        self.shared.is_exposed.load(Relaxed)
    }

    pub fn expose(&self) -> &fs::File {
        self.shared.is_exposed.store(true, Relaxed);
        &self.std
    }

    pub fn try_clone(&self) -> io::Result<Self> {
        Ok(Self { std: self.std.try_clone()?, shared: self.shared.clone() })
    }
}

impl AsFd for Handle {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.expose().as_fd()
    }
}

impl AsRawFd for Handle {
    fn as_raw_fd(&self) -> RawFd {
        self.expose().as_raw_fd()
    }
}

impl fmt::Debug for Handle {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.std.fmt(f)
    }
}
