//! A fiber for each connection. It runs the same blocking code as a thread does, but its calls are batched.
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

use super::{Shared, accept_or_back_off};
use crate::connection::Connection;
use crate::reaper::Stage;

/// The longest wait for a batch of a fixed size to fill.
const BATCH_TIMEOUT: Duration = Duration::from_millis(4);
const CONNECTIONS_PER_ACCEPTOR: usize = 2;

/// The fibers that accept from one thread's listener, and the count of the connections that they have started.
struct Acceptors {
    shared: Arc<Shared>,
    listener: Arc<TcpListener>,
    count: Cell<usize>,
    connections: Cell<usize>,
}

pub fn group(threads: usize, batch: Option<NonZero<usize>>) -> Group {
    let wait = batch.map_or_else(Wait::adaptive, |count| Wait::some(count.get(), BATCH_TIMEOUT));
    Group::new().name("serve").clients(threads).wait(wait)
}

pub fn run(shared: &Arc<Shared>, listeners: &[std::net::TcpListener], group: Group) -> io::Result<()> {
    let share = |listener: &std::net::TcpListener| Ok(Arc::new(listener.try_clone()?.into()));
    let listeners = listeners.iter().map(share).collect::<io::Result<Vec<_>>>()?;
    let client = |index: usize| {
        Acceptors::start(shared, &listeners[index]).inspect_err(|_| shared.reaper.advance(Stage::Aborting))
    };
    // SAFETY: nothing in this crate uses a thread-local, or holds one of std's locks across a call that can park.
    unsafe { group.run(client) }?.into_iter().collect()
}

impl Acceptors {
    fn start(shared: &Arc<Shared>, listener: &Arc<TcpListener>) -> io::Result<()> {
        let (shared, listener) = (shared.clone(), listener.clone());
        Rc::new(Self { shared, listener, count: Cell::new(0), connections: Cell::new(0) }).add_acceptor()
    }

    /// A fiber accepts one client in each batch, and batches grow with the connections. While those are few, more
    /// acceptors taking turns would look like load to the adaptive mode, which would wait in vain for a full batch.
    fn acceptors_wanted(&self) -> usize {
        (self.connections.get() / CONNECTIONS_PER_ACCEPTOR).clamp(1, self.shared.acceptors)
    }

    /// The kernel wakes one acceptor for each client. If that one fails, as for lack of a descriptor, the others sleep
    /// on. So none may end while a client is queued.
    fn can_spare_an_acceptor(&self) -> bool {
        self.count.get() > self.acceptors_wanted()
            && poll(&mut [PollFd::new(&*self.listener, PollFlags::IN)], Some(&Timespec::default())) == Ok(0)
    }

    fn add_acceptor(self: &Rc<Self>) -> io::Result<()> {
        let this = self.clone();
        tollfree::spawn(move || {
            while !this.shared.reaper.is_stopping() && !this.can_spare_an_acceptor() {
                accept_or_back_off(&this.shared.reaper, || this.accept_one());
            }
            this.count.update(|count| count - 1);
        })?;
        self.count.update(|count| count + 1);
        Ok(())
    }

    fn accept_one(self: &Rc<Self>) -> io::Result<()> {
        let (connection, this) = (Connection::new(&self.shared, self.listener.accept()?.0), self.clone());
        tollfree::spawn(move || {
            connection.serve();
            this.connections.update(|count| count - 1);
        })?;
        self.connections.update(|count| count + 1);
        if self.count.get() < self.acceptors_wanted() { self.add_acceptor() } else { Ok(()) }
    }
}
