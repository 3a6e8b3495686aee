//! Living in a process: signals, `fork`, limits, and leaving nothing behind. Each test has a process of its own.

use std::io::Write;
use std::{fs, ptr, thread};

use rustix::process::{Pid, Resource, Rlimit, WaitOptions, getrlimit, setrlimit, waitpid};
use tollfree::Group;
use tollfree::net::{TcpListener, UnixStream};

use crate::support::*;

everywhere!(
    a_group_leaves_no_descriptor_thread_or_stack,
    signals_do_not_interrupt_calls,
    a_closed_peer_raises_no_sigpipe,
    a_forked_child_carries_on_as_a_thread,
    accept_recovers_from_running_out_of_descriptors,
);

fn a_group_leaves_no_descriptor_thread_or_stack(on: On) {
    passes_in_own_process(&[], || {
        let count = |folder| fs::read_dir(folder).unwrap().count();
        // The first stream makes the process's page of counters, which stays.
        drop(tcp_pair());
        let (descriptors, threads) = (count("/proc/self/fd"), count("/proc/self/task"));
        let mapped_pages = || fs::read_to_string("/proc/self/statm").unwrap().split(' ').next().unwrap().parse::<u64>();
        on.run_group(Group::new().clients(2).stack_size(1 << 30), |_| {
            let (mut near, far) = tcp_pair();
            near.write_all(&[tollfree::blocking(|| 1)]).unwrap();
            read_byte(far).unwrap();
            join_all(spawn_many(50, |_| pause));
        });
        assert_eq!(count("/proc/self/fd"), descriptors);
        assert!(mapped_pages().unwrap() * (rustix::param::page_size() as u64) < 10 << 30);
        watched(|| {
            // One more is the watchdog. A joined thread, and an io_uring's, can be listed for a little longer.
            while count("/proc/self/task") > threads + 1 {
                pause();
            }
        });
    });
}

fn signals_do_not_interrupt_calls(on: On) {
    extern "C" fn ignore(_: i32) {}
    passes_in_own_process(&[], || {
        // SAFETY: the handler does nothing. Without `SA_RESTART`, it interrupts whatever it can.
        unsafe {
            let mut action: libc::sigaction = std::mem::zeroed();
            action.sa_sigaction = ignore as *const () as usize;
            libc::sigaction(libc::SIGUSR1, &action, ptr::null_mut());
        }
        let read_under_fire = || {
            // SAFETY: it has no preconditions.
            let ((near, mut far), target) = (UnixStream::pair().unwrap(), unsafe { libc::pthread_self() });
            let sender = thread::spawn(move || {
                for _ in 0..5 {
                    // SAFETY: the target waits for this thread.
                    unsafe { libc::pthread_kill(target, libc::SIGUSR1) };
                    pause();
                }
                far.write_all(&[1]).unwrap();
            });
            assert_eq!(std::io::Read::read(&mut &near, &mut [0]).unwrap(), 1);
            sender.join().unwrap();
        };
        on.run(read_under_fire);
        watched(read_under_fire);
    });
}

fn a_closed_peer_raises_no_sigpipe(on: On) {
    passes_in_own_process(&[], || {
        // SAFETY: this restores the default, which ends the process.
        unsafe { libc::signal(libc::SIGPIPE, libc::SIG_DFL) };
        on.run(|| {
            let mut near = UnixStream::pair().unwrap().0;
            assert_eq!(errno(near.write(&[1])), Some(libc::EPIPE));
            assert_eq!(errno(near.write_vectored(&[std::io::IoSlice::new(&[1])])), Some(libc::EPIPE));
        });
    });
}

fn a_forked_child_carries_on_as_a_thread(on: On) {
    passes_in_own_process(&[], || {
        on.run(|| {
            let ((mut near, far), (mut to_sibling, for_sibling)) = (tcp_pair(), tcp_pair());
            let sibling = spawn(move || read_byte(for_sibling).unwrap());
            pause();
            // SAFETY: no other thread of this process holds a lock that the child needs.
            let Some(child) = Pid::from_raw(unsafe { libc::fork() }) else {
                let has_uring = fs::read_to_string("/proc/self/maps").unwrap().contains("io_uring");
                pause();
                return near.write_all(&[u8::from(has_uring), u8::from(tollfree::spawn(|| ()).is_ok())]).unwrap();
            };
            assert_eq!([read_byte(&far).unwrap(), read_byte(&far).unwrap()], [0, 0]);
            let status = tollfree::blocking(|| waitpid(Some(child), WaitOptions::empty())).unwrap().unwrap().1;
            assert_eq!(status.exit_status(), Some(0));
            to_sibling.write_all(&[5]).unwrap();
            assert_eq!(sibling.join().unwrap(), 5);
        })
    });
}

/// Leaves no descriptor free until the result is dropped.
fn use_up_descriptors() -> Vec<fs::File> {
    setrlimit(Resource::Nofile, Rlimit { current: Some(64), ..getrlimit(Resource::Nofile) }).unwrap();
    std::iter::from_fn(|| fs::File::open("/dev/null").ok()).collect()
}

fn accept_recovers_from_running_out_of_descriptors(on: On) {
    passes_in_own_process(&[], || {
        on.run(|| {
            let listener = TcpListener::bind("127.0.0.1:0").unwrap();
            let mut caller = tollfree::net::TcpStream::connect(listener.local_addr().unwrap()).unwrap();
            caller.write_all(&[1]).unwrap();
            let hoard = use_up_descriptors();
            assert_eq!(errno(listener.accept()), Some(libc::EMFILE));
            drop(hoard);
            assert_eq!(read_byte(listener.accept().unwrap().0).unwrap(), 1);
        })
    });
}

#[test]
fn a_group_without_descriptors_says_so() {
    passes_in_own_process(&[], || {
        let _hoard = use_up_descriptors();
        let error = try_run(Group::new().clients(2), |_| ()).unwrap_err().to_string();
        assert!(error.contains("cannot set up client 0: Too many open files"), "{error}");
    });
}

#[test]
fn spawn_fails_cleanly_without_room_for_a_stack() {
    passes_in_own_process(&[], || {
        On::Uring.run_group(Group::new().stack_size(1 << 30), |_| {
            setrlimit(Resource::As, Rlimit { current: Some(8 << 30), ..getrlimit(Resource::As) }).unwrap();
            let fibers: Vec<_> = (0..10).map_while(|_| tollfree::spawn(|| ()).ok()).collect();
            assert!(tollfree::spawn(|| ()).unwrap_err().to_string().contains("cannot map a fiber's stack"));
            join_all(fibers);
            spawn(|| ()).join().unwrap();
        });
    });
}

#[test]
fn an_unknown_back_end_is_refused() {
    passes_in_own_process(&[("TOLLFREE_BACKEND", "kqueue")], || {
        let error = try_run(Group::new(), |_| ()).unwrap_err().to_string();
        assert_eq!(error, "TOLLFREE_BACKEND is \"kqueue\", but must be auto or epoll");
    });
}
