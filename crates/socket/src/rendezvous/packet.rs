//! What the kernel can say of when a TCP socket's bytes left and arrived, and on which CPU.

#![allow(unsafe_code)] // rustix has neither time stamps as control data nor `getrusage`.

use core::mem;
use core::ptr::null_mut;

use libc::{MSG_DONTWAIT, MSG_PEEK, MSG_TRUNC, SO_TIMESTAMPNS, SOL_SOCKET, cmsghdr, iovec, timespec};
use tollfree_sys::arch::syscall;
use tollfree_sys::clock::{self, Nanos};
use tollfree_sys::{Kernel, Linux, RawFd, unix};

/// The last packet of some bytes in a receive queue.
#[derive(Clone, Copy, Debug)]
pub(super) struct Arrival {
    /// How many bytes.
    pub size: u64,
    /// By the wall clock.
    pub time: Nanos,
    /// The CPU that took the socket's latest packet.
    pub cpu: u32,
}

/// Runs `body` with time stamps on. No other thread may be in a read, or it would get one too.
fn with_time_stamps<T>(socket: RawFd, body: impl FnOnce() -> T) -> Option<T> {
    Linux.set_option(socket, SOL_SOCKET, SO_TIMESTAMPNS, &[1]).ok()?;
    let result = body();
    let _ = Linux.set_option(socket, SOL_SOCKET, SO_TIMESTAMPNS, &[0]);
    Some(result)
}

/// Has the kernel stamp arriving packets. It begins a moment later, and goes on for as long as the socket exists, although
/// the option is off again. No other thread may be in a read.
pub(super) fn start_stamping(socket: RawFd) {
    with_time_stamps(socket, || ());
}

/// The arrival of the first `size` bytes in the queue, or of as many as it has. No other thread may be in a read.
///
/// The queue must not be empty, or the peek would take the socket's pending error.
pub(super) fn peek_arrival(socket: RawFd, size: usize) -> Option<Arrival> {
    let [cpu] = Linux.option(socket, SOL_SOCKET, libc::SO_INCOMING_CPU).ok()?;
    let part = iovec { iov_base: null_mut(), iov_len: size };
    // The time stamp comes before any other control data.
    #[repr(C)]
    struct Control(cmsghdr, timespec);
    // SAFETY: both are plain integers.
    let (mut message, mut control) = (unix::message(&part, 1), unsafe { mem::zeroed::<Control>() });
    (message.msg_control, message.msg_controllen) = ((&raw mut control).cast(), size_of::<Control>() as _);
    let arguments = [socket as usize, &raw mut message as usize, (MSG_PEEK | MSG_TRUNC | MSG_DONTWAIT) as usize];
    // SAFETY: with `MSG_TRUNC`, TCP copies no bytes. The kernel writes only the message and its control data.
    let size = with_time_stamps(socket, || unsafe { syscall(libc::SYS_recvmsg, arguments) })?.ok()? as u64;
    let Control(header, time) = control;
    let is_stamped = size > 0 && (header.cmsg_level, header.cmsg_type) == (SOL_SOCKET, libc::SCM_TIMESTAMPNS);
    Some(Arrival { size, time: clock::from_timespec(Some(&time)).filter(|_| is_stamped)?, cpu })
}

/// Where a thread is. If two of these are equal, nothing but the thread and interrupts has run on that CPU in between.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Residence {
    pub cpu: u32,
    context_switches: i64,
}

impl Residence {
    pub fn now() -> Option<Self> {
        // SAFETY: the structure is plain integers, and the kernel writes one.
        let usage = unsafe {
            let mut usage = mem::zeroed::<libc::rusage>();
            syscall(libc::SYS_getrusage, [libc::RUSAGE_THREAD as usize, &raw mut usage as usize]).ok()?;
            usage
        };
        Some(Self { cpu: Linux.cpu(), context_switches: usage.ru_nvcsw + usage.ru_nivcsw })
    }
}
