//! Files that change while they are served.

use std::fs::{self, File};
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
);

fn every_kind_of_change_shows_after_a_second(model: Model) {
    let server = Fixture::new(model);
    let names = ["rewritten", "disguised", "replaced", "removed", "escaped", "grown"];
    names.iter().for_each(|name| server.write(name, "old"));
    let mut client = server.connect();
    let before = names.map(|name| client.get(&format!("/{name}")));
    assert_eq!(client.get("/created").status, 404);

    // Some file systems move their clock only once a tick.
    thread::sleep(Duration::from_millis(20));
    server.write("rewritten", "longer");
    let modified = server.path("disguised").metadata().unwrap().modified().unwrap();
    server.write("disguised", "new");
    File::open(server.path("disguised")).unwrap().set_modified(modified).unwrap();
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
    assert_eq!([client.get("/disguised").summary(), client.get("/created").summary()], [(200, "new"); 2]);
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
    let mut client = server.stalled_download();
    fs::rename(server.path("page.txt"), server.path("huge")).unwrap();
    client.socket().shutdown(std::net::Shutdown::Write).unwrap();
    assert_eq!(client.rest().unwrap(), HUGE);
}
