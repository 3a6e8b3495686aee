//! Starts the demo's client and server, listens to them and never leaves one running.

use std::io::{self, BufRead, BufReader};
use std::process::{self, Child, Command, Stdio};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError};
use std::time::Duration;
use std::{env, thread};

use crate::preload;

/// How long a peer may stay silent before it counts as stuck.
const REPLY_TIMEOUT: Duration = Duration::from_secs(30);

/// How a peer is started.
#[derive(Clone, Copy)]
pub(super) enum Route {
    Kernel,
    Launched,
}

/// A running peer. Dropping it kills the peer.
pub(super) struct Process {
    role: &'static str,
    child: Child,
    lines: Receiver<String>,
}

impl Process {
    pub(super) fn start(route: Route, role: &'static str, argument: Option<&str>) -> io::Result<Self> {
        let tollfree = env::current_exe()?;
        let mut command = Command::new(&tollfree);
        match route {
            // The demo may itself be running under `run`.
            Route::Kernel => command.env(preload::VARIABLE, preload::list_with(None)),
            Route::Launched => command.args(["run", "--"]).arg(&tollfree),
        };
        let (output, input) = io::pipe()?;
        command.args(["demo-peer", &process::id().to_string(), role]).args(argument).stdin(Stdio::null()).stdout(input);
        let (sender, lines) = mpsc::channel();
        let process = Self { role, child: command.spawn()?, lines };
        let forward =
            move || BufReader::new(output).lines().map_while(Result::ok).try_for_each(|line| sender.send(line));
        thread::Builder::new().spawn(forward)?;
        Ok(process)
    }

    /// The next line that the peer prints.
    pub(super) fn next_line(&self) -> io::Result<String> {
        self.line_or_end()?.ok_or_else(|| self.error("ended early"))
    }

    /// Waits for the peer to end, and requires that it succeeded.
    pub(super) fn finish(mut self) -> io::Result<()> {
        while self.line_or_end()?.is_some() {}
        let status = self.child.wait()?;
        if status.success() { Ok(()) } else { Err(self.error(&format!("ended with {status}"))) }
    }

    fn line_or_end(&self) -> io::Result<Option<String>> {
        match self.lines.recv_timeout(REPLY_TIMEOUT) {
            Err(RecvTimeoutError::Timeout) => Err(self.error("is stuck")),
            outcome => Ok(outcome.ok()),
        }
    }

    fn error(&self, what: &str) -> io::Error {
        io::Error::other(format!("the demo's {} {what}", self.role))
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}
