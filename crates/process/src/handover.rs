//! Giving sockets and epoll sets over to the kernel, before something that this library cannot see gets hold of them.

use tollfree_observe::Reason;
use tollfree_sys::{RawFd, Result};

use crate::epoll::set::Set;
use crate::{table, thread, unread, view};

/// Hands over whatever a number names. It fails only if unread bytes can be neither resent nor relayed.
pub fn one(fd: RawFd, reason: Reason) -> Result<()> {
    if view::contains(fd) { several(core::iter::once(fd), reason) } else { Ok(()) }
}

pub(crate) fn several(numbers: impl Iterator<Item = RawFd> + Clone, reason: Reason) -> Result<()> {
    if thread::current().is_critical() {
        return Ok(());
    }
    view::critical(|| {
        let outcome = unread::hand_over(numbers.clone(), reason);
        numbers.filter_map(|fd| Some(table::get(fd).get::<Set>()?.expose_as(fd))).fold(outcome, Result::and)
    })
}
