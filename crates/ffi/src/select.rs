//! Waiting for the first of several sources.

use std::ffi::c_int;
use std::io;
use std::os::fd::BorrowedFd;
use std::sync::Arc;
use std::time::Instant;

use libc::{EINVAL, ETIMEDOUT, POLLIN, POLLOUT};
use tollfree::mem::{Event, Region};
use tollfree::{Readable, Sets, Source, Writable};
use tollfree_runtime::sources::Inside;

use crate::arguments::{Opaque, array, given, shared, time_or_none};
use crate::channel::Channel;
use crate::failure::{Failure, Result, refuse};
use crate::outcome::answer;
use crate::region::RegionEvent;
use crate::rpc::{Pending, Server};
use crate::waits::waiting;

export!(tollfree_select);

/// `tollfree_source`.
#[repr(C)]
struct Entry {
    kind: c_int,
    fd: c_int,
    handle: Opaque,
    value: Opaque,
    error: c_int,
}

/// An entry that has been checked.
enum Checked<'a> {
    Descriptor(c_int, i16),
    Channel(Arc<Channel>),
    Region { region: &'a Region, event: *mut RegionEvent, takes_all: bool },
    Server(&'a Server),
    Pending(&'a mut Pending),
}

impl Entry {
    /// The kinds are as in the header.
    unsafe fn check<'a>(&self) -> Result<Checked<'a>> {
        Ok(match self.kind {
            1 | 2 if self.fd < 0 => return refuse(libc::EBADF, format!("fd is {}, which is negative", self.fd)),
            1 => Checked::Descriptor(self.fd, POLLIN),
            2 => Checked::Descriptor(self.fd, POLLOUT),
            3 => Checked::Channel(shared(self.handle.cast(), "handle")?),
            4 | 5 => Checked::Region {
                region: given(self.handle.cast::<Region>().as_ref(), "handle")?,
                event: given(std::ptr::NonNull::new(self.value.cast()), "value")?.as_ptr(),
                takes_all: self.kind == 5,
            },
            6 => Checked::Server(given(self.handle.cast::<Server>().as_ref(), "handle")?),
            7 => Checked::Pending(given(self.handle.cast::<Pending>().as_mut(), "handle")?),
            kind => return refuse(EINVAL, format!("kind is {kind}, which is not a kind of source")),
        })
    }
}

/// libc's `poll` sees a promoted connection's ring, and the kernel's does not.
fn poll(fd: c_int, events: i16, timeout: c_int) -> io::Result<bool> {
    // SAFETY: the entry is ours.
    match unsafe { libc::poll(&mut libc::pollfd { fd, events, revents: 0 }, 1, timeout) } {
        ..0 => Err(io::Error::last_os_error()),
        count => Ok(count > 0),
    }
}

impl Source for Checked<'_> {
    /// The entry's new `value`, if it gets one.
    type Output = Result<Option<Opaque>>;

    fn try_take(&mut self, began: Instant, _: Inside) -> Option<Self::Output> {
        let taken = match self {
            Self::Descriptor(fd, events) => poll(*fd, *events, 0).unwrap_or(false).then_some(Ok(None))?,
            Self::Channel(channel) => (&channel.receiver).try_take(began, Inside)?.map(Some),
            Self::Region { region, event, takes_all } => {
                let taken =
                    if *takes_all { region.poll_event() } else { region.poll().map(|it| it.map(Event::Notified)) };
                let taken = taken.transpose()?.map_err(Failure::from).and_then(RegionEvent::new);
                // SAFETY: the program has lent the place.
                return Some(taken.map(|taken| unsafe { event.write(taken) }).map(|()| None));
            }
            Self::Server(server) => {
                server.poll().transpose()?.map(|request| Some(Opaque::of(Box::into_raw(request.into()))))
            }
            Self::Pending(pending) => pending.is_done().then_some(Ok(None))?,
        };
        Some(taken.map_err(Failure::from))
    }

    fn wait_ready(&mut self, began: Instant, _: Inside) -> io::Result<()> {
        match self {
            // Where calls cannot be redirected, no connection is promoted either. Descriptors 0 to 2 never are redirected.
            &mut Self::Descriptor(fd, events) => match (fd > 2).then(|| tollfree::redirect(Sets::WAITS)) {
                Some(Ok(_redirected)) => poll(fd, events, -1).map(drop),
                // SAFETY: the program keeps it open.
                _ => unsafe {
                    let fd = BorrowedFd::borrow_raw(fd);
                    if events == POLLIN { Readable(fd).wait() } else { Writable(fd).wait() }
                },
            },
            Self::Channel(channel) => (&channel.receiver).wait_ready(began, Inside),
            Self::Region { region, .. } => region.wait_ready(began, Inside),
            Self::Server(server) => (&server.server).wait_ready(began, Inside),
            Self::Pending(pending) => pending.wait_ready(began, Inside),
        }
    }
}

unsafe extern "C" fn tollfree_select(sources: *mut Entry, count: usize, nanoseconds: i64) -> isize {
    answer(|| {
        let (entries, limit) = (array(sources, count, "sources")?, time_or_none(nanoseconds)?);
        let sources = entries.iter().map(|entry| entry.check()).collect::<Result<Vec<_>>>()?;
        let chosen = waiting(|| tollfree::select! { chosen = sources => Some(chosen), () = limit => None })?;
        let Some((index, taken)) = chosen else { return refuse(ETIMEDOUT, "no source was ready in time") };
        let entry = &mut entries[index];
        entry.error = taken.map_or_else(
            |failure| failure.errno,
            |value| {
                entry.value = value.unwrap_or(entry.value);
                0
            },
        );
        Ok(index.cast_signed())
    })
}
