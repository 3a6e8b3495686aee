//! The settings that say where calls are carried out.

use std::io;
use std::ops::BitOr;

use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};

use crate::error::{explain, invalid};
use crate::wait::Wait;

/// One call, with its variants, as an index. The order is that of `tollfree_observe::group::CALLS`.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum CallSet {
    Accept,
    Connect,
    Send,
    Receive,
    Open,
    Read,
    Write,
    Sync,
    Close,
    Other,
    Blocking,
}

impl CallSet {
    pub const ALL: [Self; 11] = {
        use CallSet::*;
        [Accept, Connect, Send, Receive, Open, Read, Write, Sync, Close, Other, Blocking]
    };

    const fn calls(self) -> Calls {
        Calls(1 << self as u16)
    }

    #[inline(always)]
    pub fn is_net(self) -> bool {
        Calls::NET.contains(self)
    }

    #[inline(always)]
    pub fn is_file(self) -> bool {
        Calls::FILE.contains(self)
    }
}

/// Calls, to be routed to a [`Pool`]. Combine them with `|`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Calls(u16);

impl Calls {
    /// Accepting a connection.
    pub const ACCEPT: Self = CallSet::Accept.calls();
    /// Connecting over TCP.
    pub const CONNECT: Self = CallSet::Connect.calls();
    /// Sending on a socket.
    pub const SEND: Self = CallSet::Send.calls();
    /// Receiving from a socket.
    pub const RECEIVE: Self = CallSet::Receive.calls();
    /// Opening a file, and the other calls that take a path.
    pub const OPEN: Self = CallSet::Open.calls();
    /// Reading a file.
    pub const READ: Self = CallSet::Read.calls();
    /// Writing a file.
    pub const WRITE: Self = CallSet::Write.calls();
    /// Syncing a file.
    pub const SYNC: Self = CallSet::Sync.calls();
    /// Closing a connection.
    pub const CLOSE: Self = CallSet::Close.calls();
    /// Each [`Syscall`](crate::Syscall) that is none of these.
    pub const OTHER: Self = CallSet::Other.calls();
    /// Accepting, connecting, sending and receiving.
    pub const NET: Self = Self(Self::ACCEPT.0 | Self::CONNECT.0 | Self::SEND.0 | Self::RECEIVE.0);
    /// Opening, reading, writing and syncing files.
    pub const FILE: Self = Self(Self::OPEN.0 | Self::READ.0 | Self::WRITE.0 | Self::SYNC.0);
    /// The closures given to `blocking`, and name look-ups. Only worker threads can take these.
    pub const BLOCKING: Self = CallSet::Blocking.calls();
    /// Everything that the pool can take.
    pub const ALL: Self = Self(u16::MAX);

    #[inline(always)]
    pub(crate) fn contains(self, set: CallSet) -> bool {
        self.0 & set.calls().0 != 0
    }
}

impl BitOr for Calls {
    type Output = Self;

    fn bitor(self, other: Self) -> Self {
        Self(self.0 | other.0)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Kind {
    Inline,
    Polled,
    Threads(usize),
}

/// Where calls are carried out. A setting that does not apply to its kind makes `Group::run` fail.
#[derive(Clone, Debug)]
#[must_use]
pub struct Pool {
    pub(crate) kind: Kind,
    pub(crate) cpus: Option<Vec<usize>>,
    pub(crate) nice: Option<i32>,
    pub(crate) concurrency: Option<usize>,
    pub(crate) wait: Option<Wait>,
}

impl Pool {
    fn new(kind: Kind) -> Self {
        Self { kind, cpus: None, nice: None, concurrency: None, wait: None }
    }

    /// The client's own io_uring: one system call carries the batch. This is where calls go by default.
    pub fn inline() -> Self {
        Self::new(Kind::Inline)
    }

    /// A kernel thread that watches for calls, so that a busy client makes no system call at all. It needs a core of
    /// its own, whatever `TOLLFREE_SPIN` and the CPU quota say. Where io_uring is refused, its calls stay with the
    /// client.
    pub fn polled() -> Self {
        Self::new(Kind::Polled)
    }

    /// Worker threads, shared by the clients. They start as needed and `count` of them stay. When one blocks, another
    /// takes its place, even beyond `count`.
    pub fn threads(count: usize) -> Self {
        Self::new(Kind::Threads(count))
    }

    /// The CPUs that workers may use, or the one CPU of a polled pool.
    pub fn cpus(self, cpus: impl IntoIterator<Item = usize>) -> Self {
        Self { cpus: Some(cpus.into_iter().collect()), ..self }
    }

    /// The workers' priority, from -20 (the highest) to 19.
    pub fn nice(self, nice: i32) -> Self {
        Self { nice: Some(nice), ..self }
    }

    /// How many workers may run at once, not counting those that are blocked. By default, their number.
    pub fn concurrency(self, limit: usize) -> Self {
        Self { concurrency: Some(limit), ..self }
    }

    /// How a client waits for this pool, in place of the group's mode.
    pub fn wait(self, wait: Wait) -> Self {
        Self { wait: Some(wait), ..self }
    }

    pub(crate) fn takes(&self, set: CallSet) -> bool {
        set != CallSet::Blocking || matches!(self.kind, Kind::Threads(_))
    }

    pub(crate) fn check(&self, calls: Calls) -> io::Result<()> {
        let threads = matches!(self.kind, Kind::Threads(_));
        let problem = match (self.kind, self.cpus.as_deref()) {
            (Kind::Threads(0), _) => "a pool of threads needs at least one",
            (Kind::Inline, Some(_)) => "an inline pool runs on its client: use Group::cpus",
            (Kind::Polled, Some([] | [_, _, ..])) => "a polled pool runs on exactly one CPU",
            _ if !threads && (self.nice.is_some() || self.concurrency.is_some()) => {
                "only a pool of threads has a nice value or a concurrency limit"
            }
            _ if !threads && calls != Calls::ALL && calls.contains(CallSet::Blocking) => {
                "only a pool of threads can take Calls::BLOCKING"
            }
            _ if self.concurrency == Some(0) => "a pool's concurrency must be at least 1",
            _ if self.nice.is_some_and(|nice| !(-20..=19).contains(&nice)) => "a nice value is from -20 to 19",
            (_, cpus) => return cpus.map_or(Ok(()), check_cpus),
        };
        Err(invalid(problem))
    }
}

pub(crate) fn check_cpus(cpus: &[usize]) -> io::Result<()> {
    match cpus.iter().max() {
        None => Err(invalid("the list of CPUs is empty")),
        Some(cpu) if *cpu >= CpuSet::MAX_CPU => Err(invalid(format!("there is no CPU {cpu}"))),
        Some(_) => Ok(()),
    }
}

/// Confines the calling thread to `cpus`, which have passed [`check_cpus`].
pub(crate) fn pin(cpus: &[usize]) -> io::Result<()> {
    let mut set = CpuSet::new();
    cpus.iter().for_each(|&cpu| set.set(cpu));
    sched_setaffinity(None, &set).map_err(|error| explain(format_args!("cannot run on CPUs {cpus:?}"), error))?;
    // The kernel leaves out those that it cannot give, as long as one remains.
    let given = sched_getaffinity(None)?;
    let missing = cpus.iter().find(|&&cpu| !given.is_set(cpu));
    missing.map_or(Ok(()), |cpu| Err(invalid(format!("CPU {cpu} is not available"))))
}
