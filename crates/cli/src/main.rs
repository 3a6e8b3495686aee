//! The `tollfree` command.

mod delivery;
mod demo;
mod environment;
mod failure;
mod install;
mod preload;
mod run;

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
    /// Copy the command, its library, manual pages and shell completions to a prefix
    ///
    /// Each file is replaced by a rename, so running programs keep the library that they have loaded. If DESTDIR is
    /// set, the files go under that folder. Their paths are printed.
    Install(install::Options),
    /// Print the variables that `run` sets, for a shell or a systemd unit
    Env(environment::Options),
    #[command(hide = true)]
    DemoPeer(demo::Peer),
}

fn main() -> ExitCode {
    let outcome = match Command::try_parse() {
        Ok(Command::Run(options)) => run::run(&options).map(|never| match never {}),
        Ok(Command::Demo) => demo::compare().map_err(Failure::own),
        Ok(Command::Install(options)) => install::install(&options),
        Ok(Command::Env(options)) => environment::print(&options),
        Ok(Command::DemoPeer(peer)) => peer.play().map_err(Failure::own),
        Err(usage) => {
            let printed = usage.print();
            return if usage.use_stderr() || printed.is_err() { failure::OWN.into() } else { ExitCode::SUCCESS };
        }
    };
    outcome.map_or_else(Failure::report, |()| ExitCode::SUCCESS)
}
