//! The relay's process: it runs the pump, and hands the substitute out.

#![allow(unsafe_code)] // It lets go of all that is the program's.

use core::cell::OnceCell;

use rustix::fd::AsFd;
use tollfree_observe::Reason;
use tollfree_sys::clock::{MILLI, Nanos, SECOND};
use tollfree_sys::events::{HUP, IN};
use tollfree_sys::fd::Owned;
use tollfree_sys::{Errno, Kernel, Linux, Result, unix};

use super::key::FETCH_TIMEOUT;
use super::pump::Pump;
use super::{isolate, substitute};
use crate::connection::{Connection, Local, Mapped};
use crate::discovery::diag::Diagnostics;
use crate::env::Env;
use crate::handshake::InternalFds;
use crate::layout::flags;
use crate::settings::Settings;
use crate::state::{Origin, RelayKey, Shared};

/// How often the relay asks whether any holder has still to fetch the substitute. It starts at a millisecond.
const LONGEST_CHECK: Nanos = 50 * MILLI;

struct Relay;

// SAFETY: these are the real calls.
unsafe impl Kernel for Relay {}

impl InternalFds for Relay {
    fn keep_fd(&self, _: Owned) -> Option<Owned> {
        None
    }

    fn close_fd(&self, _: Owned) {}
}

impl Env for Relay {
    fn settings(&self) -> &Settings<'_> {
        &Settings::DEFAULT
    }

    fn may_promote(&self) -> bool {
        false
    }

    fn is_off(&self) -> bool {
        false
    }
}

/// The whole life of the relay.
///
/// # Safety
///
/// This must be a process that runs nothing else afterwards, and `mapped` must lie on the stack.
pub(super) unsafe fn run(
    mut shared: Shared,
    parents: &Local,
    mapped: &OnceCell<Mapped>,
    key: RelayKey,
    listener: &Owned,
    (substitute, inner): (Owned, Owned),
) {
    let mut local = Local { holders: parents.holders, ..Local::new(parents.socket) };
    // Out of the program's session, a signal to its process group does not cut off the new holder.
    let _ = rustix::process::setsid();
    let _ = rustix::process::chdir(c"/");
    let _ = rustix::thread::set_name(c"tollfree-relay");
    // SAFETY: the caller answers for it.
    unsafe {
        isolate::close_all_but([local.socket, listener.raw(), substitute.raw(), inner.raw()]);
        isolate::discard_memory();
    }
    let mut connection = Connection { shared: &mut shared, local: &mut local, mapped, env: &Relay };
    mapped.get().inspect(|mapped| mapped.channel.own().declare(flags::RELAYED));
    connection.hang_up(Reason::Relayed);
    if substitute::take_over(connection.borrow_socket(), substitute.as_fd(), inner.as_fd(), connection.kind()).is_ok() {
        connection.refresh_ancillary();
        // SAFETY: this is the process's only pump.
        let _ = unsafe { Pump::new(connection, inner, substitute.raw()) }
            .map(|pump| serve(pump, &key, listener, substitute));
    }
}

fn serve(mut pump: Pump<'_, Relay>, key: &RelayKey, listener: &Owned, substitute: Owned) {
    let mut interval = MILLI;
    // The unread bytes are in the substitute before anyone has it. The first caller may have no doorbell open.
    pump.turn(Some(substitute.raw()));
    Linux.poll([(listener.raw(), IN)], FETCH_TIMEOUT);
    loop {
        if hand_out(listener, key, &substitute).is_ok() {
            interval = MILLI;
        }
        if !is_awaited(&pump) {
            break;
        }
        let [arrivals, outer, inner] = pump.interests();
        Linux.poll([arrivals, outer, inner, (listener.raw(), IN)], interval);
        interval = (2 * interval).min(LONGEST_CHECK);
        pump.turn(Some(substitute.raw()));
    }
    drop(substitute);
    let _ = Linux.shutdown(listener.raw(), libc::SHUT_RDWR);
    while pump.turn(None) {
        Linux.poll(pump.interests(), 3600 * SECOND);
    }
}

/// Whether a holder may still come for the substitute. The count misses kills, so it is not trusted for ever.
fn is_awaited(pump: &Pump<'_, Relay>) -> bool {
    let Connection { shared, local, .. } = &pump.connection;
    let has_sharers = shared.origin != Origin::Unshared && local.holders.is_some() && local.holder_count() > 0;
    (has_sharers && !pump.peer_has_ended())
        || Diagnostics::open().is_ok_and(|diagnostics| diagnostics.is_open(shared.doorbell_inode))
}

fn hand_out(listener: &Owned, key: &RelayKey, substitute: &Owned) -> Result<()> {
    let (caller, mut secret) = (unix::accept(listener)?, [0; 16]);
    if unix::credentials(caller.raw())?.uid == key.user {
        Linux.poll([(caller.raw(), IN | HUP)], SECOND);
    }
    Linux.recv(caller.raw(), &mut secret, 0)?;
    if u128::from_ne_bytes(secret) != u128::from_ne_bytes(key.secret) {
        return Err(Errno::ACCESS);
    }
    unix::send_fds(&Linux, caller.raw(), &[0], &[substitute.raw()]).map(drop)
}
