//! `poll` over any mix of connections and kernel descriptors.
//!
//! The kernel is given a copy of the program's array, with a bell added for each linked connection. It is not asked at
//! all when a ring has an event to report and its last answer, about these same descriptors, is recent and was "idle".

use std::cell::UnsafeCell;
use std::ptr;
use std::sync::atomic::Ordering::Relaxed;

use libc::{pollfd, sigset_t};
use rustix::io::{Errno, Result};
use tollfree_mem::clock::{self, Nanos};
use tollfree_mem::wait::{Peer, Plan};
use tollfree_observe::Reason;
use tollfree_socket::events::{NVAL, READABLE};
use tollfree_socket::host::sets;
use tollfree_socket::phase::Phase;
use tollfree_socket::{BUDGET, Direction, Watch};

use crate::array::Array;
use crate::conn::Conn;
use crate::registry::REGISTRY;
use crate::signals::Since;
use crate::table::{self, Entry};
use crate::thread::{self, Local, section};
use crate::visit::Visit;
use crate::{cancellation, hand_back, sleep};

/// Room for one call's lists, which can be too long for a stack. Whoever takes it from the registry has sole use of it.
#[derive(Default)]
pub struct Scratch(UnsafeCell<(Lists, Array<pollfd>)>);

#[derive(Default)]
pub struct Lists {
    /// The entries that name a linked connection. Their bells follow the program's entries in `kernel`, in this order.
    linked: Array<Linked>,
    /// The visits to connections in the kernel, which keep their peers from being invited during this call.
    unlinked: Array<Visit>,
    kernel: Array<pollfd>,
}

#[derive(Clone, Copy)]
struct Linked {
    index: usize,
    visit: Visit,
    watch: Option<Watch>,
}

/// Runs `body` with lists for [`wait`], and a spare array.
pub fn with_scratch(body: impl FnOnce(&mut Lists, &mut Array<pollfd>) -> Result<usize>) -> Result<usize> {
    fn give_back(scratch: &mut Option<&'static Scratch>) {
        section(|_| {
            if let Some(scratch) = scratch.take() {
                // SAFETY: this call took it, and `body` has ended or will never resume.
                unsafe { &mut *scratch.0.get() }.0.end_visits();
                REGISTRY.lock().scratch.give_back(scratch);
            }
        });
    }
    cancellation::allow();
    cancellation::with_cleanup(&mut None, give_back, |loan| {
        section(|_| *loan = REGISTRY.lock().scratch.take(|_| Scratch::default()));
        // SAFETY: this call took it.
        let (lists, spare) = unsafe { &mut *loan.ok_or(Errno::NOMEM)?.0.get() };
        let result = body(lists, spare);
        give_back(loan);
        result
    })
}

/// Serves a call that has no memory for its lists: its connections go back to the kernel, which needs none of ours.
#[cold]
pub fn without_scratch(
    entries: impl Iterator<Item = pollfd> + Clone,
    direct: impl FnOnce() -> Result<usize>,
) -> Result<usize> {
    section(|_| hand_back::several(entries.map(|entry| entry.fd), Reason::Memory)).and_then(|()| direct())
}

impl Lists {
    fn end_visits(&mut self) {
        let linked = self.linked.iter_mut().map(|linked| &mut linked.visit);
        linked.chain(self.unlinked.iter_mut()).for_each(|visit| visit.leave(Ok(0)));
        self.linked.clear();
        self.unlinked.clear();
    }

    /// Visits each connection among the entries. Returns whether the kernel alone cannot answer for them.
    pub fn enlist(&mut self, entries: &[pollfd]) -> Result<bool> {
        for entry in entries.iter().filter(|entry| matches!(table::get(entry.fd), Entry::Set(_))) {
            hand_back::one(entry.fd, Reason::Nested)?;
        }
        section(|_| {
            self.end_visits();
            self.linked.reserve(entries.len()).and(self.unlinked.reserve(entries.len()))?;
            for (index, entry) in entries.iter().enumerate() {
                let (Some(mut held), mut visit) = (Conn::hold_number(entry.fd), Visit::default()) else { continue };
                if interest(entry) & READABLE != 0 {
                    held.stream().note_wait();
                }
                if held.stream().is_linked() {
                    visit.stay(&mut held);
                    self.linked.push(Linked { index, visit, watch: None })?;
                } else if held.stream().phase() == Phase::Counting {
                    visit.enter_kernel(&mut held, Direction::In);
                    self.unlinked.push(visit)?;
                }
            }
            Ok(!self.linked.is_empty() || entries.iter().any(|entry| table::is_hidden(entry.fd)))
        })
    }
}

fn interest(entry: &pollfd) -> u32 {
    u32::from(entry.events as u16)
}

enum Step {
    Return(usize),
    /// Ask the kernel, waiting until this time. The flag says whether to use the program's signal mask.
    Ask(Nanos, bool),
}

struct Poll<'a> {
    lists: &'a mut Lists,
    entries: &'a mut [pollfd],
    deadline: Nanos,
    /// Whether `kernel` holds an answer that has not been taken in.
    answered: bool,
    /// What is left to try before sleeping. `None` until it is chosen.
    plan: Option<Plan>,
}

/// Waits for the entries, which must have been enlisted.
pub fn wait(lists: &mut Lists, entries: &mut [pollfd], deadline: Nanos, mask: *const sigset_t) -> Result<usize> {
    let signals = Since::now(sets::WAITS);
    let mut poll = Poll { lists, entries, deadline, answered: false, plan: None };
    loop {
        let (until, masked) = match section(|local| poll.step(local))? {
            Step::Return(count) => return Ok(count),
            Step::Ask(until, masked) => (until, masked),
        };
        if masked && signals.any_outside(mask) {
            return Err(Errno::INTR);
        }
        match sleep::poll(sets::WAITS, &mut poll.lists.kernel, until, if masked { mask } else { ptr::null() }) {
            Ok(_) => poll.answered = true,
            // A ring has an event to report, so the signal counts as one that came just afterwards.
            Err(Errno::INTR) if !masked => {}
            // With the bells there are more entries than the descriptor limit.
            Err(Errno::INVAL) if section(|_| poll.give_up_bells()) => {}
            Err(error) => return Err(error),
        }
    }
}

impl Poll<'_> {
    fn step(&mut self, local: &mut Local) -> Result<Step> {
        loop {
            let (now, answered) = (clock::now(), std::mem::take(&mut self.answered));
            let (ready, due) = self.look(now, answered, local);
            if ready > 0 && !due || answered && now >= self.deadline {
                return Ok(Step::Return(ready));
            }
            if ready > 0 || now >= self.deadline {
                return self.ask(0, local).map(|until| Step::Ask(until, ready == 0));
            }
            let watches = || self.lists.linked.iter().filter_map(|linked| linked.watch);
            let plan = *self.plan.get_or_insert_with(|| {
                let rung = std::mem::take(&mut local.ringer.just_rang);
                sleep::plan(&mut local.for_data, watches().map(|watch| watch.peer(rung)).max().unwrap_or(Peer::Absent))
            });
            if plan == Plan::Sleep || due {
                return self
                    .ask(if plan == Plan::Sleep { self.deadline } else { 0 }, local)
                    .map(|until| Step::Ask(until, true));
            }
            sleep::bide(&mut local.for_data, plan, now, self.deadline, || watches().any(|watch| watch.poll()));
            self.plan = Some(Plan::Sleep);
        }
    }

    /// Fills in the program's entries. Returns how many have events, and whether the kernel has to be asked.
    fn look(&mut self, now: Nanos, answered: bool, local: &mut Local) -> (usize, bool) {
        let Lists { linked, kernel, .. } = &mut *self.lists;
        let (count, thread) = (self.entries.len(), thread::current());
        let answer = |index: usize| kernel.get(index).filter(|_| answered).map_or(0, sleep::answer);

        // The entries that are the kernel's alone.
        let (mut rest, mut hash, mut busy) = (linked.iter().map(|linked| linked.index).peekable(), 0u64, 0);
        for (index, entry) in self.entries.iter_mut().enumerate() {
            if rest.next_if_eq(&index).is_none() {
                entry.revents = if table::is_hidden(entry.fd) { NVAL } else { answer(index) } as i16;
                busy += usize::from(entry.revents != 0);
                if entry.fd >= 0 {
                    hash = (hash ^ (entry.fd as u64) << 16 ^ u64::from(interest(entry)) ^ 1 << 63)
                        .wrapping_mul(0x1_0000_01b3);
                }
            }
        }
        if answered {
            local.polled = (hash, if busy == 0 { now } else { 0 });
        }
        let stale = |checked: Nanos| now.saturating_sub(checked) > BUDGET;
        let mut due = hash != 0 && (hash != local.polled.0 || stale(local.polled.1) || thread.disturbed.load(Relaxed));

        let (mut ready, reported) = (busy, linked.len());
        for (number, linked) in linked.iter_mut().enumerate() {
            let entry = &mut self.entries[linked.index];
            let Some(mut held) = linked.visit.hold(entry.fd) else { continue };
            let (closed, bell) = (held.numbers == 0, answer(count + number));
            linked.visit.wake(&mut held, bell);
            let mut stream = held.stream();
            linked.watch = stream.watch().filter(|_| interest(entry) & READABLE != 0);
            let events = if answered {
                let socket = stream.observe(answer(linked.index), bell, now);
                stream.vouch(now, reported);
                stream.events(interest(entry), socket)
            } else {
                let (events, ask) = stream.ring_events(interest(entry));
                due |= ask || stale(stream.checked());
                events
            };
            let events = if closed && crate::redirect::parks() { NVAL } else { events };
            entry.revents = if closed && events != 0 { NVAL } else { events } as i16;
            ready += usize::from(events != 0);
        }
        (ready, due && !answered)
    }

    /// Builds the kernel's array. Returns until when it may sleep.
    fn ask(&mut self, mut until: Nanos, local: &mut Local) -> Result<Nanos> {
        let Lists { linked, kernel, .. } = &mut *self.lists;
        kernel.clear();
        kernel.reserve(self.entries.len() + linked.len())?;
        self.entries.iter().try_for_each(|&entry| kernel.push(entry))?;
        let (nap, sleeps, mut bells) = (local.naps.fresh(), until != 0, 0);
        for linked in linked.iter_mut() {
            let entry = self.entries[linked.index];
            let Some(mut held) = linked.visit.hold(entry.fd) else { continue };
            kernel[linked.index] = sleep::entry(held.holder.socket, held.stream().kernel_interest(interest(&entry)));
            let bell = match linked.watch.filter(|_| sleeps) {
                Some(watch) => {
                    linked.visit.announce(watch, nap);
                    linked.visit.fall_asleep(&mut held, &mut until)
                }
                None => sleep::entry(held.stream().live_bell().unwrap_or(-1), 0),
            };
            bells += usize::from(bell.fd >= 0);
            kernel.push(bell)?;
        }
        if bells == 0 {
            kernel.truncate(self.entries.len());
        }
        thread::current().disturbed.store(false, Relaxed);
        tollfree_mem::sleep::settle();
        Ok(if linked.iter().any(|linked| linked.watch.is_some_and(|watch| watch.changed())) { 0 } else { until })
    }

    fn give_up_bells(&mut self) -> bool {
        for linked in self.lists.linked.iter() {
            if let Some(mut held) = linked.visit.hold(self.entries[linked.index].fd) {
                held.stream().hang_up(Reason::Descriptors)
            }
        }
        self.lists.kernel.len() > self.entries.len()
    }
}
