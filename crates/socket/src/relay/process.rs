//! The relay's process: it runs the pump, and hands the substitute out.

use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd, RawFd};
use std::sync::atomic::AtomicU32;

use rustix::io::{Errno, Result};
use rustix::net::{self, RecvFlags};
use tollfree_mem::clock::{MILLI, Nanos, SECOND};
use tollfree_observe::Reason;

use super::pump::Pump;
use super::{PATIENCE, Ticket, shed, substitute};
use crate::end::{End, Holder, Host, Stream};
use crate::events::{HUP, IN};
use crate::header::Party;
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
pub(super) fn run(
    mut end: End,
    socket: RawFd,
    holders: Option<&'static AtomicU32>,
    view: View,
    ticket: Ticket,
    listener: BorrowedFd<'_>,
    (substitute, inner): (OwnedFd, OwnedFd),
) {
    let mut holder = Holder::new(socket);
    holder.holders = holders;
    holder.link = Some(Link { view, bell: None, file: None, _region: None, _allowance: None });
    // Out of the program's session, a signal to its process group does not cut off the new holder.
    let _ = rustix::process::setsid();
    let _ = rustix::process::chdir(c"/");
    let _ = rustix::thread::set_name(c"tollfree-relay");
    shed::close_all_but([holder.socket, listener.as_raw_fd(), substitute.as_raw_fd(), inner.as_raw_fd()]);
    shed::discard_memory();
    let mut stream = Stream::new(&mut end, &mut holder, &Alone);
    view.declare(Party::RELAYED);
    stream.hang_up(Reason::Relayed);
    let _ = serve(stream, &ticket, listener, substitute, inner);
}

fn serve(
    mut stream: Stream<'_>,
    ticket: &Ticket,
    listener: BorrowedFd<'_>,
    substitute: OwnedFd,
    inner: OwnedFd,
) -> Result<()> {
    substitute::take_over(stream.socket(), substitute.as_fd(), inner.as_fd(), stream.is_tcp())?;
    stream.refresh_ancillary();
    let (mut pump, door) = (Pump::new(stream, inner, substitute.as_fd())?, (listener.as_raw_fd(), IN));
    let mut interval = MILLI;
    // The unread bytes are in the substitute before anyone has it. The first caller may have no bell to show for itself.
    pump.turn(Some(substitute.as_fd()));
    sys::poll([door], PATIENCE);
    loop {
        if hand_out(listener, ticket, substitute.as_fd()).is_ok() {
            interval = MILLI;
        }
        if !is_awaited(&pump) {
            break;
        }
        let [arrivals, outer, inner] = pump.interests();
        sys::poll([arrivals, outer, inner, door], interval);
        interval = (2 * interval).min(LONGEST_CHECK);
        pump.turn(Some(substitute.as_fd()));
    }
    drop(substitute);
    let _ = net::shutdown(listener, net::Shutdown::Both);
    while pump.turn(None) {
        sys::poll(pump.interests(), 3600 * SECOND);
    }
    Ok(())
}

/// Whether a holder may still come for the substitute. The count misses kills, so it is not trusted for ever.
fn is_awaited(pump: &Pump<'_>) -> bool {
    let Stream { end, holder, .. } = &pump.stream;
    end.origin.is_some() && holder.holders.is_some() && holder.holder_count() > 0 && !pump.peer_has_ended()
        || Diagnostics::open().is_ok_and(|diagnostics| diagnostics.is_open(end.bell_inode))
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
    sys::send_descriptors(caller.as_fd(), &[0], &[substitute]).map(drop)
}
