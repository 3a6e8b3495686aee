//! A fiber for each connection. It runs the same blocking code as a thread does, but its calls cross in company.
#![expect(unsafe_code, reason = "`Group::run`")]

use std::cell::Cell;
use std::io;
use std::num::NonZero;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use tollfree::net::TcpListener;
use tollfree::{Group, Wait};

use super::{Shared, admit_or_rest};
use crate::connection::Connection;
use crate::warden::Stage;

/// The longest wait for a batch of a fixed size to fill.
const BATCH_TIMEOUT: Duration = Duration::from_millis(4);
const CONNECTIONS_PER_ACCEPTOR: usize = 2;

/// One thread's listener, and how many fibers it has of each kind.
struct Door {
    shared: Arc<Shared>,
    listener: Arc<TcpListener>,
    acceptors: Cell<usize>,
    connections: Cell<usize>,
}

pub fn group(threads: usize, batch: Option<NonZero<usize>>) -> Group {
    let wait = batch.map_or_else(Wait::adaptive, |count| Wait::some(count.get(), BATCH_TIMEOUT));
    Group::new().name("serve").clients(threads).wait(wait)
}

pub fn run(shared: &Arc<Shared>, listeners: &[std::net::TcpListener], group: Group) -> io::Result<()> {
    let share = |listener: &std::net::TcpListener| Ok(Arc::new(listener.try_clone()?.into()));
    let listeners = listeners.iter().map(share).collect::<io::Result<Vec<_>>>()?;
    let client =
        |index: usize| Door::open(shared, &listeners[index]).inspect_err(|_| shared.warden.advance(Stage::Cutting));
    // SAFETY: nothing in this crate uses a thread-local, or holds one of std's locks across a call that can park.
    unsafe { group.run(client) }?.into_iter().collect()
}

impl Door {
    fn open(shared: &Arc<Shared>, listener: &Arc<TcpListener>) -> io::Result<()> {
        let (shared, listener) = (shared.clone(), listener.clone());
        Rc::new(Self { shared, listener, acceptors: Cell::new(0), connections: Cell::new(0) }).add_acceptor()
    }

    /// A fiber accepts one client in each batch, and batches grow with the connections. While those are few, more
    /// acceptors taking turns would look like a crowd to the adaptive mode, which would wait for company in vain.
    fn acceptors_wanted(&self) -> usize {
        (self.connections.get() / CONNECTIONS_PER_ACCEPTOR).clamp(1, self.shared.acceptors)
    }

    /// The kernel wakes one acceptor for each client. If that one fails, as for lack of a descriptor, the others sleep
    /// on. So none may leave while a client is queued.
    fn can_spare_an_acceptor(&self) -> bool {
        self.acceptors.get() > self.acceptors_wanted()
            && poll(&mut [PollFd::new(&*self.listener, PollFlags::IN)], Some(&Timespec::default())) == Ok(0)
    }

    fn add_acceptor(self: &Rc<Self>) -> io::Result<()> {
        let door = self.clone();
        tollfree::spawn(move || {
            while !door.shared.warden.is_stopping() && !door.can_spare_an_acceptor() {
                admit_or_rest(&door.shared.warden, || door.admit());
            }
            door.acceptors.update(|count| count - 1);
        })?;
        self.acceptors.update(|count| count + 1);
        Ok(())
    }

    fn admit(self: &Rc<Self>) -> io::Result<()> {
        let (connection, door) = (Connection::new(&self.shared, self.listener.accept()?.0), self.clone());
        tollfree::spawn(move || {
            connection.serve();
            door.connections.update(|count| count - 1);
        })?;
        self.connections.update(|count| count + 1);
        if self.acceptors.get() < self.acceptors_wanted() { self.add_acceptor() } else { Ok(()) }
    }
}
