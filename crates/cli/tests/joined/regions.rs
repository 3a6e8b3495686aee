//! A region that is passed over a promoted socket.

use std::io::{ErrorKind, Read, Write};
use std::os::unix::net::{UnixListener, UnixStream};
use std::time::Duration;
use std::{env, process, thread};

use tollfree::mem::{Access, Import, Region};

use crate::support::{Counters, Process, eventually, launched};

const IS_LAUNCHED: &str = "TOLLFREE_TEST_IS_LAUNCHED";

#[track_caller]
fn expect(mut socket: &UnixStream, text: &[u8]) {
    let mut came = vec![0; text.len()];
    socket.read_exact(&mut came).unwrap();
    assert_eq!(came, text);
}

/// Talks until the rings carry all of a stretch.
fn await_promotion(ends: [&UnixStream; 2]) {
    let by_ring = || Counters::of_all(&[process::id()]).by_ring();
    eventually("the connection is promoted", || {
        let before = by_ring();
        for _ in 0..100 {
            for [mut from, to] in [ends, [ends[1], ends[0]]] {
                from.write_all(b"x").unwrap();
                expect(to, b"x");
            }
        }
        // Each byte counts at both of its ends.
        by_ring() - before == 400
    });
}

fn pass_regions() {
    let folder = tempfile::tempdir().unwrap();
    let listener = UnixListener::bind(folder.path().join("socket")).unwrap();
    let (near, far) = (UnixStream::connect(folder.path().join("socket")).unwrap(), listener.accept().unwrap().0);
    let region = Region::new(8, Access::ReadWrite).unwrap();
    await_promotion([&near, &far]);

    (&near).write_all(b"before").unwrap();
    region.export_over(&near).unwrap();
    (&near).write_all(b"after").unwrap();
    expect(&far, b"before");
    Import::receive(&far).unwrap().notify(0, &[], 7).unwrap();
    expect(&far, b"after");
    assert_eq!(region.wait().unwrap().word(), 7);

    for is_allowed in [true, false] {
        await_promotion([&near, &far]);
        region.allow(move |_| is_allowed);
        thread::scope(|scope| {
            let importer = scope.spawn(|| Import::receive(&far).err().map(|error| error.kind()));
            // The importer is likely to be asleep by then. The test is right if it is not.
            thread::sleep(Duration::from_millis(50));
            assert_eq!(region.export_over(&near).is_ok(), is_allowed);
            assert_eq!(importer.join().unwrap(), (!is_allowed).then_some(ErrorKind::PermissionDenied));
        });
    }
    await_promotion([&near, &far]);
}

#[test]
fn an_offer_keeps_its_place_among_the_bytes_of_a_promoted_socket() {
    if env::var_os(IS_LAUNCHED).is_some() {
        return pass_regions();
    }
    let mut copy = launched(env::current_exe().unwrap());
    copy.args(["--exact", "--nocapture", thread::current().name().unwrap()]).env(IS_LAUNCHED, "1");
    let report = Process::start(&mut copy).finish();
    assert!(report.contains("1 passed"), "{report}");
}
