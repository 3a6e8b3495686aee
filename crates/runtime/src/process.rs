//! Child processes.

use std::io::{self, Read};
use std::os::fd::{AsFd, OwnedFd};
use std::process::{self, Command, ExitStatus, Output};

use rustix::io::Errno;
use rustix::process::{Pid, PidfdFlags, pidfd_open};
use tollfree_fiber as fiber;

use crate::fifo::retry;
use crate::fs::File;
use crate::io::wait_readable;
use crate::private::on_some_fiber;
use crate::source;

/// A child process, as [`std::process::Child`], whose waits and pipes park the fiber.
///
/// Dropping it neither kills the process nor waits for it.
#[derive(Debug)]
pub struct Child {
    /// The child's standard input, if it is a pipe.
    pub stdin: Option<File>,
    /// Its standard output, if that is.
    pub stdout: Option<File>,
    /// Its standard error, if that is.
    pub stderr: Option<File>,
    std: process::Child,
    /// Readable once the child has ended. A seccomp filter or the descriptor limit may refuse it.
    pidfd: Option<OwnedFd>,
}

impl Child {
    /// Starts a command. This holds the client until the program has been loaded.
    pub fn spawn(command: &mut Command) -> io::Result<Self> {
        fiber::interrupted()?;
        command.spawn().map(Self::from)
    }

    /// Its process id.
    pub fn id(&self) -> u32 {
        self.std.id()
    }

    /// Sends it `SIGKILL`, unless it has been waited for.
    pub fn kill(&mut self) -> io::Result<()> {
        self.std.kill()
    }

    /// Its status, if it has ended.
    pub fn try_wait(&mut self) -> io::Result<Option<ExitStatus>> {
        self.std.try_wait()
    }

    /// Closes its standard input, and waits for it to end. After a cancellation or a deadline it is still running.
    pub fn wait(&mut self) -> io::Result<ExitStatus> {
        self.stdin = None;
        loop {
            match self.try_wait()? {
                Some(status) => return Ok(status),
                None => self.await_end()?,
            }
        }
    }

    /// Like [`wait`](Self::wait), and reads all that it writes to its pipes meanwhile.
    ///
    /// # Errors
    ///
    /// The caller has no handle left after a failure, so the child is then killed and waited for.
    pub fn wait_with_output(mut self) -> io::Result<Output> {
        self.stdin = None;
        let (mut stdout, mut stderr) = (Vec::new(), Vec::new());
        let pipes = [(&self.stdout, &mut stdout), (&self.stderr, &mut stderr)];
        let read = on_some_fiber(|| {
            fiber::scope(|scope| {
                let mut pipes = pipes.into_iter().filter_map(|(pipe, bytes)| Some((pipe.as_ref()?, bytes)));
                pipes.try_for_each(|(mut pipe, bytes)| scope.spawn(move || pipe.read_to_end(bytes).map(drop)))
            })
        });
        let status = read.and_then(|()| self.wait()).inspect_err(|_| {
            let _ = self.kill().and_then(|()| fiber::shielded(|| self.wait()));
        })?;
        Ok(Output { status, stdout, stderr })
    }

    /// std keeps the status, so this takes nothing.
    fn await_end(&mut self) -> io::Result<()> {
        match &self.pidfd {
            Some(pidfd) => wait_readable(pidfd.as_fd(), None).map(drop),
            None => retry(|| if matches!(self.std.try_wait(), Ok(None)) { Err(Errno::AGAIN) } else { Ok(()) }),
        }
    }
}

impl From<process::Child> for Child {
    fn from(mut std: process::Child) -> Self {
        fn pipe(end: Option<impl Into<OwnedFd>>) -> Option<File> {
            end.map(|end| end.into().into())
        }
        let (stdin, stdout, stderr) = (pipe(std.stdin.take()), pipe(std.stdout.take()), pipe(std.stderr.take()));
        // If it has been waited for, its id may be another's. But then its status is known, and nothing waits.
        let pidfd = pidfd_open(Pid::from_child(&std), PidfdFlags::empty()).ok();
        Self { stdin, stdout, stderr, std, pidfd }
    }
}

source!(for &mut Child => io::Result<ExitStatus>, |it| it.try_wait().transpose(), |it| it.await_end());
