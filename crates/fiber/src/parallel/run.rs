//! One run of a parallel loop. Each client has a part in it, and the caller waits until every part is over.
//!
//! ```text
//!   Posted --its client spawns a fiber--> Running --the fiber leaves the body for good--> Over
//!      '------the loop stops, or its dynamic chunks run out, or there is no stack----------^
//! ```
//!
//! All of these happen under one lock. Only a running part follows the pointer to the body, so a task that arrives
//! after the caller has gone finds its part over, and does nothing.

use std::ops::Range;
use std::panic::{self, AssertUnwindSafe, Location};
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::sync::{Arc, Mutex};
use std::time::Instant;
use std::{io, mem, thread};

use tollfree_sys::CachePadded;

use crate::cancel;
use crate::deadline::{deadline, interrupted, with_only_deadline};
use crate::failures::Failures;
use crate::group::Member;
use crate::id::FiberId;
use crate::interrupt::Interrupt;
use crate::join::{id_of, spawn_at};
use crate::lock;
use crate::parallel::chunks::{Chunks, Partition};
use crate::park::{park, yield_now};
use crate::running::on_fiber;
use crate::scheduler;
use crate::waker::Waker;

/// Runs the chunk with these indices.
pub type Body<'a> = dyn Fn(Range<usize>) -> io::Result<()> + Sync + 'a;

#[derive(Clone, Copy, PartialEq, Eq)]
enum Part {
    Posted,
    Running(FiberId),
    Over,
}

struct Loop {
    body: *const Body<'static>,
    partition: Partition,
    clients: usize,
    spawned_at: &'static Location<'static>,
    deadline: Option<Instant>,
    /// The number of the next dynamic chunk.
    next: CachePadded<AtomicUsize>,
    stopped: AtomicBool,
    state: CachePadded<Mutex<State>>,
}

// SAFETY: the body is `Sync`, and the other fields are `Send` and `Sync`.
unsafe impl Send for Loop {}
// SAFETY: as above.
unsafe impl Sync for Loop {}

struct State {
    /// By client.
    parts: Vec<Part>,
    unfinished: usize,
    failures: Failures,
    caller: Option<Waker>,
}

fn with_member<T>(f: impl FnOnce(&Member) -> T) -> Option<T> {
    scheduler::with(|own| own.member().map(f)).flatten()
}

/// Runs the loop on the clients of the calling fiber's group.
pub fn run(partition: Partition, body: &Body<'_>, spawned_at: &'static Location<'static>) -> io::Result<()> {
    let (home, clients) = with_member(|member| (member.index, member.group_size())).expect("the caller is in a group");
    let first = if matches!(partition.chunks, Chunks::Dynamic(_)) { home } else { 0 };
    let has_part = |client| (client + clients - first) % clients < partition.count;
    let parts = (0..clients).map(|client| if has_part(client) { Part::Posted } else { Part::Over }).collect();
    let unfinished = clients.min(partition.count);
    let caller = Some(Waker::current());
    let shared = Arc::new(Loop {
        // SAFETY: only the lifetime changes. Once a part has been handed to a client, nothing below unwinds or returns
        // before every part is over.
        body: unsafe { mem::transmute::<*const Body<'_>, *const Body<'static>>(body) },
        partition,
        clients,
        spawned_at,
        deadline: deadline(),
        next: CachePadded::default(),
        stopped: AtomicBool::new(false),
        state: CachePadded::new(Mutex::new(State { parts, unfinished, failures: Failures::default(), caller })),
    });
    if unfinished > 0 {
        interrupted()?;
    }
    for client in (0..clients).filter(|&client| client != home && has_part(client)) {
        shared.post(client, Loop::begin);
    }
    shared.begin(home);
    shared.wait().report()
}

impl Loop {
    /// Has a client call `task` between turns.
    fn post(self: &Arc<Self>, client: usize, task: fn(&Arc<Self>, usize)) {
        let shared = self.clone();
        with_member(|member| member.inbox(client).post(Box::new(move || task(&shared, client))));
    }

    fn begin(self: &Arc<Self>, client: usize) {
        let mut state = lock(&self.state);
        if state.parts[client] != Part::Posted {
            return;
        }
        let shared = self.clone();
        let part = move || {
            // SAFETY: the part is marked as running below, before this fiber's first turn, and ends only after this
            // call.
            let work = || unsafe { shared.work(client) };
            let outcome = panic::catch_unwind(AssertUnwindSafe(|| with_only_deadline(shared.deadline, work)));
            if !on_fiber() {
                // This is a forked child, where another client may have held the lock.
                return;
            }
            // SAFETY: this is the part's fiber, and it has left the body.
            unsafe { shared.end(&mut lock(&shared.state), client, outcome) };
            with_member(|member| member.expects_wakeup.set(member.group_size() > 1));
        };
        // SAFETY: the closure and its result borrow nothing.
        match unsafe { spawn_at(self.spawned_at, part) } {
            Ok(fiber) => {
                with_member(Member::set_busy);
                let id = id_of(&fiber).expect("the fiber has yet to run");
                scheduler::with(|own| own.exempt(id));
                state.parts[client] = Part::Running(id);
            }
            // SAFETY: the part has no fiber.
            Err(error) => unsafe { self.end(&mut state, client, Ok(Err(error))) },
        }
    }

    /// Runs one client's chunks.
    ///
    /// # Safety
    ///
    /// That client's part must be running, and this must be its only call.
    unsafe fn work(&self, client: usize) -> io::Result<()> {
        // SAFETY: this part is running, so the caller is still waiting.
        let body = unsafe { &*self.body };
        let mut assigned = (client..self.partition.count).step_by(self.clients);
        let is_dynamic = matches!(self.partition.chunks, Chunks::Dynamic(_));
        // Relaxed: the count only has to give each number once. The lock publishes what the chunks wrote.
        let take = || Some(self.next.fetch_add(1, Ordering::Relaxed)).filter(|&number| number < self.partition.count);
        while let Some(number) = if is_dynamic { take() } else { assigned.next() } {
            interrupted()?;
            // Relaxed: the flag only saves work until the cancellation comes.
            if self.stopped.load(Ordering::Relaxed) {
                return Err(Interrupt::Cancelled.into());
            }
            body(self.partition.range(number))?;
            if !on_fiber() {
                // The other chunks are the parent process's.
                break;
            }
            if is_dynamic || assigned.len() > 0 {
                yield_now();
            }
        }
        Ok(())
    }

    /// Ends a part, and wakes the caller after the last.
    ///
    /// # Safety
    ///
    /// As for [`State::close`].
    unsafe fn end(self: &Arc<Self>, state: &mut State, client: usize, outcome: thread::Result<io::Result<()>>) {
        // SAFETY: the caller's promise.
        unsafe { state.close(client) };
        if state.failures.note(outcome).is_none() {
            self.stop(state);
        } else if matches!(self.partition.chunks, Chunks::Dynamic(_)) {
            // No chunk is left, so a client that is busy with something else need not be waited for.
            state.withdraw();
        }
        if state.unfinished == 0
            && let Some(caller) = state.caller.take()
        {
            caller.wake();
        }
    }

    /// Withdraws the parts that have not begun, and cancels the rest. Says whether any was withdrawn.
    fn stop(self: &Arc<Self>, state: &mut State) -> bool {
        // Relaxed: the lock is held, and see `work`.
        if !self.stopped.swap(true, Ordering::Relaxed) {
            let running = state.parts.iter().enumerate().filter(|(_, part)| matches!(part, Part::Running(_)));
            running.for_each(|(client, _)| self.post(client, Self::cancel));
        }
        state.withdraw()
    }

    fn cancel(self: &Arc<Self>, client: usize) {
        // A part ends only on its own client, which is this thread, so its fiber's number is still its own.
        let part = lock(&self.state).parts[client];
        if let Part::Running(fiber) = part {
            cancel::cancel(fiber);
        }
    }

    fn wait(self: &Arc<Self>) -> Failures {
        loop {
            let mut state = lock(&self.state);
            let interrupt = interrupted().err();
            if let Some(interrupt) = interrupt {
                let work_is_lost = match interrupt {
                    Interrupt::Cancelled => self.stop(&mut state),
                    // The running parts have the same deadline, and are to report it themselves.
                    Interrupt::Deadline => state.withdraw(),
                };
                if work_is_lost {
                    state.failures.note::<()>(Ok(Err(interrupt.into())));
                }
            }
            if state.unfinished == 0 {
                return mem::take(&mut state.failures);
            }
            drop(state);
            park(if interrupt.is_none() { self.deadline } else { None });
        }
    }
}

impl State {
    /// # Safety
    ///
    /// The part must not be over already, and must never use the body again.
    unsafe fn close(&mut self, client: usize) {
        self.parts[client] = Part::Over;
        self.unfinished -= 1;
    }

    /// Ends the parts that have not begun, and says whether there were any.
    fn withdraw(&mut self) -> bool {
        let before = self.unfinished;
        for client in 0..self.parts.len() {
            if self.parts[client] == Part::Posted {
                // SAFETY: the part has not begun, and now never will.
                unsafe { self.close(client) };
            }
        }
        self.unfinished < before
    }
}
