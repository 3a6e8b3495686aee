//! One thread's fibers: their records, and starting them. `turns` and `policy_turns` run them, and `waking` makes them
//! ready.

#![allow(unsafe_code)] // Making coroutines, and the thread's pointer to its scheduler.

mod policy_turns;
pub mod turns;
mod waking;

use std::any::Any;
use std::cell::{Cell, OnceCell, RefCell};
use std::panic::Location;
use std::rc::Rc;
use std::sync::Arc;
use std::{io, process, ptr, thread};

use tollfree_observe::trace::Kind;
use tollfree_sys::fork::{self, Handlers, Outcome, Stage};

use crate::allowances::Allowances;
use crate::deadline::inherit_deadline;
use crate::fiber::{Fiber, Identity, State};
use crate::group::Member;
use crate::id::FiberId;
use crate::inbox::Inbox;
use crate::local::inherit_locals;
use crate::overflow::SignalStack;
use crate::round_robin::RoundRobin;
use crate::running::{forget_running, with_running};
use crate::schedule::driver::PolicyDriver;
use crate::schedule::policy::Policy;
use crate::stack::Stacks;
use crate::timers::Timers;
use crate::tracer::Tracer;

/// Records are allocated this many at a time.
const CHUNK: usize = 64;

thread_local! {
    static SCHEDULER: Cell<*const Scheduler> = const { Cell::new(ptr::null()) };
}

/// Calls `f` with this thread's scheduler, if it has one.
#[inline(always)]
pub(crate) fn with<T>(f: impl FnOnce(&Scheduler) -> T) -> Option<T> {
    // SAFETY: the pointer is set only while `Scheduler::enter` borrows it, and that outlasts every fiber.
    unsafe { SCHEDULER.get().as_ref() }.map(f)
}

/// Whether this thread runs fibers. In a forked child, it no longer does.
#[inline]
pub fn has_scheduler() -> bool {
    !SCHEDULER.get().is_null()
}

/// Runs fibers on the thread that made it.
pub struct Scheduler {
    /// The list only grows, and a record never moves.
    fibers: RefCell<Vec<Rc<[Fiber; CHUNK]>>>,
    free: RefCell<Vec<FiberId>>,
    queue: RoundRobin,
    /// The queue's count of picks at which [`Self::run_turns`] returns, and that at the last turn that did not yield.
    pause_at: Cell<usize>,
    last_stop: Cell<usize>,
    /// Under a policy, it holds the ready fibers that have left the queue.
    driver: Option<Box<PolicyDriver>>,
    member: OnceCell<Member>,
    pub(crate) timers: RefCell<Timers>,
    stacks: RefCell<Stacks>,
    inbox: Arc<Inbox>,
    spawned: Cell<u64>,
    /// How many fibers are parked in the middle of unwinding.
    pub(crate) parked_unwinding: Cell<usize>,
    /// Records the scheduler's events.
    pub tracer: Tracer,
    /// Its group has been stopped.
    pub(crate) is_stopped: Cell<bool>,
    /// The sets of libc's calls that each of the program's fibers starts with redirected.
    pub redirected: u8,
    signal_stack: Option<SignalStack>,
}

impl Scheduler {
    /// Other threads call `wake_thread` to end a sleep announced by [`Self::try_sleep`].
    pub fn new(stack_size: usize, wake_thread: impl Fn() + Send + Sync + 'static) -> Self {
        fork::register_with_libc(Stage::Fibers, &Handlers { before: || (), after: after_fork });
        Self {
            fibers: RefCell::default(),
            free: RefCell::default(),
            queue: RoundRobin::new(),
            pause_at: Cell::new(0),
            last_stop: Cell::new(0),
            driver: None,
            member: OnceCell::new(),
            timers: RefCell::default(),
            stacks: RefCell::new(Stacks::new(stack_size)),
            inbox: Arc::new(Inbox::new(Box::new(wake_thread))),
            spawned: Cell::new(0),
            parked_unwinding: Cell::new(0),
            tracer: Tracer::default(),
            is_stopped: Cell::new(false),
            redirected: 0,
            signal_stack: None,
        }
    }

    /// Has a stack overflow reported. One scheduler of a thread can at a time.
    pub fn report_overflows(&mut self) -> io::Result<()> {
        self.signal_stack = Some(SignalStack::install()?);
        Ok(())
    }

    /// Replaces round robin. Its fibers must then get their turns from [`Self::run_picked`].
    pub fn follow(&mut self, policy: Box<dyn Policy>) {
        self.driver = Some(Box::new(PolicyDriver::new(policy)));
    }

    /// Whether it [follows](Self::follow) a policy.
    #[inline]
    pub fn has_policy(&self) -> bool {
        self.driver.is_some()
    }

    /// Asks the policy whether a batch of this many calls should go now. Call it between turns.
    pub fn policy_sends_batch(&self, calls: usize) -> bool {
        self.driver().is_some_and(|driver| driver.sends_batch(calls))
    }

    /// The policy's panic, if it has had one.
    pub fn take_policy_panic(&self) -> Option<Box<dyn Any + Send>> {
        self.driver()?.take_panic()
    }

    #[inline]
    pub(crate) fn driver(&self) -> Option<&PolicyDriver> {
        self.driver.as_deref()
    }

    /// Joins a group whose members are all going to run.
    ///
    /// # Panics
    ///
    /// If a member has yet to be added.
    pub fn join_group(&self, member: Member) {
        assert!(member.is_group_complete(), "a member of the group has yet to be added");
        self.member.get_or_init(|| member);
    }

    pub(crate) fn member(&self) -> Option<&Member> {
        self.member.get()
    }

    /// Tells the group that this scheduler has no fibers. Returns whether it must stay, because a parallel loop of
    /// another member may still give it some.
    pub fn is_needed_by_group(&self) -> bool {
        self.member().is_some_and(Member::set_idle)
    }

    /// Whether a parallel loop has, since this was last asked, made a wake-up from the group likely to come soon.
    #[inline]
    pub fn expects_group_wakeup(&self) -> bool {
        self.member().is_some_and(|member| member.expects_wakeup.take())
    }

    /// Makes this the thread's scheduler while `drive` runs. If that leaves a fiber unfinished, the process aborts: the
    /// kernel may be writing to the fiber's stack, which can therefore be neither freed nor unwound. It also aborts if
    /// `drive` panics, since the group would wait for ever.
    pub fn enter<T>(&self, drive: impl FnOnce() -> T) -> T {
        struct Leave<'a>(&'a Scheduler);
        impl Drop for Leave<'_> {
            fn drop(&mut self) {
                SCHEDULER.set(ptr::null());
                if self.0.has_fibers() || thread::panicking() {
                    eprintln!("tollfree: a scheduler stopped before its fibers had ended");
                    process::abort();
                }
            }
        }
        assert!(!has_scheduler(), "this thread already runs a scheduler");
        SCHEDULER.set(self);
        let _leave = Leave(self);
        drive()
    }

    /// Adds a ready fiber.
    ///
    /// # Safety
    ///
    /// What `body` borrows must outlive the fiber, and this must be the thread's scheduler.
    #[inline]
    pub(crate) unsafe fn start(&self, spawned_at: &'static Location, body: impl FnOnce()) -> io::Result<FiberId> {
        let mut stacks = self.stacks.borrow_mut();
        // SAFETY: the pool lasts as long as the scheduler, and `enter` lets no fiber outlive that.
        let stack = unsafe { stacks.take() }?;
        let guard = stacks.guard_of(&stack);
        drop(stacks);
        let free = self.free.borrow_mut().pop();
        let id = free.unwrap_or_else(|| self.add_records());
        let fiber = self.fiber(id);
        let serial = self.spawned.replace(self.spawned.get() + 1);
        fiber.identity.set(Some(Identity { serial, spawned_at, guard: (guard.start, guard.end) }));
        let file = spawned_at.file();
        fiber.label.set([serial, file.as_ptr().addr() as u64, file.len() as u64, spawned_at.line().into()]);
        // In a group that has been stopped, only a fiber that is shielded can start one that is not cancelled.
        fiber.cancelled.set(self.is_stopped.get() && with_running(Fiber::is_shielded) != Some(true));
        fiber.is_root.set(true);
        fiber.unwinding.set(false);
        fiber.redirected.set(self.redirected);
        fiber.allowances.replace(Allowances::new());
        let body_then_exit = move || {
            body();
            if !has_scheduler() {
                // The only fiber of a forked child has ended, which is like a process's last thread ending.
                // SAFETY: `_exit` takes no pointer, and runs no code of the program's.
                unsafe { libc::_exit(0) };
            }
        };
        // SAFETY: the record was on the free list, and stays in place. The caller answers for `body`.
        unsafe { fiber.start(stack, body_then_exit) };
        self.tracer.fiber(Kind::Ready, fiber);
        // SAFETY: the fiber is new, so it is neither running nor queued. The queue has room for every record.
        unsafe { self.queue.push(fiber) };
        Ok(id)
    }

    #[cold]
    fn add_records(&self) -> FiberId {
        let mut fibers = self.fibers.borrow_mut();
        let first = u32::try_from(fibers.len() * CHUNK).expect("the address space holds fewer stacks");
        let chunk = (first..first + CHUNK as u32).map(|id| Fiber::new(FiberId(id))).collect::<Rc<[_]>>();
        fibers.push(chunk.try_into().ok().expect("the chunk has that length"));
        self.queue.make_room(fibers.len() * CHUNK);
        self.free.borrow_mut().extend((first + 1..first + CHUNK as u32).rev().map(FiberId));
        FiberId(first)
    }

    #[inline(always)]
    pub(crate) fn fiber(&self, id: FiberId) -> &Fiber {
        // SAFETY: only `add_records` changes the list, and it does not call this. A record stays in place until the
        // scheduler is dropped.
        let chunk = unsafe { &*Rc::as_ptr(&(&*self.fibers.as_ptr())[id.index() / CHUNK]) };
        &chunk[id.index() % CHUNK]
    }

    /// Puts a new fiber out of reach of the group's stop, because whoever started it will end it.
    pub(crate) fn exempt(&self, id: FiberId) {
        self.fiber(id).is_root.set(false);
        self.fiber(id).cancelled.set(false);
    }

    /// The living fibers that are in no scope, and not [exempt](Self::exempt).
    pub(crate) fn roots(&self) -> Vec<FiberId> {
        let chunks = self.fibers.borrow();
        let living = chunks.iter().flat_map(|chunk| chunk.iter()).filter(|fiber| fiber.state() != State::Free);
        living.filter(|fiber| fiber.is_root.get()).map(|fiber| fiber.id).collect()
    }

    /// How many fibers wait for a turn.
    #[inline]
    pub fn ready(&self) -> usize {
        self.queue.count() + self.driver().map_or(0, PolicyDriver::held)
    }

    /// A count that has changed whenever a parked fiber has been given a turn.
    pub(crate) fn turns_given(&self) -> usize {
        self.queue.picked()
    }

    /// Whether any fiber has yet to end.
    #[inline]
    pub fn has_fibers(&self) -> bool {
        self.living() > 0
    }

    /// How many fibers have yet to end.
    #[inline]
    pub fn living(&self) -> usize {
        self.fibers.borrow().len() * CHUNK - self.free.borrow().len()
    }

    /// The part that other threads may touch.
    #[inline]
    pub fn inbox(&self) -> &Arc<Inbox> {
        &self.inbox
    }
}

/// After `fork`, the fiber that called it carries on as a plain thread, and its siblings never run.
///
/// # Safety
///
/// The calling thread must just have forked, with this outcome.
unsafe fn after_fork(outcome: Outcome) {
    if outcome == Outcome::Child {
        SCHEDULER.set(ptr::null());
        inherit_deadline();
        inherit_locals();
        // SAFETY: the thread has no scheduler now, and never returns to that one's loop.
        unsafe { forget_running() };
    }
}
