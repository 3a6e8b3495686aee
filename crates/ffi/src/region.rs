//! The exporter's side of a region.

use std::ffi::{c_char, c_int};
use std::os::fd::{AsFd, AsRawFd};

use libc::{EAGAIN, ECONNRESET, EINVAL, ENOTSUP, EPROTO};
use tollfree::mem::{Access, Departure, Event, Notification, Peer, Region};

use crate::arguments::{self, Opaque, Out, Rule, free, given, peer_filter, store_result, text};
use crate::failure::{Result, refuse};
use crate::outcome::{answer, handle, status};

export!(tollfree_region_new, tollfree_region_free, tollfree_region_allow, tollfree_region_export);
export!(tollfree_region_unexport, tollfree_region_data, tollfree_region_read, tollfree_region_write);
export!(tollfree_region_wait, tollfree_region_poll, tollfree_region_fd);
export!(tollfree_region_watch_importers, tollfree_region_wait_event, tollfree_region_poll_event);

const READ: c_int = 1;
const READ_WRITE: c_int = 3;

const ARRIVED: c_int = 1;
const NOTIFIED: c_int = 2;
const LEFT: c_int = 3;

/// `tollfree_region_event`.
#[repr(C)]
struct RegionEvent {
    kind: c_int,
    error: c_int,
    importer: u64,
    user: libc::uid_t,
    process: libc::pid_t,
    offset: usize,
    length: usize,
    word: u64,
}

impl RegionEvent {
    fn new(event: Event) -> Result<Self> {
        let about = |kind, peer: Peer| {
            let (user, process) = (peer.user().unwrap_or(u32::MAX), peer.process().map_or(-1, u32::cast_signed));
            Self { kind, error: 0, importer: peer.id(), user, process, offset: 0, length: 0, word: 0 }
        };
        Ok(match event {
            Event::Arrived(peer) => about(ARRIVED, peer),
            Event::Notified(notification) => {
                let (range, word) = (notification.range(), notification.word());
                Self { offset: range.start, length: range.len(), word, ..about(NOTIFIED, notification.sender()) }
            }
            Event::Left(peer, Departure::Closed) => about(LEFT, peer),
            Event::Left(peer, Departure::Died) => Self { error: ECONNRESET, ..about(LEFT, peer) },
            Event::Left(peer, _) => Self { error: EPROTO, ..about(LEFT, peer) },
            _ => return refuse(ENOTSUP, format!("C has no form of the event {event:?}")),
        })
    }
}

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
        given(region, "region")?.allow(peer_filter(given(rule, "rule")?, arg));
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
    store_result(offset, notification.range().start);
    store_result(length, notification.range().len());
    store_result(word, notification.word());
}

extern "C" fn tollfree_region_watch_importers(region: Option<&Region>) -> c_int {
    status(|| given(region, "region").map(Region::watch_importers))
}

unsafe extern "C" fn tollfree_region_wait_event(region: Option<&Region>, event: Out<RegionEvent>) -> c_int {
    status(|| {
        let (region, event) = (given(region, "region")?, given(event, "event")?);
        event.write(RegionEvent::new(region.wait_event()?)?);
        Ok(())
    })
}

unsafe extern "C" fn tollfree_region_poll_event(region: Option<&Region>, event: Out<RegionEvent>) -> c_int {
    status(|| {
        let (region, event) = (given(region, "region")?, given(event, "event")?);
        let Some(taken) = region.poll_event()? else { return refuse(EAGAIN, "no event has come") };
        event.write(RegionEvent::new(taken)?);
        Ok(())
    })
}

extern "C" fn tollfree_region_fd(region: Option<&Region>) -> c_int {
    answer(|| Ok(given(region, "region")?.as_fd().as_raw_fd()))
}
