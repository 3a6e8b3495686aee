//! Rights and rules, against peers that do not use the library.

use std::fs::{File, OpenOptions};
use std::io::ErrorKind;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::fs::FileExt;
use std::os::unix::net::{SocketAddr, UnixListener, UnixStream};

use rustix::fs::{FallocateFlags, fallocate};
use rustix::mm::{MprotectFlags, mprotect};
use tollfree::mem::stream::{self, Listener};
use tollfree::mem::{self, Access, Import};
use tollfree::rpc::{Client, Server};
use tollfree_rma_protocol::liveness;
use tollfree_rma_protocol::offer::Offer;
use tollfree_rma_protocol::posted::{DATA_OFFSET, DestinationId, PostedReceives, Route};
use tollfree_shm::mapping::Mapping;

use crate::support::*;

pub fn socket_name(service: &str, user: u32, name: &str) -> SocketAddr {
    SocketAddr::from_abstract_name(format!("tollfree/{service}/{user}/{name}")).unwrap()
}

/// The offer and its files: the link, the socket, the liveness word, and a region's memory.
pub fn connect_by_hand(service: &str, user: u32, name: &str) -> (Offer, Vec<OwnedFd>) {
    let socket = UnixStream::connect_addr(&socket_name(service, user, name)).unwrap();
    tollfree_runtime::wait_readable(socket.as_fd(), None).unwrap();
    let (offer, files) = Offer::receive(socket.as_fd()).unwrap();
    (offer, files.into_iter().flatten().collect())
}

pub fn me() -> u32 {
    rustix::process::geteuid().as_raw()
}

#[test]
fn a_read_only_import_fetches_and_nothing_else() {
    let (region, name) = exported(4, Access::Read);
    let (import, mut fetched) = (Import::open(&name).unwrap(), [0; 4]);
    region.write(0, b"live").unwrap();
    fails(import.send(0, b"x"), ErrorKind::ReadOnlyFilesystem, "read-only");
    fails(import.notify(0, &[], 0), ErrorKind::ReadOnlyFilesystem, "read-only");
    import.fetch(0, &mut fetched).unwrap();
    assert_eq!((import.access(), &fetched), (Access::Read, b"live"));
}

#[test]
fn another_user_cannot_write_a_read_only_region_even_through_proc() {
    let stranger = role(|argument| {
        become_stranger();
        let (name, exporter) = argument.split_once(' ').unwrap();
        let (_, files) = connect_by_hand("region", 0, name);
        for (given, size) in [(&files[2], liveness::FILE_SIZE), (&files[3], DATA_OFFSET + 4096)] {
            let reopened =
                OpenOptions::new().read(true).write(true).open(format!("/proc/self/fd/{}", given.as_raw_fd()));
            for file in reopened.into_iter().chain([File::from(given.try_clone().unwrap())]) {
                assert!(file.write_at(b"x", size as u64 - 1).is_err() && file.set_len(0).is_err());
                assert!(fallocate(&file, FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE, 0, 8192).is_err());
                assert!(Mapping::open(file.as_fd(), size).is_err());
                let mapped = Mapping::open_protected(file.as_fd(), size).unwrap();
                // SAFETY: it would only widen the access to a mapping of this test's.
                assert!(unsafe { mprotect(mapped.as_ptr().cast(), size, MprotectFlags::WRITE) }.is_err());
                let own_memory = OpenOptions::new().write(true).open("/proc/self/mem").unwrap();
                assert!(own_memory.write_at(b"x", (mapped.as_ptr().addr() + size - 1) as u64).is_err());
            }
        }
        assert!(OpenOptions::new().write(true).open(format!("/proc/{exporter}/mem")).is_err());
        let mut fetched = vec![0; 4096];
        Import::open(&format!("0/{name}")).unwrap().fetch(0, &mut fetched).unwrap();
        assert!(fetched == pattern(1, 4096));
    });
    if needs_root() {
        let (_dog, (region, name)) = (watchdog(), exported(4096, Access::Read));
        region.write(0, &pattern(1, 4096)).unwrap();
        region.allow(|peer| peer.user() == Some(STRANGER));
        stranger.start(&format!("{name} {}", std::process::id())).finish();
        assert!(contents(&region) == pattern(1, 4096));
    }
}

#[test]
fn by_default_another_user_sees_the_name_but_gets_nothing() {
    let stranger = role(|name| {
        become_stranger();
        let address = format!("0/{name}");
        assert!(mem::exports().unwrap().contains(&address));
        fails(Import::open(name), ErrorKind::NotFound, name);
        fails(Import::open(&address), ErrorKind::PermissionDenied, "does not allow");
        fails(Client::connect(&address), ErrorKind::PermissionDenied, "does not allow");
        fails(stream::connect(&address), ErrorKind::PermissionDenied, "does not allow");
        assert!(connect_by_hand("region", 0, name).1.is_empty());
    });
    if needs_root() {
        let (_dog, (_region, name)) = (watchdog(), exported(8, Access::ReadWrite));
        let _others = (Server::bind(&name).unwrap(), Listener::bind(&name).unwrap());
        stranger.start(&name).finish();
    }
}

#[test]
fn a_name_that_someone_else_took_is_not_believed() {
    let name = name();
    let _squatter = UnixListener::bind_addr(&socket_name("region", STRANGER, &name)).unwrap();
    fails(Import::open(&format!("{STRANGER}/{name}")), ErrorKind::PermissionDenied, "not known to be user 54321's");
}

#[test]
fn the_rule_decides_by_name_and_over_a_socket_and_a_panic_refuses() {
    let (_dog, (region, name)) = (watchdog(), exported(8, Access::ReadWrite));
    let (earlier, (near, far)) = (Import::open(&name).unwrap(), UnixStream::pair().unwrap());
    region.allow(|peer| peer.process() != Some(std::process::id()));
    fails(Import::open(&name), ErrorKind::PermissionDenied, "does not allow");
    fails(region.export_over(&near), ErrorKind::PermissionDenied, "refuses");
    fails(Import::receive(&far), ErrorKind::PermissionDenied, "does not allow");
    region.allow(|_| std::panic::resume_unwind(Box::new("on purpose")));
    fails(Import::open(&name), ErrorKind::PermissionDenied, "does not allow");
    region.allow(|_| true);
    [earlier, Import::open(&name).unwrap()].iter().for_each(|import| import.send(0, b"x").unwrap());
}

#[test]
fn unexport_takes_the_memory_from_an_importer_that_keeps_its_mapping() {
    let (_dog, (region, name)) = (watchdog(), exported(8, Access::ReadWrite));
    let kept = Mapping::open(connect_by_hand("region", me(), &name).1[3].as_fd(), DATA_OFFSET + 8).unwrap();
    let (kept, mut seen) = (kept.window().skip(DATA_OFFSET), [0; 8]);
    kept.write(b"be");
    region.unexport().unwrap();
    kept.write(b"af");
    region.write(2, b"secret").unwrap();
    kept.read(&mut seen);
    assert_eq!((&contents(&region)[..], &seen), (&b"besecret"[..], b"af\0\0\0\0\0\0"));
}

#[test]
fn a_forged_post_cannot_steer_a_sender_into_another_region() {
    let (_dog, (region, name), (victim, other)) =
        (watchdog(), exported(8, Access::ReadWrite), exported(8, Access::ReadWrite));
    let (sender, _imported) = (Import::open(&name).unwrap(), Import::open(&other).unwrap());
    let id = connect_by_hand("region", me(), &other).0.id;
    let memory = Mapping::open(connect_by_hand("region", me(), &name).1[3].as_fd(), DATA_OFFSET + 8).unwrap();
    for key in [0, 1, 32] {
        PostedReceives::of(&memory).add_destination(key, 0..8);
        PostedReceives::of(&memory).post(0, 0..8, DestinationId { region: id, key });
        sender.send(0, b"honestly").unwrap();
        assert_eq!((&contents(&region)[..], contents(&victim)), (&b"honestly"[..], vec![0; 8]));
    }
}

#[test]
fn a_server_and_a_listener_have_their_rule_from_the_start() {
    let (_dog, name) = (watchdog(), name());
    let _both = (Server::bind_with(&name, |_| false).unwrap(), Listener::bind_with(&name, |_| false).unwrap());
    fails(Client::connect(&name), ErrorKind::PermissionDenied, "does not allow");
    fails(stream::connect(&name), ErrorKind::PermissionDenied, "does not allow");
}

#[test]
fn one_ticket_or_badge_gives_no_hint_of_the_next() {
    let (_dog, (region, name)) = (watchdog(), exported(16, Access::ReadWrite));
    let mut secrets = Vec::new();
    for _ in 0..8 {
        let (offer, files) = connect_by_hand("region", me(), &name);
        let memory = Mapping::open(files[3].as_fd(), DATA_OFFSET + 16).unwrap();
        let _redirect = region.redirect(0..8, &region, 8).unwrap();
        let Route::Posted(claim) = PostedReceives::of(&memory).route(0..8, offer.peer_token) else {
            panic!("nothing is posted")
        };
        secrets.extend([offer.peer_token, claim.destination.key]);
    }
    secrets.sort();
    assert!(secrets.windows(2).all(|pair| pair[1] - pair[0] > 1 << 20), "{secrets:x?}");
}
