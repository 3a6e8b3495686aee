//! The `tollfree` command.

mod advice;
mod ctl;
mod delivery;
mod demo;
mod descriptors;
mod doctor;
mod environment;
mod failure;
mod gateway;
mod inspect;
mod install;
mod launch;
mod preload;
mod run;
mod serve;
mod stat;
mod survey;
mod tap;
mod text;
mod top;
mod trace;

use std::env;
use std::ffi::OsString;
use std::process::ExitCode;

use clap::{CommandFactory, Parser};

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
    /// List the local pairs that talk, and estimate what launching them would save
    ///
    /// Nothing needs to be launched, and nothing is restarted. As root it also sees other users' processes and containers.
    Survey(survey::Options),
    /// Show the connections and groups of a service or of the whole host
    Stat(stat::Options),
    /// Show every process that uses tollfree, live
    Top(top::Options),
    /// Switch tollfree off or on in a running service or on the whole host, or change a setting
    #[command(after_help = ctl::KEYS)]
    Ctl(ctl::Options),
    /// Say whether a service gains and, if not, why and what to do about it
    ///
    /// The verdict is gaining, partial, unknown or no-gain. The status is 1 for no-gain.
    Doctor(doctor::Options),
    /// Record what a running process does, for Perfetto
    Trace(trace::Options),
    /// Capture what a service reads and writes on its sockets, promoted or not, for Wireshark or tshark
    ///
    /// It takes the right to trace the processes. They never wait for it: what it misses is reported as a gap.
    Tap(tap::Options),
    /// Carry launched programs' busy connections to other hosts, many writes in one message
    ///
    /// Run one on each host, as any user, with the same TOLLFREE_SECRET of 16 or more characters. Programs find it in the
    /// rendezvous folder. SIGTERM returns every connection to the kernel and stops it, and SIGHUP reads --peers again.
    /// Nothing that it carries is encrypted.
    Gateway(gateway::Options),
    /// Serve the files in a folder over HTTP
    Serve(serve::Options),
    /// Start the nodes of a job on several hosts, over ssh
    ///
    /// Each gets its number, the place where they meet and the job's secret, as `tollfree::mem::Nodes` expects them.
    /// The status is that of the first node that fails.
    Launch(launch::Options),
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

/// The command line, with `tollfree -- PROGRAM` as `tollfree run -- PROGRAM`. That is how Podman calls a container's init.
fn arguments() -> Vec<OsString> {
    let mut arguments = Vec::from_iter(env::args_os());
    if arguments.get(1).is_some_and(|first| first == "--") {
        arguments.insert(1, "run".into());
    }
    arguments
}

#[allow(unsafe_code)] // Only here is it known that the process has one thread.
fn main() -> ExitCode {
    let outcome = match Command::try_parse_from(arguments()) {
        // SAFETY: no thread has been started.
        Ok(Command::Run(options)) => unsafe { run::run(&options) }.map(|never| match never {}),
        Ok(Command::Demo) => demo::compare().map_err(Failure::own),
        Ok(Command::Survey(options)) => survey::survey(&options).map_err(Failure::own),
        Ok(Command::Stat(options)) => stat::show(&options).map_err(Failure::own),
        Ok(Command::Top(options)) => top::watch(&options).map_err(Failure::own),
        Ok(Command::Ctl(options)) => ctl::apply(&options).map_err(Failure::own),
        // SAFETY: no thread has been started.
        Ok(Command::Doctor(options)) => return unsafe { doctor::examine(&options) }.unwrap_or_else(Failure::report),
        Ok(Command::Trace(options)) => trace::record(&options).map_err(Failure::own),
        Ok(Command::Tap(options)) => tap::capture(&options).map_err(Failure::own),
        Ok(Command::Gateway(options)) => gateway::serve(&options).map_err(Failure::own),
        Ok(Command::Serve(options)) => serve::serve(&options),
        Ok(Command::Launch(options)) => return launch::launch(&options).unwrap_or_else(Failure::report),
        Ok(Command::Install(options)) => install::install(&options, &Command::command()),
        Ok(Command::Env(options)) => environment::print(&options),
        Ok(Command::DemoPeer(peer)) => peer.play().map_err(Failure::own),
        Err(usage) => {
            let printed = usage.print();
            return if usage.use_stderr() || printed.is_err() { failure::OWN.into() } else { ExitCode::SUCCESS };
        }
    };
    outcome.map_or_else(Failure::report, |()| ExitCode::SUCCESS)
}
