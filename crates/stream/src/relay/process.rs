//! The relay's process: shedding what it inherited, making the substitute, and handing it out.

#![allow(unsafe_code)] // It closes and discards what belongs to the program that it was forked from.

use std::io::IoSlice;
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd, RawFd};

use rustix::fs::{Mode, OFlags, fcntl_getfl, fcntl_setfl};
use rustix::io::{Errno, Result};
use rustix::net::sockopt::{self, Timeout};
use rustix::net::{
    self, AddressFamily, RecvFlags, SendAncillaryBuffer, SendAncillaryMessage, SendFlags, SocketFlags, SocketType,
};
use tollfree_mem::arch::syscall;
use tollfree_mem::clock::{MILLI, Nanos, SECOND};

use super::pump::Pump;
use super::{PATIENCE, Ticket};
use crate::end::{End, Holder, Host, Stream};
use crate::events::{HUP, IN};
use crate::identity::Diagnostics;
use crate::link::{Link, View};
use crate::settings::Settings;
use crate::sys;

/// How often the relay asks whether any holder has still to fetch the substitute. It starts at a millisecond.
const LONGEST_CHECK: Nanos = 50 * MILLI;

struct Alone;

impl Host for Alone {
    fn settings(&self) -> &Settings<'_> {
        &Settings::DEFAULT
    }

    fn hide(&self, _: OwnedFd) -> Option<RawFd> {
        None
    }

    fn close(&self, _: RawFd) {}
}

/// The whole life of the relay.
pub(super) fn run(mut end: End, socket: RawFd, view: View, ticket: Ticket, listener: BorrowedFd<'_>) {
    let mut holder = Holder::new(socket);
    holder.link = Some(Link { view, bell: None, file: None, _region: None, _allowance: None });
    // Out of the program's session, a signal to its process group does not cut off the new holder.
    let _ = rustix::process::setsid();
    let _ = rustix::process::chdir(c"/");
    let _ = rustix::thread::set_name(c"tollfree-relay");
    close_all_but([holder.socket, listener.as_raw_fd()]);
    discard_memory();
    let _ = serve(Stream::new(&mut end, &mut holder, &Alone), &ticket, listener);
}

fn serve(stream: Stream<'_>, ticket: &Ticket, listener: BorrowedFd<'_>) -> Result<()> {
    let (substitute, inner) = make_substitute(stream.socket(), stream.is_tcp())?;
    let bell = stream.end.bell_inode;
    let (mut spare, mut pump) = (Some(substitute), Pump::new(stream, inner)?);
    let mut interval = MILLI;
    // The unread bytes are in the substitute before anyone has it. The first caller may have no bell to show for itself.
    pump.turn();
    sys::poll([(listener.as_raw_fd(), IN)], PATIENCE);
    loop {
        if !pump.turn() && spare.is_none() {
            return Ok(());
        }
        let [outer, inner] = pump.interests();
        let Some(substitute) = &spare else {
            sys::poll([outer, inner], 3600 * SECOND);
            continue;
        };
        if hand_out(listener, ticket, substitute.as_fd()).is_ok() {
            interval = MILLI;
        }
        if Diagnostics::open().is_ok_and(|diagnostics| diagnostics.is_open(bell)) {
            sys::poll([outer, inner, (listener.as_raw_fd(), IN)], interval);
            interval = (2 * interval).min(LONGEST_CHECK);
        } else {
            spare = None;
            let _ = net::shutdown(listener, net::Shutdown::Both);
        }
    }
}

fn hand_out(listener: BorrowedFd<'_>, ticket: &Ticket, substitute: BorrowedFd<'_>) -> Result<()> {
    let caller = net::accept(listener)?;
    if sys::credentials(caller.as_fd())?.uid == ticket.user {
        sys::poll([(caller.as_raw_fd(), IN | HUP)], SECOND);
    }
    let mut secret = [0; 16];
    net::recv(&caller, &mut secret, RecvFlags::DONTWAIT)?;
    if u128::from_ne_bytes(secret) != u128::from_ne_bytes(ticket.secret) {
        return Err(Errno::ACCESS);
    }
    let (mut space, sockets) = ([MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))], [substitute]);
    let mut control = SendAncillaryBuffer::new(&mut space);
    control.push(SendAncillaryMessage::ScmRights(&sockets));
    net::sendmsg(&caller, &[IoSlice::new(&[0])], &mut control, SendFlags::NOSIGNAL).map(drop)
}

/// A connected pair: the holders' end, set up like the real socket, and the relay's.
fn make_substitute(real: BorrowedFd<'_>, tcp: bool) -> Result<(OwnedFd, OwnedFd)> {
    let (substitute, inner) = if tcp { tcp_pair(real).or_else(|_| unix_pair())? } else { unix_pair()? };
    fcntl_setfl(&substitute, fcntl_getfl(real)?)?;
    for kind in [Timeout::Recv, Timeout::Send] {
        sockopt::set_socket_timeout(&substitute, kind, sockopt::socket_timeout(real, kind)?)?;
    }
    let _ = sockopt::tcp_nodelay(real).and_then(|prompt| sockopt::set_tcp_nodelay(&substitute, prompt));
    for socket in [real, inner.as_fd()] {
        let _ = sockopt::set_tcp_nodelay(socket, true);
        let _ = sockopt::set_tcp_cork(socket, false);
    }
    Ok((substitute, inner))
}

pub(super) fn unix_pair() -> Result<(OwnedFd, OwnedFd)> {
    net::socketpair(AddressFamily::UNIX, SocketType::STREAM, SocketFlags::CLOEXEC, None)
}

fn tcp_pair(real: BorrowedFd<'_>) -> Result<(OwnedFd, OwnedFd)> {
    let mut address = std::net::SocketAddr::try_from(net::getsockname(real)?)?;
    address.set_port(0);
    let socket = || net::socket(sockopt::socket_domain(real)?, SocketType::STREAM, None);
    let (listener, substitute) = (socket()?, socket()?);
    net::bind(&listener, &address)?;
    net::listen(&listener, 1)?;
    net::connect(&substitute, &net::getsockname(&listener)?)?;
    let (inner, caller) = net::acceptfrom(&listener)?;
    // Anyone could have connected first.
    if caller == Some(net::getsockname(&substitute)?) { Ok((substitute, inner)) } else { Err(Errno::ACCESS) }
}

fn close_all_but(mut kept: [RawFd; 2]) {
    kept.sort_unstable();
    let [low, high] = kept.map(|fd| fd as usize);
    for range in [0..low, low + 1..high, high + 1..1 << 31].into_iter().filter(|range| !range.is_empty()) {
        // SAFETY: no code that owns these descriptors runs in this process again.
        unsafe {
            if syscall(libc::SYS_close_range, [range.start, range.end - 1]).is_err() {
                // Before Linux 5.9.
                range.take(1 << 20).for_each(|fd| _ = syscall(libc::SYS_close, [fd]));
            }
        }
    }
}

/// Gives back the program's large private mappings, so that a small relay does not pin a copy of a large heap.
fn discard_memory() {
    const LARGE: usize = 1 << 20;
    let Ok(maps) = rustix::fs::open(c"/proc/self/maps", OFlags::RDONLY, Mode::empty()) else { return };
    let mut buffer = [0; 2048];
    // This stack, and this library's own variables, are still in use.
    static ANCHOR: u8 = 0;
    let (stack, library) = (&raw const buffer as usize, &raw const ANCHOR as usize);
    let mut position = 0;
    while let Ok(length @ 1..) = rustix::io::pread(&maps, &mut buffer, position) {
        let whole = buffer[..length].iter().rposition(|&byte| byte == b'\n').map_or(length, |last| last + 1);
        position += whole as u64;
        for range in buffer[..whole].split(|&byte| byte == b'\n').filter_map(anonymous_range) {
            if range.len() >= LARGE && !range.contains(&stack) && range.start.abs_diff(library) > 16 * LARGE {
                // SAFETY: nothing that runs from here on reads the program's memory.
                let _ = unsafe { syscall(libc::SYS_madvise, [range.start, range.len(), libc::MADV_DONTNEED as usize]) };
            }
        }
    }
}

fn anonymous_range(line: &[u8]) -> Option<std::ops::Range<usize>> {
    let mut fields = str::from_utf8(line).ok()?.split_ascii_whitespace();
    let (start, end) = fields.next()?.split_once('-')?;
    let anonymous = fields.next()? == "rw-p" && fields.nth(2)? == "0" && fields.next() != Some("[stack]");
    anonymous.then_some(usize::from_str_radix(start, 16).ok()?..usize::from_str_radix(end, 16).ok()?)
}
