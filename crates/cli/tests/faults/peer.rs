//! One running program from `peers/`. Its commands are described there.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::LazyLock;

use rustix::process::Signal;
use tollfree_observe::Reason;

use crate::procfs::{self, Holdings};
use crate::support::{Counters, Process, eventually, launched_with, plain, run};

/// The interpreter itself. `python3` may be a script that starts several other programs first.
static PYTHON: LazyLock<String> =
    LazyLock::new(|| run(plain("python3").args(["-c", "import sys; print(sys.executable, end='')"])));

/// A file in `peers/`.
pub fn source(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/faults/peers").join(name)
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    /// Under `tollfree run`. After one round trip, its next call starts the handshake.
    Launched,
    /// The same, with this `NAME=VALUE` set by hand, and with its standard error among its answers.
    Configured(&'static str),
    Plain,
    Mock,
}

impl Kind {
    fn command(self) -> Command {
        let launched = |program| launched_with(&["--promote-after", "3"], program);
        let mut command = match self {
            Self::Launched => launched(PYTHON.as_str()),
            Self::Configured(_) => launched("sh"),
            Self::Plain | Self::Mock => plain(&*PYTHON),
        };
        if let Self::Configured(variable) = self {
            command.args(["-c", r#"export "$0"; exec "$@" 2>&1"#, variable, &PYTHON]);
        }
        command.arg("-SB").arg(source(if self == Self::Mock { "mock.py" } else { "peer.py" }));
        command
    }
}

pub struct Peer {
    pub process: Process,
    pub kind: Kind,
    /// What it held before it had a connection.
    pub at_first: Holdings,
    ledger: PathBuf,
}

impl Peer {
    pub fn start(kind: Kind, ledger: PathBuf) -> Self {
        fs::write(&ledger, [0; 16]).unwrap();
        Self { process: Process::start(kind.command().arg(&ledger)), kind, at_first: Holdings::default(), ledger }
    }

    /// Waits until it takes commands, and notes what it holds.
    pub fn record_holdings(&mut self) {
        self.must("record");
        self.at_first = Holdings::of(self.pid());
    }

    pub fn pid(&self) -> u32 {
        self.process.pid()
    }

    #[track_caller]
    pub fn ask(&mut self, command: &str) -> String {
        self.process.ask(command)
    }

    /// Has it do a command that must succeed.
    #[track_caller]
    pub fn must(&mut self, command: &str) {
        assert_eq!(self.ask(command), "ok", "{command}");
    }

    /// Has it start a command, and waits until that sleeps. The answer is the next [`Self::outcome`].
    #[track_caller]
    pub fn block_in(&mut self, command: &str) {
        self.must(&format!("begin {command}"));
        self.await_state('S');
    }

    #[track_caller]
    pub fn outcome(&mut self) -> String {
        self.process.line()
    }

    pub fn await_state(&self, state: char) {
        eventually(&format!("the peer is in state {state}"), || procfs::state(self.pid()) == state);
    }

    /// The bytes of the writes that have returned.
    pub fn sent(&self) -> u64 {
        self.tally(0)
    }

    /// The bytes that it has read and found right.
    pub fn received(&self) -> u64 {
        self.tally(1)
    }

    fn tally(&self, word: usize) -> u64 {
        u64::from_ne_bytes(fs::read(&self.ledger).unwrap().as_chunks().0[word])
    }

    pub fn kill(&self) {
        self.process.signal(Signal::KILL);
        eventually("the peer is dead", || self.process.has_ended());
    }

    pub fn stop(&self) {
        self.process.signal(Signal::STOP);
        self.await_state('T');
    }

    pub fn resume(&self) {
        self.process.signal(Signal::CONT);
    }

    pub fn counters(&self) -> Counters {
        Counters::of(&self.process)
    }

    /// The kernel may have one reset to report before it says that the pipe is broken.
    #[track_caller]
    pub fn assert_cannot_write(&mut self) {
        let error = self.ask("send");
        assert_eq!(if error == "ECONNRESET" { self.ask("send") } else { error }, "EPIPE");
    }

    /// The peer's connection is in the kernel for this reason, whatever a ring has carried before.
    #[track_caller]
    pub fn assert_reason(&self, reason: Reason) {
        let counters = self.counters();
        assert_eq!(counters.connections(Some(reason)), 1, "not {reason:?}: {counters:?}");
    }
}
