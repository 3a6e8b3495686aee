//! Forking and exiting.
//!
//! A `fork` holds the registry, the sets and the counters from before the kernel copies the process until after. It takes
//! them in the wrapper of `_Fork`, which libc calls with the locks of `malloc` and stdio held: a thread that holds one of
//! those may be about to call a wrapper. It does not hold the connections. Reads and writes go on, but while a `fork` is
//! under way they change nothing that the child needs whole. Each connection's end is in its family record by then, under
//! that record's own lock.

use std::mem;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use tollfree_mem::clock;
use tollfree_observe::Reason;
use tollfree_socket::MOMENT;
use tollfree_socket::phase::Phase;
use tollfree_trap::Object;

use crate::conn::{Conn, Held, State};
use crate::counters::COUNTERS;
use crate::family::{Founder, Kin};
use crate::registry::{REGISTRY, Registry};
use crate::thread::{self, Local, section};
use crate::{conn, entry, hidden, process, table};

/// Relaxed: it is read under a connection's lock, which `prepare` takes after setting it.
static UNDER_WAY: AtomicBool = AtomicBool::new(false);

pub fn is_under_way() -> bool {
    UNDER_WAY.load(Relaxed)
}

/// Registers fork handlers if libc has no `_Fork`, as before 2.34. Being first makes them the innermost, so other handlers
/// can use sockets as usual.
pub fn register_handlers() {
    static REGISTERED: AtomicBool = AtomicBool::new(false);
    // Relaxed: it orders nothing.
    if !REGISTERED.swap(true, Relaxed) && Object::find(|object| object.defines(c"_Fork").then_some(())).is_none() {
        // SAFETY: the handlers are functions of this library, which is never unloaded.
        unsafe { entry::processes::register_atfork(prepare, in_parent, in_child) };
    }
}

/// Runs the handlers around a call that copies the process.
pub fn around(fork: impl FnOnce() -> i64) -> i64 {
    prepare();
    let pid = fork();
    finish(match pid {
        0 => Outcome::Child,
        1.. => Outcome::Parent,
        _ => Outcome::Failed,
    });
    pid
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Outcome {
    Parent,
    Child,
    Failed,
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
    unsafe { thread.enter() };
    thread.forking.set(true);
    let mut registry = REGISTRY.lock();
    UNDER_WAY.store(true, Relaxed);
    let (mut sets, mut records, mut spares) = (0, 0, 0);
    for set in registry.sets.all() {
        let set = set.state.lock();
        sets += usize::from(set.needs_record());
        mem::forget(set);
    }
    for conn in registry.conns.all() {
        let state = conn.state.lock();
        records += usize::from(needs_record(&state));
        spares += usize::from(needs_record(&state) && state.end.phase() == Phase::Counting);
        mem::forget(state);
    }
    let founder = if sets + records > 0 { Founder::new(&mut registry, sets + records, sets, spares) } else { None };
    enrol(&registry, founder);
    let mut counters = COUNTERS.lock();
    counters.before_fork();
    mem::forget((counters, registry));
}

/// Gives a record to everything that lacks one, and counts the child as a holder, and unlocks the connections.
fn enrol(registry: &Registry, mut founder: Option<Founder>) {
    for set in registry.sets.all() {
        // SAFETY: `prepare` holds the lock, and counted a record for each set that needs one.
        unsafe { mem::ManuallyDrop::new(set.state.resume()).share(|| Some(founder.as_mut()?.enrol(None))) };
    }
    for &conn in registry.conns.all() {
        // SAFETY: `prepare` holds the lock.
        let mut state = unsafe { conn.state.resume() };
        if needs_record(&state) {
            // SAFETY: `prepare` counted a record, and a spare, by the same test.
            state.kin = founder.as_mut().map(|founder| unsafe { founder.enrol(Some(state.end)) });
            state.holder.holders = state.kin.map(Kin::holder_count);
        }
        if needs_record(&state) {
            // There is no memory to share it in, so it cannot stay promoted.
            let mut held = Held::new(state);
            held.stream().begin_hand_back(Reason::Memory);
            if held.stream().finish_hand_back(clock::now() + MOMENT).is_err() {
                held.stream().distrust();
            }
            let _ = held.unlock();
        } else if state.numbers > 0
            && !state.substituted
            && let Some(kin) = state.kin.as_mut()
        {
            kin.add_child();
        }
    }
    for set in registry.sets.all() {
        // SAFETY: `prepare` holds the lock.
        unsafe { mem::ManuallyDrop::new(set.state.resume()) }.mirror_all();
    }
}

extern "C" fn in_parent() {
    finish(Outcome::Parent);
}

extern "C" fn in_child() {
    finish(Outcome::Child);
}

fn finish(outcome: Outcome) {
    let (thread, child) = (thread::current(), outcome == Outcome::Child);
    if !thread.forking.take() {
        return;
    }
    // SAFETY: this returns to `prepare`'s section.
    let local = unsafe { thread.enter() };
    // SAFETY: `prepare` took these locks.
    let (registry, mut counters) = unsafe { (REGISTRY.resume(), COUNTERS.resume()) };
    if child {
        process::take_identity();
        *local = Local::default();
        hidden::forked();
        counters.forget();
        for conn in registry.conns.all() {
            // SAFETY: this is the child's only thread, so whoever held the lock is gone.
            unsafe { conn.state.resume() }.forked(conn);
        }
    }
    for set in registry.sets.all() {
        // SAFETY: `prepare` took the lock.
        let mut set = unsafe { set.state.resume() };
        match outcome {
            Outcome::Child => set.forked(),
            Outcome::Failed => set.fork_failed(),
            Outcome::Parent => {}
        }
    }
    UNDER_WAY.store(false, Relaxed);
    let slots = if child { 0 } else { registry.conns.all().len() };
    drop((counters, registry));
    for index in 0..slots {
        let conn = REGISTRY.lock().conns.all()[index];
        if conn.state.lock().holder.news {
            conn::settle(conn);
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
