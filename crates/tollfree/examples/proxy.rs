//! A TCP proxy: `proxy LISTEN UPSTREAM`.
//!
//! It passes on half-closes and resets, and keep-alive finds peers that have vanished. On `SIGTERM` or `SIGINT` it stops
//! accepting, gives its connections 30 seconds to end, and exits with status 0.

use std::io::{self, Read, Write};
use std::net::Shutdown;
use std::process::ExitCode;
use std::time::Duration;

use tollfree::net::{TcpListener, TcpStream};
use tollfree::signal::{SIGINT, SIGTERM, Signals};

const CONNECT_TIME: Duration = Duration::from_secs(10);
const KEEPALIVE: Duration = Duration::from_secs(60);
const DRAIN_TIME: Duration = Duration::from_secs(30);

fn main() -> ExitCode {
    let [listen, upstream] = &Vec::from_iter(std::env::args().skip(1))[..] else {
        eprintln!("usage: proxy LISTEN UPSTREAM, each as HOST:PORT");
        return ExitCode::from(2);
    };
    run(listen, upstream).map_err(|error| eprintln!("proxy: {error}")).map_or(ExitCode::FAILURE, |()| ExitCode::SUCCESS)
}

/// Serves until a signal has come and the connections have ended.
#[allow(unsafe_code)] // `Group::run`.
pub fn run(listen: &str, upstream: &str) -> io::Result<()> {
    // SAFETY: no fiber waits while a thread-local refers to its stack.
    unsafe { tollfree::Group::new().name("proxy").run(|_| serve(listen, upstream)) }?.into_iter().collect()
}

fn serve(listen: &str, upstream: &str) -> io::Result<()> {
    let signals = Signals::new([SIGTERM, SIGINT])?;
    let listener = TcpListener::bind(listen)?;
    println!("listening on {}", listener.local_addr()?);
    // Nobody may be reading any more, and `println!` would then panic.
    let report = |error| _ = writeln!(io::stderr(), "proxy: {error}");
    tollfree::supervise(report, |connections| {
        while let Some(accepted) = tollfree::select! { accepted = &listener => Some(accepted), _ = &signals => None }? {
            if let Err(error) = accepted.and_then(|(client, _)| connections.spawn(move || relay(&client, upstream))) {
                // There may be no descriptor or stack until another connection ends.
                report(error);
                tollfree::sleep(Duration::from_millis(100))?;
            }
        }
        drop(listener);
        _ = writeln!(io::stdout(), "draining");
        let cut_off = connections.drain(DRAIN_TIME);
        _ = writeln!(io::stdout(), "cut off {cut_off} connections");
        Ok(())
    })
}

fn relay(client: &TcpStream, upstream: &str) -> io::Result<()> {
    // After a failure, a clean end would tell a peer that it has had everything.
    let reset = |stream: &TcpStream| _ = stream.set_linger(Some(Duration::ZERO));
    let server =
        &tollfree::with_timeout(CONNECT_TIME, || TcpStream::connect(upstream)).inspect_err(|_| reset(client))?;
    let outcome = tollfree::scope(|directions| {
        for stream in [client, server] {
            stream.set_nodelay(true)?;
            stream.set_keepalive(Some(KEEPALIVE))?;
        }
        directions.spawn(|| forward(server, client))?;
        forward(client, server)
    });
    outcome.inspect_err(|_| [client, server].into_iter().for_each(reset))
}

fn forward(mut from: &TcpStream, mut to: &TcpStream) -> io::Result<()> {
    let mut buffer = vec![0; 4 << 10];
    loop {
        let count = from.read(&mut buffer)?;
        if count == 0 {
            return to.shutdown(Shutdown::Write);
        }
        to.write_all(&buffer[..count])?;
        if count == buffer.len() && count < 256 << 10 {
            buffer.resize(4 * count, 0);
        }
    }
}
