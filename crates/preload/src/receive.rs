//! The read family on a connection.

use std::ffi::c_int;
use std::os::fd::RawFd;
use std::ptr;

use libc::{MSG_DONTWAIT, MSG_PEEK, MSG_WAITALL, pollfd};
use rustix::io::{Errno, Result};
use tollfree_mem::clock::{self, NEVER, Nanos};
use tollfree_mem::wait::Plan;
use tollfree_socket::buffers::Sink;
use tollfree_socket::events::{IN, RDHUP};
use tollfree_socket::host::{self, DOZE, Hooks, Vigil, sets};
use tollfree_socket::{Direction, Stream, Watch};

use crate::conn::Held;
use crate::signals::Since;
use crate::thread::{self, Local, section};
use crate::visit::Visit;
use crate::{cancellation, redirect, sleep};

enum Step {
    Return(Result<usize>),
    /// The connection is not linked, so the program's own call will do.
    Direct,
    Again,
    Sleep([pollfd; 2], Nanos),
    /// A fiber's client is to watch the ring.
    Park(&'static Hooks),
}

struct Read<'a, S> {
    fd: RawFd,
    sink: &'a mut S,
    flags: c_int,
    done: usize,
    deadline: Option<Nanos>,
    signals: Since,
    has_spun: bool,
    /// What the last sleep reported of the socket and the bell.
    report: Option<[u32; 2]>,
    /// A fiber's wait, and why it must stop waiting.
    vigil: Option<Vigil>,
    stopped: Option<Errno>,
}

/// Reads into a sink as `recv` would. `direct` is the program's own call.
#[inline(always)]
pub fn receive(fd: RawFd, sink: &mut impl Sink, flags: c_int, direct: impl FnOnce() -> Result<usize>) -> Received {
    cancellation::allow();
    if let Err(error) = redirect::sockets::take_turns(fd, flags) {
        return Received::Emulated(Err(error));
    }
    let mut read = Read {
        fd,
        sink,
        flags,
        done: 0,
        deadline: None,
        signals: Since::now(sets::SOCKETS),
        has_spun: false,
        report: None,
        vigil: None,
        stopped: None,
    };
    cancellation::with_cleanup(&mut Visit::default(), Visit::abandon, |visit| {
        loop {
            match section(|local| read.step(visit, local)) {
                Step::Return(result) => return Received::Emulated(result),
                Step::Direct => break,
                Step::Again => {}
                Step::Sleep(mut entries, deadline) => {
                    match (!read.signals.any()).then(|| sleep::poll(sets::SOCKETS, &mut entries, deadline, ptr::null()))
                    {
                        Some(Ok(_)) => read.report = Some(entries.each_ref().map(sleep::answer)),
                        Some(Err(error @ (Errno::CANCELED | Errno::TIMEDOUT))) => read.stopped = Some(error),
                        _ => {}
                    }
                }
                Step::Park(hooks) => {
                    thread::current().streak.set(0);
                    // SAFETY: the visit keeps the link mapped. The bell may be closed meanwhile, which `before_close`
                    // tells the runtime.
                    read.stopped =
                        read.vigil.as_mut().and_then(|vigil| host::decode(unsafe { (hooks.keep)(vigil) }).err());
                }
            }
        }
        let result = direct();
        section(|_| visit.leave(result.map(|count| if flags & MSG_PEEK == 0 { count } else { 0 })));
        Received::Direct(result)
    })
}

/// Who made a read. After an emulated one, the caller fills in the address and the flags.
pub enum Received {
    Direct(Result<usize>),
    Emulated(Result<usize>),
}

impl Received {
    #[inline]
    pub fn result(self) -> Result<usize> {
        let (Self::Direct(result) | Self::Emulated(result)) = self;
        result
    }
}

impl<S: Sink> Read<'_, S> {
    #[inline(always)]
    fn step(&mut self, visit: &mut Visit, local: &mut Local) -> Step {
        let Some(mut held) = visit.hold(self.fd) else { return Step::Direct };
        local.charge(&held.stream());
        if let Some(step) = self.resume(visit, &mut held) {
            return step;
        }
        if !visit.is_guest() && !held.stream().is_linked() {
            visit.enter_kernel(&mut held, Direction::In);
            return Step::Direct;
        }
        let mut stream = held.stream();
        let timeout = stream.timeout(Direction::In).filter(|_| self.flags & MSG_DONTWAIT == 0);
        if timeout.is_some() {
            stream.note_wait();
        }
        let watch = stream.watch();
        match self.attempt(&mut stream) {
            Some(result) => {
                visit.end(&mut held, Ok(0));
                Step::Return(result)
            }
            None => self.wait(visit, held, watch, timeout.unwrap_or(0), local),
        }
    }

    /// Spins, or prepares to sleep, until the ring differs from `watch`.
    #[inline(always)]
    fn wait(
        &mut self,
        visit: &mut Visit,
        mut held: Held,
        watch: Option<Watch>,
        timeout: Nanos,
        local: &mut Local,
    ) -> Step {
        let now = clock::now();
        let mut deadline = *self.deadline.get_or_insert(now.saturating_add(timeout));
        let plan = match watch {
            Some(watch) if now < deadline && !std::mem::replace(&mut self.has_spun, true) => {
                sleep::plan(&mut local.for_data, watch.peer(std::mem::take(&mut local.ringer.just_rang)))
            }
            _ => Plan::Sleep,
        };
        // A sleep asks the kernel anyway.
        let gone =
            (now >= deadline || plan != Plan::Sleep) && held.stream().check_on_peer(now) && held.stream().is_leaving();
        if now >= deadline {
            let result = if gone { self.attempt(&mut held.stream()) } else { None };
            visit.end(&mut held, Ok(0));
            return Step::Return(result.unwrap_or(self.partial(Errno::AGAIN)));
        }
        visit.stay(&mut held);
        if let Some(watch) = watch {
            if let Some(hooks) = redirect::hooks(sets::SOCKETS).filter(|_| self.flags & MSG_PEEK == 0) {
                self.vigil = visit.begin_vigil(&mut held, watch, deadline, std::mem::take(&mut local.ringer.just_rang));
                if self.vigil.is_some() {
                    return Step::Park(hooks);
                }
            }
            if plan != Plan::Sleep {
                drop(held);
                sleep::bide(&mut local.for_data, plan, now, deadline, || watch.poll());
                return Step::Again;
            }
            visit.announce(watch, local.naps.fresh());
            tollfree_mem::sleep::settle();
            if watch.changed() {
                return Step::Again;
            }
        }
        let mut interest = IN;
        if self.flags & MSG_PEEK != 0 && self.done > 0 {
            // The bytes that are there already would end every sleep at once.
            (interest, deadline) = (0, deadline.min(now + DOZE));
        }
        let socket = sleep::entry(held.holder.socket, held.stream().kernel_interest(interest));
        Step::Sleep([socket, visit.fall_asleep(&mut held, &mut deadline)], deadline)
    }

    /// Takes in how the last sleep ended. Returns a step if a signal has ended the call.
    #[inline(always)]
    fn resume(&mut self, visit: &mut Visit, held: &mut Held) -> Option<Step> {
        let report = self.report.take();
        let vigil = self.vigil.take();
        visit.wake(held, report.or(vigil.map(|vigil| vigil.events)).map_or(0, |[_, bell]| bell));
        vigil.inspect(|vigil| held.stream().end_vigil(vigil));
        if let Some([socket, bell]) = report {
            held.stream().observe(socket, bell, clock::now());
        }
        let failure = held.catch_up().err().or(self.stopped);
        if failure.is_none() && !(visit.is_guest() && self.signals.any()) {
            return None;
        }
        visit.end(held, Ok(0));
        if failure.is_some() || self.done > 0 || self.signals.any_interrupting() || self.deadline != Some(NEVER) {
            return Some(Step::Return(self.partial(failure.unwrap_or(Errno::INTR))));
        }
        // A restarted call looks its number up again, since the handler may have closed it.
        self.signals = Since::now(sets::SOCKETS);
        Some(Step::Again)
    }

    /// Reads what is there. Returns `None` if the call has to wait.
    #[inline(always)]
    fn attempt(&mut self, stream: &mut Stream<'_>) -> Option<Result<usize>> {
        if self.flags & MSG_PEEK != 0 {
            return self.peek(stream);
        }
        loop {
            match stream.read(self.sink, self.done) {
                Ok(count) => {
                    self.done += count;
                    let wants_more = self.flags & MSG_WAITALL != 0 && self.done < self.sink.size();
                    if count == 0 || !wants_more || self.sink.is_complete() || stream.is_at_mark() {
                        return Some(Ok(self.done));
                    }
                    self.has_spun = false;
                }
                Err(Errno::AGAIN) => return None,
                Err(error) => return Some(self.partial(error)),
            }
        }
    }

    #[cold]
    fn peek(&mut self, stream: &mut Stream<'_>) -> Option<Result<usize>> {
        // Only TCP waits for more bytes to peek at, and only while they can still come.
        let waits = self.flags & MSG_WAITALL != 0 && stream.is_tcp() && stream.poll(RDHUP, true) == 0;
        match stream.peek(self.sink) {
            Ok(count) if waits && 0 < count && count < self.sink.size() => self.done = count,
            Err(Errno::AGAIN) => {}
            result => return Some(result),
        }
        None
    }

    fn partial(&self, error: Errno) -> Result<usize> {
        if self.done > 0 { Ok(self.done) } else { Err(error) }
    }
}
