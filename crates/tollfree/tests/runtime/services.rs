//! Signals, child processes, the file system, socket options, and passing descriptors and files.

use std::io::{ErrorKind, Read, Write};
use std::os::fd::AsFd;
use std::os::unix::process::ExitStatusExt;
use std::process::{Command, Stdio};
use std::rc::Rc;
use std::time::Duration;

use rustix::process::{Signal, getpid, kill_process};
use tollfree::fs::{self, File};
use tollfree::net::{TcpSocket, UnixStream};
use tollfree::process::Child;
use tollfree::signal::{SIGHUP, SIGUSR1, SIGUSR2, Signals};
use tollfree::{Group, select, with_timeout};

use crate::support::*;

everywhere!(
    a_child_is_waited_for_while_siblings_feed_it,
    paths_and_locks_act_as_in_std,
    syncs_at_once_share_one,
    descriptors_and_files_cross_a_stream,
);

#[test]
fn signals_reach_each_who_wants_them_and_then_have_their_old_action() {
    let output = in_own_process(&[], || {
        for refused in [0, libc::SIGKILL, libc::SIGSEGV, 32, 65, -1] {
            assert_eq!(Signals::new([refused]).unwrap_err().kind(), ErrorKind::InvalidInput);
        }
        let (both, one) = (Signals::new([SIGUSR1, SIGUSR2]).unwrap(), Signals::new([SIGUSR2, SIGHUP]).unwrap());
        for on in [On::Uring, On::Epoll] {
            on.run(|| {
                spawn(|| [Signal::USR1, Signal::USR2].map(|signal| kill_process(getpid(), signal).unwrap()));
                assert_eq!(select! { signal = &one => signal }.unwrap(), SIGUSR2);
                assert_eq!(both.wait().unwrap() + both.wait().unwrap(), SIGUSR1 + SIGUSR2);
                assert_eq!((both.try_wait(), one.try_wait()), (None, None));
            });
        }
        // SAFETY: the child only makes system calls.
        unsafe {
            let (child, mut status) = (libc::fork(), 0);
            if child == 0 {
                libc::_exit(libc::raise(SIGUSR2));
            }
            assert_eq!((libc::waitpid(child, &mut status, 0), libc::WTERMSIG(status)), (child, SIGUSR2));
        }
        drop(both);
        kill_process(getpid(), Signal::USR2).unwrap();
        assert_eq!(one.wait().unwrap(), SIGUSR2);
        kill_process(getpid(), Signal::USR1).unwrap();
        watched(|| one.wait()).unwrap();
    });
    assert_eq!(output.status.signal(), Some(SIGUSR1), "{}", String::from_utf8_lossy(&output.stderr));
}

fn a_child_is_waited_for_while_siblings_feed_it(on: On) {
    let work = || {
        let mut command = Command::new("sh");
        command
            .args(["-c", "tee /dev/stderr; exit 3"])
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .stderr(Stdio::piped());
        let mut child = Child::spawn(&mut command).unwrap();
        let mut input = child.stdin.take().unwrap();
        spawn(move || input.write_all(&pattern(300_000)).unwrap());
        let output = child.wait_with_output().unwrap();
        assert!(output.status.code() == Some(3) && output.stdout == pattern(300_000) && output.stderr == output.stdout);

        let mut sleeper = Child::spawn(Command::new("sleep").arg("3600")).unwrap();
        assert_eq!(with_timeout(SHORT_WAIT, || sleeper.wait()).unwrap_err().kind(), ErrorKind::TimedOut);
        sleeper.kill().unwrap();
        assert_eq!(select! { status = &mut sleeper => status }.unwrap().unwrap().signal(), Some(libc::SIGKILL));
    };
    refusing(if on == On::Epoll { &[libc::SYS_pidfd_open] } else { &[] }, || on.run(work));
}

fn paths_and_locks_act_as_in_std(on: On) {
    let scratch = tempfile::tempdir().unwrap();
    let path = |name: &str| scratch.path().join(name);
    on.run(|| {
        fs::create_dir_all(path("a/b")).unwrap();
        assert_eq!(fs::create_dir(path("a")).unwrap_err().kind(), ErrorKind::AlreadyExists);
        fs::write(path("one"), "text").unwrap();
        assert_eq!(fs::copy(path("one"), path("two")).unwrap(), 4);
        fs::rename(path("two"), path("three")).unwrap();
        fs::symlink("three", path("link")).unwrap();
        assert_eq!(fs::read_link(path("link")).unwrap().to_str(), Some("three"));
        assert!(
            fs::symlink_metadata(path("link")).unwrap().is_symlink() && fs::metadata(path("link")).unwrap().len() == 4
        );
        assert!(fs::canonicalize(path("link")).unwrap().ends_with("three") && !fs::exists(path("two")).unwrap());
        (0..256).for_each(|index| fs::hard_link(path("one"), path(&format!("a/b/{index}"))).unwrap());
        let name =
            |entry: std::io::Result<std::fs::DirEntry>| entry.unwrap().file_name().to_str().unwrap().parse::<usize>();
        assert_eq!(fs::read_dir(path("a/b")).unwrap().map(name).map(Result::unwrap).sum::<usize>(), 255 * 128);
        assert_eq!(fs::remove_dir(path("a")).unwrap_err().kind(), ErrorKind::DirectoryNotEmpty);
        fs::remove_dir_all(path("a")).and_then(|()| fs::remove_file(path("three"))).unwrap();
        assert_eq!(fs::remove_file(path("three")).unwrap_err().kind(), ErrorKind::NotFound);

        let [first, second] = [(); 2].map(|()| File::open(path("one")).unwrap());
        first.lock_shared().and_then(|()| second.try_lock_shared()).and_then(|()| second.unlock()).unwrap();
        assert_eq!(second.try_lock().unwrap_err().kind(), ErrorKind::WouldBlock);
        assert_eq!(with_timeout(SHORT_WAIT, || second.lock()).unwrap_err().kind(), ErrorKind::TimedOut);
        spawn(move || first.unlock());
        second.lock().unwrap();
    });
}

fn syncs_at_once_share_one(on: On) {
    let (group, scratch) = (Group::new(), tempfile::tempdir().unwrap());
    let counters = group.counters();
    on.run_group(group, |_| {
        let sync_all_at_once = |file: File| {
            let (file, before) = (Rc::new(file), counters.calls());
            let syncers = spawn_many(50, |_| {
                let file = file.clone();
                move || errno(file.sync_data())
            });
            // The first would have made the sync.
            tollfree::yield_now();
            syncers[0].cancel();
            (join_all(syncers).split_off(1), counters.calls() - before)
        };
        let (outcomes, calls) = sync_all_at_once(File::create(scratch.path().join("log")).unwrap());
        assert!(outcomes == [None; 49] && (1..=3).contains(&calls), "{outcomes:?} in {calls} calls");
        assert_eq!(sync_all_at_once(File::open("/dev/null").unwrap()).0, [Some(libc::EINVAL); 49]);
    });
}

fn descriptors_and_files_cross_a_stream(on: On) {
    let file = tempfile::NamedTempFile::new().unwrap();
    let bytes = pattern(2 << 20);
    std::fs::write(&file, &bytes).unwrap();
    on.run(|| {
        let (near, mut far) = UnixStream::pair().unwrap();
        assert_eq!(near.peer_cred().unwrap().pid, Some(std::process::id()));
        let opened = File::open(&file).unwrap();
        assert_eq!(near.write_with_fds(b"", &[opened.as_fd()]).unwrap_err().kind(), ErrorKind::InvalidInput);
        assert_eq!(near.write_with_fds(b"ab", &[opened.as_fd(); 3]).unwrap(), 2);
        let (count, mut fds) = far.read_with_fds(&mut [0; 9]).unwrap();
        assert_eq!((count, fds.len()), (2, 3));
        let passed = File::from(fds.remove(2));
        let sender = spawn(move || {
            let mut offset = 5;
            while let count @ 1.. = near.send_file(&passed, offset, usize::MAX >> 1).unwrap() {
                offset += count as u64;
            }
            near.shutdown(std::net::Shutdown::Write).unwrap();
            errno(near.send_file(&passed, 0, 1))
        });
        let mut received = Vec::new();
        far.read_to_end(&mut received).unwrap();
        assert!(received == bytes[5..]);
        assert_eq!(sender.join().unwrap(), Some(libc::EPIPE));
    });
}

#[test]
fn a_socket_takes_options_before_and_after_it_connects() {
    let bound = |address| {
        let socket = TcpSocket::new_v4().unwrap();
        socket.set_reuseport(true).and_then(|()| socket.set_recv_buffer_size(20_000)).unwrap();
        socket.bind(address).map(|()| socket).unwrap()
    };
    let listener = bound(([127, 0, 0, 1], 0).into()).listen(1).unwrap();
    let address = listener.local_addr().unwrap();
    drop(bound(address));
    let stream = bound(([127, 0, 0, 2], 0).into()).connect(address).unwrap();
    assert_eq!(listener.accept().unwrap().1.ip().to_string(), "127.0.0.2");
    stream.set_send_buffer_size(30_000).unwrap();
    assert_eq!((stream.recv_buffer_size().unwrap(), stream.send_buffer_size().unwrap()), (40_000, 60_000));
    for time in [Some(Duration::from_secs(1)), Some(Duration::from_secs(90)), None] {
        stream.set_keepalive(time).and_then(|()| stream.set_linger(time)).unwrap();
        assert_eq!((stream.keepalive().unwrap(), stream.linger().unwrap()), (time, time));
    }
    assert_eq!(stream.set_keepalive(Some(Duration::ZERO)).unwrap_err().kind(), ErrorKind::InvalidInput);
}
