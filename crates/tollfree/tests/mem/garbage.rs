//! Peers that break the protocol. They may spoil their own link and the bytes that they can write, and nothing else.

use std::io::{self, ErrorKind, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::{UnixListener, UnixStream};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::thread;
use std::time::{Duration, Instant};

use tollfree::mem::stream::Listener;
use tollfree::mem::{Access, Import, Peer};
use tollfree::rpc::Client;
use tollfree_rma_protocol::link::Link;
use tollfree_rma_protocol::liveness::LivenessWord;
use tollfree_rma_protocol::offer::{Offer, Verdict};
use tollfree_rma_protocol::posted::DATA_OFFSET;
use tollfree_shm::channel::FILE_SIZE;
use tollfree_shm::mapping::Mapping;
use tollfree_shm::ring::{CAPACITY, Producer};

use crate::protection::{connect_by_hand, me, socket_name};
use crate::rpc::{connected, echo};
use crate::support::*;

fn join_by_hand(service: &str, name: &str) -> Link {
    let mut files = connect_by_hand(service, me(), name).1;
    let socket = files.remove(1);
    Link::open(files[0].as_fd(), socket).unwrap()
}

/// Publishes `size` bytes that start with `words`, as the link's first.
fn publish(link: &Link, words: &[u64], size: usize) {
    let mut producer = Producer::default();
    let bytes: Vec<_> = words.iter().flat_map(|word| word.to_le_bytes()).collect();
    link.room(&mut producer, size, size).unwrap().unwrap().write(&bytes);
    link.publish(&mut producer, size).unwrap();
}

const BAD_FRAMES: [([u64; 2], usize); 6] = [
    ([0, 0], 7),
    ([0, 100], 64),
    ([0, 0xffff_ffff], 64),
    ([0, 9 << 32], 64),
    ([0, 100 << 48], 64),
    ([0, 2000 << 48], 2048),
];

#[test]
fn a_bad_notification_costs_its_sender_the_import() {
    let (_dog, (region, name)) = (watchdog(), exported(64, Access::ReadWrite));
    let honest = Import::open(&name).unwrap();
    for (words, size) in [([60, 5], 32), ([65, 0], 32), ([8, u64::MAX], 32), ([0, 0], 31)] {
        let link = join_by_hand("region", &name);
        publish(&link, &words, size);
        let error = region.wait().unwrap_err();
        assert!(error.kind() == ErrorKind::InvalidData && Peer::behind(&error).is_some());
        assert!(link.room(&mut Producer::default(), 1, 1).is_err());
        honest.notify(0, &[], 1).unwrap();
        assert_eq!(region.wait().unwrap().word(), 1);
    }
}

#[test]
fn a_reader_that_notifies_by_hand_is_not_heard_and_is_not_kept_as_a_peer() {
    let (_dog, (region, name)) = (watchdog(), exported(64, Access::Read));
    // There are more of them than the peer table holds.
    (0..1100).for_each(|_| publish(&join_by_hand("region", &name), &[0, 8, 1], 32));
    Import::open(&name).unwrap();
    fails(region.wait(), ErrorKind::InvalidData, "broke the protocol");
}

#[test]
fn a_bad_request_costs_its_client_the_connection() {
    let (_dog, (server, client, name)) = (watchdog(), connected());
    let links = BAD_FRAMES.map(|_| join_by_hand("server", &name));
    links.iter().zip(BAD_FRAMES).for_each(|(link, (words, size))| publish(link, &words, size));
    let mut call = client.start(b"honest").unwrap();
    echo(&server, 1);
    eventually(|| {
        waits(|| server.receive());
        links.iter().all(|link| link.unread(&Default::default()).unwrap().1.is_some())
    });
    assert_eq!(call.wait().unwrap(), b"honest");
}

#[test]
fn a_bad_reply_fails_every_call() {
    let (_dog, name) = (watchdog(), name());
    let listener = UnixListener::bind_addr(&socket_name("server", me(), &name)).unwrap();
    for (words, size) in BAD_FRAMES {
        let (name, (link, [file, socket])) = (name.clone(), Link::create().unwrap());
        let (liveness, page) = LivenessWord::create().unwrap();
        liveness.hold_during(|| {
            let client = thread::spawn(move || Client::connect(&name).unwrap());
            let files = [file.as_fd(), socket.as_fd(), page.as_fd()];
            Offer::bare(Verdict::Link).send(listener.accept().unwrap().0.as_fd(), &files).unwrap();
            let client = client.join().unwrap();
            let calls = [(); 2].map(|()| client.start(b"").unwrap());
            publish(&link, &words, size);
            calls.into_iter().for_each(|mut call| fails(call.wait(), ErrorKind::InvalidData, "broke the protocol"));
        });
    }
}

fn receive(offer: impl FnOnce(&UnixStream)) -> io::Result<Import> {
    let (near, far) = UnixStream::pair().unwrap();
    offer(&near);
    drop(near);
    Import::receive(far)
}

#[test]
fn what_is_no_offer_or_of_another_version_is_refused() {
    let bytes = |bytes: &[u8]| receive(|mut socket| socket.write_all(bytes).unwrap());
    fails(bytes(b""), ErrorKind::ConnectionReset, "went away");
    fails(bytes(b"HTTP/1.1 400 Bad Request\r\n\r\n"), ErrorKind::InvalidData, "broke the protocol");
    fails(bytes(b"tollfree\x03\0\0\0\0\0\0\0"), ErrorKind::InvalidData, "broke the protocol");
    fails(bytes(b"tollfree\x01\0\0\0\0\0\0\0"), ErrorKind::Unsupported, "version 1 of the protocol, and this program");
}

#[test]
fn an_offer_of_memory_that_could_vanish_is_refused() {
    let unsealed = rustix::fs::memfd_create("unsealed", rustix::fs::MemfdFlags::CLOEXEC).unwrap();
    rustix::fs::ftruncate(&unsealed, DATA_OFFSET as u64 + 4096).unwrap();
    let (sound, pipe) = (
        Mapping::create(c"sound", DATA_OFFSET + 4096).unwrap().1.into(),
        OwnedFd::from(io::pipe().map(|(memory, file)| (memory, OwnedFd::from(file))).unwrap().0),
    );
    let ((_link, [link, socket]), (_, liveness)) = (Link::create().unwrap(), LivenessWord::create().unwrap());
    let offer = |size, files: &[&OwnedFd]| {
        let files: Vec<_> = files.iter().map(|file| file.as_fd()).collect();
        receive(|near| Offer { size, ..Offer::bare(Verdict::ReadWrite) }.send(near.as_fd(), &files).unwrap())
    };
    let good = [&link, &socket, &liveness, &sound];
    for index in 0..4 {
        for wrong in [&unsealed, &pipe] {
            let mut files = good;
            files[index] = wrong;
            fails(offer(4096, &files), ErrorKind::InvalidData, "broke the protocol");
        }
        fails(offer(4096, &good[..index]), ErrorKind::InvalidData, "broke the protocol");
    }
    [0, 4097, u64::MAX].into_iter().for_each(|size| fails(offer(size, &good), ErrorKind::InvalidData, "protocol"));
    assert_eq!(offer(4096, &good).unwrap().len(), 4096);
}

/// Runs `work` while another thread writes plausible and wild words all over the first `reach` bytes of each target.
fn under_fire(seed: u64, targets: &[(&Mapping, usize)], work: impl FnOnce()) {
    let (stop, mut state) = (AtomicBool::new(false), seed.wrapping_mul(0x9e37_79b9_7f4a_7c15) | 1);
    let mut random = move || {
        [13, 57, 17]
            .into_iter()
            .for_each(|turn| state = (state ^ state >> 7).rotate_left(turn).wrapping_mul(0x2545_f491));
        state >> 8
    };
    thread::scope(|scope| {
        scope.spawn(|| {
            while !stop.load(Relaxed) {
                let (memory, reach) = targets[random() as usize % targets.len()];
                let word = [random() % 3, random() % 256, random() % 64 * 32, random() << 8, !0][random() as usize % 5];
                memory.window().skip(random() as usize % reach / 8 * 8).write(&word.to_le_bytes());
            }
        });
        let outcome = std::panic::catch_unwind(std::panic::AssertUnwindSafe(work));
        stop.store(true, Relaxed);
        outcome.unwrap();
    });
}

fn briefly<T>(call: impl FnOnce() -> io::Result<T>) -> Option<T> {
    tollfree::with_deadline(Instant::now() + Duration::from_micros(300), call).ok()
}

#[test]
fn a_peer_that_scribbles_on_everything_at_every_moment_crashes_nobody() {
    const LEN: usize = 256;
    let _dog = watchdog();
    for seed in 0..25 {
        let (server, client, name) = connected();
        let (listener, (region, other)) = (Listener::bind(&name).unwrap(), exported(LEN, Access::ReadWrite));
        let honest = Import::open(&other).unwrap();
        let files = [("region", &other), ("server", &name), ("stream", &name)];
        let files = files.map(|(service, name)| connect_by_hand(service, me(), name).1);
        let links = files.each_ref().map(|files| Mapping::open(files[0].as_fd(), FILE_SIZE).unwrap());
        let posted = Mapping::open(files[0][3].as_fd(), DATA_OFFSET + LEN).unwrap();
        let (mut reader, mut writer, _) = listener.accept().unwrap();
        // Side 1 writes the second buffer.
        links.iter().for_each(|link| link.window().skip(FILE_SIZE - CAPACITY).write(&[0, 0, 0, 0, 0, 0, 0, 0, 9]));

        let targets = [(&links[0], 1280), (&links[1], 1280), (&links[2], 1280), (&posted, 256), (&posted, DATA_OFFSET)];
        under_fire(seed, &targets, || {
            for _ in 0..10 {
                let redirect = region.redirect(0..100, &region, 128);
                honest.send(seed as usize, &[1; 200]).unwrap();
                let run = redirect.ok().and_then(|mut redirect| briefly(|| redirect.gather(0..100)));
                assert!(run.is_none_or(|run| run.start <= run.end && run.end <= 100));
                assert!(briefly(|| region.wait()).is_none_or(|notification| notification.range().end <= LEN));
                briefly(|| server.receive()?.reply(&[2; 999]));
                briefly(|| writer.write(&[3; 70_000]));
                briefly(|| io::Read::read(&mut reader, &mut vec![0; 2 * CAPACITY]));
            }
        });
        drop(files);
        let mut call = client.start(b"honest").unwrap();
        let request = std::iter::repeat_with(|| server.receive().unwrap()).find(|request| request.bytes() == b"honest");
        request.unwrap().reply(b"served").unwrap();
        assert_eq!(call.wait().unwrap(), b"served");
    }
}
