//! A program that a test started, and that cannot outlive it or hang it.

use std::fs::{self, File};
use std::io::{BufRead, BufReader, Read, Write};
use std::os::fd::AsRawFd;
use std::os::unix::process::CommandExt;
use std::process::{Child, ChildStdout, Command, ExitStatus, Stdio};
use std::thread;
use std::time::Duration;

use rustix::process::{
    Pid, Signal, WaitId, WaitIdOptions, kill_process, kill_process_group, set_parent_process_death_signal, waitid,
};

use super::address::Address;
use super::watchdog::{Watchdog, eventually, within};

/// How long a program has to stop its own children and remove its files before it is killed.
const GRACE: Duration = Duration::from_secs(10);

/// The leader of a process group, with pipes to its input and output. Its standard error is shown if the test fails.
pub struct Process {
    name: String,
    child: Child,
    output: BufReader<ChildStdout>,
    errors: File,
    watchdog: Watchdog,
    reaped: bool,
}

impl Process {
    /// Starts a program. It is told to stop if this thread ends first, as on Ctrl-C.
    #[allow(unsafe_code)] // Only the child can ask for a signal on its parent's death.
    pub fn start(command: &mut Command) -> Self {
        let (name, errors) = (format!("{command:?}"), tempfile::tempfile().unwrap());
        command.process_group(0).stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(errors.try_clone().unwrap());
        // SAFETY: the closure makes one system call and allocates nothing.
        unsafe { command.pre_exec(|| Ok(set_parent_process_death_signal(Some(Signal::TERM))?)) };
        let mut child = command.spawn().unwrap_or_else(|error| panic!("cannot start {name}: {error}"));
        let (group, output) = (Pid::from_child(&child), BufReader::new(child.stdout.take().unwrap()));
        let complaint = format!("the watchdog killed {name}");
        let watchdog = Watchdog::new(move || {
            eprintln!("{complaint}");
            let _ = kill_process_group(group, Signal::KILL);
        });
        Self { name, child, output, errors, watchdog, reaped: false }
    }

    /// Starts a server and waits until it listens. It sees one connection that closes at once.
    pub fn serving(command: &mut Command, address: &Address) -> Self {
        let server = Self::start(command);
        eventually("the server listens", || {
            assert!(!server.has_ended(), "{} ended without listening on {address}", server.name);
            address.is_listening()
        });
        server
    }

    /// The program's process id, which stays its own until it is waited for.
    pub fn pid(&self) -> u32 {
        self.child.id()
    }

    /// Signals it, and not its children.
    pub fn signal(&self, signal: Signal) {
        kill_process(Pid::from_child(&self.child), signal).unwrap();
    }

    /// Kills its group at once, unless it has been waited for.
    pub fn kill(&mut self) {
        if !self.reaped {
            self.reap();
        }
    }

    /// Whether it has exited or been killed.
    pub fn has_ended(&self) -> bool {
        let look = WaitIdOptions::EXITED | WaitIdOptions::NOHANG | WaitIdOptions::NOWAIT;
        waitid(WaitId::Pid(Pid::from_child(&self.child)), look).unwrap().is_some()
    }

    /// Writes a line to its input.
    pub fn tell(&mut self, line: &str) {
        self.child.stdin.as_mut().unwrap().write_all(format!("{line}\n").as_bytes()).unwrap();
    }

    /// Reads a line of its output.
    #[track_caller]
    pub fn line(&mut self) -> String {
        let mut line = String::new();
        self.output.read_line(&mut line).unwrap();
        assert_eq!(line.pop(), Some('\n'), "the output of {} ended", self.name);
        line
    }

    /// Writes a line and reads one.
    #[track_caller]
    pub fn ask(&mut self, line: &str) -> String {
        self.tell(line);
        self.line()
    }

    /// What it has written to its standard error so far.
    pub fn errors(&self) -> String {
        // Opened anew, to leave the program's position in the file alone.
        let bytes = fs::read(format!("/proc/self/fd/{}", self.errors.as_raw_fd())).unwrap_or_default();
        String::from_utf8_lossy(&bytes).into_owned()
    }

    /// Ends its input, and gives its status and the rest of its output.
    pub fn wait(&mut self) -> (ExitStatus, String) {
        self.child.stdin = None;
        let mut rest = String::new();
        self.output.read_to_string(&mut rest).unwrap();
        eventually("the program ends", || self.has_ended());
        (self.reap(), rest)
    }

    /// As [`Self::wait`], for a program that must succeed.
    #[track_caller]
    pub fn finish(mut self) -> String {
        let (status, rest) = self.wait();
        assert!(status.success(), "{} ended with {status}:\n{rest}", self.name);
        rest
    }

    /// The group is killed first, while the unreaped leader still keeps its id from being reused.
    fn reap(&mut self) -> ExitStatus {
        self.watchdog.cancel();
        let _ = kill_process_group(Pid::from_child(&self.child), Signal::KILL);
        self.reaped = true;
        self.child.wait().unwrap()
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        if !self.reaped {
            self.signal(Signal::TERM);
            self.signal(Signal::CONT);
            within(GRACE, || self.has_ended());
            self.reap();
        }
        if thread::panicking() && !self.errors().is_empty() {
            eprintln!("--- {}\n{}", self.name, self.errors());
        }
    }
}

/// Runs a program that must succeed, and gives its output.
#[track_caller]
pub fn run(command: &mut Command) -> String {
    Process::start(command).finish()
}

/// The ids of a process's children.
pub fn children(parent: u32) -> Vec<u32> {
    let line = format!("\nPPid:\t{parent}\n");
    let pids = fs::read_dir("/proc").unwrap().flatten().filter_map(|entry| entry.file_name().to_str()?.parse().ok());
    pids.filter(|pid| fs::read_to_string(format!("/proc/{pid}/status")).is_ok_and(|status| status.contains(&line)))
        .collect()
}
