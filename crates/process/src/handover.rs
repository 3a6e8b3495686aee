//! Giving sockets and epoll sets over to the kernel, before something that this library cannot see gets hold of them.

use tollfree_observe::Reason;
use tollfree_sys::{RawFd, Result};

use crate::epoll::set::Set;
use crate::unread::Numbers;
use crate::{table, thread, unread, view};

/// Hands over whatever a number names. It fails only if unread bytes can be neither resent nor relayed.
pub fn one(fd: RawFd, reason: Reason) -> Result<()> {
    if view::contains(fd) { several(&core::iter::once(fd), reason) } else { Ok(()) }
}

pub(crate) fn several(numbers: &dyn Numbers, reason: Reason) -> Result<()> {
    if thread::current().is_critical() {
        return Ok(());
    }
    view::critical(|| {
        let mut outcome = unread::hand_over(numbers, reason);
        numbers
            .each(&mut |fd| outcome = outcome.and(table::get(fd).get::<Set>().map_or(Ok(()), |set| set.expose_as(fd))));
        outcome
    })
}
