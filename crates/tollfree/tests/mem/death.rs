//! `kill -9`, on each side of each kind of link.

use std::io::{ErrorKind, Read, Write};
use std::sync::mpsc;
use std::thread;

use tollfree::mem::stream::{self, Listener};
use tollfree::mem::{self, Access, Import, Peer, Region};
use tollfree::rpc::{Client, Server};

use crate::rpc::{connected, echo};
use crate::support::*;

fn export_and_linger(name: &str) {
    let region = Region::new(8, Access::ReadWrite).unwrap();
    region.export(name).unwrap();
    linger();
}

#[test]
fn the_very_next_transfer_fails_and_the_name_is_free() {
    let (exporter, _dog, name) = (role(export_and_linger), watchdog(), name());
    let mut exporter = exporter.start(&name);
    exporter.await_signal();
    let import = Import::open(&name).unwrap();
    import.send(0, b"x").unwrap();
    exporter.kill();

    fails(import.send(0, b"x"), ErrorKind::ConnectionReset, "the exporter died");
    fails(import.fetch(0, &mut [0]), ErrorKind::ConnectionReset, "the exporter died");
    fails(import.notify(0, b"x", 0), ErrorKind::ConnectionReset, "the exporter died");
    fails(Import::open(&name), ErrorKind::NotFound, &name);
    assert!(!mem::exports().unwrap().contains(&name));
    Region::new(8, Access::Read).unwrap().export(&name).unwrap();
}

#[test]
fn an_export_holds_no_file_that_could_be_left_behind() {
    let alone = role(|_| {
        let open_files = || {
            let files = std::fs::read_dir("/proc/self/fd").unwrap().flat_map(|entry| entry.unwrap().path().read_link());
            files.filter(|file| file.exists() && !file.starts_with("/proc")).count()
        };
        let (before, (region, name)) = (open_files(), exported(8, Access::ReadWrite));
        let (_import, read) = (Import::open(&name).unwrap(), |path| std::fs::read_to_string(path).unwrap());
        assert_eq!(open_files(), before);
        let maps = read("/proc/self/maps");
        assert!(maps.lines().filter(|line| line.contains(" rw-s ")).all(|line| line.contains("/memfd:")));
        assert!(read("/proc/net/unix").lines().filter(|line| line.ends_with(&name)).all(|line| line.contains(" @")));
        drop(region);
    });
    alone.start("").finish();
}

#[test]
fn senders_that_were_pushed_back_and_importers_in_the_handshake_wake() {
    let (exporter, _dog, name) = (role(export_and_linger), watchdog(), name());
    let mut exporter = exporter.start(&name);
    exporter.await_signal();
    let import = Import::open(&name).unwrap();
    (0..QUEUE).for_each(|word| import.notify(0, &[], word).unwrap());
    exporter.freeze();
    waits(|| Import::open(&name));
    thread::scope(|scope| {
        (0..3).for_each(|_| drop(scope.spawn(|| fails(import.notify(0, &[], 0), ErrorKind::ConnectionReset, "died"))));
        let opener = scope.spawn(|| Import::open(&name).unwrap_err().kind());
        let_others_sleep();
        exporter.kill();
        assert!([ErrorKind::ConnectionReset, ErrorKind::NotFound].contains(&opener.join().unwrap()));
    });
}

#[test]
fn an_import_that_gave_up_is_no_death() {
    let exporter = role(|name| {
        let region = Region::new(8, Access::ReadWrite).unwrap();
        region.export(name).unwrap();
        signal();
        assert_eq!(region.wait().unwrap().word(), 1);
    });
    let (_dog, name) = (watchdog(), name());
    let mut exporter = exporter.start(&name);
    exporter.await_signal();
    exporter.freeze();
    waits(|| Import::open(&name));
    exporter.thaw();
    Import::open(&name).unwrap().notify(0, &[], 1).unwrap();
    exporter.finish();
}

#[test]
fn a_dead_importer_is_reported_once_after_its_notifications() {
    let importer = role(|name| {
        let import = Import::open(name).unwrap();
        (0..2).for_each(|word| import.notify(0, &[], word).unwrap());
        linger();
    });
    let (_dog, (region, name)) = (watchdog(), exported(8, Access::ReadWrite));
    let mut child = importer.start(&name);
    child.await_signal();
    let id = child.id();
    child.kill();
    let senders = [(); 2].map(|()| region.wait().unwrap().sender());
    let error = region.wait().unwrap_err();
    assert_eq!(Peer::behind(&error), Some(senders[1]));
    fails::<()>(Err(error), ErrorKind::ConnectionReset, &format!("(process {id}) died"));
    waits(|| region.wait());

    let (report, reports) = mpsc::channel();
    let _handler = region.handle(move |_, taken| report.send(taken.map_err(|error| error.kind())).unwrap()).unwrap();
    let child = importer.start(&name);
    assert!(reports.iter().take(2).all(|taken| taken.is_ok()));
    let_others_sleep();
    child.kill();
    assert_eq!(reports.recv().unwrap(), Err(ErrorKind::ConnectionReset));
}

#[test]
fn a_stream_gives_its_last_bytes_and_then_the_death_never_an_end() {
    let peer = role(|name| {
        let (_reader, mut writer) = stream::connect(name).unwrap();
        writer.write_all(b"last words").unwrap();
        linger();
    });
    let (_dog, name) = (watchdog(), name());
    let (listener, mut peer) = (Listener::bind(&name).unwrap(), peer.start(&name));
    let ((mut reader, mut writer, _), mut text) = (listener.accept().unwrap(), Vec::new());
    peer.await_signal();
    thread::scope(|scope| {
        scope.spawn(|| fails(reader.read_to_end(&mut text), ErrorKind::ConnectionReset, "died"));
        scope.spawn(|| fails(writer.write_all(&[0; 300_000]), ErrorKind::ConnectionReset, "died"));
        let_others_sleep();
        peer.kill();
    });
    assert_eq!(text, b"last words");
}

#[test]
fn every_caller_of_a_dead_server_wakes_and_replies_that_came_are_kept() {
    let server = role(|name| {
        let server = Server::bind(name).unwrap();
        signal();
        echo(&server, 1);
        linger();
    });
    let (_dog, name) = (watchdog(), name());
    let mut server = server.start(&name);
    server.await_signal();
    let client = Client::connect(&name).unwrap();
    let mut answered = client.start(b"first").unwrap();
    server.await_signal();
    thread::scope(|scope| {
        (0..4).for_each(|_| drop(scope.spawn(|| fails(client.call(b""), ErrorKind::ConnectionReset, "server died"))));
        let_others_sleep();
        server.kill();
    });
    assert_eq!(answered.wait().unwrap(), b"first");
}

#[test]
fn a_stream_that_never_waits_still_learns_of_a_death() {
    let peer = role(|name| {
        let _streams = [(); 2].map(|()| stream::connect(name).unwrap());
        linger();
    });
    let (_dog, name) = (watchdog(), name());
    let (listener, mut peer) = (Listener::bind(&name).unwrap(), peer.start(&name));
    let [(mut reader, ..), (_, mut writer, _)] = [(); 2].map(|()| listener.accept().unwrap());
    peer.await_signal();
    writer.write_all(b"alive").unwrap();
    assert!(reader.peek(0).unwrap().is_empty());
    peer.kill();
    let_others_sleep();
    fails(writer.write(b"dead"), ErrorKind::ConnectionReset, "died");
    fails(reader.peek(0), ErrorKind::ConnectionReset, "died");
}

#[test]
fn a_child_that_the_dead_had_forked_hides_nothing() {
    let server = role(|name| {
        let server = Server::bind(name).unwrap();
        signal();
        let _request = server.receive().unwrap();
        let_others_sleep();
        // SAFETY: the child only waits, until the test closes the pipe, and exits.
        unsafe {
            if libc::fork() == 0 {
                libc::poll(&mut libc::pollfd { fd: 1, events: 0, revents: 0 }, 1, -1);
                libc::_exit(0);
            }
        }
        linger();
    });
    let (_dog, name) = (watchdog(), name());
    let mut server = server.start(&name);
    server.await_signal();
    let client = Client::connect(&name).unwrap();
    let mut call = client.start(b"").unwrap();
    server.await_signal();
    // SAFETY: the child is not reaped, so the id is still its own.
    unsafe { libc::kill(server.id() as i32, libc::SIGKILL) };
    fails(call.wait(), ErrorKind::ConnectionReset, "died");
    eventually(|| Client::connect(&name).is_err_and(|error| error.kind() == ErrorKind::NotFound));
}

#[test]
fn a_server_outlives_its_client() {
    let caller = role(|name| drop(Client::connect(name).unwrap().call(b"")));
    let (_dog, (server, client, name)) = (watchdog(), connected());
    let caller = caller.start(&name);
    let mut orphans = vec![server.receive().unwrap()];
    caller.kill();
    waits(|| server.receive());
    assert!(orphans.pop().unwrap().reply(b"").is_err());
    let mut call = client.start(b"alive").unwrap();
    echo(&server, 1);
    assert_eq!(call.wait().unwrap(), b"alive");
}
