//! Closing, copying and controlling descriptors.

use std::ffi::{c_int, c_uint, c_ulong};

use rustix::io::Errno;
use tollfree_observe::Reason;
use tollfree_socket::Stream;
use tollfree_socket::sys::SIOCATMARK;

use super::{after, checked, fail, finish_int, known, known_or_disturb, use_stream, with_stream};
use crate::descriptors::{self, duplicate, duplicate_to};
use crate::{cancellation, hand_back, process, redirect, table, thread};

entries! {
    #[patched]
    fn close(fd: c_int) -> c_int, when thread::current().is_inside() || known_or_disturb(fd) || redirect::is_possible() => {
        // In a section, this is the library dropping a descriptor of its own, where it must not be cancelled.
        if !thread::current().is_inside() {
            cancellation::allow();
            redirect::before_close(fd as c_uint, fd as c_uint);
            thread::current().disturb();
        }
        finish_int(descriptors::close(fd))
    };
    #[patched]
    fn close_range(first: c_uint, last: c_uint, flags: c_int) -> c_int,
        when first <= last && flags as c_uint & !libc::CLOSE_RANGE_UNSHARE == 0 => {
            redirect::before_close(first, last);
            // Other threads would keep the descriptors that this one closes, and one table cannot say that.
            let prepared = if flags == 0 { Ok(()) } else { process::stop(Reason::Shared) };
            let run = |first, last| checked(|| close_range::real(first, last, flags) as isize);
            after(prepared, || finish_int(descriptors::close_range(first, last, run)))
        };
    fn __close(fd: c_int) -> c_int => close(fd);
    fn closefrom(first: c_int) -> () => {
        redirect::before_close(first.max(0) as c_uint, c_uint::MAX);
        real!()
    };
    #[patched_only]
    fn dup(fd: c_int) -> c_int => finish_int(duplicate(fd, || checked(|| real!() as isize)));
    #[patched]
    fn dup2(old: c_int, new: c_int) -> c_int, when known(old) || known(new) || redirect::is_possible() =>
        replace(old, new, || real!());
    #[patched]
    fn dup3(old: c_int, new: c_int, flags: c_int) -> c_int,
        when (known(old) || known(new) || redirect::is_possible()) && flags & !libc::O_CLOEXEC == 0 =>
        replace(old, new, || real!());
    #[patched_only]
    fn fcntl(fd: c_int, command: c_int, argument: usize) -> c_int, when known(fd) || is_copy(command) =>
        control(fd, command, argument as c_int, || real!());
    #[patched_only]
    fn ioctl(fd: c_int, request: c_ulong, argument: *mut c_int) -> c_int, when known(fd) =>
        answer(fd, c_ulong::from(request as c_uint), argument, || real!());
}

fn replace(old: c_int, new: c_int, direct: impl FnOnce() -> c_int) -> c_int {
    // A call that is going to fail closes nothing.
    if old != new && redirect::is_possible() && descriptors::is_open(old) {
        redirect::before_close(new as c_uint, new as c_uint);
    }
    finish_int(duplicate_to(old, new, || checked(|| direct() as isize)))
}

fn is_copy(command: c_int) -> bool {
    matches!(command, libc::F_DUPFD | libc::F_DUPFD_CLOEXEC)
}

fn control(fd: c_int, command: c_int, flags: c_int, direct: impl Fn() -> c_int) -> c_int {
    match command {
        _ if table::is_hidden(fd) => fail(Errno::BADF) as c_int,
        _ if is_copy(command) => finish_int(duplicate(fd, || checked(|| direct() as isize))),
        libc::F_SETFL if flags & libc::O_ASYNC != 0 => after(hand_back::one(fd, Reason::Feature), direct),
        libc::F_SETFL => set_mode(fd, direct(), || flags & libc::O_NONBLOCK != 0),
        _ => direct(),
    }
}

/// Notes a new `O_NONBLOCK`, if the call that set it succeeded.
fn set_mode(fd: c_int, result: c_int, nonblocking: impl FnOnce() -> bool) -> c_int {
    if result == 0 && thread::current().is_vfork_child() {
        // The mode is its parent's too.
        let _ = hand_back::one(fd, Reason::Escaped);
    } else if result == 0 {
        with_stream(fd, |stream| stream.set_nonblocking(nonblocking()));
    }
    result
}

unsafe fn answer(fd: c_int, request: c_ulong, value: *mut c_int, direct: impl Fn() -> c_int) -> c_int {
    // The kernel is asked under the lock, so that no other thread reads between its answer and the ring's.
    let amended = |amend: fn(&mut Stream<'_>, usize) -> usize| {
        let ask = |stream: &mut Stream<'_>| {
            let result = direct();
            if result == 0 {
                value.write_unaligned(amend(stream, value.read_unaligned() as usize) as c_int);
            }
            result
        };
        use_stream(fd, ask).unwrap_or_else(&direct)
    };
    match request {
        _ if table::is_hidden(fd) => fail(Errno::BADF) as c_int,
        libc::FIONREAD => amended(|stream, queued| stream.unread(queued)),
        libc::TIOCOUTQ => amended(|stream, queued| stream.send_queue(queued)),
        SIOCATMARK => amended(|stream, at_mark| if stream.has_unread_ring_bytes() { 0 } else { at_mark }),
        libc::FIONBIO => set_mode(fd, direct(), || value.read_unaligned() != 0),
        libc::FIOASYNC => after(hand_back::one(fd, Reason::Feature), direct),
        _ => direct(),
    }
}
