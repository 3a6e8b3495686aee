//! Forking and exiting. A `fork` holds every lock, so the child starts with each connection between two calls.

use std::mem;

use tollfree_mem::clock;
use tollfree_observe::Reason;
use tollfree_stream::MOMENT;
use tollfree_stream::phase::Phase;

use crate::conn::{Conn, Held, State};
use crate::counters::COUNTERS;
use crate::family::{Founder, Kin};
use crate::registry::{REGISTRY, Registry};
use crate::thread::{self, Local, section};
use crate::{process, table};

pub fn register_handlers() -> bool {
    // SAFETY: the handlers are functions that live as long as the library.
    unsafe { libc::pthread_atfork(Some(prepare), Some(in_parent), Some(in_child)) == 0 }
}

/// Runs the handlers around a way of forking that libc does not run them for.
pub fn around(fork: impl FnOnce() -> i64) -> i64 {
    prepare();
    let pid = fork();
    if pid == 0 {
        in_child()
    } else {
        in_parent()
    }
    pid
}

fn needs_record(state: &State) -> bool {
    state.numbers > 0 && state.kin.is_none() && matches!(state.end.phase(), Phase::Counting | Phase::Linked)
}

extern "C" fn prepare() {
    let thread = thread::current();
    if !process::is_active() || !thread.may_use_table() {
        return;
    }
    // SAFETY: no section is open. This one lasts until `finish`.
    unsafe { thread.enter() }.forking = true;
    let mut registry = REGISTRY.lock();
    let (mut records, mut spares) = (0, 0);
    for set in registry.sets.all() {
        let set = set.state.lock();
        records += usize::from(set.needs_record());
        mem::forget(set);
    }
    for conn in registry.conns.all() {
        let state = conn.state.lock();
        records += usize::from(needs_record(&state));
        spares += usize::from(needs_record(&state) && state.end.phase() == Phase::Counting);
        mem::forget(state);
    }
    let founder = if records > 0 { Founder::new(&mut registry, records, spares) } else { None };
    enrol(&registry, founder);
    mem::forget((COUNTERS.lock(), registry));
}

/// Gives a record to everything that lacks one, and counts the child as a holder.
fn enrol(registry: &Registry, mut founder: Option<Founder>) {
    for set in registry.sets.all() {
        // SAFETY: `prepare` holds the lock, and counted a record for each set that needs one.
        unsafe { mem::ManuallyDrop::new(set.state.resume()).share(|| Some(founder.as_mut()?.enrol(None))) };
    }
    for &conn in registry.conns.all() {
        // SAFETY: `prepare` holds the lock.
        let mut state = mem::ManuallyDrop::new(unsafe { conn.state.resume() });
        if needs_record(&state) {
            // SAFETY: `prepare` counted a record, and a spare, by the same test.
            state.kin = founder.as_mut().map(|founder| unsafe { founder.enrol(Some(state.end)) });
            state.holder.holders = state.kin.map(Kin::holder_count);
        }
        if needs_record(&state) {
            // There is no memory to share it in, so it cannot stay promoted.
            // SAFETY: `prepare` holds the lock, and `state` is not in use meanwhile.
            let mut held = mem::ManuallyDrop::new(Held::new(unsafe { conn.state.resume() }));
            held.stream().begin_hand_back(Reason::Memory);
            if held.stream().finish_hand_back(clock::now() + MOMENT).is_err() {
                held.stream().distrust();
            }
        } else if state.numbers > 0
            && !state.substituted
            && let Some(kin) = state.kin.as_mut()
        {
            kin.add_child();
        }
    }
}

extern "C" fn in_parent() {
    finish(false);
}

extern "C" fn in_child() {
    finish(true);
}

fn finish(child: bool) {
    let thread = thread::current();
    if !thread.is_inside() {
        return;
    }
    // SAFETY: this returns to `prepare`'s section, or to one that a crash handler's `fork` has interrupted.
    let local = unsafe { thread.enter() };
    if !mem::take(&mut local.forking) {
        return;
    }
    // SAFETY: `prepare` took each of these locks.
    unsafe {
        let (registry, mut counters) = (REGISTRY.resume(), COUNTERS.resume());
        if child {
            process::take_identity();
            *local = Local::default();
            counters.forget();
        }
        drop(counters);
        for conn in registry.conns.all() {
            let mut state = conn.state.resume();
            if child {
                state.forked(conn);
            }
        }
        for set in registry.sets.all() {
            let mut set = set.state.resume();
            if child {
                set.forked();
            }
        }
    }
    thread.leave();
}

/// Call this before the process exits or takes a new image. It stops being a holder, and leaves what it has not read to
/// the holders that remain. Unless this is `certain`, it may still use its connections afterwards.
pub fn depart(certain: bool) {
    if !process::is_active() || !thread::current().may_use_table() {
        return;
    }
    section(|_| {
        for (_, entry) in table::scan(0) {
            match entry {
                table::Entry::Conn(conn) => depart_from(conn, certain),
                table::Entry::Set(set) => set.state.lock().depart(),
                _ => {}
            }
        }
    });
}

fn depart_from(conn: &'static Conn, certain: bool) {
    let mut state = conn.state.lock();
    let Some(kin) = state.kin.as_mut() else { return };
    // A process that merely inherited the connection leaves without taking the family's lock.
    if !kin.depart() && kin.is_user() {
        let kin = *kin;
        kin.bequeath(&mut Held::new(state));
        state = conn.state.lock();
    }
    if let Some(kin) = state.kin.as_mut().filter(|_| certain) {
        kin.vanish();
    }
}
