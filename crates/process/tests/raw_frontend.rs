//! The crate behind a front end that has only raw system calls: no wrapper, no `errno`, no cancellation.

#![allow(unsafe_code)] // It makes system calls.

use std::sync::Once;

use libc::{EPOLL_CTL_ADD, EPOLL_CTL_DEL, EPOLL_CTL_MOD, epoll_event, msghdr, pollfd, timespec};
use tollfree_observe::Reason;
use tollfree_process::{Frontend, Platform, handover, lifecycle, platform, sandbox, syscall::serve};
use tollfree_socket::settings::Settings;
use tollfree_sys::events::{self, IN, OUT};
use tollfree_sys::{Errno, Kernel, Linux, RawFd, Result, arch};

struct Raw;

impl Frontend for Raw {
    fn ppoll(entries: &mut [pollfd], timeout: Option<&timespec>, _: Option<&u64>) -> Result<usize> {
        let mut left = timeout.copied();
        let left = left.as_mut().map_or(0, |left| &raw mut *left as usize);
        // SAFETY: the kernel writes only the entries and the copy of the time-out.
        unsafe { arch::syscall(libc::SYS_ppoll, [entries.as_mut_ptr() as usize, entries.len(), left]) }
    }

    unsafe fn sendmsg(fd: RawFd, message: &msghdr, flags: i32) -> Result<usize> {
        // SAFETY: the caller answers for the message.
        unsafe { arch::syscall(libc::SYS_sendmsg, [fd as usize, &raw const *message as usize, flags as usize]) }
    }
}

/// # Safety
///
/// The arguments must be valid for that system call.
unsafe fn call<const N: usize>(number: i64, given: [usize; N]) -> Result<usize> {
    static START: Once = Once::new();
    static PLATFORM: Platform = Platform {
        settings: Settings::DEFAULT,
        before_first_use: || (),
        before_filter: || (),
        sees_every_call: || true,
        before_close: |_, _| (),
    };
    START.call_once(|| {
        platform::install(&PLATFORM);
        assert!(sandbox::admits_library(&PLATFORM.settings));
        lifecycle::activate();
    });
    let arguments = std::array::from_fn(|index| given.get(index).copied().unwrap_or(0));
    // SAFETY: the caller answers for the arguments.
    unsafe {
        let kernel = |number, arguments| arch::syscall(number, arguments);
        serve::<Raw>(number, arguments, kernel).unwrap_or_else(|| kernel(number, arguments))
    }
}

struct Fd(RawFd);

impl Drop for Fd {
    fn drop(&mut self) {
        // SAFETY: it is this value's own.
        unsafe { call(libc::SYS_close, [self.0 as usize]) }.unwrap();
    }
}

impl Fd {
    fn new(made: Result<usize>) -> Self {
        Self(made.unwrap() as RawFd)
    }

    fn write(&self, bytes: &[u8]) {
        // SAFETY: the kernel reads only the bytes.
        let written = unsafe { call(libc::SYS_write, [self.0 as usize, bytes.as_ptr() as usize, bytes.len()]) };
        assert_eq!(written, Ok(bytes.len()));
    }

    /// Writes, and proves that the bytes took the ring.
    fn write_by_ring(&self, bytes: &[u8], reader: &Self) {
        self.write(bytes);
        assert_eq!(Linux.queued(reader.0), 0, "the kernel carried them");
    }

    fn read(&self) -> Result<Vec<u8>> {
        let mut buffer = [0; 64];
        // SAFETY: the kernel writes only the buffer.
        let count = unsafe { call(libc::SYS_read, [self.0 as usize, buffer.as_mut_ptr() as usize, buffer.len()]) }?;
        Ok(buffer[..count].to_vec())
    }

    fn poll(&self, wanted: u32) -> u32 {
        let (mut entry, mut at_once) = (events::entry(self.0, wanted), [0u64; 2]);
        // SAFETY: the kernel writes only the entry and the time-out.
        unsafe { call(libc::SYS_ppoll, [&raw mut entry as usize, 1, &raw mut at_once as usize]) }.unwrap();
        events::returned(&entry)
    }

    fn control(&self, operation: i32, socket: &Self, events: u32) -> Result<usize> {
        let event = epoll_event { events, u64: 7 };
        let arguments = [self.0 as usize, operation as usize, socket.0 as usize, &raw const event as usize];
        // SAFETY: the kernel only reads the event.
        unsafe { call(libc::SYS_epoll_ctl, arguments) }
    }

    fn wait(&self) -> Vec<(u32, u64)> {
        let mut list = [epoll_event { events: 0, u64: 0 }; 8];
        // SAFETY: the kernel writes only the list.
        let count = unsafe { call(libc::SYS_epoll_pwait, [self.0 as usize, list.as_mut_ptr() as usize, list.len()]) };
        list[..count.unwrap()].iter().map(|event| (event.events, event.u64)).collect()
    }
}

/// A pair whose bytes take the rings in both directions.
fn promoted() -> (Fd, Fd) {
    let mut pair = [0; 2];
    let arguments = [libc::AF_UNIX as usize, libc::SOCK_STREAM as usize, 0, &raw mut pair as usize];
    // SAFETY: the kernel writes only the pair.
    unsafe { call(libc::SYS_socketpair, arguments) }.unwrap();
    let [near, far] = pair.map(Fd);
    let takes_ring = |from: &Fd, to: &Fd| {
        from.write(b"x");
        let queued = Linux.queued(to.0);
        assert_eq!(to.read().unwrap(), b"x");
        queued == 0
    };
    assert!((0..1_000_000).any(|_| takes_ring(&near, &far) & takes_ring(&far, &near)), "it was never promoted");
    (near, far)
}

#[test]
fn poll_and_ioctl_see_the_rings_bytes() {
    let (near, far) = promoted();
    assert_eq!(far.poll(IN | OUT), OUT);
    near.write_by_ring(b"hello", &far);
    let mut unread = 0;
    // SAFETY: the kernel writes one integer.
    unsafe { call(libc::SYS_ioctl, [far.0 as usize, libc::FIONREAD as usize, &raw mut unread as usize]) }.unwrap();
    assert_eq!((far.poll(IN), unread), (IN, 5));
    assert_eq!(far.read().unwrap(), b"hello");
    near.write_by_ring(b"again", &far);
}

#[test]
fn a_copy_outlives_the_first_number() {
    let (near, far) = promoted();
    near.write_by_ring(b"before", &far);
    // SAFETY: it takes no pointer.
    let copy = Fd::new(unsafe { call(libc::SYS_dup, [far.0 as usize]) });
    drop(far);
    near.write_by_ring(b", after", &copy);
    drop(near);
    assert_eq!((copy.read().unwrap(), copy.read().unwrap()), (b"before, after".to_vec(), vec![]));
}

#[test]
fn closing_with_bytes_unread_resets_the_peer() {
    let (near, far) = promoted();
    near.write_by_ring(b"unread", &far);
    drop(far);
    assert_eq!(near.read(), Err(Errno::CONNRESET));
}

#[test]
fn a_registration_acts_as_the_kernels_does() {
    const ONE_SHOT: u32 = IN | libc::EPOLLONESHOT as u32;
    // SAFETY: it takes no pointer.
    let ((near, far), set) = (promoted(), Fd::new(unsafe { call(libc::SYS_epoll_create1, [0]) }));
    assert_eq!((set.control(EPOLL_CTL_ADD, &far, ONE_SHOT), set.wait()), (Ok(0), vec![]));
    near.write_by_ring(b"x", &far);
    assert_eq!((set.wait(), set.wait()), (vec![(IN, 7)], vec![]));
    assert_eq!(set.control(EPOLL_CTL_ADD, &far, IN), Err(Errno::EXIST));
    assert_eq!(set.control(EPOLL_CTL_MOD, &far, IN), Ok(0));
    assert_eq!((set.wait(), set.wait()), (vec![(IN, 7)], vec![(IN, 7)]));
    assert_eq!((set.control(EPOLL_CTL_DEL, &far, 0), set.wait()), (Ok(0), vec![]));
    assert_eq!(set.control(EPOLL_CTL_MOD, &far, IN), Err(Errno::NOENT));
    near.write_by_ring(b"x", &far);
}

#[test]
fn a_hand_over_puts_unread_bytes_into_the_kernel() {
    let (near, far) = promoted();
    near.write_by_ring(b"unread", &far);
    handover::one(far.0, Reason::Escaped).unwrap();
    let mut buffer = [0; 6];
    assert_eq!((Linux.recv(far.0, &mut buffer, 0), &buffer), (Ok(6), b"unread"));
}
