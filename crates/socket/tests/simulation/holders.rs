//! How a socket gains and loses holders, in the order of steps that the preloaded library takes.

#![allow(unsafe_code)] // A forked child gets a copy of its parent's memory.

use std::sync::atomic::Ordering::Relaxed;
use std::{mem, ptr};

use rustix::fs::{MemfdFlags, memfd_create};
use tollfree_observe::Reason;
use tollfree_socket::marks::{Marks, Token};
use tollfree_socket::{Guard, RESEND_TIMEOUT, Role, locker};
use tollfree_sys::clock::{MICRO, MILLI};
use tollfree_sys::fd::Owned;
use tollfree_sys::{Kernel, Result};

use crate::coverage::Seen;
use crate::oracle::History;
use crate::process::{Locked, Process, Relatives, SOCKET};
use crate::program::start;
use crate::schedule::Way;

/// What a new holder finds when it starts.
#[derive(Default)]
pub enum Inheritance {
    #[default]
    Nothing,
    /// Its parent's memory.
    Memory,
    Export {
        token: Token,
        locker: Option<Owned>,
        record: Option<Owned>,
    },
}

fn copy(fd: i32) -> Owned {
    // SAFETY: the number is one of a holder's files, and that holder is locked.
    rustix::io::dup(unsafe { tollfree_sys::fd::borrow(fd) }).unwrap().into()
}

impl Locked<'_> {
    pub fn take_turn(&mut self) {
        let (process, (holder, shared)) = (self.process, self.parts());
        holder.take_turn(shared, process);
    }

    /// Stops counting the process as a holder. Returns whether it was the last.
    fn leave(&mut self) -> bool {
        self.connection().prepare_to_leave();
        // Relaxed, as everywhere in the simulation: it has one thread.
        let depart = |relatives: &Relatives| relatives.family.holders.fetch_sub(1, Relaxed) == 1;
        let is_last_relative = self.process.relatives.get().is_none_or(depart);
        let is_last = self.connection().leave(is_last_relative);
        if !is_last {
            self.connection().end_turn();
        }
        is_last
    }

    fn write_record(&mut self) -> Result<Option<Owned>> {
        if !self.connection().needs_record() {
            return Ok(None);
        }
        let file = Owned::from(memfd_create(c"record", MemfdFlags::CLOEXEC).unwrap());
        self.connection().write_record(file.raw(), 0).map(|_| Some(file))
    }
}

impl Process {
    pub fn record(&self, change: impl FnOnce(&mut History)) {
        change(&mut self.world.oracle.borrow_mut().ends[self.end]);
    }

    fn lock_in_turn(&self) -> Locked<'_> {
        let mut locked = self.lock();
        locked.take_turn();
        locked
    }

    /// Gives the socket to a new holder, which runs the program at this place in the schedule.
    pub fn share(&self, way: Way, script: usize) {
        let (world, random) = (&self.world, &self.world.scheduler.random);
        if !self.is_launched.get() {
            return self.start_plain(script);
        }
        if matches!(way, Way::Fork | Way::Spawn | Way::Exec) && !random.one_in(5) {
            self.make_locker();
        }
        let is_shared = match way {
            Way::Fork => self.fork(script) || self.spawn(script, false),
            Way::Spawn => self.spawn(script, false),
            Way::Exec => self.spawn(script, self.end_threads()),
            Way::Pass | Way::PassToUnknown { .. } => self.pass(way, script),
            Way::Escape => false,
        };
        if is_shared {
            return;
        }
        if self.hand_over() {
            self.start_plain(script);
        } else {
            world.is_orphaned[self.end].set(true);
        }
    }

    fn start_plain(&self, script: usize) {
        let heir = Process::new(&self.world, self.end, script);
        self.world.coverage.note(Seen::PlainHolders, true);
        self.record(|history| (history.has_handed_over, history.has_plain_holder) = (true, true));
        heir.is_launched.set(false);
        start(&heir, Inheritance::Nothing);
    }

    fn make_locker(&self) {
        let mut locked = self.lock();
        let (holder, shared) = locked.parts();
        let is_alone = !holder.has_token() && self.relatives.get().is_none_or(|it| it.present.get() == 1);
        if is_alone && holder.locker().is_none() && !shared.phase().is_demoted() {
            holder.replace_locker(Some(locker::new().unwrap()));
        }
    }

    /// Returns false if the core owns a mapping here. Two holders in one address space cannot both own it.
    fn fork(&self, script: usize) -> bool {
        let mut locked = self.lock();
        let (holder, shared) = locked.parts();
        // Another thread may adopt a channel before the memory is copied, unless this one keeps the lock.
        let keeps_lock = holder.locker().is_some() && !holder.is_user();
        if self.owns_mapping.get() && holder.has_channel() {
            return false;
        }
        self.is_forking.set(true);
        if self.relatives.get().is_none() && !shared.phase().is_final() {
            let relatives = &*Box::leak(Box::new(Relatives { present: 1.into(), ..Default::default() }));
            relatives.family.holders.store(1, Relaxed);
            self.relatives.set(Some(relatives));
            holder.set_family(Some(&relatives.family));
        }
        if let Some(relatives) = self.relatives.get() {
            relatives.family.holders.fetch_add(1, Relaxed);
            relatives.present.update(|count| count + 1);
            locked.connection().share();
            if !locked.parts().0.is_user() {
                self.abandon_handshake(true);
            }
        }
        if !keeps_lock {
            drop(locked);
            locked = self.lock();
        }
        let (child, (holder, shared)) = (Process::new(&self.world, self.end, script), locked.parts());
        // SAFETY: the holder does not own its channel's mapping. The copy's files are replaced below.
        let mut twin = unsafe { ptr::read(holder) };
        mem::forget(twin.replace_locker(holder.locker().map(copy)));
        mem::forget(mem::replace(twin.channel_file(), holder.channel_file().as_ref().map(|file| copy(file.raw()))));
        holder.doorbell().inspect(|doorbell| self.world.open(child.id, self.socket(doorbell.fd()).unwrap()));
        self.world.coverage.note(if holder.has_channel() { Seen::LateForks } else { Seen::EarlyForks }, true);
        child.state.replace((twin, *shared));
        child.doorbells.replace(self.copy_doorbells());
        child.relatives.set(self.relatives.get());
        self.is_forking.set(false);
        start(&child, Inheritance::Memory);
        true
    }

    /// Has the other threads end after their calls. Returns whether they all did so soon.
    fn end_threads(&self) -> bool {
        let (scheduler, (_, others)) = (&self.world.scheduler, self.statuses.split_last().unwrap());
        others.iter().for_each(|status| status.must_end.set(true));
        scheduler.wait(scheduler.now() + 10 * MILLI, || others.iter().all(|status| status.has_ended.get()))
    }

    /// Starts a launched program, in a new process or else in place of this one.
    fn spawn(&self, script: usize, replaces: bool) -> bool {
        self.settle();
        let mut locked = self.lock_in_turn();
        if locked.connection().phase().is_final() {
            return false;
        }
        let locker = locked.parts().0.locker().map(copy);
        let token = Token::fresh(self, locker.is_some(), true);
        let Ok(record) = locked.connection().export(token).and_then(|()| locked.write_record()) else {
            Marks(self, SOCKET).set_token(token, false).unwrap();
            return false;
        };
        drop(locked);
        if replaces {
            let mut locked = self.lock();
            self.is_leaving.set(true);
            if locked.parts().0.is_user() {
                locked.take_turn();
            }
            locked.leave();
            locked.connection().unmark();
        }
        let heir = Process::new(&self.world, self.end, script);
        if replaces {
            heir.pid.set(self.pid.get());
            self.abandon_handshake(false);
            self.world.sockets_of(self.id).into_iter().for_each(|socket| self.world.close(self.id, socket));
            self.world.coverage.note(Seen::Execs, true);
        }
        start(&heir, Inheritance::Export { token, locker, record });
        true
    }

    /// Sends the socket in a message.
    fn pass(&self, way: Way, script: usize) -> bool {
        self.settle();
        let mut locked = self.lock_in_turn();
        let token = Token::for_receiver(script as u32, locked.parts().1.role() == Role::Server);
        if locked.connection().export(token).is_err() {
            return false;
        }
        let needs_record = locked.connection().needs_record();
        let record = if way == Way::Pass { locked.write_record().ok().flatten() } else { None };
        drop(locked);
        if needs_record && record.is_none() {
            self.await_resend();
            if self.lock_in_turn().connection().needs_record() {
                Marks(self, SOCKET).set_token(token, false).unwrap();
                return false;
            }
        }
        self.world.coverage.note(Seen::Passes, true);
        if way == (Way::PassToUnknown { is_launched: false }) {
            self.start_plain(script);
        } else {
            start(&Process::new(&self.world, self.end, script), Inheritance::Export { token, locker: None, record });
        }
        true
    }

    fn await_resend(&self) {
        self.record(|history| history.has_asked = true);
        self.settle();
        self.lock_in_turn().connection().ask_for_resend();
        let (deadline, mut pause) = (self.now() + RESEND_TIMEOUT, 50 * MICRO);
        while self.lock_in_turn().connection().awaits_resend() && self.now() < deadline {
            self.world.scheduler.pause(pause);
            pause *= 2;
        }
        self.settle();
    }

    /// Between hosts: waits until all the unread bytes are here.
    fn settle(&self) {
        let mut pause = 50 * MICRO;
        if self.world.schedule.gateways.is_some() && self.lock_in_turn().connection().leave_gateway() {
            while self.lock_in_turn().connection().awaits_gateway() {
                self.world.scheduler.pause(pause);
                pause = (2 * pause).min(100 * MILLI);
            }
        }
    }

    /// Readies the socket for a holder that is not launched. Returns false if that would take a relay.
    pub fn hand_over(&self) -> bool {
        self.record(|history| history.has_handed_over = true);
        let had_rings = {
            let mut locked = self.lock_in_turn();
            locked.connection().demote(Reason::Escaped);
            locked.connection().has_rings()
        };
        self.await_resend();
        let mut locked = self.lock_in_turn();
        let is_done = locked.connection().finish_handover();
        self.world.scheduler.trace(format_args!("hand-over: {is_done}"));
        self.world.coverage.note(Seen::HandOvers, had_rings && is_done);
        assert!(!is_done || !locked.connection().has_rings(), "a hand-over left the rings in use");
        is_done
    }

    /// The first thing that a new holder does.
    pub fn inherit(&self, inheritance: Inheritance) {
        let (holder, shared) = &mut *self.state.borrow_mut();
        match inheritance {
            Inheritance::Nothing => {}
            Inheritance::Memory => {
                for doorbell in self.world.memory.doorbells[self.end].iter().filter(|doorbell| doorbell.is_used()) {
                    doorbell.after_fork();
                    // The one user that this leaves is the holder.
                    if !holder.doorbell().is_some_and(|own| ptr::eq(own, doorbell)) {
                        doorbell.release();
                    }
                }
                // SAFETY: the child's other threads have not started.
                unsafe { holder.after_fork(shared, self) };
            }
            Inheritance::Export { token, locker, record } => {
                holder.import(token);
                holder.replace_locker(locker);
                if let Some(record) = record {
                    self.owns_mapping.set(true);
                    holder.read_record(shared, self, record.raw(), 0).unwrap();
                    self.world.coverage.note(Seen::Records, true);
                }
            }
        }
    }

    /// Closes one of several numbers for the socket, which takes all the process's POSIX locks off.
    pub fn close_copy(&self) {
        let mut locked = self.lock();
        let cover = locked.connection().cover_mark();
        self.switch();
        self.drop_locks();
        self.switch();
        cover.inspect(|&token| locked.connection().mark_again(token));
        locked.connection().forget_announcement();
        locked.connection().announce();
        self.world.coverage.note(Seen::CoveredMarks, cover.is_some());
    }

    /// Notes that the process has begun to leave, and so has its end if no other holder stays.
    fn begin_leaving(&self) {
        self.is_leaving.set(true);
        let is_last = self.world.holders(self.end).iter().all(|holder| holder.is_leaving.get());
        self.record(|history| history.is_leaving |= is_last);
    }

    /// Closes the socket and then the doorbell, and checks that nothing is left. No call may be in progress.
    pub fn close(&self) {
        self.world.scheduler.trace(format_args!("closes"));
        self.begin_leaving();
        let mut locked = self.lock();
        assert!(!locked.parts().0.has_calls() && !locked.parts().0.has_waiters(), "a call or its pin is left");
        if self.is_launched.get() && locked.leave() {
            let (holder, shared) = locked.parts();
            holder.take_last_turn(shared, self);
            locked.connection().before_close();
        }
        self.switch();
        self.close_socket();
        self.switch();
        let holder = &mut locked.parts().0;
        holder.release_all(self);
        self.abandon_handshake(true);
        self.relatives.take().inspect(|relatives| relatives.present.update(|count| count - 1));
        let is_clean = !holder.has_channel() && holder.locker().is_none() && self.world.sockets_of(self.id).is_empty();
        assert!(is_clean, "the channel, the locker or a doorbell is left");
    }

    /// Kills it. The kernel closes a dead process's descriptors one by one.
    pub fn kill(&self) {
        let (world, scheduler) = (&self.world, &self.world.scheduler);
        self.begin_leaving();
        let has_company = world.holders(self.end).len() > 1;
        world.oracle.borrow_mut().kill(self.end, self.id, self.statuses.iter().any(|status| status.is_in_call()));
        world.coverage.note(Seen::Kills, world.ring_bytes(0) + world.ring_bytes(1) > 0);
        world.coverage.note(Seen::KillsAmongHolders, has_company);
        // A known gap: nobody can tell how far it had got with discarding repeats.
        self.record(|history| history.may_abort |= self.is_locked() && world.is_discarding(self.end));
        world.is_orphaned[self.end].set(true);
        self.life.is_killed.set(true);
        self.abandon_handshake(false);
        let mut sockets = world.sockets_of(self.id);
        while !sockets.is_empty() {
            match sockets.swap_remove(scheduler.random.below(sockets.len())) {
                socket if socket == self.end => self.close_socket(),
                doorbell => world.close(self.id, doorbell),
            }
            scheduler.switch();
        }
    }
}
