//! A server's life: bind, run, stop.

use std::fmt::Display;
use std::net::{SocketAddr, TcpListener};
use std::os::fd::RawFd;
use std::path::Path;
use std::sync::Arc;
use std::{io, thread};

use rustix::io::fcntl_dupfd_cloexec;
use rustix::process::{Resource, getrlimit};

use crate::files::Site;
use crate::models::{self, Shared};
use crate::reaper::{Reaper, Stage};
use crate::{Config, Model, listen};

/// A server that is listening. Connections queue until it is run.
pub struct Server {
    config: Config,
    shared: Arc<Shared>,
    listeners: Vec<TcpListener>,
    group: tollfree::Group,
}

/// Stops a server from another thread.
#[derive(Clone)]
pub struct Stopper(Arc<Reaper>);

impl Server {
    /// Checks `folder` and starts to listen. The number of connections is fitted to the present descriptor limit.
    pub fn bind(folder: &Path, config: Config) -> io::Result<Self> {
        let site = Site::new(folder).map_err(while_trying(format_args!("serve '{}'", folder.display())))?;
        let site = site.with_dotfiles(config.dotfiles);
        let loops = if matches!(config.model, Model::Cluster | Model::Async) { config.threads() } else { 1 };
        let listeners = listen::bind(config.listen, loops);
        let listeners = listeners.map_err(while_trying(format_args!("listen on {}", config.listen)))?;
        let most = if config.model == Model::Thread { config.threads() } else { usize::MAX };
        let most = most.min(affordable_connections(loops));
        grow_descriptor_table(&listeners[0], most);
        let acceptors = models::acceptors(most, loops);
        let capacity = (most + 1).saturating_sub(acceptors * loops).max(1);
        let senders = if config.model == Model::Pool { config.threads() } else { capacity };
        let reaper = Arc::new(Reaper::new(config.timeouts, capacity, senders));
        let group = models::cluster::group(loops, config.batch);
        Ok(Self { config, shared: Arc::new(Shared { site, reaper, acceptors }), listeners, group })
    }

    /// The address, with the port that the kernel chose if it was asked to.
    pub fn local_addr(&self) -> io::Result<SocketAddr> {
        self.listeners[0].local_addr()
    }

    /// A way to make [`Self::run`] return.
    pub fn stopper(&self) -> Stopper {
        Stopper(self.shared.reaper.clone())
    }

    /// The calls that fibers have made, and the crossings that carried them. Only [`Model::Cluster`] has any.
    pub fn counters(&self) -> tollfree::Counters {
        self.group.counters()
    }

    /// Serves until it has been stopped and the last connection has ended.
    pub fn run(self) -> io::Result<()> {
        let Self { config, shared, listeners, group } = self;
        let reaper = &shared.reaper;
        let outcome = thread::scope(|scope| {
            thread::Builder::new().name("reaper".into()).spawn_scoped(scope, || reaper.run(&listeners))?;
            let _end_reaper = reaper.on_drop(Stage::Ended);
            match config.model {
                Model::Cluster => models::cluster::run(&shared, &listeners, group),
                Model::Thread => models::thread::run(&shared, &listeners[0]),
                Model::Pool => models::pool::run(&shared, &listeners[0], config.threads()),
                Model::Async => models::event_loop::run(&shared, &listeners),
            }
        });
        outcome.map_err(while_trying("run the server's threads"))
    }
}

impl Stopper {
    /// Refuses new connections, closes idle ones, and gives requests in progress their grace.
    pub fn stop(&self) {
        self.0.advance(Stage::Draining);
    }

    /// Aborts every connection.
    pub fn stop_now(&self) {
        self.0.advance(Stage::Aborting);
    }
}

/// Leaves descriptors for the threads' own use, and a quarter of the rest for files.
fn affordable_connections(loops: usize) -> usize {
    let limit = getrlimit(Resource::Nofile).current.and_then(|limit| limit.try_into().ok()).unwrap_or(usize::MAX);
    (limit.saturating_sub(12 + 4 * loops) / 4 * 3).max(1)
}

/// Once a process has several threads, each doubling of its table waits for an RCU grace period, which stalls the
/// thread that accepts for many milliseconds. The table never shrinks, and costs 8 bytes a place.
fn grow_descriptor_table(any: &TcpListener, places: usize) {
    // Failing costs only that time.
    let _ = fcntl_dupfd_cloexec(any, places.min(u16::MAX.into()) as RawFd);
}

fn while_trying(action: impl Display) -> impl FnOnce(io::Error) -> io::Error {
    move |error| io::Error::new(error.kind(), format!("cannot {action}: {error}"))
}
