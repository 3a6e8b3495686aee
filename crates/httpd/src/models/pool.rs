//! A fixed set of workers. Each takes a connection that has input, answers it in full, and puts it back.
//!
//! Connections wait in one epoll set, so an idle one occupies no worker. One that reads slowly does.
//!
//! As with a completion port, only a few workers are active at once, and one that has to wait for its client hands
//! its place to another. If all 200 could run, one that was preempted would hold up its client for 200 time slices.

use std::collections::HashMap;
use std::mem::MaybeUninit;
use std::net::{TcpListener, TcpStream};
use std::os::fd::{AsRawFd, OwnedFd};
use std::sync::{Arc, Mutex};
use std::{io, thread};

use rustix::event::epoll::{self, CreateFlags, EventData, EventFlags};
use rustix::event::{EventfdFlags, PollFd, PollFlags, eventfd, poll};
use rustix::io::retry_on_intr;
use tollfree::sync::Semaphore;

use super::{BACK_OFF, Shared, accept_nonblocking, accept_on_threads};
use crate::config;
use crate::connection::{Connection, Need};
use crate::reaper::lock;

/// The key of the event that ends the workers. A connection's key is its descriptor.
const STOP: u64 = u64::MAX;

/// More than one, because a worker that waits for the disk stays active.
const ACTIVE_PER_CPU: usize = 4;

struct Pool {
    active: Semaphore,
    epoll: OwnedFd,
    /// Each open connection, or `None` while a worker has it.
    connections: Mutex<HashMap<u64, Option<Connection<TcpStream>>>>,
}

pub fn run(shared: &Arc<Shared>, listener: &TcpListener, workers: usize) -> io::Result<()> {
    let active = Semaphore::new(ACTIVE_PER_CPU * config::cpus());
    let pool = Pool { active, epoll: epoll::create(CreateFlags::CLOEXEC)?, connections: Mutex::default() };
    let stop = eventfd(0, EventfdFlags::CLOEXEC)?;
    epoll::add(&pool.epoll, &stop, EventData::new_u64(STOP), EventFlags::IN)?;
    thread::scope(|scope| {
        let spawn = |_| thread::Builder::new().name("worker".into()).spawn_scoped(scope, || pool.work()).map(drop);
        let spawned = (0..workers).try_for_each(spawn);
        if spawned.is_ok() {
            accept_on_threads(&shared.reaper, shared.acceptors, || {
                pool.await_input(Connection::new(shared, accept_nonblocking(listener)?), true)
            });
            while !lock(&pool.connections).is_empty() {
                thread::sleep(BACK_OFF);
            }
        }
        rustix::io::write(&stop, &1_u64.to_ne_bytes())?;
        spawned
    })
}

impl Pool {
    /// Leaves `connection` for whichever worker is free when input arrives.
    fn await_input(&self, connection: Connection<TcpStream>, is_new: bool) -> io::Result<()> {
        let handle = connection.handle().clone();
        let key = key_of(&connection);
        lock(&self.connections).insert(key, Some(connection));
        let arm = if is_new { epoll::add } else { epoll::modify };
        let armed = arm(&self.epoll, &handle.socket, EventData::new_u64(key), EventFlags::IN | EventFlags::ONESHOT);
        Ok(armed.inspect_err(|_| drop(lock(&self.connections).remove(&key)))?)
    }

    fn work(&self) {
        while self.active.acquire().is_ok() {
            let slow = self.answer_until_one_is_slow();
            self.active.release();
            let Some(mut connection) = slow else { return };
            let mut need = Need::Room;
            while need == Need::Room {
                // After a failure the send is merely tried too early.
                let _ = poll(&mut [PollFd::new(&connection.handle().socket, PollFlags::OUT)], None);
                need = connection.turn(need);
            }
            self.put_back(connection, need);
        }
    }

    /// `None` when the workers are told to stop.
    fn answer_until_one_is_slow(&self) -> Option<Connection<TcpStream>> {
        loop {
            let key = self.next_key();
            let mut connection = lock(&self.connections).get_mut(&key)?.take()?;
            match connection.turn(Need::Input) {
                Need::Room => return Some(connection),
                need => self.put_back(connection, need),
            }
        }
    }

    fn put_back(&self, connection: Connection<TcpStream>, need: Need) {
        if need == Need::Input {
            // A failure closes this connection, and concerns no other.
            let _ = self.await_input(connection, false);
        } else {
            // Before the close, which frees the key for another connection.
            lock(&self.connections).remove(&key_of(&connection));
        }
    }

    fn next_key(&self) -> u64 {
        let mut events = [MaybeUninit::uninit()];
        let wait = || Ok(epoll::wait(&self.epoll, &mut events, None)?.0.first().map(|event| event.data.u64()));
        retry_on_intr(wait).ok().flatten().expect("a wait with no timeout on a valid epoll set should yield an event")
    }
}

fn key_of(connection: &Connection<TcpStream>) -> u64 {
    connection.handle().socket.as_raw_fd() as u64
}
