//! The exporter's side of a region.

use std::ffi::{c_char, c_int};
use std::os::fd::{AsFd, AsRawFd};

use libc::{EAGAIN, EINVAL};
use tollfree::mem::{Access, Notification, Region};

use crate::arguments::{self, Opaque, Out, Rule, asking, free, given, offer, text};
use crate::failure::refuse;
use crate::outcome::{answer, handle, status};

export!(tollfree_region_new, tollfree_region_free, tollfree_region_allow, tollfree_region_export);
export!(tollfree_region_unexport, tollfree_region_data, tollfree_region_read, tollfree_region_write);
export!(tollfree_region_wait, tollfree_region_poll, tollfree_region_fd);

const READ: c_int = 1;
const READ_WRITE: c_int = 3;

extern "C" fn tollfree_region_new(size: usize, access: c_int) -> *mut Region {
    handle(|| {
        let access = match access {
            READ => Access::Read,
            READ_WRITE => Access::ReadWrite,
            _ => return refuse(EINVAL, format!("access is {access}, not TOLLFREE_READ or TOLLFREE_READ_WRITE")),
        };
        Ok(Region::new(size, access)?)
    })
}

extern "C" fn tollfree_region_free(region: Option<Box<Region>>) -> c_int {
    free(region, "region")
}

extern "C" fn tollfree_region_allow(region: Option<&Region>, rule: Option<Rule>, arg: Opaque) -> c_int {
    status(|| {
        given(region, "region")?.allow(asking(given(rule, "rule")?, arg));
        Ok(())
    })
}

unsafe extern "C" fn tollfree_region_export(region: Option<&Region>, name: *const c_char) -> c_int {
    status(|| Ok(given(region, "region")?.export(text(name, "name")?)?))
}

extern "C" fn tollfree_region_unexport(region: Option<&Region>) -> c_int {
    status(|| Ok(given(region, "region")?.unexport()?))
}

extern "C" fn tollfree_region_data(region: Option<&Region>) -> *mut u8 {
    answer(|| given(region, "region").map(Region::as_ptr))
}

unsafe extern "C" fn tollfree_region_read(
    region: Option<&Region>,
    offset: usize,
    buffer: *mut u8,
    length: usize,
) -> c_int {
    status(|| Ok(given(region, "region")?.read(offset, arguments::buffer(buffer, length)?)?))
}

unsafe extern "C" fn tollfree_region_write(
    region: Option<&Region>,
    offset: usize,
    bytes: *const u8,
    length: usize,
) -> c_int {
    status(|| Ok(given(region, "region")?.write(offset, arguments::bytes(bytes, length)?)?))
}

unsafe extern "C" fn tollfree_region_wait(
    region: Option<&Region>,
    offset: Out<usize>,
    length: Out<usize>,
    word: Out<u64>,
) -> c_int {
    status(|| {
        unpack(given(region, "region")?.wait()?, offset, length, word);
        Ok(())
    })
}

unsafe extern "C" fn tollfree_region_poll(
    region: Option<&Region>,
    offset: Out<usize>,
    length: Out<usize>,
    word: Out<u64>,
) -> c_int {
    status(|| {
        let Some(notification) = given(region, "region")?.poll()? else {
            return refuse(EAGAIN, "no notification has come");
        };
        unpack(notification, offset, length, word);
        Ok(())
    })
}

unsafe fn unpack(notification: Notification, offset: Out<usize>, length: Out<usize>, word: Out<u64>) {
    offer(offset, notification.range().start);
    offer(length, notification.range().len());
    offer(word, notification.word());
}

extern "C" fn tollfree_region_fd(region: Option<&Region>) -> c_int {
    answer(|| Ok(given(region, "region")?.as_fd().as_raw_fd()))
}
