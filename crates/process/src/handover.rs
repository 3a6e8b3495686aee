//! Giving sockets and epoll sets over to the kernel, before something that this library cannot see gets hold of them.

use tollfree_observe::Reason;
use tollfree_sys::{RawFd, Result};

use crate::epoll::set::Set;
use crate::socket::sharing;
use crate::{table, thread};

/// Hands over whatever a number names. It fails only if unread bytes can be neither resent nor relayed.
pub fn one(fd: RawFd, reason: Reason) -> Result<()> {
    if table::contains(fd) { several(core::iter::once(fd), reason) } else { Ok(()) }
}

/// Hands over everything in the table whose number is `chosen`.
pub(crate) fn all(reason: Reason, chosen: impl Fn(RawFd) -> bool) -> Result<()> {
    several(table::scan(0).filter(|&(fd, entry)| !entry.is_internal() && chosen(fd)).map(|(fd, _)| fd), reason)
}

pub(crate) fn several(numbers: impl Iterator<Item = RawFd> + Clone, reason: Reason) -> Result<()> {
    if thread::current().is_critical() {
        return Ok(());
    }
    thread::critical(|| {
        let outcome = sharing::hand_over(numbers.clone(), reason);
        numbers.filter_map(|fd| Some(table::get(fd).get::<Set>()?.expose_as(fd))).fold(outcome, Result::and)
    })
}
