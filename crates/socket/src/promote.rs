//! The way in: calls that the kernel carries are counted, and a busy end takes one step of the handshake at a time.

#![allow(unsafe_code)] // It makes the view of a new mapping.

use std::os::fd::AsRawFd;

use rustix::io::Errno;
use tollfree_mem::clock::{self, NEVER, Nanos, SECOND};
use tollfree_observe::{Counter, Reason};

use crate::Result;
use crate::end::{Direction, Stream};
use crate::features::{self, Eligible};
use crate::header::Party;
use crate::identity::{Diagnostics, Ends};
use crate::link::{Link, View};
use crate::phase::{Event, Phase};
use crate::rendezvous::{self, Meeting, Met, Setback};
use crate::{budget, sys};

/// A step that fails is tried again after twice as many calls, up to 2 to this power.
const LONGEST_PAUSE: u32 = 12;
/// On TCP, a write takes the ring only for this long after one took the kernel. The ring's bytes wait for that one, so
/// a firewall that drops the connection's packets stops the stream. Connection tracking stays alive too.
const RING_LEASE: Nanos = SECOND;

impl Stream<'_> {
    /// Notes that a thread is about to use the real socket itself. No ring starts in that direction until it is back.
    pub fn enter_kernel(&mut self, direction: Direction) {
        self.end.in_kernel[direction as usize] += 1;
        if let (Direction::Out, Some(view)) = (direction, self.view()) {
            self.close_ring(view);
        }
    }

    /// Ends the outgoing ring's epoch, so that the next bytes may take the kernel.
    #[cold]
    pub(crate) fn close_ring(&mut self, view: View) {
        self.check_outgoing(view);
        self.end.tx.close(view.outgoing());
        self.withdraw_final_count();
    }

    /// Notes that it is back, and how many bytes it moved.
    pub fn return_from_kernel(&mut self, direction: Direction, moved: Result<usize>) {
        let calls = &mut self.end.in_kernel[direction as usize];
        *calls = calls.saturating_sub(1);
        match moved {
            Ok(0) => {}
            Ok(count) => {
                self.count_kernel_bytes(direction, count);
                if self.end.phase == Phase::Counting {
                    self.count_call();
                }
            }
            Err(error) => self.end.kernel_reset |= matches!(error, Errno::CONNRESET | Errno::PIPE) && self.end.tcp,
        }
    }

    pub(crate) fn count_kernel_bytes(&mut self, direction: Direction, count: usize) {
        match direction {
            Direction::In => {
                self.end.rx.received_from_kernel(count);
                self.count(Counter::KernelIn, count);
            }
            Direction::Out => {
                self.end.tx.sent_by_kernel(self.view().map(View::outgoing), count);
                self.count(Counter::KernelOut, count);
                if self.end.tcp && self.is_linked() {
                    self.end.ring_until = clock::now() + RING_LEASE;
                }
            }
        }
    }

    /// Notes that the program waits for this socket in a way that a ring can serve.
    pub fn note_wait(&mut self) {
        self.end.waited = true;
    }

    /// Counts an epoll registration that only the kernel serves, as it comes or goes. While there is one, the peer is
    /// not invited to the ring.
    pub fn count_kernel_watcher(&mut self, change: i32) {
        self.end.kernel_watchers = self.end.kernel_watchers.saturating_add_signed(change);
    }

    /// Whether the peer may write to the ring, or has.
    pub fn has_invited(&self) -> bool {
        self.end.rx.is_invited()
    }

    /// Forgets how busy the end was, because another process is using it now.
    pub fn start_counting_again(&mut self) {
        if self.end.phase == Phase::Counting {
            (self.end.calls, self.end.next_step, self.end.setbacks, self.end.waited) = (0, 0, 0, false);
        }
    }

    fn count_call(&mut self) {
        let end = &mut *self.end;
        if end.calls < self.host.settings().promote_after {
            end.calls += 1;
        }
        end.next_step = end.next_step.saturating_sub(1);
        if end.calls >= self.host.settings().promote_after && end.next_step == 0 && self.host.may_promote() {
            self.step();
        }
    }

    #[cold]
    fn step(&mut self) {
        if self.host.is_off() {
            return self.explain(Some(Reason::Off));
        }
        let outcome = match self.holder.meeting {
            Meeting::None => match budget::paced(|| self.begin_handshake()) {
                Some(outcome) => outcome,
                None => return,
            },
            _ => self.holder.meeting.resume(self.host),
        };
        match outcome {
            Ok(met) => self.link(met),
            Err(Setback::Never(reason)) => self.leave(reason),
            Err(Setback::NotYet(reason)) => {
                // Looking for a caller is one system call, but starting again is dozens.
                let restart = if matches!(self.holder.meeting, Meeting::None) { 4 } else { 0 };
                self.end.next_step = 1 << self.end.setbacks.saturating_add(restart).min(LONGEST_PAUSE);
                self.end.setbacks = self.end.setbacks.saturating_add(1);
                self.explain(Some(reason));
            }
        }
    }

    fn begin_handshake(&mut self) -> Result<Met, Setback> {
        let eligible = features::examine(self.socket(), self.end.accepted, self.host.settings())?;
        // Past `--max-memory`, the costly look-up would be in vain.
        let allowance = rendezvous::allowance(self.host)?;
        let ends = self.identify(eligible)?;
        self.holder.meeting.begin(ends, allowance, self.host)
    }

    fn identify(&mut self, eligible: Eligible) -> Result<Ends, Reason> {
        self.end.inode = sys::inode(self.holder.socket);
        self.end.tcp = matches!(eligible, Eligible::Tcp { .. });
        match eligible {
            Eligible::Tcp { local, remote } => Diagnostics::open()?.tcp(self.socket(), self.end.inode, local, remote),
            Eligible::Unix => Diagnostics::open()?.unix(self.end.inode),
        }
    }

    fn link(&mut self, met: Met) {
        // SAFETY: the region is `REGION_SIZE` long, and the link keeps it for as long as the view.
        let view = unsafe { View::new(met.region.as_ptr(), met.side) };
        let mut file = None;
        if self.holder.holder_count() > 1 {
            let inode = sys::inode(met.file.as_raw_fd());
            file = self.host.hide(met.file);
            self.end.origin = Some((rustix::process::getpid().as_raw_pid() as u32, file.unwrap_or(-1), inode));
        }
        let (_region, _allowance) = (Some(met.region), Some(met.allowance));
        self.holder.link = Some(Link { view, bell: Some(met.bell), file, _region, _allowance });
        self.holder.hears_bell = true;
        (self.end.side, self.end.peer, self.end.bell_inode) = (met.side, met.peer, sys::inode(met.bell));
        self.end.ring_until = if self.end.tcp { 0 } else { NEVER };
        self.advance(Event::Met);
        self.refresh_modes();
        self.explain(Some(Reason::NotWaited));
        view.declare(Party::ATTACHED);
        if self.end.origin.is_some() && file.is_none() {
            self.leave(Reason::Descriptors);
        }
    }

    /// Invites the peer to the ring, once nothing can read or wait for this socket behind the wrappers' backs.
    #[cold]
    pub(crate) fn consider_inviting(&mut self, view: View) {
        let end = &*self.end;
        let unobserved = !end.waited || end.kernel_watchers > 0 || end.in_kernel[Direction::In as usize] > 0;
        if unobserved || end.rx.is_sealed() || !view.peer_declared(Party::ATTACHED) {
            return;
        }
        if end.tcp {
            // Two calls give the position, and a third shows that nothing arrived between them.
            let Ok(before) = sys::tcp_counts(self.socket()) else { return };
            let position = before.arrived - sys::queued(self.socket()) as i64;
            match sys::tcp_counts(self.socket()) {
                Ok(after) if after.established && after.arrived == before.arrived => {}
                _ => return,
            }
            if position != end.rx.kernel_position() {
                return self.leave(Reason::Bypassed);
            }
            self.end.counted = true;
        }
        self.end.rx.invite(view.incoming());
    }

    /// A Unix socket keeps no counts, but delivers at once. So during the first ring epoch, the kernel's queue is
    /// exactly what remains before the mark.
    #[cold]
    pub(crate) fn check_first_mark(&mut self, view: View) {
        let state = || view.incoming().ring.state().tag();
        let (tag, remaining) = (state(), sys::queued(self.socket()));
        self.end.counted = true;
        if self.end.rx.epoch() == 1
            && tag == self.end.rx.tag()
            && self.end.rx.is_open()
            && state() == tag
            && self.end.rx.recount(view.incoming(), remaining)
        {
            self.leave(Reason::Bypassed);
        }
    }

    /// Shows the connection as promoted, now that a ring has carried bytes.
    #[inline]
    pub(crate) fn note_promoted(&mut self) {
        if self.end.reason.is_some() && !self.end.leaving && self.end.pause.is_none() {
            self.explain(None);
        }
    }
}
