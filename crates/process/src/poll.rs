//! `poll` over any mix of connections and kernel descriptors.
//!
//! The kernel is given a copy of the program's array, with the doorbells of the connections that have rings. It is not
//! asked at all when a ring has an event to report and its last answer, about these same descriptors, is recent and was
//! "idle". Unless the call must sleep or report nothing, it is asked only about the connections whose rings cannot tell.

use core::marker::PhantomData;
use core::sync::atomic::Ordering::Relaxed;
use core::{mem, slice};

use libc::{nfds_t, pollfd};
use tollfree_observe::Reason;
use tollfree_shm::array::Array;
use tollfree_shm::channel::Watch;
use tollfree_shm::policy::Peer;
use tollfree_shm::sleep::SleepToken;
use tollfree_shm::wait::{Step, Wait};
use tollfree_socket::doorbell::Taken;
use tollfree_socket::{Connection, Direction, Guard, InFlight, LIVENESS_TTL, Phase, RECHECK_INTERVAL, Signals};
use tollfree_sys::clock::{self, Nanos};
use tollfree_sys::events::{self, IN, NVAL, READABLE, requested};
use tollfree_sys::{Errno, Linux, Result, probe};

use crate::epoll::set::Set;
use crate::frontend::{self, Class, Descriptor, Frontend};
use crate::io::Direct;
use crate::lock::Lock;
use crate::socket::slot::Socket;
use crate::{handover, table, thread};

/// Spare lists, which can be too long for a stack. A call takes some, and puts them back at its end.
pub(crate) static SCRATCH: Lock<Array<Scratch>> = Lock::new(Array::new());

/// The array is for `select`, which has none of its own.
type Scratch = (Lists, Array<pollfd>);

#[derive(Default)]
pub(crate) struct Lists {
    /// The entries whose connections have rings.
    promoted: Array<Item>,
    /// The entries whose connections are in the kernel. Their peers are not invited to a ring during this call.
    waiting: Array<Item>,
    kernel: Array<pollfd>,
}

struct Item {
    index: usize,
    descriptor: Descriptor,
    call: InFlight,
    /// Whether the entry waits for bytes that a ring may bring.
    is_reading: bool,
    /// Where its doorbell is in the kernel's array, if it added that.
    doorbell_at: Option<usize>,
    /// Until this time it has no event, unless its ring changes.
    quiet_until: Nanos,
    /// Whether its socket is in the kernel's array.
    is_asked: bool,
}

impl Item {
    fn awaited(&self) -> Option<Watch<'_>> {
        self.call.watch().filter(|_| self.is_reading)
    }

    /// Pins the connection as it is now. Returns the events that its rings prove, and whether the kernel must be asked.
    #[inline]
    fn examine(&mut self, connection: &mut Connection<'_, Socket>, interest: u32, ttl: Nanos) -> (u32, bool) {
        self.call.pin(connection);
        self.is_reading = connection.has_rings() && interest & READABLE != 0;
        let (events, must_ask) = connection.ring_events(interest);
        self.quiet_until = if events != 0 || must_ask { 0 } else { connection.checked() + ttl };
        (events, must_ask)
    }

    #[inline]
    fn is_quiet(&self, now: Nanos) -> bool {
        now <= self.quiet_until && self.call.watch().is_some_and(|watch| !watch.has_changed())
    }
}

/// For how long the kernel's word on a connection holds, in a call with this many entries. Asking costs time for each.
fn ttl(entries: usize) -> Nanos {
    (LIVENESS_TTL * (entries as Nanos / 16).max(1)).min(RECHECK_INTERVAL)
}

/// Whether any entry's number is in the table.
#[inline]
pub unsafe fn any_tracked(entries: *const pollfd, count: nfds_t) -> bool {
    // A count above any descriptor limit is the kernel's to refuse, and may be longer than the array.
    let is_plausible = table::has_been_used() && (1..=table::extent().max(1 << 20)).contains(&(count as usize));
    // SAFETY: the program lends the entries.
    is_plausible
        && probe::is_readable(entries, count as usize)
        && unsafe { slice::from_raw_parts(entries, count as usize) }.iter().any(|entry| table::contains(entry.fd))
}

/// `poll` and `ppoll`, for which [`any_tracked`] holds. A time-out of `None` is one that the kernel will refuse.
pub unsafe fn ppoll<F: Frontend>(
    entries: *mut pollfd,
    count: nfds_t,
    timeout: Option<Nanos>,
    mask: Option<&u64>,
    direct: impl Direct,
) -> Result<usize> {
    let Some(timeout) = timeout.filter(|_| thread::current().may_use_table()) else { return direct() };
    let first = entries;
    // SAFETY: the program lends the entries, and no slice is kept across `direct`.
    let entries = || unsafe { slice::from_raw_parts_mut(entries, count as usize) };
    // SAFETY: the bytes that this rewrites are all in `revents`, which is the call's to write.
    let is_writable = unsafe { probe::is_writable((&raw mut (*first).revents).cast::<u8>(), 8 * count as usize - 6) };
    let result = with_lists::<F>(|(lists, copy)| match lists.enlist(entries())? {
        // The kernel fails only once it has waited.
        true if !is_writable => {
            copy.truncate(0);
            entries().iter().try_for_each(|&entry| copy.push(entry))?;
            wait::<F>(lists, copy, clock::now().saturating_add(timeout), mask).and(Err(Errno::FAULT))
        }
        true => wait::<F>(lists, entries(), clock::now().saturating_add(timeout), mask),
        false => direct(),
    });
    if result == Err(Errno::NOMEM) { without_lists(entries().iter().copied(), direct) } else { result }
}

pub(crate) fn with_lists<F: Frontend>(body: impl FnOnce(&mut Scratch) -> Result<usize>) -> Result<usize> {
    // A handler may jump out of the first call of this, so that it runs again.
    let give_back = |taken: &mut mem::ManuallyDrop<Option<Scratch>>| {
        thread::critical(|| {
            if let Some(mut scratch) = taken.take() {
                scratch.0.end_calls();
                // Without the memory for a slot, the lists are dropped.
                let _ = SCRATCH.lock().push(scratch);
            }
        });
    };
    F::cancellation_point();
    F::with_cleanup(&mut mem::ManuallyDrop::new(None), give_back, |taken| {
        let result = body(thread::critical(|| taken.insert(SCRATCH.lock().pop().unwrap_or_default())));
        give_back(taken);
        result
    })
}

/// Serves a call that has no memory for its lists: its connections go to the kernel, which needs none of ours.
#[cold]
pub(crate) fn without_lists(entries: impl Iterator<Item = pollfd> + Clone, direct: impl Direct) -> Result<usize> {
    handover::several(&entries.map(|entry| entry.fd), Reason::Memory).and_then(|()| direct())
}

impl Lists {
    fn end_calls(&mut self) {
        for Item { descriptor, call, .. } in self.promoted.iter_mut().chain(self.waiting.iter_mut()) {
            if let Some(mut locked) = descriptor.lock(true) {
                call.end(&mut locked.connection(), Ok(0));
            }
        }
        self.promoted.truncate(0);
        self.waiting.truncate(0);
    }

    /// Registers the call on each connection among the entries. Returns whether the kernel alone cannot answer for them.
    pub fn enlist(&mut self, entries: &[pollfd]) -> Result<bool> {
        for entry in entries.iter().filter(|entry| table::get(entry.fd).get::<Set>().is_some()) {
            handover::one(entry.fd, Reason::Nested)?;
        }
        thread::critical(|| {
            self.end_calls();
            self.promoted.reserve(entries.len()).and(self.waiting.reserve(entries.len()))?;
            for (index, entry) in entries.iter().enumerate() {
                let (descriptor, call) = (Descriptor::new(entry.fd), InFlight::default());
                let (is_reading, doorbell_at, quiet_until, is_asked) = Default::default();
                let mut item = Item { index, descriptor, call, is_reading, doorbell_at, quiet_until, is_asked };
                let Some(mut locked) = item.descriptor.lock(false) else { continue };
                let connection = &mut locked.connection();
                if requested(entry) & READABLE != 0 {
                    connection.note_wait();
                }
                if connection.has_rings() {
                    item.examine(connection, requested(entry), ttl(entries.len()));
                    self.promoted.push(item)?;
                } else if connection.phase() == Phase::Counting {
                    item.call.enter_kernel(connection, Direction::In);
                    self.waiting.push(item)?;
                }
            }
            Ok(!self.promoted.is_empty() || entries.iter().any(|entry| table::is_internal(entry.fd)))
        })
    }
}

/// Waits for the entries, which must have been enlisted.
pub(crate) fn wait<F: Frontend>(
    lists: &mut Lists,
    entries: &mut [pollfd],
    deadline: Nanos,
    mask: Option<&u64>,
) -> Result<usize> {
    let (signals, kernel) = (frontend::signals::<F>(Class::Waits), Answer::None);
    let mut poll = Poll::<F> { lists, entries, deadline, wake_at: 0, mask, signals, kernel, frontend: PhantomData };
    thread::critical(|| thread::current().state().for_bytes.wait(&Linux, &mut poll))
}

struct Poll<'a, F> {
    lists: &'a mut Lists,
    entries: &'a mut [pollfd],
    deadline: Nanos,
    /// When the next sleep ends.
    wake_at: Nanos,
    mask: Option<&'a u64>,
    signals: Signals,
    kernel: Answer,
    frontend: PhantomData<F>,
}

/// What the call has from the kernel.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Answer {
    /// Nothing, and it can do without for now.
    None,
    /// Nothing, and it must ask before it reports anything.
    Due,
    /// Events in `Lists::kernel`, which have not been taken in.
    Fresh,
    Failed(Errno),
}

impl<F: Frontend> Wait for Poll<'_, F> {
    type Output = Result<usize>;

    fn poll(&mut self, _: Option<Nanos>) -> Step<Result<usize>> {
        if let Answer::Failed(error) = self.kernel {
            return Step::Done(Err(error));
        }
        let (now, is_answered) = (clock::now(), self.kernel == Answer::Fresh);
        let (ready, is_due) = self.look(now, is_answered);
        self.kernel = if is_due { Answer::Due } else { Answer::None };
        if (ready > 0 && !is_due) || (is_answered && now >= self.deadline) {
            return Step::Done(Ok(ready));
        }
        if ready == 0 && now < self.deadline {
            return Step::Idle { now, deadline: self.deadline };
        }
        self.prepare(None, ready == 0);
        // If a ring has an event to report, a signal counts as one that came just afterwards.
        self.ask(ready == 0);
        Step::Again
    }

    fn peer(&mut self, woke_peer: bool) -> Peer {
        let watches = self.lists.promoted.iter().filter_map(Item::awaited).filter(|_| !F::parks(Class::Waits));
        Peer::among(watches.map(|watch| watch.writer_state(&Linux, woke_peer)))
    }

    fn before_spin(&mut self, _: Nanos) -> bool {
        let is_due = self.kernel == Answer::Due;
        if is_due {
            self.prepare(None, false);
            self.ask(true);
        }
        !is_due
    }

    fn has_changed(&mut self) -> bool {
        self.lists.promoted.iter().filter_map(Item::awaited).any(|watch| watch.has_changed())
            || thread::current().deliver_signals()
    }

    fn announce(&mut self, token: SleepToken) {
        self.prepare(Some(token), true);
    }

    fn sleep(&mut self) {
        self.ask(true);
    }

    fn retract(&mut self, _: SleepToken) {
        self.lists.promoted.iter_mut().for_each(|item| item.call.retract());
    }
}

impl<F: Frontend> Poll<'_, F> {
    /// Fills in the program's entries. Returns how many have events, and whether the kernel has to be asked.
    fn look(&mut self, now: Nanos, is_answered: bool) -> (usize, bool) {
        let Lists { promoted, kernel, .. } = &mut *self.lists;
        let thread = thread::current();
        let answer = |index: usize| kernel.get(index).filter(|_| is_answered).map_or(0, events::returned);

        // The entries that are the kernel's alone.
        let (mut skipped, mut hash, mut ready) = (promoted.iter().map(|item| item.index).peekable(), 0u64, 0);
        for (index, entry) in self.entries.iter_mut().enumerate() {
            if skipped.next_if_eq(&index).is_none() {
                entry.revents = if table::is_internal(entry.fd) { NVAL } else { answer(index) } as i16;
                ready += usize::from(entry.revents != 0);
                if entry.fd >= 0 {
                    hash = (hash ^ (entry.fd as u64) << 16 ^ u64::from(requested(entry)) ^ 1 << 63)
                        .wrapping_mul(0x1_0000_01b3);
                }
            }
        }
        if is_answered {
            thread.last_poll.set((hash, if ready == 0 { now } else { 0 }));
        }
        let is_old = |checked: Nanos| now.saturating_sub(checked) > LIVENESS_TTL;
        let (last_hash, idle_at) = thread.last_poll.get();
        let mut is_due = hash != 0 && (hash != last_hash || is_old(idle_at) || thread.poll_is_stale.load(Relaxed));

        let (batch_size, ttl) = (promoted.len(), ttl(self.entries.len()));
        for item in promoted.iter_mut() {
            let (entry, is_asked) = (&mut self.entries[item.index], mem::take(&mut item.is_asked));
            entry.revents = 0;
            if !is_asked && item.is_quiet(now) {
                continue;
            }
            let Some(mut locked) = item.descriptor.lock(true) else { continue };
            let (doorbell, is_closed) = (item.doorbell_at.take().map_or(0, answer), locked.is_closed());
            let (connection, interest) = (&mut locked.connection(), requested(entry));
            item.call.end_sleep(connection, doorbell);
            let events = if is_asked && is_answered {
                item.call.pin(connection);
                let socket = connection.observe(answer(item.index), doorbell, now);
                connection.trust_liveness(now, batch_size);
                item.examine(connection, interest, ttl);
                let events = connection.events(interest, socket);
                item.quiet_until = if events == 0 { item.quiet_until } else { 0 };
                events
            } else {
                let (events, must_ask) = item.examine(connection, interest, ttl);
                is_due |= must_ask || now > connection.checked() + ttl;
                events
            };
            // A sibling's `close` ends a parked call. The kernel's own `poll` notices one only with an event.
            let events = if is_closed && (events != 0 || F::parks(Class::Waits)) { NVAL } else { events };
            entry.revents = events as i16;
            ready += usize::from(events != 0);
        }
        (ready, is_due && !is_answered)
    }

    /// Builds the kernel's array: for a sleep that has this token, or else for a question that does not wait.
    /// Unless it is to be `whole`, it leaves the quiet connections out.
    fn prepare(&mut self, token: Option<SleepToken>, whole: bool) {
        let (waiter, now) = (core::ptr::from_ref(self).addr(), clock::now());
        let Lists { promoted, kernel, .. } = &mut *self.lists;
        kernel.truncate(0);
        if let Err(error) = kernel.reserve(self.entries.len() + promoted.len()) {
            self.kernel = Answer::Failed(error);
            return;
        }
        self.wake_at = token.map_or(0, |_| self.deadline);
        self.entries.iter().for_each(|&entry| _ = kernel.push(entry));
        for item in promoted.iter_mut() {
            item.is_asked = whole || now > item.quiet_until;
            if !item.is_asked {
                kernel[item.index].fd = -1;
                continue;
            }
            let Some(mut locked) = item.descriptor.lock(true) else { continue };
            let connection = &mut locked.connection();
            kernel[item.index] = connection.kernel_entry(requested(&self.entries[item.index]));
            if token.is_some() {
                self.wake_at = self.wake_at.min(connection.trim(now));
            }
            item.call.end_sleep(connection, 0);
            let mut doorbell = connection.telling_doorbell().map(|doorbell| events::entry(doorbell, 0));
            if let Some(token) = token.filter(|_| item.is_reading) {
                match item.call.take_doorbell(connection, waiter) {
                    Some(taken) => {
                        item.call.announce(token);
                        doorbell = (taken == Taken::Now).then(|| events::entry(item.call.doorbell(), IN));
                    }
                    None => item.call.sleep_in_kernel(connection),
                }
            }
            if connection.needs_recheck() {
                self.wake_at = self.wake_at.min(now + RECHECK_INTERVAL);
            }
            item.doorbell_at = doorbell.and_then(|entry| kernel.push(entry).ok()).map(|()| kernel.len() - 1);
        }
    }

    /// Gives the kernel that array. If `is_interruptible`, it uses the program's mask, and a signal ends the call.
    fn ask(&mut self, is_interruptible: bool) {
        if matches!(self.kernel, Answer::Failed(_)) {
            return;
        }
        let (thread, mask) = (thread::current(), self.mask.filter(|_| is_interruptible));
        thread.poll_is_stale.store(false, Relaxed);
        let outcome = thread.outside(|| match is_interruptible && frontend::is_interrupted::<F>(self.signals, mask) {
            true => Err(Errno::INTR),
            false => frontend::sleep::<F>(Some(Class::Waits), &mut self.lists.kernel, self.wake_at, mask),
        });
        self.kernel = match outcome {
            Ok(_) => Answer::Fresh,
            Err(Errno::INTR) if !is_interruptible => Answer::None,
            // With the doorbells there are more entries than the descriptor limit.
            Err(Errno::INVAL) if self.lists.kernel.len() > self.entries.len() => {
                let sockets = self.lists.promoted.iter().filter_map(|item| item.descriptor.lock(true));
                sockets.for_each(|mut locked| locked.connection().drop_doorbell());
                Answer::None
            }
            Err(error) => Answer::Failed(error),
        };
    }
}
