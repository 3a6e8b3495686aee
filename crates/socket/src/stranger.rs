//! Hanging up on a process that is not known to be the peer.
//!
//! A stranger may have sent a socket that lingers when it is closed, which would stall this thread for as long as the
//! stranger likes. So what it has sent is never received, and a connection that holds any is left to the kernel's collector
//! of cycles.

use tollfree_sys::fd::Owned;
use tollfree_sys::{Kernel, Linux, unix};

/// Closes a connection to a stranger.
pub(crate) fn discard(socket: Owned) {
    discard_with(socket, drop);
}

/// The same, for a descriptor that `close` must close.
pub(crate) fn discard_with(socket: Owned, close: impl FnOnce(Owned)) {
    let _ = Linux.shutdown(socket.raw(), libc::SHUT_RDWR);
    let pair = (Linux.queued(socket.raw()) > 0).then(|| unix::pair().ok()).flatten();
    if let Some((entrance, cycle)) = &pair {
        let _ = unix::send_fds(&Linux, entrance.raw(), &[0], &[socket.raw(), cycle.raw()]);
    }
    close(socket);
}

/// Discards a listener's waiting callers. After this nobody more can call.
pub(crate) fn turn_away(listener: &Owned) {
    let _ = Linux.shutdown(listener.raw(), libc::SHUT_RD);
    while unix::accept(listener).map(discard).is_ok() {}
}

/// Sets whether a socket takes descriptors at all. The option needs Linux 6.16.
pub(crate) fn allow_descriptors(socket: &Owned, allow: bool) {
    const SO_PASSRIGHTS: i32 = 83;
    let _ = Linux.set_option(socket.raw(), libc::SOL_SOCKET, SO_PASSRIGHTS, &[allow.into()]);
}
