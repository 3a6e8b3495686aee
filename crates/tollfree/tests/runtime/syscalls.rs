//! Any system call in a batch, batches without a group, a pool for each call, and batched closes.

use std::io::{self, ErrorKind, Read, Write};
use std::os::fd::{AsFd, AsRawFd};
use std::os::unix::ffi::OsStrExt;
use std::time::Duration;

use tollfree::net::{TcpListener, TcpStream};
use tollfree::{Calls, Group, Pool, Syscall, batch, with_timeout};

use crate::support::*;

everywhere!(calls_by_number_give_the_kernels_results);

fn calls_by_number_give_the_kernels_results(on: On) {
    on.run(by_number);
}

#[test]
fn a_plain_thread_batches_too() {
    watched(by_number);
    refusing(CONTAINER, || watched(by_number));
}

fn by_number() {
    let scratch = tempfile::tempdir().unwrap();
    let path = |name| std::ffi::CString::new(scratch.path().join(name).as_os_str().as_bytes()).unwrap();
    let (old, new, here) = (path("old"), path("new"), libc::AT_FDCWD as usize);
    let (old, new) = (old.as_ptr() as usize, new.as_ptr() as usize);
    // SAFETY: the paths and the record outlive the calls, and the descriptor is the test's own.
    unsafe {
        let fd =
            Syscall::new(libc::SYS_openat, [here, old, (libc::O_RDWR | libc::O_CREAT) as _, 0o600]).call().unwrap();
        Syscall::new(libc::SYS_fallocate, [fd, 0, 100, 900]).call().unwrap();
        Syscall::new(libc::SYS_renameat2, [here, old, here, new, 0]).call().unwrap();
        let mut about: libc::statx = std::mem::zeroed();
        Syscall::new(libc::SYS_statx, [here, new, 0, libc::STATX_SIZE as _, &raw mut about as _]).call().unwrap();
        assert_eq!(about.stx_size, 1000);
        let calls = [
            Syscall::new(libc::SYS_ftruncate, [fd, 7]),
            Syscall::new(libc::SYS_unlinkat, [here, old, 0]),
            Syscall::new(libc::SYS_getppid, []),
            Syscall::new(libc::SYS_pread64, [fd, &raw mut about as _, 1, usize::MAX]),
            Syscall::new(100_000, []),
        ];
        let results =
            batch(calls).unwrap().into_iter().map(|result| result.map_err(|error| error.raw_os_error().unwrap()));
        let parent = std::os::unix::process::parent_id() as usize;
        assert_eq!(
            Vec::from_iter(results),
            [Ok(0), Err(libc::ENOENT), Ok(parent), Err(libc::EINVAL), Err(libc::ENOSYS)]
        );
        assert_eq!(Syscall::new(libc::SYS_lseek, [fd, 0, libc::SEEK_END as _]).call().unwrap(), 7);
        Syscall::new(libc::SYS_close, [fd]).call().unwrap();
    }
    // The read needs the write, so they cannot have been made one after the other.
    let ((reader, writer), mut word) = (io::pipe().unwrap(), [0; 9]);
    let results = batch([Syscall::read(reader.as_fd(), &mut word), Syscall::write(writer.as_fd(), b"hi")]).unwrap();
    assert_eq!((results[0].as_ref().unwrap(), &word[..2]), (&2, &b"hi"[..]));
}

#[test]
fn a_batch_is_a_few_crossings_and_obeys_a_deadline() {
    if needs_io_uring() {
        let group = Group::new();
        let counters = group.counters();
        On::Uring.run_group(group, |_| {
            let (zero, mut bytes) = (std::fs::File::open("/dev/zero").unwrap(), [1; 500]);
            let results = batch(bytes.chunks_mut(1).map(|byte| Syscall::read_at(zero.as_fd(), byte, 0))).unwrap();
            assert!(results.iter().all(|result| result.is_ok()) && bytes == [0; 500]);
        });
        assert!(counters.calls() == 500 && counters.crossings() < 250, "{counters:?}");
        let (reader, _writer) = io::pipe().unwrap();
        let late = with_timeout(SHORT_WAIT, || batch([Syscall::read(reader.as_fd(), &mut [0])])).unwrap();
        assert_eq!(late[0].as_ref().unwrap_err().kind(), ErrorKind::TimedOut);
    }
}

#[test]
fn each_call_goes_to_its_own_pool() {
    let nice = |calls, nice| move |group: Group| group.pool(calls, Pool::threads(1).nice(nice));
    let group = nice(Calls::OTHER, 19)(nice(Calls::OPEN, 18)(Group::new()));
    let group =
        group.pool(Calls::ACCEPT, Pool::threads(1)).pool(Calls::SEND | Calls::RECEIVE | Calls::CLOSE, Pool::threads(2));
    let group = group.pool(Calls::CONNECT, Pool::threads(1)).pool(Calls::READ, Pool::threads(1));
    let outcome = try_run(group, |_| {
        // SAFETY: it has no pointer. The kernel gives 20 less the value.
        let other = unsafe { Syscall::new(libc::SYS_getpriority, [libc::PRIO_PROCESS as _, 0]) }.call().unwrap();
        let opener = tollfree::fs::read_to_string("/proc/thread-self/stat").unwrap();
        let (mut near, far) = tcp_pair();
        near.write_all(b"x").unwrap();
        (
            20 - other,
            opener.rsplit(") ").next().unwrap().split(' ').nth(16).unwrap().to_owned(),
            read_byte(&far).unwrap(),
        )
    });
    match outcome {
        // The tests themselves run at the lowest priority, and may not raise it.
        Err(error) => assert_eq!(error.kind(), ErrorKind::PermissionDenied),
        Ok(results) => assert_eq!(results, [(19, "18".into(), b'x')]),
    }
}

#[test]
fn a_busy_clients_closes_join_its_batch_and_still_happen_if_it_blocks() {
    if !needs_io_uring() {
        return;
    }
    passes_in_own_process(&[], || {
        for group in [Group::new(), Group::new().pool(Calls::CLOSE, Pool::threads(1))] {
            On::Uring.run_group(group, |_| {
                let listener = TcpListener::bind("127.0.0.1:0").unwrap();
                let pair = |_| {
                    (
                        std::net::TcpStream::connect(listener.local_addr().unwrap()).unwrap(),
                        listener.accept().unwrap().0,
                    )
                };
                let open = || std::fs::read_dir("/proc/self/fd").unwrap().count();
                let is_deferred = |blocks: bool| {
                    let (peers, streams): (Vec<_>, Vec<TcpStream>) = (0..20).map(pair).unzip();
                    let (before, _busy) = (open(), spawn_many(8, |_| || ()));
                    drop(streams);
                    let is_deferred = open() == before;
                    if !blocks {
                        tollfree::sleep(Duration::from_micros(1)).unwrap();
                    }
                    peers.into_iter().for_each(|mut peer| assert_eq!(peer.read(&mut [0]).unwrap(), 0));
                    is_deferred
                };
                // The watchdog may come first.
                while !is_deferred(false) || !is_deferred(true) {}
                // A number that has been lent is free at once.
                let (_peer, lent) = pair(0);
                let (number, _busy) = (lent.as_raw_fd(), spawn_many(8, |_| || ()));
                drop(lent);
                assert!(!std::fs::exists(format!("/proc/self/fd/{number}")).unwrap());
            });
        }
    });
}
