//! The `tollfree` command.

mod delivery;
mod demo;
mod failure;
mod preload;
mod run;
mod serve;

use std::process::ExitCode;

use clap::Parser;

use crate::failure::Failure;

/// Lets unmodified programs on one machine talk through shared memory instead of the kernel
#[derive(Parser)]
#[command(name = "tollfree", version)]
enum Command {
    /// Run a program, and move its busy local connections to shared memory
    ///
    /// Start both ends of a connection this way. With any other peer, it stays an ordinary connection.
    Run(run::Options),
    /// Compare an ordinary client and server on the kernel and under `run`
    Demo,
    /// Serve the files in a folder over HTTP
    Serve(serve::Options),
    #[command(hide = true)]
    DemoPeer(demo::Peer),
}

fn main() -> ExitCode {
    let outcome = match Command::try_parse() {
        Ok(Command::Run(options)) => run::run(&options).map(|never| match never {}),
        Ok(Command::Demo) => demo::compare().map_err(Failure::own),
        Ok(Command::Serve(options)) => serve::serve(&options),
        Ok(Command::DemoPeer(peer)) => peer.play().map_err(Failure::own),
        Err(usage) => {
            let printed = usage.print();
            return if usage.use_stderr() || printed.is_err() { failure::OWN.into() } else { ExitCode::SUCCESS };
        }
    };
    outcome.map_or_else(Failure::report, |()| ExitCode::SUCCESS)
}
