//! `tollfree serve`: the options, the signals and the one line of output. The server itself is `tollfree-httpd`.

use std::io::{self, Write};
use std::net::{Ipv4Addr, SocketAddr, ToSocketAddrs};
use std::num::NonZero;
use std::path::PathBuf;
use std::thread;

use clap::{Args, ValueEnum};
use signal_hook::consts::{SIGINT, SIGTERM};
use signal_hook::iterator::Signals;
use tollfree_httpd::{Config, Server, Stopper};

use crate::failure::Failure;

const MAX_COUNT: usize = 10_000;

/// What follows `tollfree serve`.
#[derive(Args)]
pub struct Options {
    /// The folder to serve
    #[arg(value_name = "DIR")]
    folder: PathBuf,

    /// Where to listen; 0.0.0.0:PORT is open to other machines, and port 0 picks a free one
    #[arg(long, value_name = "ADDR:PORT", default_value_t = Config::default().listen, value_parser = address)]
    listen: SocketAddr,

    /// How connections are spread over threads
    #[arg(long, default_value = "cluster", ignore_case = true)]
    model: Model,

    /// How many threads serve [default: one for each CPU; 200 for pool; at most 10000 for thread]
    #[arg(long, value_name = "N", allow_negative_numbers = true, value_parser = count)]
    threads: Option<NonZero<usize>>,

    /// Let cluster wait up to 4 ms for N calls to complete together [default: follow the load]
    #[arg(long, value_name = "N", allow_negative_numbers = true, value_parser = count)]
    batch: Option<NonZero<usize>>,

    /// Also serve names that start with a dot, such as .git and .env; .well-known is always served
    #[arg(long)]
    dotfiles: bool,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Model {
    /// A fiber for each connection, with system calls that enter the kernel together
    Cluster,
    /// A thread for each connection
    Thread,
    /// A fixed set of threads, each answering one connection at a time
    Pool,
    /// An event loop on each thread
    Async,
}

/// Returns once a signal has stopped the server.
pub fn serve(options: &Options) -> Result<(), Failure> {
    let &Options { ref folder, listen, model, threads, batch, dotfiles } = options;
    if batch.is_some() && model != Model::Cluster {
        return Err(Failure::own("--batch applies only to --model cluster"));
    }
    let model = match model {
        Model::Cluster => tollfree_httpd::Model::Cluster,
        Model::Thread => tollfree_httpd::Model::Thread,
        Model::Pool => tollfree_httpd::Model::Pool,
        Model::Async => tollfree_httpd::Model::Async,
    };
    // If the limit cannot be raised, the server takes fewer connections.
    crate::descriptors::raise_limit();

    let server = Server::bind(folder, Config { listen, model, threads, batch, dotfiles, ..Config::default() });
    let server = server.map_err(Failure::own)?;
    stop_on_signals(server.stopper()).map_err(|error| Failure::own(format!("cannot watch for signals: {error}")))?;
    // Serving does not depend on anyone reading this.
    let _ = writeln!(
        io::stdout(),
        "Serving {} at http://{}/",
        folder.display(),
        server.local_addr().map_err(Failure::own)?
    );
    server.run().map_err(Failure::own)
}

fn stop_on_signals(stopper: Stopper) -> io::Result<()> {
    let mut signals = Signals::new([SIGINT, SIGTERM])?;
    let watch = move || {
        let mut signals = signals.forever();
        signals.next();
        stopper.stop();
        signals.next();
        stopper.stop_now();
    };
    thread::Builder::new().name("signals".into()).spawn(watch).map(drop)
}

fn address(text: &str) -> Result<SocketAddr, String> {
    let text = text.trim();
    if let Ok(port) = text.parse::<u16>() {
        return Ok((Ipv4Addr::LOCALHOST, port).into());
    }
    let parts = text.rsplit_once(':').and_then(|(host, port)| Some((host, port.parse::<u16>().ok()?)));
    match parts {
        Some(("" | "*", port)) => {
            Err(format!("write 127.0.0.1:{port} for this machine alone, or 0.0.0.0:{port} for all"))
        }
        Some((host, _)) if text.parse::<SocketAddr>().is_ok() || !host.contains([':', '/', '[']) => {
            let found = text.to_socket_addrs().map_err(|error| format!("cannot find the host '{host}': {error}"))?;
            found.min_by_key(SocketAddr::is_ipv6).ok_or_else(|| format!("the host '{host}' has no address"))
        }
        _ => Err("expected an address and a port up to 65535, such as 127.0.0.1:8080 or [::1]:8080".into()),
    }
}

fn count(text: &str) -> Result<NonZero<usize>, String> {
    let count = text.trim().parse().ok().filter(|count: &NonZero<usize>| count.get() <= MAX_COUNT);
    count.ok_or_else(|| format!("expected a whole number from 1 to {MAX_COUNT}"))
}
