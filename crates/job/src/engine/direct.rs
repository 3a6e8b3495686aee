//! Copying straight between two processes on one host, which the kernel allows where it would allow `ptrace`.
//!
//! A sender that gives up does not wait for its receiver. It copies the message, changes the offer's **anchor** to the
//! copy's address, and has its buffer back. So the receiver reads the anchor after the bytes, and starts again if that
//! has changed.

use std::io::{Error, ErrorKind, Result};
use std::ptr;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::fence;

use super::record::Offer;

type Call = unsafe extern "C" fn(libc::pid_t, *const libc::iovec, u64, *const libc::iovec, u64, u64) -> isize;

/// # Safety
///
/// `near` must be valid for what `call` does to it, and so must the other process's bytes at `far`.
unsafe fn copy(call: Call, process: u32, near: *mut [u8], far: u64) -> Result<()> {
    let mut done = 0;
    while done < near.len() {
        let iov_len = near.len() - done;
        let local = libc::iovec { iov_base: near.cast::<u8>().wrapping_add(done).cast(), iov_len };
        let remote = libc::iovec { iov_base: ptr::without_provenance_mut((far as usize).wrapping_add(done)), iov_len };
        // SAFETY: the caller answers for both ranges.
        match unsafe { call(process.cast_signed(), &local, 1, &remote, 1, 0) } {
            count @ 1.. => done += count as usize,
            _ => return Err(Error::last_os_error()),
        }
    }
    Ok(())
}

/// Whether the kernel will refuse every other copy too.
pub fn is_forbidden(error: &Error) -> bool {
    matches!(error.kind(), ErrorKind::PermissionDenied | ErrorKind::Unsupported)
}

/// Fills `buffer` with the offered bytes from `offset` on.
///
/// # Safety
///
/// The buffer must be writable, and not in use.
pub unsafe fn read(process: u32, offer: Offer, offset: usize, buffer: *mut [u8]) -> Result<()> {
    let mut address = offer.address;
    loop {
        let mut anchor = [0; 8];
        // SAFETY: the caller answers for the buffer, `anchor` is this call's own, and the other process is only read.
        let outcome = unsafe {
            let outcome = copy(libc::process_vm_readv, process, buffer, address.wrapping_add(offset as u64));
            // SeqCst: pairs with the fence after the sender's change of the anchor.
            fence(SeqCst);
            copy(libc::process_vm_readv, process, &mut anchor[..], offer.anchor).map(|()| outcome)?
        };
        if std::mem::replace(&mut address, u64::from_ne_bytes(anchor)) == address {
            return outcome;
        }
    }
}

/// Writes `bytes` at `address` in another process.
///
/// # Safety
///
/// The bytes must be readable, and that process must have asked for them there.
pub unsafe fn write(process: u32, bytes: *const [u8], address: u64) -> Result<()> {
    // SAFETY: the caller answers for both, and this call only reads the bytes.
    unsafe { copy(libc::process_vm_writev, process, bytes.cast_mut(), address) }
}
