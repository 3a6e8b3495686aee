//! A fixed set of workers. Each takes a connection that has input, answers it with blocking calls, and puts it back.
//!
//! Connections wait in one epoll set, so an idle one occupies no worker. One that reads slowly does.

use std::collections::HashMap;
use std::mem::MaybeUninit;
use std::net::{TcpListener, TcpStream};
use std::os::fd::{AsRawFd, OwnedFd};
use std::sync::{Arc, Mutex};
use std::{io, thread};

use rustix::event::epoll::{self, CreateFlags, EventData, EventFlags};
use rustix::event::{EventfdFlags, eventfd};
use rustix::io::retry_on_intr;

use super::{BACK_OFF, Shared, accept_on_threads};
use crate::connection::{Connection, Need};
use crate::warden::lock;

/// The key of the event that ends the workers. A connection's key is its descriptor.
const DISMISSAL: u64 = u64::MAX;

struct Pool {
    epoll: OwnedFd,
    /// Each open connection, or `None` while a worker has it.
    connections: Mutex<HashMap<u64, Option<Connection<TcpStream>>>>,
}

pub fn run(shared: &Arc<Shared>, listener: &TcpListener, workers: usize) -> io::Result<()> {
    let pool = Pool { epoll: epoll::create(CreateFlags::CLOEXEC)?, connections: Mutex::default() };
    let dismissal = eventfd(0, EventfdFlags::CLOEXEC)?;
    epoll::add(&pool.epoll, &dismissal, EventData::new_u64(DISMISSAL), EventFlags::IN)?;
    thread::scope(|scope| {
        let hire = |_| thread::Builder::new().name("worker".into()).spawn_scoped(scope, || pool.work()).map(drop);
        let hired = (0..workers).try_for_each(hire);
        if hired.is_ok() {
            accept_on_threads(&shared.warden, shared.acceptors, || {
                pool.park(Connection::new(shared, listener.accept()?.0), true)
            });
            while !lock(&pool.connections).is_empty() {
                thread::sleep(BACK_OFF);
            }
        }
        rustix::io::write(&dismissal, &1_u64.to_ne_bytes())?;
        hired
    })
}

impl Pool {
    /// Leaves `connection` for whichever worker is free when input arrives.
    fn park(&self, connection: Connection<TcpStream>, is_new: bool) -> io::Result<()> {
        let seat = connection.seat().clone();
        let key = seat.socket.as_raw_fd() as u64;
        lock(&self.connections).insert(key, Some(connection));
        let arm = if is_new { epoll::add } else { epoll::modify };
        let armed = arm(&self.epoll, &seat.socket, EventData::new_u64(key), EventFlags::IN | EventFlags::ONESHOT);
        Ok(armed.inspect_err(|_| drop(lock(&self.connections).remove(&key)))?)
    }

    fn work(&self) {
        loop {
            let key = self.next_key();
            let Some(mut connection) = lock(&self.connections).get_mut(&key).and_then(Option::take) else { return };
            let mut need = connection.turn(Need::Input);
            while need == Need::Room {
                need = connection.turn(need);
            }
            if need == Need::Input {
                // A failure closes this connection, and concerns no other.
                let _ = self.park(connection, false);
            } else {
                // Before the close, which frees the key for another connection.
                lock(&self.connections).remove(&key);
            }
        }
    }

    fn next_key(&self) -> u64 {
        let mut events = [MaybeUninit::uninit()];
        let wait = || Ok(epoll::wait(&self.epoll, &mut events, None)?.0.first().map(|event| event.data.u64()));
        retry_on_intr(wait).ok().flatten().expect("a wait with no timeout on a valid epoll set should yield an event")
    }
}
