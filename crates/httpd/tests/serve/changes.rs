//! Files that change while they are served.

use std::fs::{self, File};
use std::io::Write;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::thread;
use std::time::Duration;

use tollfree_httpd::Model;

use crate::fixture::{Fixture, HUGE, eventually};

const PROMISED: Duration = Duration::from_secs(1);

on_every_model!(
    every_kind_of_change_shows_after_a_second,
    a_small_file_is_answered_from_memory,
    the_whole_folder_may_be_replaced,
    a_file_that_shrinks_in_mid_download_ends_the_connection,
    a_file_that_is_replaced_in_mid_download_arrives_as_it_was,
    a_write_in_mid_download_ends_it_before_any_new_byte,
    a_file_that_is_rewritten_all_the_time_never_arrives_mixed,
    a_small_file_that_grows_all_the_time_is_still_served,
);

fn every_kind_of_change_shows_after_a_second(model: Model) {
    let server = Fixture::new(model);
    let names = ["rewritten", "with_time_restored", "replaced", "removed", "escaped", "grown"];
    names.iter().for_each(|name| server.write(name, "old"));
    let mut client = server.connect();
    let before = names.map(|name| client.get(&format!("/{name}")));
    assert_eq!(client.get("/created").status, 404);

    // Some file systems move their clock only once a tick.
    thread::sleep(Duration::from_millis(20));
    server.write("rewritten", "longer");
    let modified = server.path("with_time_restored").metadata().unwrap().modified().unwrap();
    server.write("with_time_restored", "new");
    File::open(server.path("with_time_restored")).unwrap().set_modified(modified).unwrap();
    fs::rename(server.path("page.txt"), server.path("replaced")).unwrap();
    fs::remove_file(server.path("removed")).unwrap();
    fs::remove_file(server.path("escaped")).unwrap();
    server.link("escaped", "../secret.txt");
    server.write("grown", vec![b'x'; 200_000]);
    server.write("created", "new");
    thread::sleep(PROMISED);

    let after = before.iter().zip(names).map(|(old, name)| {
        let reply = client.get_with(&format!("/{name}"), &[&format!("If-None-Match: {}", old.field("etag"))]);
        (reply.status, if reply.status == 200 { reply.body.len() } else { 0 })
    });
    assert_eq!(after.collect::<Vec<_>>(), [(200, 6), (200, 3), (200, 10), (404, 0), (404, 0), (200, 200_000)]);
    assert_eq!([client.get("/with_time_restored").summary(), client.get("/created").summary()], [(200, "new"); 2]);
}

fn a_small_file_is_answered_from_memory(model: Model) {
    let server = Fixture::new(model);
    eventually("a file outlives its removal", || {
        server.write("brief", "");
        server.get("/brief");
        fs::remove_file(server.path("brief")).unwrap();
        server.get("/brief").status == 200
    });
}

fn the_whole_folder_may_be_replaced(model: Model) {
    let server = Fixture::new(model);
    assert_eq!(server.get("/page.txt").summary(), (200, "0123456789"));
    fs::remove_dir_all(server.path("")).unwrap();
    assert_eq!(server.get("/other").status, 404);
    server.write("page.txt", "rebuilt");
    thread::sleep(PROMISED);
    assert_eq!(server.get("/page.txt").summary(), (200, "rebuilt"));
}

fn a_file_that_shrinks_in_mid_download_ends_the_connection(model: Model) {
    let server = Fixture::new(model);
    let mut client = server.stalled_download();
    File::create(server.path("huge")).unwrap();
    assert!(client.rest().unwrap() < HUGE);
}

fn a_file_that_is_replaced_in_mid_download_arrives_as_it_was(model: Model) {
    let server = Fixture::new(model);
    let (huge, other) = (server.path("huge"), server.path("other"));
    let changes: [&dyn Fn() -> std::io::Result<()>; 4] = [
        &|| fs::rename(server.path("page.txt"), &huge),
        &|| fs::rename(&huge, &other),
        &|| fs::hard_link(&huge, server.path("backup")),
        &|| fs::remove_file(&huge),
    ];
    for change in changes {
        let mut client = server.stalled_download();
        change().unwrap();
        client.socket().shutdown(std::net::Shutdown::Write).unwrap();
        assert_eq!(client.rest().unwrap(), HUGE);
    }
}

fn a_write_in_mid_download_ends_it_before_any_new_byte(model: Model) {
    const NEW: u8 = 0xff;
    fn overwrite(path: &Path) {
        File::options().write(true).open(path).unwrap().write_all_at(&[NEW; 4096], 30 << 20).unwrap();
    }
    fn with_time_restored(path: &Path) {
        let modified = path.metadata().unwrap().modified().unwrap();
        overwrite(path);
        File::open(path).unwrap().set_modified(modified).unwrap();
    }
    fn then_removed(path: &Path) {
        overwrite(path);
        fs::remove_file(path).unwrap();
    }
    let server = Fixture::new(model);
    // The first is read by a file stream, and the others in parts.
    for range in ["", "Range: bytes=1000-32000000\r\n", "Range: bytes=0-9999999,31000000-32000000\r\n"] {
        for change in [overwrite, with_time_restored, then_removed] {
            File::create(server.path("huge")).unwrap().set_len(HUGE).unwrap();
            let mut client = server.connect();
            let head = client.send(format!("GET /huge HTTP/1.1\r\nHost: test\r\n{range}\r\n")).head();
            let promised = head.field("content-length").parse().unwrap();
            change(&server.path("huge"));
            let body = client.take(promised);
            assert!((body.len() as u64) < promised && !body.contains(&NEW), "{} bytes for {range:?}", body.len());
        }
    }
}

/// Each version is one byte repeated, and is made by one write, so a reader can meet a write that is under way.
fn a_file_that_is_rewritten_all_the_time_never_arrives_mixed(model: Model) {
    let server = Fixture::new(model);
    for len in [120_000, 2_000_000] {
        server.write("busy", vec![0; len]);
        let file = File::options().write(true).open(server.path("busy")).unwrap();
        thread::scope(|scope| {
            let reader = scope.spawn(|| {
                let (mut whole, mut spellings) = (0, 1..);
                eventually("enough downloads have been whole", || {
                    // Each spelling of the name is read afresh.
                    let (mut client, slashes) = (server.connect(), "/".repeat(spellings.next().unwrap() % 4000 + 1));
                    let response = client.send(format!("GET {slashes}busy HTTP/1.0\r\n\r\n")).take(u64::MAX);
                    if response.starts_with(b"HTTP/1.1 200 ") && response.len() > len {
                        let body = &response[response.len() - len..];
                        let is_whole = response[..response.len() - len].ends_with(b"\r\n\r\n");
                        assert!(!is_whole || body == vec![body[0]; len], "a mix of versions");
                        whole += usize::from(is_whole);
                    }
                    whole == 20
                });
            });
            // Bursts of writes, with pauses in which a download can finish.
            for number in (0..=u8::MAX).cycle().take_while(|_| !reader.is_finished()) {
                file.write_all_at(&vec![number; len], 0).unwrap();
                thread::sleep(Duration::from_millis(if number % 64 == 0 { 40 } else { 0 }));
            }
        });
    }
}

fn a_small_file_that_grows_all_the_time_is_still_served(model: Model) {
    let server = Fixture::new(model);
    let mut log = File::create(server.path("log")).unwrap();
    log.write_all(b"x").unwrap();
    thread::scope(|scope| {
        let reader = scope.spawn(|| eventually("the log is served", || server.get("/log").body.starts_with(b"x")));
        while !reader.is_finished() {
            log.write_all(b"x").unwrap();
            thread::sleep(Duration::from_millis(1));
        }
    });
}
