//! The forms of `read`, `write`, `open` and `close` that libc uses where it must not be cancelled, as in `fclose`.

use std::ffi::{c_char, c_int, c_void};

use libc::mode_t;

use super::opening::open_one;
use super::{finish_int, known, known_or_disturb, reads, writes};
use crate::cancellation::disabled;
use crate::descriptors::{self, Kind};
use crate::{hidden, redirect, table, thread};

entries! {
    #[patched_only]
    fn __read_nocancel(fd: c_int, buffer: *mut c_void, size: usize) -> isize, when known(fd) =>
        disabled(|| reads::read::hook(fd, buffer, size));
    #[patched_only]
    fn __write_nocancel(fd: c_int, buffer: *const c_void, size: usize) -> isize, when known_or_disturb(fd) =>
        disabled(|| writes::write::hook(fd, buffer, size));
    #[patched_only]
    fn __open_nocancel(path: *const c_char, flags: c_int, mode: mode_t) -> c_int =>
        open_one(Kind::Other, || real!());
    #[patched_only]
    fn __close_nocancel(fd: c_int) -> c_int, when known_or_disturb(fd) => match table::is_hidden(fd) {
        // Before Linux 5.9, `closefrom` goes on until each number has really gone.
        true if thread::current().may_use_table() && hidden::give_up(fd) => 0,
        true => real!(),
        false => {
            redirect::before_close(fd as _, fd as _);
            thread::current().disturb();
            finish_int(descriptors::close(fd))
        }
    };
}
