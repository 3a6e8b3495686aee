//! Malformed, oversized and slow requests.

use std::fs::File;
use std::io::{self, Read, Write};
use std::net::{Shutdown, SocketAddr};
use std::thread;
use std::time::{Duration, Instant};

use tollfree_httpd::Model;

use crate::client::TIMEOUT;
use crate::fixture::{Fixture, HUGE, SHORT, eventually};

on_every_model!(
    a_malformed_request_is_refused_and_ends_its_connection,
    a_request_that_is_cut_short_is_refused,
    each_size_limit_is_exact,
    a_refusal_reaches_a_client_that_is_still_sending,
    a_refused_client_cannot_stay_by_sending,
    a_stalled_request_times_out,
    a_trickle_does_not_extend_the_limit,
    an_idle_connection_is_closed_without_a_word,
    a_client_that_stops_reading_is_cut_off,
    little_of_a_response_waits_in_the_kernel,
    a_download_may_outlast_the_limits_on_requests,
    a_client_that_reads_too_slowly_to_make_room_is_not_cut_off,
    a_connection_stays_open_until_its_last_response_is_delivered,
    a_higher_minor_version_is_served_and_an_unknown_method_is_not_implemented,
);

#[track_caller]
fn assert_last_response(server: &Fixture, request: &str, status: u16) {
    let mut client = server.connect();
    let reply = client.send(request).reply();
    assert_eq!((reply.status, reply.field("connection")), (status, "close"), "{request:.100?}");
    client.assert_closed();
}

fn with_fields(fields: &str) -> String {
    format!("GET /page.txt HTTP/1.1\r\nHost: test\r\n{fields}\r\n\r\n")
}

fn a_malformed_request_is_refused_and_ends_its_connection(model: Model) {
    let server = Fixture::new(model);
    for request in [
        "\x16\x03\x01\x02\x00",
        "GET\r\n\r\n",
        "GET /page.txt\r\n\r\n",
        "GET /page.txt HTTP/1.22\r\nHost: test\r\n\r\n",
        "GET /page.txt HTTP/1.2\r\n\r\n",
        "GET /a b HTTP/1.1\r\nHost: test\r\n\r\n",
        "GET /page.txt HTTP/1.1\r\n\r\n",
        "GET /page.txt HTTP/1.1\r\nHost: a b\r\n\r\n",
    ] {
        assert_last_response(&server, request, 400);
    }
    for fields in [
        "Host: other",
        "No colon",
        "Space : before",
        "Folded: a\r\n b",
        "Null: \0",
        "Content-Length: -1",
        "Content-Length: +1",
        "Content-Length:",
        "Content-Length: 1\r\nContent-Length: 2",
        "Content-Length: 1\r\nTransfer-Encoding: chunked",
        "Transfer-Encoding: chunked, gzip",
    ] {
        assert_last_response(&server, &with_fields(fields), 400);
    }
    assert_last_response(&server, &with_fields("Expect: miracles"), 417);
    assert_last_response(&server, "PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n", 505);
}

fn a_request_that_is_cut_short_is_refused(model: Model) {
    let server = Fixture::new(model);
    let mut client = server.connect();
    client.send("GET /page.txt HTTP/1.1\r\nHo").socket().shutdown(Shutdown::Write).unwrap();
    assert_eq!(client.reply().status, 400);
    client.assert_closed();
}

fn each_size_limit_is_exact(model: Model) {
    let server = Fixture::new(model);
    let check = |request: &dyn Fn(usize) -> String, limit: usize, status| {
        assert_eq!(server.connect().send(request(limit)).reply().status, 200);
        assert_last_response(&server, &request(limit + 1), status);
    };
    let line = |len| format!("{:x<1$} HTTP/1.1\r\nHost: test\r\n\r\n", "GET /page.txt?", len - " HTTP/1.1".len());
    check(&line, 8 << 10, 414);
    check(&|len| with_fields(&format!("A:{}", "x".repeat(len - with_fields("A:").len()))), 16 << 10, 431);
    check(&|count| with_fields(&vec!["A: b"; count - 1].join("\r\n")), 100, 431);
    check(&|len| with_fields(&format!("Content-Length: {len}")), 64 << 10, 413);
}

fn a_refusal_reaches_a_client_that_is_still_sending(model: Model) {
    let server = Fixture::new(model);
    let flood = "x".repeat(8 << 20);
    assert_last_response(&server, &format!("GET /{flood} HTTP/1.1\r\n\r\n"), 414);
    assert_last_response(&server, &(with_fields(&format!("Content-Length: {}", flood.len())) + &flood), 413);
}

fn a_refused_client_cannot_stay_by_sending(model: Model) {
    let server = Fixture::with(model, |config| config.timeouts.linger = SHORT);
    let mut client = server.connect();
    assert_eq!(client.send("\0").reply().status, 400);
    eventually("the server closes", || client.socket().write(b"x").is_err());
}

fn a_stalled_request_times_out(model: Model) {
    let server = Fixture::with(model, |config| config.timeouts.request = SHORT);
    let [mut silent, mut halfway, mut bodiless] =
        ["", "GET /page.txt HT", &with_fields("Content-Length: 5")].map(|start| {
            let mut client = server.connect();
            client.send(start);
            client
        });
    silent.assert_closed();
    assert_eq!([halfway.reply().status, bodiless.reply().status], [408, 200]);
    halfway.assert_closed();
    bodiless.assert_closed();
}

fn a_trickle_does_not_extend_the_limit(model: Model) {
    let server = Fixture::with(model, |config| config.timeouts.request = SHORT);
    let (start, mut client) = (Instant::now(), server.connect());
    let mut socket = client.send("GET /page.txt HTTP/1.1\r\nA: ").socket().try_clone().unwrap();
    let trickle = thread::spawn(move || eventually("the server closes", || socket.write(b"x").is_err()));
    assert_eq!(client.reply().status, 408);
    assert!(start.elapsed() > SHORT / 2);
    trickle.join().unwrap();
}

fn an_idle_connection_is_closed_without_a_word(model: Model) {
    let server = Fixture::with(model, |config| config.timeouts.idle = SHORT);
    let (start, mut client) = (Instant::now(), server.connect());
    assert_eq!(client.get("/page.txt").status, 200);
    client.assert_closed();
    assert!(start.elapsed() > SHORT / 2);
}

fn a_client_that_stops_reading_is_cut_off(model: Model) {
    let server = Fixture::with(model, |config| config.timeouts.response = SHORT);
    let mut client = server.stalled_download();
    eventually("the file is closed", || server.open_files() == 0);
    assert!(!client.rest().is_ok_and(|len| len == HUGE));
}

/// So a slow reader soon makes room, and is not taken for a stalled one.
fn little_of_a_response_waits_in_the_kernel(model: Model) {
    let server = Fixture::new(model);
    let client = server.stalled_download();
    thread::sleep(SHORT);
    let [unsent, _] = kernel_queues(server.address, client.socket().local_addr().unwrap());
    assert!(unsent < 512 << 10, "{unsent} bytes");
}

/// The bytes in a socket's send queue and in its receive queue.
fn kernel_queues(local: SocketAddr, remote: SocketAddr) -> [u32; 2] {
    let ends = format!(":{:04X} 0100007F:{:04X} 01 ", local.port(), remote.port());
    // The table can miss a line while other sockets come and go.
    let mut queues = None;
    eventually("the socket is listed", || {
        let table = std::fs::read_to_string("/proc/net/tcp").unwrap();
        let line = table.split_once(&ends);
        queues = line.map(|(_, rest)| [&rest[..8], &rest[9..17]].map(|hex| u32::from_str_radix(hex, 16).unwrap()));
        queues.is_some()
    });
    queues.unwrap()
}

fn a_download_may_outlast_the_limits_on_requests(model: Model) {
    let server = Fixture::with(model, |config| (config.timeouts.request, config.timeouts.idle) = (SHORT, SHORT));
    let mut client = server.stalled_download();
    thread::sleep(3 * SHORT);
    assert_eq!(client.rest().unwrap(), HUGE);
}

fn a_client_that_reads_too_slowly_to_make_room_is_not_cut_off(model: Model) {
    const LIMIT: Duration = Duration::from_secs(2);
    let server = Fixture::with(model, |config| config.timeouts.response = LIMIT);
    let (mut client, start, mut taken) = (server.stalled_download(), Instant::now(), 0);
    while start.elapsed() < 2 * LIMIT {
        taken += client.socket().read(&mut [0]).unwrap() as u64;
        thread::sleep(Duration::from_millis(20));
    }
    client.socket().shutdown(Shutdown::Write).unwrap();
    assert_eq!(taken + client.rest().unwrap(), HUGE);
}

/// A closed socket would answer the client's empty line with a reset, and drop what it had not yet sent.
fn a_connection_stays_open_until_its_last_response_is_delivered(model: Model) {
    const LEN: u64 = 170_000;
    let server = Fixture::with(model, |config| (config.timeouts.idle, config.timeouts.linger) = (SHORT, SHORT));
    server.write("tail", vec![0; LEN as usize]);
    for connection in ["keep-alive", "close"] {
        let mut client = server.connect();
        client.send(format!("GET /tail HTTP/1.1\r\nHost: test\r\nConnection: {connection}\r\n\r\n")).head();
        thread::sleep(3 * SHORT);
        assert_eq!(client.send("\r\n").take(LEN).len() as u64, LEN, "{connection}");
    }
}

fn a_higher_minor_version_is_served_and_an_unknown_method_is_not_implemented(model: Model) {
    let server = Fixture::new(model);
    let mut client = server.connect();
    for (method, minor, status) in
        [("GET", 2, 200), ("GET", 9, 200), ("PUT", 2, 405), ("FROB", 1, 501), ("get", 1, 501)]
    {
        let reply = client.send(format!("{method} /page.txt HTTP/1.{minor}\r\nHost: test\r\n\r\n")).reply();
        assert_eq!((reply.status, reply.field("connection")), (status, ""), "{method} 1.{minor}");
    }
}

/// While the client reads what is in shared memory, no queue or counter of the kernel's moves.
#[test]
fn a_slow_download_over_a_promoted_connection_is_not_cut_off() {
    const LIMIT: Duration = Duration::from_secs(1);
    let server = Fixture::with(Model::Cluster, |config| config.timeouts.response = LIMIT);
    File::create(server.path("huge")).unwrap().set_len(HUGE).unwrap();
    let socket = tollfree::net::TcpStream::connect(server.address).unwrap();
    socket.set_read_timeout(Some(TIMEOUT)).unwrap();
    let ask = |request_line: &str, on_arrival: &mut dyn FnMut()| {
        (&socket).write_all(format!("{request_line} HTTP/1.1\r\nHost: test\r\n\r\n").as_bytes()).unwrap();
        socket.peek(&mut [0]).unwrap();
        on_arrival();
        let mut head = Vec::new();
        while !head.ends_with(b"\r\n\r\n") {
            assert_eq!((&socket).take(1).read_to_end(&mut head).unwrap(), 1);
        }
    };
    let bypasses_the_kernel = || {
        let mut queued = 0;
        ask("HEAD /page.txt", &mut || [_, queued] = kernel_queues(socket.local_addr().unwrap(), server.address));
        queued == 0
    };
    eventually("the connection is promoted", || {
        (0..200).for_each(|_| ask("HEAD /page.txt", &mut || {}));
        bypasses_the_kernel()
    });

    ask("GET /huge", &mut || {});
    let (start, mut left) = (Instant::now(), HUGE);
    while start.elapsed() < 3 * LIMIT {
        left -= (&socket).read(&mut [0]).unwrap() as u64;
        thread::sleep(Duration::from_millis(20));
    }
    assert_eq!(io::copy(&mut (&socket).take(left), &mut io::sink()).unwrap(), left);
    assert!((0..10).any(|_| bypasses_the_kernel()), "the connection is no longer promoted");
}
