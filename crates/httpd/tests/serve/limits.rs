//! Malformed, oversized and slow requests.

use std::io::Write;
use std::net::Shutdown;
use std::thread;
use std::time::Instant;

use tollfree_httpd::Model;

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
    let ends =
        format!(":{:04X} 0100007F:{:04X} 01 ", server.address.port(), client.socket().local_addr().unwrap().port());
    // The table can miss a line while other sockets come and go.
    let mut queued = None;
    eventually("the socket is listed", || {
        let table = std::fs::read_to_string("/proc/net/tcp").unwrap();
        queued = table.split_once(&ends).map(|(_, rest)| u32::from_str_radix(&rest[..8], 16).unwrap());
        queued.is_some()
    });
    assert!(queued < Some(512 << 10), "{queued:?} bytes");
}

fn a_download_may_outlast_the_limits_on_requests(model: Model) {
    let server = Fixture::with(model, |config| (config.timeouts.request, config.timeouts.idle) = (SHORT, SHORT));
    let mut client = server.stalled_download();
    thread::sleep(3 * SHORT);
    assert_eq!(client.rest().unwrap(), HUGE);
}
