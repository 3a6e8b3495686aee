//! The four thread models. Each accepts connections and gives them turns, and knows nothing of HTTP.

pub mod cluster;
pub mod event_loop;
pub mod pool;
pub mod thread;

use std::io;
use std::net::{TcpListener, TcpStream};
use std::sync::Arc;
use std::thread::Builder;
use std::time::Duration;

use rustix::io::Errno;
use rustix::net::{SocketFlags, accept_with};

use crate::files::Site;
use crate::reaper::Reaper;

/// How long accepting pauses when the server is short of something. Clients wait in the listener's queue meanwhile.
const BACK_OFF: Duration = Duration::from_millis(10);

/// The most fibers or threads that accept from one listener. Under load each gets no more turns than a connection does,
/// so a single one would leave a burst of clients in the queue for seconds.
const MAX_ACCEPTORS: usize = 64;

/// What all threads of a server use.
pub struct Shared {
    pub site: Site,
    pub reaper: Arc<Reaper>,
    /// The most for each listener.
    pub acceptors: usize,
}

/// How many acceptors each listener gets. Those that are waiting when the server fills up each accept one client more.
pub fn acceptors(connections: usize, listeners: usize) -> usize {
    (connections / 8 / listeners).clamp(1, MAX_ACCEPTORS)
}

/// Repeats `accept` until the server stops, on `count` threads, of which the caller is one.
fn accept_on_threads(reaper: &Reaper, count: usize, accept: impl Fn() -> io::Result<()> + Sync) {
    let keep_accepting = || {
        while !reaper.is_stopping() {
            accept_or_back_off(reaper, &accept);
        }
    };
    std::thread::scope(|scope| {
        for _ in 1..count {
            // Fewer will do.
            let _ = Builder::new().name("acceptor".into()).spawn_scoped(scope, keep_accepting);
        }
        keep_accepting();
    });
}

/// `accept` accepts one connection, with a blocking call.
fn accept_or_back_off(reaper: &Reaper, accept: impl FnOnce() -> io::Result<()>) {
    if reaper.is_full() || accept().is_err_and(|error| !concerns_one_client(&error)) {
        // The sleep fails only for a fiber that is cancelled or has a deadline.
        let _ = tollfree::sleep(BACK_OFF);
    }
}

/// For models that wait in epoll. Like their waits, this bypasses libc, so `tollfree run` leaves the connection in the
/// kernel, where those waits can see it.
fn accept_nonblocking(listener: &TcpListener) -> io::Result<TcpStream> {
    Ok(accept_with(listener, SocketFlags::CLOEXEC | SocketFlags::NONBLOCK)?.into())
}

/// Whether the next `accept` may well succeed at once. A lack of descriptors, memory or threads takes time to pass.
fn concerns_one_client(error: &io::Error) -> bool {
    matches!(Errno::from_io_error(error), Some(Errno::CONNABORTED | Errno::PROTO | Errno::INTR))
}
