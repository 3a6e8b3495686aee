//! One io_uring, used by one client.

#![allow(unsafe_code)] // The kernel reads and writes through the entries' pointers.

use std::cell::{Cell, RefCell, UnsafeCell};
use std::collections::VecDeque;
use std::io;
use std::os::fd::{AsRawFd, BorrowedFd, OwnedFd, RawFd};
use std::sync::Arc;
use std::time::{Duration, Instant};

use io_uring::types::{Fd, SubmitArgs, Timespec};
use io_uring::{Builder, EnterFlags, IoUring, Probe, cqueue, opcode, squeue};
use rustix::io::{Errno, Result};
use tollfree_fiber::{FiberId, Scheduler};
use tollfree_sys::arch::syscall;
use tollfree_sys::fd::Owned;

use crate::counters::ClientCounts;
use crate::op::{Op, note_if_signal};
use crate::pending::{PendingCall, PendingIn};
use crate::pool::CallSet;

/// The most calls that enter the kernel together.
pub const MAX_BATCH: usize = 1024;
/// The kernel keeps any further results in a list, so this does not limit the calls in flight.
const RESULTS: u32 = 4096;
/// Since Linux 6.13, one `io_uring_enter` posts no more deferred results than this, unless it asks for more.
const DEFERRED_RESULTS_PER_ENTER: usize = 20;
/// To the kernel, a write to the wake-up eventfd is one result like any other. So a wait for several results is cut
/// into parts of this length, which bounds how late a wake-up is noticed.
const MAX_WAKE_DELAY: Duration = Duration::from_millis(4);
/// The kernel's time-outs are signed.
const LONGEST_WAIT: Duration = Duration::from_secs(24 * 3600);

// Any `user_data` below these is a fiber's number.
const IGNORED: u64 = 1 << 32;
const WAKE: u64 = 2 << 32;
/// The watched descriptor is added to this.
const WATCH: u64 = 3 << 32;

/// Why `io_uring_enter` is called, besides submitting.
#[derive(Clone, Copy)]
enum Purpose {
    GetResults,
    WakePoller,
}

pub struct Uring {
    /// `None` once the io_uring has been [abandoned](Self::abandon).
    uring: UnsafeCell<Option<IoUring>>,
    /// The kernel works on a socket's call only inside `io_uring_enter`.
    is_deferred: bool,
    /// A receive polls before it tries.
    polls_first: Cell<bool>,
    /// The error with which the kernel has refused `io_uring_enter`.
    refusal: Cell<Option<Errno>>,
    /// How many file calls have been queued since the kernel last took entries.
    unsent_files: Cell<usize>,
    /// Entries that found the queue full, in order.
    backlog: RefCell<VecDeque<squeue::Entry>>,
    has_backlog: Cell<bool>,
    in_flight: Cell<usize>,
    /// The eventfd that other threads write to. A polled io_uring has none.
    wake_fd: Option<Arc<OwnedFd>>,
    watched: RefCell<Vec<RawFd>>,
    /// The descriptors whose closes have been queued since the kernel last took entries.
    unsent_closes: RefCell<Vec<RawFd>>,
    opcodes: Box<Probe>,
    counts: ClientCounts,
}

impl Uring {
    /// An io_uring that does its work inside the client's own system calls. A write to `wake_fd` ends its waits.
    pub fn inline(wake_fd: Arc<OwnedFd>, counts: ClientCounts) -> io::Result<Self> {
        // Results are gathered only when the client asks (Linux 6.1), or at least without interrupting it (5.19).
        // The flag tells a client that is not waiting when it should ask.
        let uring =
            Self::build(counts.clone(), |uring| uring.setup_single_issuer().setup_defer_taskrun().setup_taskrun_flag())
                .map(|uring| Self { is_deferred: true, ..uring })
                .or_else(|_| Self::build(counts.clone(), |uring| uring.setup_coop_taskrun().setup_taskrun_flag()))
                .or_else(|_| Self::build(counts, |uring| uring))?;
        let uring = Self { wake_fd: Some(wake_fd), ..uring };
        uring.watch_wake_fd();
        // A filter may allow the set-up and refuse this. A kernel without repeating polls (5.13) answers at once.
        uring.enter_kernel(0, EnterFlags::empty(), None)?;
        // SAFETY: no other view of the queue exists.
        if unsafe { uring.raw().completion_shared() }.any(|completion| completion.result() < 0) {
            return Err(io::ErrorKind::Unsupported.into());
        }
        Ok(uring)
    }

    pub fn build(counts: ClientCounts, configure: impl FnOnce(&mut Builder) -> &mut Builder) -> io::Result<Self> {
        // A forked child shares the parent's queues unless they are left out of its memory.
        let uring = configure(IoUring::builder().dontfork().setup_cqsize(RESULTS)).build(MAX_BATCH as u32)?;
        let mut probe = Probe::new();
        let has = uring.params();
        uring.submitter().register_probe(&mut probe)?;
        let features = has.is_feature_nodrop() && has.is_feature_ext_arg() && has.is_feature_native_workers();
        if !features
            || !Op::CODES
                .iter()
                .chain(&[opcode::AsyncCancel::CODE, opcode::Close::CODE])
                .all(|&code| probe.is_supported(code))
        {
            return Err(io::ErrorKind::Unsupported.into());
        }
        // Opens and syncs go to kernel workers, by default four for each CPU. That many opens of a FIFO, or of a file
        // on a dead server, would starve the rest. Linux 5.15.
        let _ = uring.submitter().register_iowq_max_workers(&mut [i32::MAX as u32, 0]);
        Ok(Self {
            uring: UnsafeCell::new(Some(uring)),
            is_deferred: false,
            polls_first: Cell::new(false),
            refusal: Cell::new(None),
            unsent_files: Cell::new(0),
            backlog: RefCell::default(),
            has_backlog: Cell::new(false),
            in_flight: Cell::new(0),
            wake_fd: None,
            watched: RefCell::default(),
            unsent_closes: RefCell::default(),
            opcodes: Box::new(probe),
            counts,
        })
    }

    #[inline(always)]
    fn opened(&self) -> Option<&IoUring> {
        // SAFETY: only `abandon` writes to it, and its caller promises that no such reference is left.
        unsafe { &*self.uring.get() }.as_ref()
    }

    #[inline(always)]
    fn raw(&self) -> &IoUring {
        self.opened().expect("an abandoned io_uring is not used")
    }

    #[inline(always)]
    pub fn is_open(&self) -> bool {
        self.opened().is_some()
    }

    /// Whether a seccomp filter has come since the io_uring was made.
    #[inline]
    pub fn is_refused(&self) -> bool {
        self.refusal.get().is_some()
    }

    /// Closes an io_uring that is refused, and ends its calls with `EAGAIN`, so that they are made again without it.
    /// Returns their number.
    ///
    /// # Panics
    ///
    /// If the kernel may still be working on a call, which then can never be ended.
    ///
    /// # Safety
    ///
    /// As for [`Self::reap`], which must just have been called. No result of [`Self::fd`] may be in use, and no fiber
    /// may be running.
    #[cold]
    pub unsafe fn abandon(&self, scheduler: &Scheduler) -> usize {
        let [sockets, files] =
            [PendingIn::UringSocket, PendingIn::UringFile].map(|pending| scheduler.holding(pending as i32));
        // A count that differs means that a polled io_uring has calls too.
        let are_inert = sockets.len() + files.len() == self.in_flight()
            && files.len() == self.unsent_files.get()
            && (self.is_deferred || sockets.is_empty())
            && !self.inspect(|queue| queue.cq_overflow());
        assert!(are_inert, "io_uring stopped working with a call in flight: {:?}", self.refusal.get());
        // SAFETY: parked fibers keep no reference into it, and the caller answers for the rest.
        unsafe { *self.uring.get() = None };
        // SAFETY: `close` took these over, and the kernel never saw their entries.
        self.unsent_closes.take().into_iter().for_each(|fd| drop(unsafe { Owned::from_raw(fd) }));
        for fiber in sockets.into_iter().chain(files) {
            // SAFETY: the call never runs: the kernel would run it only inside this thread's `io_uring_enter`.
            unsafe { scheduler.deliver(fiber, -libc::EAGAIN) };
        }
        self.in_flight.take()
    }

    pub fn fd(&self) -> BorrowedFd<'_> {
        // SAFETY: the io_uring keeps its descriptor open.
        unsafe { BorrowedFd::borrow_raw(self.raw().as_raw_fd()) }
    }

    /// Queues a call and parks until it is over.
    ///
    /// # Safety
    ///
    /// What `op` refers to must be valid until this returns. `op` must not panic, or use the runtime.
    #[inline(always)]
    pub unsafe fn call(&self, op: impl Fn() -> Op, until: Option<Instant>) -> Result<usize> {
        // SAFETY: the caller's promise.
        let (pending, user_data) = unsafe { self.start(op) };
        pending.wait(until, move || self.cancel(user_data))
    }

    /// Says whether receives will mostly have to wait, as a crowd's do. They then skip their first try.
    #[inline]
    pub fn expect_empty_sockets(&self, are_empty: bool) {
        // The flag is older than deferred work.
        self.polls_first.set(are_empty && self.is_deferred);
    }

    /// Whether the kernel has this entry's operation.
    pub fn supports(&self, entry: &squeue::Entry) -> bool {
        self.opcodes.is_supported(entry.get_opcode() as u8)
    }

    /// Like [`Self::call`], with the same contract, for an entry that no [`Op`] makes.
    pub unsafe fn call_entry(&self, entry: squeue::Entry, place: PendingIn, until: Option<Instant>) -> Result<usize> {
        // SAFETY: the caller's promise.
        let (pending, user_data) = unsafe { self.start_entry(place, || entry) };
        pending.wait(until, move || self.cancel(user_data))
    }

    /// Queues the close of a descriptor. Nobody hears how it went.
    pub fn close(&self, fd: Owned) {
        // One that had to wait for room might never be sent, since the client may end first.
        if self.has_backlog.get() || self.inspect(|queue| queue.is_full()) {
            return drop(fd);
        }
        let fd = fd.into_raw();
        // A result would count towards those that the client waits for.
        let is_silent = self.raw().params().is_feature_skip_cqe_on_success();
        let flags = if is_silent { squeue::Flags::SKIP_SUCCESS } else { squeue::Flags::empty() };
        // SAFETY: the entry has no pointer, and the descriptor is ours.
        unsafe { self.push(|| opcode::Close::new(Fd(fd)).build().flags(flags).user_data(IGNORED)) };
        self.unsent_closes.borrow_mut().push(fd);
    }

    /// Like [`Self::call`], with the same contract, but it fails with `EAGAIN` where the call would have waited. So the
    /// io_uring holds the file only during one `io_uring_enter`.
    pub unsafe fn try_once(&self, op: Op) -> Result<usize> {
        let refusing = op.without_waiting();
        // SAFETY: the caller's promise.
        let (pending, user_data) = unsafe { self.start(|| refusing.unwrap_or(op)) };
        if refusing.is_none() {
            self.cancel(user_data);
        }
        pending
            .wait(None, || self.cancel(user_data))
            .map_err(|error| if error == Errno::CANCELED { Errno::AGAIN } else { error })
    }

    /// Queues a call, and returns its `user_data` too.
    ///
    /// # Safety
    ///
    /// As for [`Self::call`], and the caller must wait for the result next.
    #[inline(always)]
    unsafe fn start(&self, op: impl Fn() -> Op) -> (PendingCall, u64) {
        let is_file = op().set().is_some_and(CallSet::is_file);
        // SAFETY: the caller's promise.
        unsafe {
            self.start_entry(
                if is_file { PendingIn::UringFile } else { PendingIn::UringSocket },
                #[inline(always)]
                move || op().entry(self.polls_first.get()),
            )
        }
    }

    /// Has the contract of [`Self::start`].
    #[inline(always)]
    unsafe fn start_entry(&self, place: PendingIn, entry: impl FnOnce() -> squeue::Entry) -> (PendingCall, u64) {
        if matches!(place, PendingIn::UringFile) {
            self.unsent_files.set(self.unsent_files.get() + 1);
        }
        // SAFETY: the caller waits for this call before it does anything else.
        let pending = unsafe { PendingCall::new(place) };
        let user_data = pending.fiber.index() as u64;
        self.in_flight.set(self.in_flight.get() + 1);
        // SAFETY: `wait` returns only after `reap` has seen this entry's one result, and nothing between here and there
        // can unwind.
        unsafe {
            self.push(
                #[inline(always)]
                move || entry().user_data(user_data),
            )
        };
        (pending, user_data)
    }

    /// Asks the kernel to cancel a call. It takes entries in order, so this cannot reach the same fiber's next call.
    fn cancel(&self, user_data: u64) {
        // SAFETY: the entry has no pointer.
        unsafe { self.push(|| opcode::AsyncCancel::new(user_data).build().user_data(IGNORED)) };
    }

    fn watch_wake_fd(&self) {
        if let Some(wake_fd) = &self.wake_fd {
            // Each write gives a result, so the eventfd never has to be read.
            let poll = || opcode::PollAdd::new(Fd(wake_fd.as_raw_fd()), libc::POLLIN as u32).multi(true);
            // SAFETY: the entry has no pointer.
            unsafe { self.push(|| poll().build().user_data(WAKE)) };
        }
    }

    /// Makes the next wait end when `fd` is readable. If `fd` is closed before then, a wait may end for no reason.
    pub fn watch(&self, fd: BorrowedFd<'_>) {
        if !self.is_watching(fd) {
            let fd = fd.as_raw_fd();
            self.watched.borrow_mut().push(fd);
            let poll = || opcode::PollAdd::new(Fd(fd), libc::POLLIN as u32);
            // SAFETY: the entry has no pointer.
            unsafe { self.push(|| poll().build().user_data(WATCH + fd as u64)) };
        }
    }

    /// Whether a [`watch`](Self::watch) of `fd` has yet to end.
    #[inline]
    pub fn is_watching(&self, fd: BorrowedFd<'_>) -> bool {
        self.watched.borrow().contains(&fd.as_raw_fd())
    }

    /// # Safety
    ///
    /// No other view of the submission queue may be made while the result exists.
    #[inline(always)]
    unsafe fn queue(&self) -> squeue::SubmissionQueue<'_> {
        // SAFETY: the caller's promise. `Uring` is not `Sync`, so no other thread has a view.
        unsafe { self.raw().submission_shared() }
    }

    /// Reads something of the submission queue.
    #[inline(always)]
    fn inspect<T>(&self, read: fn(&squeue::SubmissionQueue<'_>) -> T) -> T {
        // SAFETY: a function pointer captures nothing, so `read` cannot reach `self`.
        read(&unsafe { self.queue() })
    }

    /// The entry is made late, so that it goes straight to the queue and not by way of the stack.
    ///
    /// # Safety
    ///
    /// What the entry refers to must be valid until its result has been reaped. `entry` must not use the queue.
    #[inline(always)]
    unsafe fn push(&self, entry: impl FnOnce() -> squeue::Entry) {
        // SAFETY: neither `entry` nor `postpone` makes a view.
        let mut queue = unsafe { self.queue() };
        if self.has_backlog.get() || queue.is_full() {
            // SAFETY: the caller answers for the entry.
            unsafe { self.postpone(entry()) };
        } else {
            // SAFETY: the caller answers for the entry.
            unsafe { queue.push(&entry()) }.expect("the queue has room");
        }
    }

    /// Has the contract of [`Self::push`].
    #[cold]
    #[inline(never)]
    unsafe fn postpone(&self, entry: squeue::Entry) {
        self.has_backlog.set(true);
        self.backlog.borrow_mut().push_back(entry);
    }

    /// Moves what fits from the backlog to the queue, and says whether that was all.
    #[inline]
    pub fn refill(&self) -> bool {
        if !self.has_backlog.get() {
            return true;
        }
        let mut backlog = self.backlog.borrow_mut();
        // SAFETY: whoever pushed the entry answers for it, and the view ends with the condition.
        while backlog.front().is_some_and(|entry| unsafe { self.queue().push(entry) }.is_ok()) {
            backlog.pop_front();
        }
        self.has_backlog.set(!backlog.is_empty());
        backlog.is_empty()
    }

    #[inline]
    pub fn in_flight(&self) -> usize {
        self.in_flight.get()
    }

    /// How many entries the kernel has yet to take from the queue.
    #[inline]
    pub fn queued(&self) -> usize {
        self.inspect(|queue| queue.len())
    }

    #[inline]
    pub fn has_results(&self) -> bool {
        self.results() > 0
    }

    #[inline]
    fn results(&self) -> usize {
        // SAFETY: only `reap` keeps a view of the completion queue, and nothing that it calls comes here.
        unsafe { self.raw().completion_shared() }.len()
    }

    /// Whether the kernel holds results that only `io_uring_enter` posts.
    #[inline]
    pub fn has_withheld_results(&self) -> bool {
        self.inspect(|queue| queue.taskrun() || queue.cq_overflow())
    }

    /// Whether a polled io_uring's kernel thread has gone to sleep.
    pub fn poller_sleeps(&self) -> bool {
        self.inspect(|queue| queue.need_wakeup())
    }

    /// Submits what is queued, and waits for `want` results or for `timeout`. Makes no needless system call.
    #[inline]
    pub fn submit_and_wait(&self, want: usize, timeout: Option<Duration>) {
        let want = if self.refill() { want.min(RESULTS as usize / 2) } else { 0 };
        if want > 0 || self.queued() > 0 || self.has_withheld_results() {
            let timeout = if want > 1 {
                Some(timeout.map_or(MAX_WAKE_DELAY, |timeout| timeout.min(MAX_WAKE_DELAY)))
            } else {
                timeout
            };
            self.enter(want, timeout, Purpose::GetResults);
            let was_capped = want <= DEFERRED_RESULTS_PER_ENTER && self.inspect(|queue| queue.taskrun());
            if was_capped && self.results() >= DEFERRED_RESULTS_PER_ENTER {
                self.enter(self.in_flight().min(RESULTS as usize), Some(Duration::ZERO), Purpose::GetResults);
            }
        }
    }

    /// Submits until nothing is queued, or the kernel takes no more.
    pub fn send_all(&self) {
        let mut before = usize::MAX;
        while (1..before).contains(&self.queued()) {
            before = self.queued();
            self.fetch_results();
        }
    }

    /// Wakes a polled io_uring's kernel thread.
    pub fn wake_poller(&self) {
        self.enter(0, None, Purpose::WakePoller);
    }

    /// Has the kernel post the results that it [withholds](Self::has_withheld_results).
    pub fn fetch_results(&self) {
        self.enter(0, None, Purpose::GetResults);
    }

    fn enter(&self, want: usize, timeout: Option<Duration>, purpose: Purpose) {
        let mut flags = match purpose {
            Purpose::GetResults => EnterFlags::GETEVENTS,
            Purpose::WakePoller => EnterFlags::SQ_WAKEUP,
        };
        // Waiting for a peer is idleness, which the kernel would otherwise report as waiting for a disk.
        flags.set(EnterFlags::NO_IOWAIT, self.raw().params().is_feature_no_iowait());
        self.counts.count_syscall();
        match self.enter_kernel(want, flags, timeout) {
            // After these, what was not taken is still queued.
            outcome @ (Ok(_) | Err(Errno::TIME | Errno::INTR | Errno::AGAIN | Errno::BUSY | Errno::NOMEM)) => {
                self.unsent_files.set(0);
                // Some may still be queued. But to close one twice would be worse than to leak it.
                self.unsent_closes.borrow_mut().clear();
                outcome.err().into_iter().for_each(note_if_signal);
            }
            Err(refusal) if self.wake_fd.is_some() => self.refusal.set(Some(refusal)),
            Err(refusal) => panic!("io_uring stopped working while a polled pool was in use: {refusal}"),
        }
    }

    /// `io_uring_enter`, unseen by the preloaded library. That would take it for the program's, and stop promoting.
    fn enter_kernel(&self, want: usize, mut flags: EnterFlags, timeout: Option<Duration>) -> Result<usize> {
        let timeout = timeout.map(|timeout| Timespec::from(timeout.min(LONGEST_WAIT)));
        let argument = timeout.as_ref().map(|timeout| SubmitArgs::new().timespec(timeout));
        flags.set(EnterFlags::EXT_ARG, argument.is_some());
        let (address, size) = argument.as_ref().map_or((0, 0), |it| (&raw const *it as usize, size_of_val(it)));
        let arguments = [self.raw().as_raw_fd() as usize, self.queued(), want, flags.bits() as usize, address, size];
        // SAFETY: those who pushed the entries answer for them, and the argument is of the kind that the flags say.
        unsafe { syscall(libc::SYS_io_uring_enter, arguments) }
    }

    /// Hands each result to its fiber, tells `woke`, and returns their number.
    ///
    /// # Safety
    ///
    /// Every call in flight here must be that of one of `scheduler`'s fibers. `woke` must not use `self`.
    #[inline]
    pub unsafe fn reap(&self, scheduler: &Scheduler, mut woke: impl FnMut(FiberId)) -> usize {
        let mut count = 0;
        // SAFETY: nothing in the loop makes another view of the completion queue.
        for completion in unsafe { self.raw().completion_shared() } {
            if completion.user_data() >= IGNORED {
                self.handle_own_completion(&completion);
                continue;
            }
            let fiber = FiberId::from_index(completion.user_data() as usize);
            // SAFETY: this is the one completion of that fiber's call.
            unsafe { scheduler.deliver(fiber, completion.result()) };
            woke(fiber);
            count += 1;
        }
        self.in_flight.set(self.in_flight.get() - count);
        count
    }

    #[cold]
    fn handle_own_completion(&self, completion: &cqueue::Entry) {
        match completion.user_data() {
            IGNORED => {}
            WAKE if cqueue::more(completion.flags()) => {}
            WAKE => self.watch_wake_fd(),
            watch => self.watched.borrow_mut().retain(|&fd| WATCH + fd as u64 != watch),
        }
    }
}
