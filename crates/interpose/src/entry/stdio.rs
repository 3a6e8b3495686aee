//! The parts of libc that read and write a descriptor by internal calls, which no wrapper sees.

use std::ffi::{c_char, c_int, c_void};
use std::ptr::null_mut;

use libc::{FILE, aiocb};
use tollfree_observe::Reason;

use super::writes::through_kernel;
use super::{after, checked, fail, known, use_stream};
use crate::arch::variadic;
use crate::{descriptors, hand_back, streams};

entries! {
    fn fdopen(fd: c_int, mode: *const c_char) -> *mut FILE =>
        hand_back::one(fd, Reason::Escaped).map_err(fail).map_or(null_mut(), |()| noted(real!()));
    fn fclose(stream: *mut FILE) -> c_int, when !stream.is_null() => {
        if let Ok(fd) = checked(|| libc::fileno(stream) as isize) {
            descriptors::forget(fd as c_int);
            streams::mark(fd as c_int, false);
        }
        real!()
    };
    fn vdprintf(fd: c_int, format: *const c_char, arguments: *mut c_void) -> c_int, when known(fd) =>
        print(fd, || real!());
    fn __vdprintf_chk(fd: c_int, level: c_int, format: *const c_char, arguments: *mut c_void) -> c_int,
        when known(fd) => print(fd, || real!());
    fn aio_read(request: *mut aiocb) -> c_int => submit(&[request], || real!());
    fn aio_read64(request: *mut aiocb) -> c_int => submit(&[request], || real!());
    fn aio_write(request: *mut aiocb) -> c_int => submit(&[request], || real!());
    fn aio_write64(request: *mut aiocb) -> c_int => submit(&[request], || real!());
    fn lio_listio(mode: c_int, requests: *const *mut aiocb, count: c_int, event: *mut c_void) -> c_int,
        when count > 0 => submit(std::slice::from_raw_parts(requests, count as usize), || real!());
    fn lio_listio64(mode: c_int, requests: *const *mut aiocb, count: c_int, event: *mut c_void) -> c_int =>
        lio_listio(mode, requests, count, event);
}

/// Passes on the result of opening a stream.
pub unsafe fn noted(stream: *mut FILE) -> *mut FILE {
    if !stream.is_null() {
        streams::mark(libc::fileno(stream), true);
    }
    stream
}

variadic!(dprintf, 2, "rdx", print_list);
variadic!(__dprintf_chk, 3, "rcx", print_checked_list);

unsafe extern "C-unwind" fn print_list(fd: c_int, format: *const c_char, list: *mut c_void) -> c_int {
    vdprintf(fd, format, list)
}

unsafe extern "C-unwind" fn print_checked_list(
    fd: c_int,
    level: c_int,
    format: *const c_char,
    list: *mut c_void,
) -> c_int {
    __vdprintf_chk(fd, level, format, list)
}

fn print(fd: c_int, direct: impl Fn() -> c_int) -> c_int {
    through_kernel(fd, false, || {
        let count = direct();
        if count < 0 {
            // It does not say how many bytes it wrote before it failed.
            use_stream(fd, |stream| stream.leave(Reason::Bypassed));
        }
        count as isize
    }) as c_int
}

unsafe fn submit(requests: &[*mut aiocb], direct: impl FnOnce() -> c_int) -> c_int {
    let mut requests = requests.iter().filter_map(|request| request.as_ref());
    after(requests.try_for_each(|request| hand_back::one(request.aio_fildes, Reason::Escaped)), direct)
}
