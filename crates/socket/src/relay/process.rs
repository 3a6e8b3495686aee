//! The relay's process: it runs a pump for each connection, and hands the substitutes out.

#![allow(unsafe_code)] // It lets go of all that is the program's.

use core::cell::OnceCell;
use core::net::SocketAddr;

use libc::pollfd;
use rustix::fd::AsFd;
use rustix::net;
use rustix::process::{Resource, Rlimit, geteuid, getrlimit, setrlimit};
use rustix::rand::{GetRandomFlags, getrandom};
use tollfree_shm::array::Array;
use tollfree_sys::arch::syscall;
use tollfree_sys::clock::{self, MICRO, MILLI, NEVER, Nanos, SECOND};
use tollfree_sys::events::{self, IN};
use tollfree_sys::fd::{self, Owned};
use tollfree_sys::{Errno, Kernel, Linux, RawFd, Result, unix};

use super::pump::Pump;
use super::{fetch, isolate, substitute};
use crate::connection::{Connection, Local, Mapped};
use crate::discovery::diag::Diagnostics;
use crate::doorbell::{Doorbell, Name};
use crate::env::Env;
use crate::handshake::InternalFds;
use crate::layout::{Channel, flags};
use crate::marks::{Marks, RelayName};
use crate::settings::Settings;
use crate::sharing::Turn;
use crate::state::Shared;
use crate::stranger::discard;

/// How often the relay asks after a connection's holders, at first and at last.
const CHECKS: [Nanos; 2] = [MILLI, 200 * MILLI];
/// How long it waits for a holder that may have been killed unseen, once the peer has ended.
const LONGEST_WAIT: Nanos = 600 * SECOND;
/// How long a process may take over a mark that it is about to set.
const GRACE: Nanos = SECOND;
/// How many callers may be silent at once.
const MOST_CALLERS: usize = 16;
const BACKLOG: usize = 1024;

/// What a relay needs to know of one connection.
#[derive(Clone, Copy)]
pub struct Job {
    pub(super) shared: Shared,
    pub(super) socket: RawFd,
    pub(super) channel: *mut u8,
    /// The inode of its locker.
    pub(super) locker: Option<u64>,
}

struct Relay;

// SAFETY: these are the real calls.
unsafe impl Kernel for Relay {}

impl InternalFds for Relay {
    fn keep_fd(&self, _: Owned) -> Option<Owned> {
        None
    }

    fn close_fd(&self, _: Owned) {}

    fn add_doorbell(&self, _: Owned, _: Name) -> Option<&'static Doorbell> {
        None
    }

    fn drop_doorbell(&self, _: &'static Doorbell) {}
}

impl Env for Relay {
    fn settings(&self) -> &Settings<'_> {
        &Settings::DEFAULT
    }

    fn may_promote(&self) -> bool {
        false
    }

    fn is_relay(&self) -> bool {
        true
    }

    fn is_off(&self) -> bool {
        false
    }
}

/// One connection in the relay.
struct Link {
    job: Job,
    local: Local,
    mapped: OnceCell<Mapped>,
    pump: Pump,
    /// It is kept for as long as a launched holder may come for it.
    substitute: Option<Owned>,
    /// A TCP substitute's addresses.
    addresses: Option<(SocketAddr, SocketAddr)>,
    /// When to stop waiting for such holders.
    deadline: Nanos,
    /// When one was last known to be alive.
    last_seen: Nanos,
}

impl Link {
    /// Makes the substitute, and changes nothing.
    ///
    /// # Safety
    ///
    /// The job's channel must stay mapped, and its socket open.
    unsafe fn new(job: Job) -> Result<Self> {
        if Linux.inode(job.socket) != job.shared.inode {
            return Err(Errno::BADF);
        }
        // SAFETY: the caller answers for both.
        let (real, channel) = unsafe { (fd::borrow(job.socket), Channel::at(job.channel, job.shared.side)) };
        let (substitute, inner, kind) = substitute::make(real, job.shared.kind, job.shared.peer_user)?;
        let address = |name: Result<net::SocketAddrAny>| SocketAddr::try_from(name.ok()?).ok();
        let canonical = |it: SocketAddr| SocketAddr::new(it.ip().to_canonical(), it.port());
        let [local, remote] = [&substitute, &inner].map(|socket| address(net::getsockname(socket)).map(canonical));
        let (pump, addresses) = (Pump::new(inner, substitute.raw(), kind)?, local.zip(remote));
        let (mut local, mapped) = (Local::new(job.socket), OnceCell::from(Mapped { channel, allowance: None }));
        local.sharing.turn = Turn::Due;
        let (substitute, last_seen) = (Some(substitute), clock::now());
        Ok(Self { job, local, mapped, pump, substitute, addresses, deadline: NEVER, last_seen })
    }

    fn parts(&mut self) -> (Connection<'_, Relay>, &mut Pump, Option<&Owned>) {
        let (shared, local, mapped) = (&mut self.job.shared, &mut self.local, &self.mapped);
        (Connection { shared, local, mapped, env: &Relay }, &mut self.pump, self.substitute.as_ref())
    }

    fn take_socket(&mut self, name: RelayName) -> Result<()> {
        let (mut connection, pump, substitute) = self.parts();
        let (marks, limit) = (connection.marks(), clock::now() + GRACE);
        while marks.elect().is_err() && marks.relay().is_none() {
            if clock::now() > limit {
                return Err(Errno::BUSY);
            }
            let _ = rustix::thread::nanosleep(&clock::timespec(50 * MICRO));
        }
        if marks.relay().is_some() {
            return Err(Errno::EXIST);
        }
        marks.set_relay(name)?;
        // A holder that has emptied the ring before the mark has gone on to the kernel, and will never look for one.
        if !connection.has_unread_ring_bytes() && connection.shared.health.error().is_none() {
            return marks.decline().and(Err(Errno::NODATA));
        }
        connection.mapped.get().inspect(|mapped| mapped.channel.own().declare(flags::RELAYED | flags::DETACHED));
        let (inner, substitute) = pump.inner().zip(substitute).ok_or(Errno::BADF)?;
        substitute::take_over(connection.borrow_socket(), substitute.as_fd(), inner.as_fd())?;
        connection.refresh_ancillary();
        Ok(())
    }

    /// Copies what it can. Returns whether the connection goes on.
    fn turn(&mut self) -> bool {
        let (mut connection, pump, substitute) = self.parts();
        pump.turn(&mut connection, substitute.map(Owned::raw)) || self.substitute.is_some()
    }

    fn interests(&mut self) -> [(RawFd, u32); 3] {
        let (connection, pump, _) = self.parts();
        pump.interests(&connection)
    }

    /// Asks after the holders. Returns whether to ask again.
    fn check(&mut self, now: Nanos) -> bool {
        if self.pump.peer_has_ended() {
            self.deadline = self.deadline.min(now + LONGEST_WAIT);
        }
        if self.substitute.is_some() && (now > self.deadline || !self.is_awaited(now)) {
            self.substitute = None;
        }
        // On TCP, only the kernel's tables tell a close from a shutdown.
        let half_closed = self.addresses.filter(|_| self.substitute.is_none() && self.pump.holders_have_ended());
        let is_gone = |(local, remote)| Diagnostics::open().is_ok_and(|it| !it.is_held(local, remote));
        if half_closed.is_some_and(is_gone) {
            self.pump.end();
        }
        self.substitute.is_some() || half_closed.is_some()
    }

    /// A killed holder leaves its token, but has no holder's mark and does not keep the locker open.
    fn is_awaited(&mut self, now: Nanos) -> bool {
        let marks = Marks(&Linux, self.job.socket);
        let (has_near, has_far) = (marks.has_near_holders(None), marks.has_far_holders(None));
        let is_open = |inode| Diagnostics::open().ok().is_none_or(|diagnostics| diagnostics.is_open(inode));
        if marks.has_live_holder() || self.job.locker.map_or(has_near, is_open) {
            self.last_seen = now;
        }
        (has_near || has_far) && now < self.last_seen + GRACE
    }
}

/// The whole life of the relay's parent, and then of the relay.
///
/// # Safety
///
/// This must be a process that runs nothing else afterwards, and the jobs' channels must be mapped.
pub(super) unsafe fn run<'a>(jobs: impl Iterator<Item = &'a Job> + Clone) -> Result<()> {
    for resource in [Resource::Nofile, Resource::As] {
        let limit = getrlimit(resource);
        let _ = setrlimit(resource, Rlimit { current: limit.maximum, ..limit });
    }
    let (mut sockets, mut links) = (Array::new(), Array::new());
    jobs.clone().try_for_each(|job| sockets.push(job.socket))?;
    // SAFETY: the caller answers for it.
    unsafe { isolate::close_all_but(&mut sockets) };
    let mut random = [0; 8];
    getrandom(&mut random, GetRandomFlags::empty())?;
    let name = RelayName { number: u64::from_ne_bytes(random) >> (64 - RelayName::BITS), user: geteuid().as_raw() };
    let listener = unix::socket()?;
    net::bind(&listener, &fetch::address(name)?)?;
    net::listen(&listener, BACKLOG as i32)?;
    for &job in jobs {
        // SAFETY: the caller answers for the channel. A socket that cannot be relayed is closed, and not used again.
        unsafe { _ = Link::new(job).and_then(|link| links.push(link)).inspect_err(|_| _ = fd::close(job.socket)) };
    }
    let (started, starting) = unix::pair()?;
    // SAFETY: it copies this process, which has one thread.
    if links.is_empty() || unsafe { syscall(libc::SYS_clone, [libc::SIGCHLD as usize]) }? != 0 {
        drop(starting);
        return rustix::io::read(&started, &mut [0]).map(drop);
    }
    // Out of the program's session, a signal to its process group does not cut off the new holder.
    let _ = rustix::process::setsid();
    let _ = rustix::process::chdir(c"/");
    let _ = rustix::thread::set_name(c"tollfree-relay");
    let in_use = links.iter().map(|link| link.job.channel.addr()).chain([links.as_ptr().addr()]);
    // SAFETY: the caller answers for it. The pumps have not touched their memory yet.
    unsafe { isolate::discard_memory(in_use) };
    retain(&mut links, |link| link.take_socket(name).is_ok() && link.turn());
    drop((started, starting));
    isolate::allow_termination();
    serve(&mut links, &listener)
}

/// Closes the connections that `keep` refuses.
fn retain(links: &mut Array<Link>, mut keep: impl FnMut(&mut Link) -> bool) {
    for index in (0..links.len()).rev() {
        if !keep(&mut links[index]) {
            let last = links.len() - 1;
            links.swap(index, last);
            // SAFETY: the socket is that link's alone.
            links.pop().map(|link| unsafe { fd::close(link.job.socket) });
        }
    }
}

fn serve(links: &mut Array<Link>, listener: &Owned) -> Result<()> {
    const EACH: usize = 3;
    let (mut entries, mut callers) = (Array::<pollfd>::new(), [const { None::<Owned> }; MOST_CALLERS]);
    let (mut interval, mut next_check, mut calls) = (CHECKS[0], 0, 0);
    while !links.is_empty() {
        entries.truncate(0);
        let own = callers.iter().flatten().chain([listener]).map(|socket| (socket.raw(), IN));
        let wanted = links.iter_mut().flat_map(Link::interests).chain(own);
        wanted.into_iter().try_for_each(|(fd, interest)| entries.push(events::entry(fd, interest)))?;
        let timeout = clock::remaining(next_check);
        let (list, timeout) = (entries.as_mut_ptr() as usize, timeout.as_ref().map_or(0, |it| &raw const *it as usize));
        // SAFETY: the list has that many entries, and the time-out is null or this function's own.
        let _ = unsafe { syscall(libc::SYS_ppoll, [list, entries.len(), timeout, 0, 8]) };

        let find =
            |inode| links.iter().find(|link| link.job.shared.inode == inode)?.substitute.as_ref().map(Owned::raw);
        let mut answer = |caller: &mut Option<Owned>| {
            if let Some(caller) = caller.take_if(|caller| fetch::answer(caller, find) != Err(Errno::AGAIN)) {
                (interval, next_check) = (CHECKS[0], next_check.min(clock::now() + CHECKS[0]));
                discard(caller);
            }
        };
        callers.iter_mut().for_each(&mut answer);
        for mut caller in core::iter::from_fn(|| unix::accept(listener).ok()).take(BACKLOG).map(Some) {
            answer(&mut caller);
            if caller.is_some() {
                // A holder that loses its place calls again.
                core::mem::replace(&mut callers[calls % MOST_CALLERS], caller).into_iter().for_each(discard);
                calls += 1;
            }
        }

        let (now, mut index) = (clock::now(), links.len());
        let (is_due, mut asks_again) = (now >= next_check, false);
        retain(links, |link| {
            index -= 1;
            asks_again |= is_due && link.check(now);
            let is_ready = entries[EACH * index..][..EACH].iter().any(|entry| entry.revents != 0);
            let goes_on = !(is_due || is_ready) || link.turn();
            asks_again |= link.pump.holders_have_ended() || link.parts().0.needs_recheck();
            goes_on
        });
        if is_due || next_check == NEVER {
            interval = if next_check == NEVER { CHECKS[0] } else { (2 * interval).min(CHECKS[1]) };
            next_check = if asks_again { now + interval } else { NEVER };
        }
    }
    Ok(())
}
