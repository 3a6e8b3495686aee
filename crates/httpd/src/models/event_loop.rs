//! The `async` model: an event loop on each thread, with non-blocking sockets and level-triggered epoll.

use std::net::{TcpListener, TcpStream};
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::time::Instant;
use std::{io, panic, thread};

use rustix::buffer::spare_capacity;
use rustix::event::epoll::{self, CreateFlags, EventData, EventFlags};
use rustix::io::Errno;
use slab::Slab;

use super::{BACK_OFF, Shared, accept_nonblocking, concerns_one_client};
use crate::connection::{Connection, Need};
use crate::reaper::Stage;

/// The listener's key. A connection's key is its place in the slab.
const LISTENER: u64 = u64::MAX;
const EVENTS_PER_WAIT: usize = 512;
const ACCEPTS_PER_EVENT: usize = 64;

struct Loop<'a> {
    shared: &'a Arc<Shared>,
    listener: &'a TcpListener,
    epoll: OwnedFd,
    connections: Slab<(Connection<TcpStream>, Need)>,
    /// When the listener is due back in the epoll set, if it is out.
    resumption: Option<Instant>,
}

pub fn run(shared: &Arc<Shared>, listeners: &[TcpListener]) -> io::Result<()> {
    let give_up = |_: &io::Error| shared.reaper.advance(Stage::Aborting);
    let loops = listeners.iter().map(|listener| Loop::new(shared, listener)).collect::<io::Result<Vec<_>>>()?;
    thread::scope(|scope| {
        let start = |one| {
            thread::Builder::new().name("loop".into()).spawn_scoped(scope, move || Loop::run(one).inspect_err(give_up))
        };
        let loops = loops.into_iter().map(start).collect::<io::Result<Vec<_>>>().inspect_err(give_up)?;
        loops.into_iter().try_for_each(|thread| thread.join().unwrap_or_else(|panic| panic::resume_unwind(panic)))
    })
}

impl<'a> Loop<'a> {
    fn new(shared: &'a Arc<Shared>, listener: &'a TcpListener) -> io::Result<Self> {
        listener.set_nonblocking(true)?;
        let epoll = epoll::create(CreateFlags::CLOEXEC)?;
        Ok(Self { shared, listener, epoll, connections: Slab::new(), resumption: Some(Instant::now()) })
    }

    fn run(mut self) -> io::Result<()> {
        let mut events = Vec::with_capacity(EVENTS_PER_WAIT);
        while !(self.shared.reaper.is_stopping() && self.connections.is_empty()) {
            if self.resumption.is_some_and(|due| due <= Instant::now())
                && epoll::add(&self.epoll, self.listener, EventData::new_u64(LISTENER), EventFlags::IN).is_ok()
            {
                self.resumption = None;
            }
            let timeout = self.resumption.and_then(|_| BACK_OFF.try_into().ok());
            match epoll::wait(&self.epoll, spare_capacity(&mut events), timeout.as_ref()) {
                Ok(_) | Err(Errno::INTR) => {}
                Err(error) => return Err(error.into()),
            }
            for event in events.drain(..) {
                match event.data.u64() {
                    LISTENER => self.accept()?,
                    key => self.handle_event(key as usize),
                }
            }
        }
        Ok(())
    }

    fn accept(&mut self) -> io::Result<()> {
        for _ in 0..ACCEPTS_PER_EVENT {
            if self.shared.reaper.is_full() {
                return self.pause_accepting();
            }
            match self.accept_one() {
                Ok(()) => {}
                Err(error) if error.kind() == io::ErrorKind::WouldBlock || concerns_one_client(&error) => break,
                Err(_) => return self.pause_accepting(),
            }
        }
        Ok(())
    }

    fn pause_accepting(&mut self) -> io::Result<()> {
        self.resumption = Some(Instant::now() + BACK_OFF);
        Ok(epoll::delete(&self.epoll, self.listener)?)
    }

    fn accept_one(&mut self) -> io::Result<()> {
        let socket = accept_nonblocking(self.listener)?;
        epoll::add(&self.epoll, &socket, EventData::new_u64(self.connections.vacant_key() as u64), EventFlags::IN)?;
        self.connections.insert((Connection::new(self.shared, socket), Need::Input));
        Ok(())
    }

    fn handle_event(&mut self, key: usize) {
        let (connection, need) = &mut self.connections[key];
        let met = *need;
        *need = connection.turn(met);
        let watch =
            |flags| epoll::modify(&self.epoll, &connection.handle().socket, EventData::new_u64(key as u64), flags);
        let goes_on = match *need {
            Need::Input => met == Need::Input || watch(EventFlags::IN).is_ok(),
            Need::Room => met == Need::Room || watch(EventFlags::OUT).is_ok(),
            Need::Nothing => false,
        };
        if !goes_on {
            // A close leaves the entry behind while a child of this process, between `fork` and `exec`, has a copy.
            let _ = epoll::delete(&self.epoll, &connection.handle().socket);
            self.connections.remove(key);
        }
    }
}
