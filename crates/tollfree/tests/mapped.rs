//! Streams of this crate that promote each other. The kernel's own count of bytes proves that they left it.

#![allow(unsafe_code)] // Groups, `TCP_INFO` and `fork`.

use std::io::{ErrorKind, Read, Write};
use std::net::Shutdown;
use std::os::fd::{AsRawFd, OwnedFd};
use std::sync::{RwLock, mpsc};
use std::time::{Duration, Instant};
use std::{mem, thread};

use tollfree::net::{self, TcpListener, TcpStream, UnixStream};
use tollfree::{Group, Policy, Schedule, spawn, with_deadline};
use tollfree_observe::Snapshot;

/// A test that changes the whole process has it alone.
static PROCESS: RwLock<()> = RwLock::new(());

fn on_fiber(test: impl Fn() + Sync) {
    let _shared = PROCESS.read();
    alone_on_fiber(test);
}

fn alone_on_fiber(test: impl Fn() + Sync) {
    run(Group::new(), test);
}

fn run(group: Group, test: impl Fn() + Sync) {
    let (_leash, dropped) = mpsc::channel::<()>();
    thread::spawn(move || {
        if dropped.recv_timeout(Duration::from_secs(120)) == Err(mpsc::RecvTimeoutError::Timeout) {
            std::process::abort();
        }
    });
    // SAFETY: no test uses a thread-local, or parks under a lock that a sibling takes.
    unsafe { group.run(|_| test()) }.unwrap();
}

fn pair() -> (TcpStream, TcpStream) {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let near = TcpStream::connect(listener.local_addr().unwrap()).unwrap();
    (near, listener.accept().unwrap().0)
}

/// What the kernel has carried, found without borrowing the descriptor.
fn by_kernel(stream: &TcpStream) -> u64 {
    let described = format!("{stream:?}");
    let fd = described.rsplit_once("fd: ").unwrap().1.trim_end_matches([' ', '}']).parse().unwrap();
    let (mut info, mut length) = ([0_u64; 26], 26 * 8);
    // SAFETY: the kernel writes at most `length` bytes.
    let failed =
        unsafe { libc::getsockopt(fd, libc::IPPROTO_TCP, libc::TCP_INFO, info.as_mut_ptr().cast(), &mut length) };
    assert_eq!(failed, 0);
    // The bytes sent, and the bytes received.
    info[25] + info[16]
}

fn byte(offset: usize) -> u8 {
    (offset.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 56) as u8
}

fn round_trips(mut near: &TcpStream, count: usize) {
    for index in 0..count {
        let mut reply = [0; 3];
        near.write_all(&[byte(index); 3]).unwrap();
        near.read_exact(&mut reply).unwrap();
        assert_eq!(reply, [byte(index); 3]);
    }
}

/// Sends everything back, until a lone zero or the end.
fn echo<S>(stream: S) -> S
where
    for<'a> &'a S: Read + Write,
{
    let mut buffer = vec![0; 50_000];
    while let count @ 1.. = (&stream).read(&mut buffer).unwrap() {
        if buffer[..count] == [0] {
            break;
        }
        (&stream).write_all(&buffer[..count]).unwrap();
    }
    stream
}

fn has_left_the_kernel(near: &TcpStream) -> bool {
    let before = by_kernel(near);
    round_trips(near, 100);
    // Of 600 bytes. Each end sends a write through the kernel once a second.
    by_kernel(near) - before < 60
}

fn await_promotion(near: &TcpStream) {
    assert!((0..1000).any(|_| has_left_the_kernel(near)), "it was never promoted");
}

fn promoted_pair() -> (TcpStream, TcpStream) {
    let (near, far) = pair();
    let far = spawn(|| echo(far)).unwrap();
    await_promotion(&near);
    (&near).write_all(&[0]).unwrap();
    (near, far.join().unwrap())
}

#[test]
fn rings_work_under_a_policy_which_never_sees_the_fibers_that_watch_them() {
    struct Census(mpsc::Sender<usize>);
    impl Policy for Census {
        fn spawned(&mut self, fiber: usize, _parent: Option<usize>) {
            self.0.send(fiber).unwrap();
        }
    }
    let (_shared, (seen, census)) = (PROCESS.read(), mpsc::channel());
    run(Group::new().schedule(Schedule::custom(move |_| Census(seen.clone()))), || drop(promoted_pair()));
    assert_eq!(census.try_iter().count(), 2, "the first fiber and the echo");
}

#[test]
fn a_fiber_and_a_thread_promote_their_connection_and_wake_each_other() {
    on_fiber(|| {
        let (near, far) = pair();
        let far = thread::spawn(|| drop(echo(far)));
        await_promotion(&near);
        // The longer pauses let the other end fall asleep.
        for pause in [0, 1, 50] {
            tollfree::sleep(Duration::from_millis(pause)).unwrap();
            assert!(has_left_the_kernel(&near));
        }
        drop(near);
        tollfree::blocking(|| far.join().unwrap());
    });
}

#[test]
fn many_connections_between_two_clients_lose_no_wake_up() {
    let _shared = PROCESS.read();
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let client = |index: usize| {
        let start = |number: u64| match index {
            0 => spawn({
                let far = listener.accept().unwrap().0;
                move || drop(echo(far))
            }),
            _ => spawn({
                let near = TcpStream::connect(listener.local_addr().unwrap()).unwrap();
                move || {
                    await_promotion(&near);
                    for step in 0..20 {
                        tollfree::sleep(Duration::from_micros(
                            (number * 37 + step * 911) % 3000 + number % 5 / 4 * 35_000,
                        ))
                        .unwrap();
                        round_trips(&near, 3);
                    }
                }
            }),
        };
        (0..24).map(start).collect::<Vec<_>>().into_iter().for_each(|fiber| fiber.unwrap().join().unwrap());
    };
    // SAFETY: as in `alone_on_fiber`.
    unsafe { Group::new().clients(2).run(client) }.unwrap();
}

#[test]
fn a_long_stream_keeps_its_order_through_full_rings_and_spills() {
    const SIZE: usize = 12_000_000;
    on_fiber(|| {
        let (near, far) = promoted_pair();
        let (mut writer, far) = (near.try_clone().unwrap(), spawn(|| echo(far)).unwrap());
        let writing = spawn(move || {
            let bytes: Vec<_> = (0..SIZE).map(|offset| byte(offset) | 1).collect();
            bytes.chunks(300_007).for_each(|chunk| writer.write_all(chunk).unwrap());
            writer.shutdown(Shutdown::Write).unwrap();
        });
        tollfree::sleep(Duration::from_millis(20)).unwrap();
        let mut received = vec![0; SIZE];
        (&near).read_exact(&mut received).unwrap();
        assert!(received.iter().enumerate().all(|(offset, &found)| found == byte(offset) | 1));
        writing.unwrap().join().unwrap();
        drop(far.join().unwrap());
        assert_eq!((&near).read(&mut [0]).unwrap(), 0);
    });
}

#[test]
fn a_unix_pair_is_promoted_too() {
    on_fiber(|| {
        let (mut near, far) = UnixStream::pair().unwrap();
        let _far = spawn(|| echo(far));
        let described = format!("{near:?}");
        let is_promoted = || {
            let connections = Snapshot::of(std::process::id()).unwrap().unwrap().connections;
            connections.iter().any(|it| {
                described.contains(&format!("fd: FileDesc(OwnedFd {{ fd: {} }})", it.fd)) && it.counts.ring_in > 0
            })
        };
        while !is_promoted() {
            (0..200).for_each(|_| near.write_all(b"ab").and_then(|()| near.read_exact(&mut [0; 2])).unwrap());
        }
    });
}

#[test]
fn time_outs_deadlines_cancellation_and_peeking_work_on_a_ring() {
    on_fiber(|| {
        let (mut near, mut far) = promoted_pair();
        let before = by_kernel(&near);
        near.set_read_timeout(Some(Duration::from_millis(5))).unwrap();
        assert_eq!(near.read(&mut [0]).unwrap_err().kind(), ErrorKind::WouldBlock);
        near.set_read_timeout(None).unwrap();
        let late = with_deadline(Instant::now() + Duration::from_millis(5), || near.read(&mut [0]));
        assert_eq!(late.unwrap_err().kind(), ErrorKind::TimedOut);

        let mut copy = near.try_clone().unwrap();
        let reader = spawn(move || copy.read(&mut [0])).unwrap();
        tollfree::yield_now();
        reader.cancel();
        assert_eq!(reader.join().unwrap().unwrap_err().raw_os_error(), Some(libc::ECANCELED));

        let mut buffer = [0; 8];
        far.write_all(b"kept").unwrap();
        assert_eq!((near.peek(&mut buffer).unwrap(), near.read(&mut buffer).unwrap()), (4, 4));
        assert_eq!((&buffer[..4], by_kernel(&near)), (&b"kept"[..], before));
    });
}

#[test]
fn a_parked_reader_sees_the_end_and_a_close_with_unread_bytes_is_a_reset() {
    on_fiber(|| {
        let (mut near, far) = promoted_pair();
        let reader = spawn(move || near.read(&mut [0]).unwrap()).unwrap();
        tollfree::sleep(Duration::from_millis(40)).unwrap();
        drop(far);
        assert_eq!(reader.join().unwrap(), 0);

        let (mut near, far) = promoted_pair();
        near.write_all(b"never read").unwrap();
        drop(far);
        assert_eq!(near.read(&mut [0]).unwrap_err().kind(), ErrorKind::ConnectionReset);
        assert_eq!(near.write(b"x").unwrap_err().kind(), ErrorKind::BrokenPipe);
    });
}

#[test]
fn busy_rings_and_the_clients_own_calls_both_get_on() {
    on_fiber(|| {
        let (near, far) = promoted_pair();
        let _far = spawn(|| echo(far));
        let (plain, plain_far) = std::os::unix::net::UnixStream::pair().unwrap();
        let _plain_far = spawn(|| echo(UnixStream::from(plain_far)));
        let calls = spawn(|| {
            let mut plain = UnixStream::from(plain);
            (0..300).for_each(|_| plain.write_all(b"ab").and_then(|()| plain.read_exact(&mut [0; 2])).unwrap());
        });
        let calls = calls.unwrap();
        while !calls.is_finished() {
            assert!(has_left_the_kernel(&near));
        }
        calls.join().unwrap();
    });
}

#[test]
fn a_descriptor_that_is_lent_or_taken_has_the_unread_bytes() {
    on_fiber(|| {
        let (near, mut far) = promoted_pair();
        let copy = near.try_clone().unwrap();
        far.write_all(b"unread").unwrap();
        let mut taken = std::net::TcpStream::from(OwnedFd::from(near));
        let mut buffer = [0; 6];
        taken.read_exact(&mut buffer).unwrap();
        assert_eq!(&buffer, b"unread");
        far.write_all(b"second").unwrap();
        (&copy).read_exact(&mut buffer).unwrap();
        taken.write_all(&buffer).unwrap();
        far.read_exact(&mut buffer).unwrap();
        assert_eq!(&buffer, b"second");

        let (near, far) = promoted_pair();
        let _far = spawn(|| echo(far));
        near.as_raw_fd();
        assert!(!has_left_the_kernel(&near));
    });
}

#[test]
fn a_stream_whose_descriptor_was_borrowed_for_an_option_is_promoted_again() {
    on_fiber(|| {
        let (near, far) = promoted_pair();
        let _far = spawn(|| echo(far));
        rustix::net::sockopt::set_socket_keepalive(&near, true).unwrap();
        await_promotion(&near);
        assert!(rustix::net::sockopt::socket_keepalive(&near).unwrap());
        await_promotion(&near);
    });
}

#[test]
fn a_stream_stays_in_the_kernel_while_its_borrower_moves_bytes() {
    on_fiber(|| {
        let (mut near, far) = promoted_pair();
        let (_far, number) = (spawn(|| echo(far)), near.as_raw_fd());
        for _ in 0..30 {
            // SAFETY: the stream keeps the number open, and the kernel reads three bytes.
            assert_eq!(unsafe { libc::write(number, b"raw".as_ptr().cast(), 3) }, 3);
            let mut reply = [0; 3];
            near.read_exact(&mut reply).unwrap();
            assert_eq!(&reply, b"raw");
            assert!(!has_left_the_kernel(&near));
        }
    });
}

#[test]
fn a_forked_child_can_read_what_was_in_the_ring() {
    let _alone = PROCESS.write();
    alone_on_fiber(|| {
        let (mut near, mut far) = promoted_pair();
        far.write_all(b"abc").unwrap();
        // SAFETY: the child uses one stream, whose lock is free, and ends without running anything else.
        let status = unsafe {
            let (child, mut buffer) = (libc::fork(), [0; 3]);
            if child == 0 {
                libc::_exit((near.read_exact(&mut buffer).and_then(|()| near.write_all(&buffer)).is_err()).into());
            }
            let mut status = mem::zeroed();
            libc::waitpid(child, &mut status, 0);
            status
        };
        let mut buffer = [0; 3];
        far.read_exact(&mut buffer).unwrap();
        assert_eq!((status, &buffer), (0, b"abc"));
    });
}

#[test]
fn unread_bytes_that_cannot_be_handed_over_show_as_a_reset() {
    let _alone = PROCESS.write();
    alone_on_fiber(|| {
        use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
        let (near, mut far) = promoted_pair();
        far.write_all(b"unread").unwrap();
        // Fetching a substitute needs descriptors.
        let limit = getrlimit(Resource::Nofile);
        setrlimit(Resource::Nofile, Rlimit { current: Some(3), ..limit }).unwrap();
        let mut taken = std::net::TcpStream::from(near);
        setrlimit(Resource::Nofile, limit).unwrap();
        // The relay has the socket too, and may take its error first.
        let error = taken.read(&mut [0]).unwrap_err();
        assert!(matches!(error.kind(), ErrorKind::ConnectionReset | ErrorKind::NotConnected), "{error}");
        assert_eq!(far.read(&mut [0]).unwrap_err().kind(), ErrorKind::ConnectionReset);
    });
}

#[test]
fn the_switch_keeps_new_streams_in_the_kernel() {
    let _alone = PROCESS.write();
    alone_on_fiber(|| {
        net::set_promotion(false);
        let (near, far) = pair();
        net::set_promotion(true);
        let _far = spawn(|| echo(far));
        assert!((0..20).all(|_| !has_left_the_kernel(&near)));
    });
}

#[test]
fn redirection_says_when_it_cannot_work() {
    assert!(tollfree::redirect(tollfree::Sets::ALL).unwrap_err().to_string().contains("only a fiber"));
    on_fiber(|| assert!(tollfree::redirect(tollfree::Sets::ALL).unwrap_err().to_string().contains("is not loaded")));
}

#[test]
fn a_writer_whose_ring_is_full_sleeps_if_it_may_not_spin() {
    if std::env::var_os("TOLLFREE_SPIN").is_none() {
        let _shared = PROCESS.read();
        let mut again = std::process::Command::new(std::env::current_exe().unwrap());
        let output =
            again.args(["--exact", thread::current().name().unwrap()]).env("TOLLFREE_SPIN", "off").output().unwrap();
        return assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stdout));
    }
    on_fiber(|| {
        let (near, _far) = promoted_pair();
        let sleeps = || {
            let status = std::fs::read_to_string("/proc/thread-self/status").unwrap();
            status.lines().find(|line| line.starts_with("voluntary_ctxt_switches")).unwrap().to_owned()
        };
        let (before, mut slept) = (by_kernel(&near), false);
        // The last of these writes finds the ring full, waits for room, and then spills to the kernel.
        while by_kernel(&near) == before {
            let earlier = sleeps();
            (&near).write_all(&[1; 4096]).unwrap();
            slept |= sleeps() != earlier;
        }
        assert!(slept);
    });
}

#[test]
fn a_copy_of_a_borrowed_descriptor_keeps_the_stream_in_the_kernel() {
    on_fiber(|| {
        let (near, far) = promoted_pair();
        let mut copy = std::net::TcpStream::from(std::os::fd::AsFd::as_fd(&near).try_clone_to_owned().unwrap());
        let far = spawn(|| echo(far)).unwrap();
        round_trips(&near, 5000);
        assert!(!has_left_the_kernel(&near));
        (&near).write_all(&[0]).unwrap();
        far.join().unwrap().write_all(b"later").unwrap();
        let mut buffer = [0; 5];
        copy.read_exact(&mut buffer).unwrap();
        assert_eq!(&buffer, b"later");
    });
}

#[test]
fn options_selects_and_files_leave_a_stream_promoted() {
    let file = tempfile::NamedTempFile::new().unwrap();
    let bytes = Vec::from_iter((1..100_000).map(|offset| byte(offset) | 1));
    std::fs::write(&file, &bytes).unwrap();
    on_fiber(|| {
        let (near, far) = pair();
        let echoing = spawn(move || echo(far)).unwrap();
        let is_promoted = || {
            let before = by_kernel(&near);
            round_trips(&near, 200);
            by_kernel(&near) - before < 100
        };
        while !is_promoted() {}
        let (addresses, before) = (format!("{near:?}"), by_kernel(&near));
        near.set_keepalive(Some(Duration::from_secs(60))).unwrap();
        near.set_linger(None).and_then(|()| near.set_recv_buffer_size(1 << 20)).unwrap();
        near.set_send_buffer_size(1 << 20).unwrap();
        for index in 0..200 {
            assert!(tollfree::select! { () = &near => false, () = Duration::ZERO => true }.unwrap());
            (&near).write_all(&[byte(index) | 1; 100]).unwrap();
            tollfree::select! { () = &near => (), () = Duration::MAX => unreachable!() }.unwrap();
            (&near).read_exact(&mut [0; 100]).unwrap();
        }
        let (file, mut back) = (tollfree::fs::File::open(&file).unwrap(), Vec::new());
        while let count @ 1.. = near.send_file(&file, back.len() as u64, 1000).unwrap() {
            (&near).take(count as u64).read_to_end(&mut back).unwrap();
        }
        assert!(back == bytes && format!("{near:?}") == addresses);
        // Of 240,000 bytes. A write takes the kernel once a second.
        assert!(by_kernel(&near) - before < 60_000);
        (&near).write_all(&[0]).unwrap();
        echoing.join().unwrap();
    });
}

#[test]
fn descriptors_keep_their_place_among_a_rings_bytes() {
    on_fiber(|| {
        let (near, far) = UnixStream::pair().unwrap();
        let reader = spawn(move || {
            let (mut places, mut buffer) = (Vec::new(), [0; 1]);
            for place in 0.. {
                let (1, fds) = far.read_with_fds(&mut buffer).unwrap() else { break };
                places.extend(fds.iter().map(|_| place));
                (&far).write_all(&buffer).unwrap();
            }
            places
        });
        let (passed, places) = (std::fs::File::open("/dev/null").unwrap(), [1999, 2001, 2998]);
        let mut written = 0;
        let mut exchange = |count| {
            for place in written..written + count {
                let fds = [std::os::fd::AsFd::as_fd(&passed)];
                if places.contains(&place) { near.write_with_fds(b"x", &fds) } else { (&near).write(b"x") }.unwrap();
            }
            written += count;
            (&near).read_exact(&mut vec![0; count]).unwrap();
        };
        let by_ring = || {
            let (described, page) = (format!("{near:?}"), Snapshot::of(std::process::id()).unwrap().unwrap());
            let own = page.connections.iter().find(|it| described.contains(&format!("OwnedFd {{ fd: {} }}", it.fd)));
            own.unwrap().counts.ring_out
        };
        (0..1998).for_each(|_| exchange(1));
        (0..400).for_each(|_| exchange(3));
        assert!(near.peer_cred().is_ok());
        let before = by_ring();
        while by_ring() < before + 100 {
            exchange(3);
        }
        drop(near);
        assert_eq!(reader.unwrap().join().unwrap(), places);
    });
}
