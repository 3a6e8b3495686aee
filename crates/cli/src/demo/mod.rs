//! `tollfree demo`: the same client and server, first on the kernel and then under `run`.

mod crowding;
mod measurement;
mod peer;
mod process;
mod report;
mod tcp_info;
mod workload;

use std::io::{self, Write};

use self::measurement::{Measurement, Pass};
pub use self::peer::Peer;
use self::process::{Process, Route};

/// Runs both passes, and prints them side by side.
pub fn compare() -> io::Result<()> {
    writeln!(io::stderr(), "An ordinary client and server, two processes on loopback TCP:")?;
    let before = crowding::Reading::take();
    let kernel = pass(Route::Kernel, "on the kernel", 1)?;
    let launched = pass(Route::Launched, "under `tollfree run`", 3)?;
    let remark = before.and_then(|before| before.remark()).map(|remark| remark + "\n").unwrap_or_default();
    io::stdout().write_all((report::render(&kernel, &launched) + &remark).as_bytes())
}

fn pass(route: Route, label: &str, first_step: u8) -> io::Result<Pass> {
    let server = Process::start(route, "server", None)?;
    let client = Process::start(route, "client", Some(&server.next_line()?))?;
    let measure = |step: u8, work: &str| -> io::Result<Measurement> {
        writeln!(io::stderr(), "  [{step}/4] {work} {label}")?;
        client.next_line()?.parse()
    };
    let pass = Pass {
        round_trips: measure(first_step, "64-byte round trips")?,
        stream: measure(first_step + 1, "a stream of 64 KiB blocks")?,
    };
    client.finish()?;
    server.finish()?;
    Ok(pass)
}
