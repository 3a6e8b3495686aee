//! What can be chosen about a server.

use std::net::{Ipv4Addr, SocketAddr};
use std::num::NonZero;
use std::thread;
use std::time::Duration;

/// How connections are spread over threads.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Model {
    /// A fiber for each connection. The fibers of a thread enter the kernel together.
    #[default]
    Cluster,
    /// A thread for each connection.
    Thread,
    /// A fixed set of threads, each of which answers one connection at a time, however long that takes.
    Pool,
    /// Event loops on epoll.
    Async,
}

/// A server's settings.
#[derive(Clone, Debug)]
pub struct Config {
    /// Where to listen. Port 0 asks the kernel for a free one.
    pub listen: SocketAddr,
    /// The thread model.
    pub model: Model,
    /// Threads of `Cluster` and `Async`, workers of `Pool`, or the most that `Thread` runs at once.
    pub threads: Option<NonZero<usize>>,
    /// Makes `Cluster` wait for this many calls to complete, instead of following the load.
    pub batch: Option<NonZero<usize>>,
    /// Whether names that start with a dot are served. `.well-known` always is.
    pub dotfiles: bool,
    /// How long clients may take.
    pub timeouts: Timeouts,
}

/// How long clients may take. Each may be overrun by a tenth of the shortest.
#[derive(Clone, Copy, Debug)]
pub struct Timeouts {
    /// For a new connection's first byte, and from a request's first byte to its last.
    pub request: Duration,
    /// Between a response and the next request.
    pub idle: Duration,
    /// For a client to read any more of a response. One whose reads cannot be seen gets longer.
    pub response: Duration,
    /// For a client to close, once it has been told that no more will be answered.
    pub linger: Duration,
    /// For requests in progress when the server is stopped.
    pub grace: Duration,
}

impl Config {
    pub(crate) fn threads(&self) -> usize {
        let default = || match self.model {
            Model::Cluster | Model::Async => cpus(),
            Model::Pool => 200,
            // A thread takes four mappings, and by default a process may have 65,530.
            Model::Thread => 10_000,
        };
        self.threads.map_or_else(default, NonZero::get)
    }
}

impl Default for Config {
    fn default() -> Self {
        let listen = (Ipv4Addr::LOCALHOST, 8080).into();
        Self {
            listen,
            model: Model::default(),
            threads: None,
            batch: None,
            dotfiles: false,
            timeouts: Timeouts::default(),
        }
    }
}

impl Default for Timeouts {
    fn default() -> Self {
        let [request, idle, response, linger, grace] = [10, 30, 60, 5, 10].map(Duration::from_secs);
        Self { request, idle, response, linger, grace }
    }
}

/// How many CPUs this process may use.
pub(crate) fn cpus() -> usize {
    thread::available_parallelism().map_or(1, NonZero::get)
}
