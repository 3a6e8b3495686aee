//! Names, second processes, and limits that turn a hang into a failure.

use std::fmt::Debug;
use std::io::{self, BufRead, BufReader, ErrorKind, Read, Write};
use std::process::{self, ChildStdout, Command, Stdio};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::{Duration, Instant};
use std::{env, fs, thread};

use tollfree::mem::{Access, Import, Region};

/// Far too long to judge speed.
const TIMEOUT: Duration = Duration::from_secs(120);
const ARGUMENT: &str = "TOLLFREE_TEST_ARGUMENT";
const SIGNAL: &str = "the child has got there";

/// How many notifications an import can have pending.
pub const QUEUE: u64 = 8192;
/// A user that owns nothing.
pub const STRANGER: u32 = 54_321;

/// A name that nothing else has.
pub fn name() -> String {
    static COUNT: AtomicUsize = AtomicUsize::new(0);
    format!("test-{}-{}", process::id(), COUNT.fetch_add(1, Ordering::Relaxed))
}

pub fn exported(len: usize, access: Access) -> (Region, String) {
    let (region, name) = (Region::new(len, access).unwrap(), name());
    region.export(&name).unwrap();
    (region, name)
}

pub fn pair(len: usize) -> (Region, Import) {
    let (region, name) = exported(len, Access::ReadWrite);
    (region, Import::open(&name).unwrap())
}

/// Bytes that differ with their position and with `seed`. None is zero.
pub fn pattern(seed: u64, len: usize) -> Vec<u8> {
    let period: Vec<u8> = (0..251).map(|index| 1 + ((index + seed % 251) % 251) as u8).collect();
    let mut bytes = period.repeat(len.div_ceil(period.len()));
    bytes.truncate(len);
    bytes
}

pub fn contents(region: &Region) -> Vec<u8> {
    let mut bytes = vec![0; region.len()];
    region.read(0, &mut bytes).unwrap();
    bytes
}

#[track_caller]
pub fn fails<T: Debug>(result: io::Result<T>, kind: ErrorKind, words: &str) {
    let error = result.unwrap_err();
    assert_eq!(error.kind(), kind, "{error}");
    assert!(error.to_string().contains(words), "{words:?} is not in: {error}");
}

/// Asserts that `call` waits, and that a deadline ends that.
#[track_caller]
pub fn waits<T: Debug>(call: impl FnOnce() -> io::Result<T>) {
    let deadline = Instant::now() + Duration::from_millis(30);
    assert_eq!(tollfree::with_deadline(deadline, call).unwrap_err().kind(), ErrorKind::TimedOut);
    assert!(Instant::now() >= deadline);
}

/// Gives other threads time to fall asleep. A test is right whether or not they did.
pub fn let_others_sleep() {
    thread::sleep(Duration::from_millis(20));
}

#[track_caller]
pub fn eventually(mut happened: impl FnMut() -> bool) {
    let start = Instant::now();
    while !happened() {
        assert!(start.elapsed() < TIMEOUT, "gave up waiting");
        thread::yield_now();
    }
}

/// Ends all the tests if it is kept for too long.
#[must_use]
pub fn watchdog() -> impl Sized {
    let (guard, dropped) = mpsc::channel::<()>();
    let test = thread::current();
    thread::spawn(move || {
        if dropped.recv_timeout(TIMEOUT) == Err(RecvTimeoutError::Timeout) {
            let _ = writeln!(io::stderr(), "{} hangs", test.name().unwrap_or("a test"));
            process::abort();
        }
    });
    guard
}

/// Whether a child can become another user, or have a network of its own. If not, the test is to return.
#[must_use]
pub fn needs_root() -> bool {
    let is_root = rustix::process::geteuid().is_root();
    if !is_root {
        assert!(env::var_os("CI").is_none_or(|ci| ci != "true"), "this test needs root");
        let _ = writeln!(io::stderr(), "{}: SKIPPED: it needs root", thread::current().name().unwrap_or("a test"));
    }
    is_root
}

pub fn become_stranger() {
    // SAFETY: plain system calls. Being dumpable again gives the process its own folder in /proc back.
    unsafe {
        assert_eq!(libc::setresgid(STRANGER, STRANGER, STRANGER), 0);
        assert_eq!(libc::setresuid(STRANGER, STRANGER, STRANGER), 0);
        assert_eq!(libc::prctl(libc::PR_SET_DUMPABLE, 1), 0);
    }
}

/// This process's descriptors, threads and mappings of the library's files.
pub fn holdings() -> [usize; 3] {
    let count = |folder| fs::read_dir(folder).unwrap().count();
    let maps = fs::read_to_string("/proc/self/maps").unwrap();
    [count("/proc/self/fd"), count("/proc/self/task"), maps.matches("memfd:tollfree").count()]
}

/// Whether sessions move to datagram endpoints, of which each has a listening socket and a connection of its own.
pub fn is_on_rxm() -> bool {
    env::var("FI_PROVIDER").is_ok_and(|names| names.starts_with("tcp;ofi_rxm,"))
}

/// The part of a test that runs in another process.
pub struct Role(String);

/// Must come first in a test, which a child runs again from the start. There, this plays the part and exits.
pub fn role(part: impl FnOnce(&str)) -> Role {
    if let Ok(argument) = env::var(ARGUMENT) {
        // SAFETY: a plain system call.
        unsafe { libc::prctl(libc::PR_SET_PDEATHSIG, libc::SIGKILL) };
        part(&argument);
        process::exit(0);
    }
    Role(thread::current().name().unwrap().to_owned())
}

impl Role {
    /// The command that plays the part.
    pub fn command(&self, argument: &str) -> Command {
        let mut command = Command::new(env::current_exe().unwrap());
        command.args(["--exact", &self.0, "--nocapture"]).env(ARGUMENT, argument);
        command
    }

    pub fn start(&self, argument: &str) -> Child {
        Child::start(&mut self.command(argument))
    }
}

/// In a child: ends the parent's [`Child::await_signal`].
pub fn signal() {
    println!("{SIGNAL}");
}

/// In a child: signals, and waits until the parent finishes with it.
pub fn linger() {
    signal();
    let _ = io::stdin().read(&mut [0]);
}

/// Killed when dropped.
pub struct Child {
    process: process::Child,
    output: BufReader<ChildStdout>,
}

impl Child {
    /// Starts a [`Role::command`].
    pub fn start(command: &mut Command) -> Self {
        let mut process = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
        let mut child = Child { output: BufReader::new(process.stdout.take().unwrap()), process };
        child.await_line("running 1 test");
        child
    }

    pub fn id(&self) -> u32 {
        self.process.id()
    }

    #[track_caller]
    pub fn await_line(&mut self, text: &str) {
        assert!((&mut self.output).lines().any(|line| line.unwrap().contains(text)), "the child ended early");
    }

    #[track_caller]
    pub fn await_signal(&mut self) {
        self.await_line(SIGNAL);
    }

    /// Ends one [`linger`].
    pub fn resume(&mut self) {
        self.process.stdin.as_ref().unwrap().write_all(b"\n").unwrap();
    }

    /// Stops it, and waits until it has stopped.
    pub fn freeze(&self) {
        // SAFETY: the child is not reaped, so the id is still its own.
        unsafe {
            assert_eq!(libc::kill(self.id() as i32, libc::SIGSTOP), 0);
            assert!(libc::waitpid(self.id() as i32, &mut 0, libc::WUNTRACED) > 0);
        }
    }

    pub fn thaw(&self) {
        // SAFETY: as in `freeze`.
        assert_eq!(unsafe { libc::kill(self.id() as i32, libc::SIGCONT) }, 0);
    }

    /// `kill -9`.
    pub fn kill(self) {}

    /// Lets it go on, and asserts that it succeeds.
    #[track_caller]
    pub fn finish(mut self) {
        let status = self.process.wait().unwrap();
        assert!(status.success(), "the child failed: {status}");
    }
}

impl Drop for Child {
    fn drop(&mut self) {
        let _ = self.process.kill();
        let _ = self.process.wait();
    }
}
