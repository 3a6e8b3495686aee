//! The descriptors that a message passes with `SCM_RIGHTS`.

use std::ffi::c_int;
use std::iter;

use libc::{cmsghdr, msghdr};

/// Each descriptor in a message's control data.
pub unsafe fn descriptors_in(message: &msghdr) -> impl Iterator<Item = c_int> {
    let end = (message.msg_control as usize).saturating_add(message.msg_controllen);
    let present = |header: *mut cmsghdr| (!header.is_null()).then_some(header);
    let headers = iter::successors(present(libc::CMSG_FIRSTHDR(message)), move |&header| {
        present(libc::CMSG_NXTHDR(message, header))
    });
    headers.flat_map(move |header| {
        let (first, part) = (libc::CMSG_DATA(header).cast::<c_int>(), header.read_unaligned());
        let has_rights = (part.cmsg_level, part.cmsg_type) == (libc::SOL_SOCKET, libc::SCM_RIGHTS);
        let bytes = (header as usize).saturating_add(part.cmsg_len).min(end).saturating_sub(first as usize);
        (0..if has_rights { bytes / size_of::<c_int>() } else { 0 }).map(move |index| first.add(index).read_unaligned())
    })
}
