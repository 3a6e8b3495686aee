//! The exporter's side of a region.

use std::ffi::{c_char, c_int};
use std::ops::Range;
use std::os::fd::{AsFd, AsRawFd};

use libc::{EAGAIN, EINVAL, ENOTSUP};
use tollfree::mem::{Access, Event, Notification, Peer, Redirect, Region};

use crate::arguments::{self, CPeer, Opaque, Out, Rule, departure_errno, free, given, peer_filter, store_result, text};
use crate::failure::{Result, refuse};
use crate::outcome::{answer, handle, status};
use crate::waits::waiting;

export!(tollfree_region_new, tollfree_region_free, tollfree_region_allow, tollfree_region_export);
export!(tollfree_region_unexport, tollfree_region_data, tollfree_region_read, tollfree_region_write);
export!(tollfree_region_wait, tollfree_region_poll, tollfree_region_fd);
export!(tollfree_region_watch_importers, tollfree_region_wait_event, tollfree_region_poll_event);
export!(tollfree_region_wait_from, tollfree_region_poll_from);
export!(tollfree_region_redirect, tollfree_redirection_finish, tollfree_redirection_gather, tollfree_redirection_free);

const READ: c_int = 1;
const READ_WRITE: c_int = 3;

const ARRIVED: c_int = 1;
const NOTIFIED: c_int = 2;
const LEFT: c_int = 3;

/// `tollfree_region_event`.
#[repr(C)]
pub struct RegionEvent {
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
    pub fn new(event: Event) -> Result<Self> {
        let about = |kind, peer: Peer| {
            let CPeer { id, user, process, .. } = peer.into();
            Self { kind, error: 0, importer: id, user, process, offset: 0, length: 0, word: 0 }
        };
        Ok(match event {
            Event::Arrived(peer) => about(ARRIVED, peer),
            Event::Notified(notification) => {
                let (range, word) = (notification.range(), notification.word());
                Self { offset: range.start, length: range.len(), word, ..about(NOTIFIED, notification.sender()) }
            }
            Event::Left(peer, departure) => Self { error: departure_errno(departure), ..about(LEFT, peer) },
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
        let region = given(region, "region")?;
        unpack(waiting(|| region.wait())?, offset, length, word);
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
        event.write(RegionEvent::new(waiting(|| region.wait_event())?)?);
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

unsafe extern "C" fn tollfree_region_wait_from(region: Option<&Region>, event: Out<RegionEvent>) -> c_int {
    status(|| {
        let (region, event) = (given(region, "region")?, given(event, "event")?);
        event.write(RegionEvent::new(Event::Notified(waiting(|| region.wait())?))?);
        Ok(())
    })
}

unsafe extern "C" fn tollfree_region_poll_from(region: Option<&Region>, event: Out<RegionEvent>) -> c_int {
    status(|| {
        let (region, event) = (given(region, "region")?, given(event, "event")?);
        let Some(taken) = region.poll()? else { return refuse(EAGAIN, "no notification has come") };
        event.write(RegionEvent::new(Event::Notified(taken))?);
        Ok(())
    })
}

fn range(offset: usize, length: usize) -> Result<Range<usize>> {
    let beyond = || refuse(EINVAL, format!("{length} bytes at offset {offset} are out of bounds"));
    offset.checked_add(length).map_or_else(beyond, |end| Ok(offset..end))
}

/// The program frees a redirection before its regions.
extern "C" fn tollfree_region_redirect(
    region: Option<&'static Region>,
    offset: usize,
    length: usize,
    destination: Option<&'static Region>,
    to: usize,
) -> *mut Redirect<'static> {
    handle(|| Ok(given(region, "region")?.redirect(range(offset, length)?, given(destination, "destination")?, to)?))
}

unsafe extern "C" fn tollfree_redirection_finish(
    redirection: Option<&mut Redirect<'_>>,
    offset: Out<usize>,
    length: Out<usize>,
) -> c_int {
    status(|| {
        let redirection = given(redirection, "redirection")?;
        let run = waiting(|| redirection.finish())?;
        store_result(offset, run.start);
        store_result(length, run.len());
        Ok(())
    })
}

extern "C" fn tollfree_redirection_gather(
    redirection: Option<&mut Redirect<'_>>,
    offset: usize,
    length: usize,
) -> c_int {
    status(|| {
        let (redirection, message) = (given(redirection, "redirection")?, range(offset, length)?);
        waiting(|| redirection.gather(message).map(drop))
    })
}

extern "C" fn tollfree_redirection_free(redirection: Option<Box<Redirect<'_>>>) -> c_int {
    free(redirection, "redirection")
}
