//! The hidden subcommand that plays the demo's client or server, and reports on its standard output.

use std::io::{self, Write};
use std::net::{Ipv4Addr, TcpListener, TcpStream};
use std::os::unix::process::parent_id;

use clap::{Args, Subcommand};
use rustix::process::{Signal, set_parent_process_death_signal};

use super::workload::Work;

const SCRIPT: [Work; 2] = [Work::RoundTrips, Work::Stream];

/// What follows `tollfree demo-peer`.
#[derive(Args)]
pub struct Peer {
    /// The process id of the demo
    parent: u32,
    #[command(subcommand)]
    role: Role,
}

#[derive(Subcommand)]
enum Role {
    Server,
    Client { port: u16 },
}

impl Peer {
    /// Plays the role to its end, or until the demo dies.
    pub fn play(self) -> io::Result<()> {
        set_parent_process_death_signal(Some(Signal::KILL))?;
        // The signal covers only a death from now on.
        if parent_id() != self.parent {
            return Err(io::Error::other("the demo has ended"));
        }
        match self.role {
            Role::Server => {
                let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?;
                writeln!(io::stdout(), "{}", listener.local_addr()?.port())?;
                SCRIPT.into_iter().try_for_each(|work| work.serve(listener.accept()?.0))
            }
            Role::Client { port } => SCRIPT.into_iter().try_for_each(|work| {
                let measurement = work.measure(TcpStream::connect((Ipv4Addr::LOCALHOST, port))?)?;
                writeln!(io::stdout(), "{measurement}")
            }),
        }
    }
}
