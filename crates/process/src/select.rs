//! `select`, in terms of `poll`.

use core::ffi::c_int;
use core::iter;

use libc::{fd_set, pollfd};
use tollfree_sys::clock::{self, Nanos};
use tollfree_sys::events::{self, ERR, HUP, NVAL, PRI, READABLE, WRBAND, WRITABLE};
use tollfree_sys::{Errno, Kernel, Linux, Result, probe};

use crate::frontend::Frontend;
use crate::{poll, table, thread};

/// For the read, write and exception sets: what to ask `poll`, and what then counts as ready.
const ASKED: [u32; 3] = [READABLE | libc::POLLRDBAND as u32, WRITABLE | WRBAND, PRI];
const READY: [u32; 3] = [ASKED[0] | HUP | ERR, ASKED[1] | ERR, PRI];

/// The program's three sets. They may be longer than an `fd_set`.
#[derive(Clone, Copy)]
pub struct Sets {
    count: c_int,
    sets: [*mut u64; 3],
}

impl Sets {
    /// # Safety
    ///
    /// Each set must be null, bad, or hold `count` bits or at least `FD_SETSIZE` bits and one for each open descriptor.
    pub unsafe fn new(count: c_int, sets: [*mut fd_set; 3]) -> Self {
        Self { count: bound(count), sets: sets.map(|set| set.cast()) }
    }

    fn length(self) -> usize {
        usize::try_from(self.count).unwrap_or(0).div_ceil(64)
    }

    fn is_readable(self) -> bool {
        self.sets.iter().all(|set| set.is_null() || probe::is_readable(*set, self.length()))
    }

    fn is_writable(self) -> bool {
        // SAFETY: `new`'s caller answers for the sets, all of whose bytes the call writes.
        self.sets.iter().all(|set| set.is_null() || unsafe { probe::is_writable(*set, self.length()) })
    }

    fn words(self, index: usize) -> [u64; 3] {
        let within = u64::MAX >> (64 * (index + 1)).saturating_sub(self.count as usize);
        // SAFETY: `new`'s caller answers for the sets.
        self.sets.map(|set| if set.is_null() { 0 } else { within & unsafe { set.add(index).read() } })
    }

    /// The same interests, as entries for `poll`.
    pub fn entries(self) -> impl Iterator<Item = pollfd> + Clone {
        (0..self.length()).flat_map(move |index| {
            let words = self.words(index);
            let rests =
                iter::successors(Some(words[0] | words[1] | words[2]), |rest| Some(rest & rest.wrapping_sub(1)));
            rests.take_while(|&rest| rest != 0).map(u64::trailing_zeros).map(move |bit| {
                let events = (0..3).filter(|&set| words[set] >> bit & 1 != 0).map(|set| ASKED[set]).sum();
                events::entry((64 * index) as c_int + bit as c_int, events)
            })
        })
    }

    /// Makes them ask again for these [`entries`](Self::entries).
    pub fn restore(self, entries: &[pollfd]) {
        self.store(entries, |entry, set| entry.events as u32 & ASKED[set] != 0);
    }

    fn store(self, entries: &[pollfd], is_in: fn(&pollfd, usize) -> bool) {
        for (number, set) in self.sets.into_iter().enumerate().filter(|(_, set)| !set.is_null()) {
            // SAFETY: `new`'s caller answers for the sets.
            let words = unsafe { core::slice::from_raw_parts_mut(set, self.length()) };
            words.fill(0);
            for entry in entries.iter().filter(|entry| is_in(entry, number)) {
                words[entry.fd as usize / 64] |= 1 << (entry.fd % 64);
            }
        }
    }
}

/// Some programs pass their descriptor limit as the count, with sets of the usual size, and rely on the kernel stopping at
/// the end of its table. Internal descriptors lengthen that table, so such a count is cut to the program's highest number.
fn bound(count: c_int) -> c_int {
    const USUAL: c_int = libc::FD_SETSIZE as c_int;
    const CHUNK: usize = 128;
    let is_open = |fd: c_int, events: u32| events & NVAL == 0 && !table::is_internal(fd);
    if count <= USUAL || is_open(count - 1, Linux.poll([(count - 1, 0)], 0)[0]) {
        return count;
    }
    // Looking at every number under a large limit would take too long.
    let end = (count as usize).min(table::extent().next_power_of_two().max(1 << 16)) as c_int;
    let highest = (USUAL..end).step_by(CHUNK).rev().find_map(|first| {
        let events = Linux.poll::<CHUNK>(core::array::from_fn(|index| (first + index as c_int, 0)), 0);
        (0..CHUNK).rposition(|index| is_open(first + index as c_int, events[index])).map(|index| first + index as c_int)
    });
    highest.map_or(USUAL, |highest| count.min(highest + 1))
}

fn is_ready(entry: &pollfd, set: usize) -> bool {
    entry.events as u32 & ASKED[set] != 0 && events::returned(entry) & READY[set] != 0
}

/// `select` and `pselect`. A time-out of `None` is one that the kernel will refuse.
///
/// `kernel` is the program's own call, with this count. If that is not used, `report` is told the deadline.
pub fn select<F: Frontend>(
    sets: Sets,
    timeout: Option<Nanos>,
    mask: Option<&u64>,
    kernel: impl Fn(c_int) -> Result<usize>,
    report: impl FnOnce(Nanos),
) -> Result<usize> {
    let direct = || kernel(sets.count);
    let is_tracked = sets.is_readable() && sets.entries().any(|entry| table::contains(entry.fd));
    let Some(timeout) = timeout.filter(|_| is_tracked && thread::current().may_use_table()) else { return direct() };
    let result = poll::with_lists::<F>(|(lists, entries)| {
        entries.truncate(0);
        sets.entries().try_for_each(|entry| entries.push(entry))?;
        if !lists.enlist(entries)? {
            return direct();
        }
        let deadline = clock::now().saturating_add(timeout);
        let result = loop {
            let events = match poll::wait::<F>(lists, entries, deadline, mask) {
                Ok(_) if entries.iter().any(|entry| events::returned(entry) & NVAL != 0) => break Err(Errno::BADF),
                Ok(events) => events,
                failure => break failure,
            };
            let ready = entries.iter().map(|entry| (0..3).filter(|&set| is_ready(entry, set)).count()).sum();
            if ready > 0 || events == 0 {
                if !sets.is_writable() {
                    break Err(Errno::FAULT);
                }
                sets.store(entries, is_ready);
                break Ok(ready);
            }
            // `poll` reports a hang-up to everyone, but `select` only to a reader.
            entries.retain(|entry| entry.revents == 0);
            lists.enlist(entries)?;
        };
        report(deadline);
        result
    });
    if result == Err(Errno::NOMEM) { poll::without_lists(sets.entries(), direct) } else { result }
}

/// Writes the time until a deadline to `select`'s time-out, if there is one.
pub unsafe fn report_time_left(timeout: *mut libc::timeval, deadline: Nanos) {
    if let Some(left) = clock::remaining(deadline) {
        // SAFETY: the program lends the time-out. The kernel, too, passes over one that it cannot write.
        unsafe { probe::write(timeout, libc::timeval { tv_sec: left.tv_sec, tv_usec: left.tv_nsec / 1000 }) };
    }
}
