//! Running a test on each back end and pool, under a watchdog, under a filter, or in a process of its own.

use std::io::{self, Read, Write};
use std::process::{Command, Output};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::{Duration, Instant};
use std::{env, panic, thread};

use libc::sock_filter;
use tollfree::net::{TcpListener, TcpStream};
use tollfree::{Calls, Group, JoinHandle, Pool};

/// Turns a hang into a failure. It is far too long to judge speed.
const WATCHDOG_TIMEOUT: Duration = Duration::from_secs(120);
/// Longer than the watchdog allows, so a test that waits this out fails.
pub const FOR_EVER: Duration = Duration::from_secs(3600);
pub const SHORT_WAIT: Duration = Duration::from_millis(10);

/// What Docker's default profile refuses, and what older ones refuse besides.
pub const CONTAINER: &[i64] =
    &[libc::SYS_io_uring_setup, libc::SYS_io_uring_enter, libc::SYS_io_uring_register, libc::SYS_epoll_pwait2];

/// A way of carrying calls.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum On {
    Uring,
    Polled,
    Workers,
    /// The default settings, under a seccomp filter that refuses io_uring.
    Epoll,
}

/// Makes a test for each [`On`] out of each of these functions.
macro_rules! everywhere {
    ($($test:ident),* $(,)?) => {$(
        mod $test {
            use crate::support::On;
            #[test] fn uring() { super::$test(On::Uring) }
            #[test] fn polled() { super::$test(On::Polled) }
            #[test] fn workers() { super::$test(On::Workers) }
            #[test] fn epoll() { super::$test(On::Epoll) }
        }
    )*};
}
pub(crate) use everywhere;

impl On {
    pub fn run<T: Send>(self, main: impl Fn() -> T + Sync) -> T {
        self.run_group(Group::new(), |_| main()).remove(0)
    }

    pub fn run_group<T: Send>(self, group: Group, main: impl Fn(usize) -> T + Sync) -> Vec<T> {
        let group = match self {
            Self::Uring | Self::Epoll => group,
            Self::Polled => group.pool(Calls::ALL, Pool::polled()),
            Self::Workers => group.pool(Calls::ALL, Pool::threads(2)),
        };
        refusing(if self == Self::Epoll { CONTAINER } else { &[] }, || try_run(group, &main)).unwrap()
    }
}

pub fn try_run<T: Send>(group: Group, main: impl Fn(usize) -> T + Sync) -> io::Result<Vec<T>> {
    // SAFETY: no test keeps a reference in a thread-local.
    watched(|| unsafe { group.run(main) })
}

/// Ends the process, naming the test, if `work` hangs.
pub fn watched<T>(work: impl FnOnce() -> T) -> T {
    let (stop, dropped) = mpsc::channel::<()>();
    let test = thread::current().name().unwrap_or("a test").to_owned();
    thread::scope(|scope| {
        let _stop = stop;
        scope.spawn(move || {
            if dropped.recv_timeout(WATCHDOG_TIMEOUT) == Err(RecvTimeoutError::Timeout) {
                let _ = writeln!(io::stderr(), "{test} hangs");
                std::process::abort();
            }
        });
        work()
    })
}

/// Runs `work` on a thread where these system calls fail with `EPERM`, as they do on every thread that it starts.
pub fn refusing<T: Send>(calls: &[i64], work: impl FnOnce() -> T + Send) -> T {
    let named = thread::Builder::new().name(thread::current().name().unwrap_or_default().into());
    let filtered = || {
        if !calls.is_empty() {
            refuse(calls);
        }
        work()
    };
    thread::scope(|scope| named.spawn_scoped(scope, filtered).unwrap().join())
        .unwrap_or_else(|panic| panic::resume_unwind(panic))
}

/// Makes these system calls fail with `EPERM` on this thread from now on.
pub fn refuse(calls: &[i64]) {
    let mut steps = vec![step(libc::BPF_LD | libc::BPF_W | libc::BPF_ABS, 0, 0)];
    for &call in calls {
        steps.push(step(libc::BPF_JMP | libc::BPF_JEQ, 1, call as u32));
        steps.push(step(libc::BPF_RET, 0, libc::SECCOMP_RET_ERRNO | libc::EPERM as u32));
    }
    install_filter(steps);
}

pub fn step(code: u32, skip_if_not: u8, k: u32) -> sock_filter {
    sock_filter { code: code as u16, jt: 0, jf: skip_if_not, k }
}

/// Filters the calls of this thread, and of those that it starts. A call that gets past the steps is allowed.
pub fn install_filter(mut steps: Vec<sock_filter>) {
    steps.push(step(libc::BPF_RET, 0, libc::SECCOMP_RET_ALLOW));
    let program = libc::sock_fprog { len: steps.len() as u16, filter: steps.as_mut_ptr() };
    rustix::thread::set_no_new_privs(true).unwrap();
    // SAFETY: the kernel copies the program.
    assert_eq!(unsafe { libc::prctl(libc::PR_SET_SECCOMP, libc::SECCOMP_MODE_FILTER, &program) }, 0);
}

/// Whether groups get an io_uring here. If not, the test is to return: it has been reported as skipped.
#[must_use]
pub fn needs_io_uring() -> bool {
    // SAFETY: with no entries it can only fail, with `EFAULT` or `EINVAL` if it is allowed.
    unsafe { libc::syscall(libc::SYS_io_uring_setup, 0, 0) };
    let allowed = matches!(io::Error::last_os_error().raw_os_error(), Some(libc::EFAULT | libc::EINVAL));
    let present = allowed && env::var_os("TOLLFREE_BACKEND").is_none();
    if !present {
        assert!(env::var_os("CI").is_none_or(|ci| ci != "true"), "this test needs io_uring");
        let _ = writeln!(io::stderr(), "{}: SKIPPED: it needs io_uring", thread::current().name().unwrap_or("a test"));
    }
    present
}

/// Runs the calling test again in a process of its own, in which this calls `body` and exits.
pub fn in_own_process(variables: &[(&str, &str)], body: impl FnOnce()) -> Output {
    const MARK: &str = "TOLLFREE_TEST_CHILD";
    if env::var_os(MARK).is_some() {
        rustix::process::set_dumpable_behavior(rustix::process::DumpableBehavior::NotDumpable).unwrap();
        body();
        println!("the body ran");
        std::process::exit(0);
    }
    let mut command = Command::new(env::current_exe().unwrap());
    command.args(["--exact", thread::current().name().unwrap(), "--nocapture"]).env(MARK, "1");
    command.envs(variables.iter().copied()).output().unwrap()
}

#[track_caller]
pub fn passes_in_own_process(variables: &[(&str, &str)], body: impl FnOnce()) {
    let Output { status, stdout, stderr } = in_own_process(variables, body);
    let ran = String::from_utf8_lossy(&stdout).contains("the body ran");
    assert!(status.success() && ran, "{status}: {}", String::from_utf8_lossy(&stderr));
}

#[track_caller]
pub fn spawn<T: 'static>(f: impl FnOnce() -> T + 'static) -> JoinHandle<T> {
    tollfree::spawn(f).unwrap()
}

/// Spawns `count` fibers, each with the closure that `make` gives for its number.
pub fn spawn_many<T: 'static, F: FnOnce() -> T + 'static>(
    count: usize,
    mut make: impl FnMut(usize) -> F,
) -> Vec<JoinHandle<T>> {
    (0..count).map(|number| spawn(make(number))).collect()
}

pub fn join_all<T>(fibers: Vec<JoinHandle<T>>) -> Vec<T> {
    fibers.into_iter().map(|fiber| fiber.join().unwrap()).collect()
}

pub fn pause() {
    tollfree::sleep(SHORT_WAIT).unwrap();
}

pub fn within<T>(time: Duration, f: impl FnOnce() -> T) -> T {
    tollfree::with_deadline(Instant::now() + time, f)
}

pub fn tcp_pair() -> (TcpStream, TcpStream) {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    (TcpStream::connect(listener.local_addr().unwrap()).unwrap(), listener.accept().unwrap().0)
}

pub fn make_fifo(path: &std::path::Path) {
    rustix::fs::mknodat(rustix::fs::CWD, path, rustix::fs::FileType::Fifo, rustix::fs::Mode::RWXU, 0).unwrap();
}

pub fn read_byte(mut source: impl Read) -> io::Result<u8> {
    let mut byte = [0];
    source.read_exact(&mut byte).map(|()| byte[0])
}

pub fn errno<T>(outcome: io::Result<T>) -> Option<i32> {
    outcome.err().and_then(|error| error.raw_os_error())
}

/// Bytes with no short period.
pub fn pattern(length: usize) -> Vec<u8> {
    (0..length).map(|index| (index % 251 + index / 251) as u8).collect()
}
