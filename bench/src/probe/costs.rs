//! Work in which a ring could be a bad trade, against an echo server.
#![expect(unsafe_code, reason = "the calls must be libc's, where tollfree can see them")]

use std::io::Write;
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};
use std::sync::Barrier;
use std::time::{Duration, Instant};
use std::{fs::File, mem, process::Command, thread};

use anyhow::{Result, ensure};
use serde::{Deserialize, Serialize};

use super::echo::{HALT, checked};
use super::{Client, usage};
use crate::harness::network::metered;

/// Unless it says otherwise, each is measured in microseconds of CPU for the client, its children and the server.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub enum Cost {
    /// A connection on which each end makes this many reads and writes.
    Connection(usize),
    /// A child that exits at once.
    Fork,
    /// `posix_spawn` of `/bin/true`.
    Spawn,
    /// A request whose reply is awaited in a new epoll set.
    FreshEpoll,
    /// A request whose reply is awaited by a `poll` over all connections.
    Poll,
    /// One request on each connection, in batches.
    Sweep,
    /// Milliseconds for the slowest pass of one non-blocking write to each connection, as they fill.
    Broadcast,
    /// Milliseconds for the slowest reply to any of this many busy threads.
    SlowestThread(usize),
    /// How many reads and writes of a new connection take the kernel.
    CallsInKernel,
}

impl Cost {
    pub(super) fn measure(self, client: &Client, connections: &[File]) -> Result<f64> {
        let mut turns = connections.iter().cycle().step_by(7919);
        let mut ask_and = |wait: &mut dyn FnMut(&File) -> Result<()>| {
            turns.next().map_or(Ok(()), |connection| {
                client.protocol.send(connection)?;
                wait(connection)?;
                client.protocol.receive(connection)
            })
        };
        match self {
            Self::Connection(calls) => cpu_us(client, || {
                let connection = client.endpoint.connect()?;
                (0..calls / 2).try_for_each(|_| client.protocol.ask(&connection))
            }),
            Self::Fork => cpu_us(client, fork),
            Self::Spawn => cpu_us(client, || Ok(Command::new("/bin/true").status().map(drop)?)),
            Self::FreshEpoll => cpu_us(client, || ask_and(&mut wait_in_new_set)),
            Self::Poll => {
                let entry = |it: &File| libc::pollfd { fd: it.as_raw_fd(), events: libc::POLLIN, revents: 0 };
                let mut entries = Vec::from_iter(connections.iter().map(entry));
                cpu_us(client, || ask_and(&mut |_| poll(&mut entries)))
            }
            Self::Sweep => cpu_us(client, || client.sweep(connections)),
            Self::Broadcast => slowest_broadcast(connections),
            Self::SlowestThread(count) => slowest_thread(client, count),
            Self::CallsInKernel => calls_in_kernel(client),
        }
    }
}

/// The mean over the client's time, after a tenth as much that does not count.
fn cpu_us(client: &Client, mut work: impl FnMut() -> Result<()>) -> Result<f64> {
    let used = || Ok::<_, anyhow::Error>(own_cpu_us() + usage::cpu_us(client.server)?);
    let mut repeat = |time| {
        let (start, mut count) = (Instant::now(), 0.0);
        while start.elapsed() < time {
            work()?;
            count += 1.0;
        }
        Ok::<f64, anyhow::Error>(count)
    };
    repeat(client.time / 10)?;
    let before = used()?;
    let count = repeat(client.time)?;
    Ok((used()? - before) / count)
}

/// That of children which have been waited for is included.
fn own_cpu_us() -> f64 {
    let times = [libc::RUSAGE_SELF, libc::RUSAGE_CHILDREN].into_iter().flat_map(|who| {
        // SAFETY: zeros are a valid `rusage`, and the call writes only that.
        let usage = unsafe {
            let mut usage = mem::zeroed::<libc::rusage>();
            libc::getrusage(who, &mut usage);
            usage
        };
        [usage.ru_utime, usage.ru_stime]
    });
    times.map(|time| time.tv_sec as f64 * 1e6 + time.tv_usec as f64).sum()
}

fn fork() -> Result<()> {
    // SAFETY: the child only exits, and the status is not wanted.
    unsafe {
        match checked(libc::fork())? {
            0 => libc::_exit(0),
            child => Ok(checked(libc::waitpid(child, std::ptr::null_mut(), 0)).map(drop)?),
        }
    }
}

fn wait_in_new_set(connection: &File) -> Result<()> {
    let mut event = libc::epoll_event { events: libc::EPOLLIN as u32, u64: 0 };
    // SAFETY: the descriptor is new and has no other owner, and `event` outlives both calls.
    unsafe {
        let set = OwnedFd::from_raw_fd(checked(libc::epoll_create1(libc::EPOLL_CLOEXEC))?);
        checked(libc::epoll_ctl(set.as_raw_fd(), libc::EPOLL_CTL_ADD, connection.as_raw_fd(), &mut event))?;
        checked(libc::epoll_wait(set.as_raw_fd(), &mut event, 1, -1))?;
    }
    Ok(())
}

fn poll(entries: &mut [libc::pollfd]) -> Result<()> {
    // SAFETY: the length given is that of `entries`.
    let ready = checked(unsafe { libc::poll(entries.as_mut_ptr(), entries.len() as _, -1) })?;
    ensure!(ready == 1, "`poll` reported {ready} connections, and one was active");
    Ok(())
}

fn slowest_broadcast(connections: &[File]) -> Result<f64> {
    const PASSES: usize = 80;
    let (message, mut slowest) = ([b'x'; 4096], Duration::ZERO);
    connections.iter().take(1).try_for_each(|mut first| first.write_all(&[HALT]))?;
    for _ in 0..PASSES {
        let start = Instant::now();
        for connection in connections {
            // SAFETY: the length given is that of `message`.
            unsafe { libc::send(connection.as_raw_fd(), message.as_ptr().cast(), message.len(), libc::MSG_DONTWAIT) };
        }
        slowest = slowest.max(start.elapsed());
    }
    Ok(slowest.as_secs_f64() * 1e3)
}

/// The run is long enough for each connection to be promoted during it.
fn slowest_thread(client: &Client, count: usize) -> Result<f64> {
    let start_line = Barrier::new(count);
    let work = |connection: File| {
        start_line.wait();
        let (start, mut slowest) = (Instant::now(), Duration::ZERO);
        while start.elapsed() < Duration::from_secs(2) + client.time {
            let sent = Instant::now();
            client.protocol.ask(&connection)?;
            slowest = slowest.max(sent.elapsed());
        }
        Ok::<_, anyhow::Error>(slowest)
    };
    let connections = (0..count).map(|_| client.endpoint.connect()).collect::<Result<Vec<_>, _>>()?;
    let slowest = thread::scope(|scope| {
        let threads = Vec::from_iter(connections.into_iter().map(|connection| scope.spawn(|| work(connection))));
        threads.into_iter().map(|thread| thread.join().expect("a thread does not panic")).collect::<Result<Vec<_>>>()
    })?;
    Ok(slowest.into_iter().max().unwrap_or_default().as_secs_f64() * 1e3)
}

/// The count ends at the first request that sends nothing over the loopback device, or else at 1,000.
fn calls_in_kernel(client: &Client) -> Result<f64> {
    let (connection, mut calls) = (client.endpoint.connect()?, 0.0);
    while calls < 1000.0 && metered(|| client.protocol.ask(&connection))?.1 > 0.0 {
        calls += 2.0;
    }
    Ok(calls)
}
