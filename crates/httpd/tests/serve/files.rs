//! Which file a target names, and what comes back.

use std::ffi::OsStr;
use std::fs::File;
use std::io::IoSliceMut;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::net::UnixListener;

use rustix::fs::{Advice, CWD, Mode, fadvise, inotify, mkfifoat};
use rustix::io::{ReadWriteFlags, preadv2};
use tollfree_httpd::Model;

use crate::fixture::{Fixture, pattern};

on_every_model!(
    files_of_every_size_arrive_whole,
    a_file_that_is_not_in_memory_is_read_from_the_disk,
    only_the_first_download_of_a_very_large_file_passes_the_page_cache_by,
    head_gives_the_fields_of_get_and_no_body,
    the_extension_gives_the_media_type,
    a_folder_gives_its_index,
    a_folder_without_its_slash_redirects_within_the_site,
    names_are_decoded_once,
    only_regular_files_are_found,
);

fn files_of_every_size_arrive_whole(model: Model) {
    let server = Fixture::new(model);
    let mut client = server.connect();
    for len in [0, 1, 4729, (128 << 10) - 1, 128 << 10, (128 << 10) + 1, 5_000_003] {
        let content = pattern(len);
        server.write(len.to_string(), &content);
        for _ in 0..2 {
            let reply = client.get(&format!("/{len}"));
            assert!(reply.status == 200 && reply.body == content, "{len} bytes");
        }
    }
}

fn a_file_that_is_not_in_memory_is_read_from_the_disk(model: Model) {
    let server = Fixture::new(model);
    for len in [100_000, 1_000_000] {
        server.write(len.to_string(), pattern(len));
        let file = File::open(server.path(len.to_string())).unwrap();
        file.sync_all().unwrap();
        fadvise(&file, 8192, None, Advice::DontNeed).unwrap();
        assert!(server.get(&format!("/{len}")).body == pattern(len));
    }
}

fn only_the_first_download_of_a_very_large_file_passes_the_page_cache_by(model: Model) {
    let (server, content) = (Fixture::new(model), pattern((34 << 20) + 5));
    let uncache = |name: &str| {
        server.write(name, &content);
        let file = File::open(server.path(name)).unwrap();
        file.sync_all().unwrap();
        fadvise(&file, 0, None, Advice::DontNeed).unwrap();
        file
    };
    // A miss may bring in the bytes around it, so each look is at a place of its own.
    let is_cached = |file: &File, mebibyte: u64| {
        preadv2(file, &mut [IoSliceMut::new(&mut [0])], mebibyte << 20, ReadWriteFlags::NOWAIT).is_ok()
    };
    let (whole, mut client) = (uncache("whole"), server.connect());
    let can_tell = is_cached(&File::open(server.path("page.txt")).unwrap(), 0) && !is_cached(&whole, 33);
    assert!(client.get("/whole").body == content);
    assert!(!can_tell || !is_cached(&whole, 30));
    assert!(client.get("/whole").body == content);
    assert!(!can_tell || is_cached(&whole, 25));

    uncache("part");
    assert!(client.get_with("/part", &["Range: bytes=77-35000000"]).body == content[77..=35_000_000]);
    assert_eq!(client.get("/page.txt").summary(), (200, "0123456789"));
}

fn head_gives_the_fields_of_get_and_no_body(model: Model) {
    let server = Fixture::new(model);
    server.write("large", pattern(300_000));
    let mut client = server.connect();
    for target in ["/page.txt", "/large", "/missing"] {
        let mut head = client.send(format!("HEAD {target} HTTP/1.1\r\nHost: test\r\n\r\n")).head();
        let mut get = client.get(target);
        head.fields.remove("date");
        get.fields.remove("date");
        assert_eq!((head.status, head.fields), (get.status, get.fields));
    }
}

fn the_extension_gives_the_media_type(model: Model) {
    let server = Fixture::new(model);
    for (name, media_type) in [
        ("a.html", "text/html"),
        ("a.css", "text/css"),
        ("a.js", "text/javascript; charset=utf-8"),
        ("a.txt", "text/plain; charset=utf-8"),
        ("a.json", "application/json"),
        ("a.wasm", "application/wasm"),
        ("a.svg", "image/svg+xml"),
        ("A.PNG", "image/png"),
        ("none", "application/octet-stream"),
    ] {
        server.write(name, "x");
        assert_eq!(server.get(&format!("/{name}")).field("content-type"), media_type);
    }
}

fn a_folder_gives_its_index(model: Model) {
    let server = Fixture::new(model);
    server.write("index.html", "top");
    server.write("old/index.htm", "old");
    server.write("bare/file", "");
    assert_eq!(server.get("/").summary(), (200, "top"));
    assert_eq!(server.get("/").field("content-type"), "text/html");
    assert_eq!(server.get("/old/").summary(), (200, "old"));
    assert_eq!(server.get("/bare/").status, 404);
    assert_eq!(server.get("/page.txt/").status, 404);
}

fn a_folder_without_its_slash_redirects_within_the_site(model: Model) {
    let server = Fixture::new(model);
    for (folder, target, location) in [
        ("docs", "/docs?a=%20&b", "/docs/?a=%20&b"),
        ("host.test", "//host.test", "/host.test/"),
        ("\\a b\r\nX: y", "/%5Ca%20b%0d%0aX:%20y", "/%5Ca%20b%0D%0AX%3A%20y/"),
    ] {
        server.write(format!("{folder}/index.html"), folder);
        let reply = server.get(target);
        assert_eq!((reply.status, reply.field("location")), (301, location));
        assert_eq!(server.get(location).summary(), (200, folder));
    }
}

fn names_are_decoded_once(model: Model) {
    let server = Fixture::new(model);
    let cases: [(&[u8], &str); 7] = [
        (b"a b", "/a%20b"),
        (b"a+b", "/a+b"),
        (b"%41", "/%2541"),
        (b"why?#", "/why%3f%23?query=/../x"),
        ("süß".as_bytes(), "/s%C3%BC%c3%9f"),
        ("é".as_bytes(), "/é"),
        (b"\xff", "/%FF"),
    ];
    for (name, target) in cases {
        server.write(OsStr::from_bytes(name), target);
        assert_eq!(server.get(target).summary(), (200, target));
    }
    for target in ["//page.txt", "/./x/../page.txt", "http://test/page.txt?x", "HTTP://test:80/page.txt"] {
        assert_eq!(server.get(target).summary(), (200, "0123456789"), "{target}");
    }
    for target in ["/%", "/%4", "/%zz", "/page.txt%00", "page.txt", "*", "ftp://test/page.txt"] {
        assert_eq!(server.get(target).status, 400, "{target}");
    }
}

fn only_regular_files_are_found(model: Model) {
    let server = Fixture::new(model);
    mkfifoat(CWD, server.path("fifo"), Mode::RWXU).unwrap();
    let _socket = UnixListener::bind(server.path("socket")).unwrap();
    // A reader that comes and goes would let a waiting writer go on, and lose its bytes.
    let opens = inotify::init(inotify::CreateFlags::NONBLOCK | inotify::CreateFlags::CLOEXEC).unwrap();
    inotify::add_watch(&opens, server.path("fifo"), inotify::WatchFlags::OPEN).unwrap();
    let mut client = server.connect();
    for target in ["/missing", "/fifo", "/socket", "/page.txt/x", &format!("/{}", "x".repeat(5000))] {
        assert_eq!(client.get(target).status, 404, "{target}");
    }
    assert_eq!(rustix::io::read(&opens, &mut [0; 64]), Err(rustix::io::Errno::AGAIN));
}
