//! The operator's switch reaches every wait.
//!
//! A waiter whose peer last ran on its own CPU yields in place of spinning, whatever the load and the CPU quota. So the
//! child keeps both sides on one CPU, and counts its yields.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::thread;

use rustix::thread::{CpuSet, sched_getcpu, sched_setaffinity};
use tollfree::rpc::{Client, Server};
use tollfree_observe::{Page, Sockets};

use crate::support::*;

static YIELDS: AtomicUsize = AtomicUsize::new(0);

extern "C" fn count_yield(_: libc::c_int) {
    YIELDS.fetch_add(1, Relaxed);
}

/// Turns each `sched_yield` of this thread into a call of `count_yield`.
fn trap_yields() {
    let step = |code: u32, jt, jf, k| libc::sock_filter { code: code as u16, jt, jf, k };
    let mut steps = [
        step(libc::BPF_LD | libc::BPF_W | libc::BPF_ABS, 0, 0, 0),
        step(libc::BPF_JMP | libc::BPF_JEQ | libc::BPF_K, 0, 1, libc::SYS_sched_yield as u32),
        step(libc::BPF_RET, 0, 0, libc::SECCOMP_RET_TRAP),
        step(libc::BPF_RET, 0, 0, libc::SECCOMP_RET_ALLOW),
    ];
    let program = libc::sock_fprog { len: steps.len() as u16, filter: steps.as_mut_ptr() };
    // SAFETY: the handler only adds to an atomic, and the kernel copies the program.
    unsafe {
        libc::signal(libc::SIGSYS, count_yield as *const () as libc::sighandler_t);
        assert_eq!(libc::prctl(libc::PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0), 0);
        assert_eq!(libc::prctl(libc::PR_SET_SECCOMP, libc::SECCOMP_MODE_FILTER, &program), 0);
    }
}

/// Whether `wait` yields on a new thread, which has no failed yields to back off from.
fn yields(wait: impl FnOnce() + Send) -> bool {
    thread::scope(|scope| {
        scope.spawn(|| {
            trap_yields();
            wait();
        });
    });
    YIELDS.swap(0, Relaxed) > 0
}

/// Plays the child: before each signal, it checks whether a region's wait and a call's wait yield.
fn expect_yields(name: &str, expected: &[bool]) {
    let mut one_cpu = CpuSet::new();
    one_cpu.set(sched_getcpu());
    sched_setaffinity(None, &one_cpu).unwrap();
    let ((region, _import), _server) = (pair(8), Server::bind(name).unwrap());
    let client = Client::connect(name).unwrap();
    for &expected in expected {
        assert_eq!(yields(|| waits(|| region.wait())), expected);
        assert_eq!(yields(|| waits(|| client.call(b""))), expected);
        linger();
    }
}

#[test]
fn switching_spin_off_from_outside_reaches_the_waits_of_regions_and_calls() {
    let waiter = role(|name| expect_yields(name, &[true, false, true]));
    let (_dog, mut child) = (watchdog(), waiter.start(&name()));
    for spin in [false, true] {
        child.await_signal();
        // This is all that `tollfree ctl spin=off` and `spin=on` do.
        let pages = Page::<Sockets>::find(child.id()).unwrap();
        assert_eq!(pages.len(), 1);
        pages[0].page.switches.set_spin(spin);
        child.resume();
    }
    child.finish();
}

#[test]
fn starting_with_spin_off_reaches_the_waits_of_regions_and_calls() {
    let waiter = role(|name| expect_yields(name, &[false]));
    let _dog = watchdog();
    Child::start(waiter.command(&name()).env("TOLLFREE_SPIN", "off")).finish();
}
