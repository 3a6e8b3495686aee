//! What a call has registered on a connection while it does not hold the lock.

use std::os::fd::RawFd;

use libc::pollfd;
use rustix::io::Result;
use tollfree_mem::clock::{self, Nanos};
use tollfree_mem::sleep::Nap;
use tollfree_observe::Reason;
use tollfree_socket::host::{DOZE, Vigil};
use tollfree_socket::{Direction, Wake, Watch};

use crate::conn::{Conn, Held};
use crate::sleep;
use crate::table::{self, Entry};
use crate::thread::section;

#[derive(Clone, Copy, Default)]
pub struct Visit {
    /// Set while the call is counted among the connection's visitors.
    conn: Option<&'static Conn>,
    guest: bool,
    in_kernel: Option<Direction>,
    announced: Option<(Watch, Nap)>,
    asleep: Option<Wake>,
}

impl Visit {
    /// Locks the connection that is being visited, or else the one that a number names.
    #[inline]
    pub fn hold(&self, fd: RawFd) -> Option<Held> {
        let mut held = self.conn.map_or_else(|| Conn::hold_number(fd), |conn| Some(conn.hold()))?;
        // What the call does outside the lock, it does by its own number: another copy could be closed meanwhile.
        if table::get(fd) == Entry::Conn(held.conn()) {
            held.holder.socket = fd;
        }
        Some(held)
    }

    pub fn is_guest(&self) -> bool {
        self.guest
    }

    #[inline]
    fn arrive(&mut self, held: &mut Held) {
        if self.conn.replace(held.conn()).is_none() {
            held.visitors += 1;
        }
    }

    /// Keeps the link mapped and the socket open until the visit ends.
    #[inline]
    pub fn stay(&mut self, held: &mut Held) {
        self.arrive(held);
        if !std::mem::replace(&mut self.guest, true) {
            held.guests += 1;
        }
    }

    /// Notes that the call goes on to the real socket.
    pub fn enter_kernel(&mut self, held: &mut Held, direction: Direction) {
        self.arrive(held);
        self.in_kernel = Some(direction);
        held.stream().enter_kernel(direction);
    }

    /// Asks the peer for a bell. The caller must then settle, and look at the watch again.
    pub fn announce(&mut self, watch: Watch, nap: Nap) {
        watch.announce(nap);
        self.announced = Some((watch, nap));
    }

    /// Joins the sleepers on the bell. Returns what to poll for it, and brings the deadline forward if need be.
    pub fn fall_asleep(&mut self, held: &mut Held, deadline: &mut Nanos) -> pollfd {
        held.slept_on |= 1 << (held.holder.socket % 64);
        let wake = *self.asleep.insert(held.stream().begin_sleep());
        match wake {
            Wake::Bell(bell) => return sleep::entry(bell, tollfree_socket::events::IN),
            Wake::Doze => *deadline = (clock::now() + DOZE).min(*deadline),
            Wake::Socket => {}
        }
        sleep::entry(held.stream().live_bell().unwrap_or(-1), 0)
    }

    /// Joins the sleepers on the bell, for a fiber whose client is to watch the ring.
    pub fn begin_vigil(&mut self, held: &mut Held, watch: Watch, mut deadline: Nanos, rung: bool) -> Option<Vigil> {
        held.holder.bell()?;
        self.fall_asleep(held, &mut deadline);
        held.stream().vigil(watch, self.asleep?, deadline, rung)
    }

    /// Undoes `announce` and `fall_asleep`, given what the kernel reported of the bell.
    #[inline]
    pub fn wake(&mut self, held: &mut Held, bell: u32) {
        if let Some((watch, nap)) = self.announced.take() {
            watch.retract(nap);
        }
        if let Some(wake) = self.asleep.take() {
            held.stream().end_sleep(wake, bell);
        }
    }

    /// Ends the visit. `moved` is what the real socket did, if the call went there.
    #[inline]
    pub fn end(&mut self, held: &mut Held, moved: Result<usize>) {
        if self.conn.is_none() {
            return;
        }
        self.wake(held, 0);
        if let Some(direction) = self.in_kernel {
            held.stream().return_from_kernel(direction, moved);
        }
        // A forked child starts these from zero, even if a signal handler forked in the middle of this call.
        held.guests = held.guests.saturating_sub(self.guest.into());
        if held.guests == 0 {
            held.slept_on = 0;
        }
        held.visitors = held.visitors.saturating_sub(1);
        *self = Self::default();
    }

    /// Locks the connection and ends the visit. Call it in a section.
    pub fn leave(&mut self, moved: Result<usize>) {
        if let Some(conn) = self.conn {
            self.end(&mut conn.hold(), moved);
        }
    }

    /// Ends the visit of a read or write that will never return.
    pub fn abandon(&mut self) {
        let Some(conn) = self.conn else { return };
        section(|_| {
            let mut held = conn.hold();
            if self.in_kernel.is_some() {
                // Nobody will say how many bytes it moved.
                held.stream().leave(Reason::Bypassed);
            }
            self.end(&mut held, Ok(0));
        });
    }
}
