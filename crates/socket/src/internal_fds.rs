//! Where a connection keeps the descriptors that are the library's own.

use tollfree_sys::fd::Owned;

use crate::doorbell::{Doorbell, Name, Party};

/// Keeps the descriptors that are the library's own, and that outlast a call.
pub trait InternalFds {
    /// Moves a descriptor to a number that the program will not meet, or closes it if there is none.
    fn keep_fd(&self, fd: Owned) -> Option<Owned>;

    /// Closes what `keep_fd` gave.
    fn close_fd(&self, fd: Owned);

    /// Runs `body`, which needs a descriptor for a moment or else loses bytes.
    fn with_room<T>(&self, body: impl FnOnce() -> T) -> T {
        body()
    }

    /// The calling thread, as one end of a doorbell. The default shares none.
    fn party(&self) -> Party {
        Party::default()
    }

    /// Makes a doorbell, with one user, of what `keep_fd` gave.
    fn add_doorbell(&self, fd: Owned, name: Name) -> Option<&'static Doorbell>;

    /// Finds a doorbell that is live and not private, and counts a user of it.
    fn find_doorbell(&self, _is_wanted: &dyn Fn(&Name) -> bool) -> Option<(&'static Doorbell, Name)> {
        None
    }

    /// Stops counting a user, and closes the doorbell after its last.
    fn drop_doorbell(&self, doorbell: &'static Doorbell);
}
