//! Keep-alive, pipelining, and where one request ends and the next begins.

use std::io::Write;
use std::net::Shutdown;
use std::thread;
use std::time::Duration;

use tollfree_httpd::Model;

use crate::fixture::{Fixture, eventually, pattern};

const GET: &str = "GET /page.txt HTTP/1.1\r\nHost: test\r\n\r\n";

on_every_model!(
    a_connection_lasts_until_the_client_ends_it,
    an_old_client_has_to_ask_for_keep_alive,
    pipelined_requests_are_answered_in_order,
    a_request_may_arrive_a_byte_at_a_time,
    a_body_is_never_taken_for_a_request,
    a_client_that_leaves_in_mid_download_frees_the_file,
    waiting_clients_hold_up_nobody,
);

fn a_connection_lasts_until_the_client_ends_it(model: Model) {
    let server = Fixture::new(model);
    let mut client = server.connect();
    assert_eq!([client.get("/page.txt").status, client.get("/missing").status], [200, 404]);
    let last = client.get_with("/page.txt", &["connection: TE, Close"]);
    assert_eq!((last.summary(), last.field("connection")), ((200, "0123456789"), "close"));
    client.assert_closed();
}

fn an_old_client_has_to_ask_for_keep_alive(model: Model) {
    let server = Fixture::new(model);
    let mut client = server.connect();
    let first = client.send("GET /page.txt HTTP/1.0\r\nConnection: Keep-Alive\r\n\r\n").reply();
    assert_eq!((first.summary(), first.field("connection")), ((200, "0123456789"), "keep-alive"));
    assert_eq!(client.send("GET /page.txt HTTP/1.0\n\n").reply().summary(), (200, "0123456789"));
    client.assert_closed();
}

fn pipelined_requests_are_answered_in_order(model: Model) {
    let server = Fixture::new(model);
    let files = [0, 10, 4729, 100_000, 300_000].map(pattern);
    files.iter().for_each(|content| server.write(content.len().to_string(), content));
    let order = || (0..1500).map(|n| &files[if n % 50 == 0 { 3 + n / 50 % 2 } else { n % 3 }]);
    let requests: String = order().map(|file| format!("GET /{} HTTP/1.1\r\nHost: test\r\n\r\n", file.len())).collect();
    let mut client = server.connect();
    let mut socket = client.socket().try_clone().unwrap();
    let sender = thread::spawn(move || socket.write_all(requests.as_bytes()).and(socket.shutdown(Shutdown::Write)));
    for (index, content) in order().enumerate() {
        assert!(client.reply().body == *content, "response {index}");
    }
    client.assert_closed();
    sender.join().unwrap().unwrap();
}

fn a_request_may_arrive_a_byte_at_a_time(model: Model) {
    let server = Fixture::new(model);
    let mut client = server.connect();
    for byte in format!("{GET}\r\n{GET}").bytes() {
        client.send([byte]);
        thread::sleep(Duration::from_millis(1));
    }
    assert_eq!([client.reply().status, client.reply().status], [200, 200]);
}

fn a_body_is_never_taken_for_a_request(model: Model) {
    let server = Fixture::new(model);
    let body = "GET /missing HTTP/1.1\r\nHost: test\r\n\r\n".repeat(1000);
    let mut client = server.connect();
    client.send(format!("POST /page.txt HTTP/1.1\r\nHost: test\r\nContent-Length: {}\r\n\r\n{body}{GET}", body.len()));
    let refusal = client.reply();
    assert_eq!((refusal.status, refusal.field("allow"), client.reply().status), (405, "GET, HEAD", 200));

    for fields in ["Transfer-Encoding: chunked", "Expect: 100-continue\r\nContent-Length: 5"] {
        let mut client = server.connect();
        let reply = client.send(format!("GET /page.txt HTTP/1.1\r\nHost: test\r\n{fields}\r\n\r\n{body}")).reply();
        assert_eq!((reply.status, reply.field("connection")), (200, "close"));
        client.assert_closed();
    }
}

fn a_client_that_leaves_in_mid_download_frees_the_file(model: Model) {
    let server = Fixture::new(model);
    let client = server.stalled_download();
    assert!(server.open_files() > 0);
    drop(client);
    eventually("the file is closed", || server.open_files() == 0);
    assert_eq!(server.get("/page.txt").status, 200);
}

fn waiting_clients_hold_up_nobody(model: Model) {
    let server = Fixture::new(model);
    let _download = server.stalled_download();
    let mut clients: Vec<_> = (0..40).map(|_| server.connect()).collect();
    let (start, end) = GET.split_at(20);
    for client in &mut clients {
        client.send(start);
    }
    assert_eq!(server.get("/page.txt").status, 200);
    for client in clients.iter_mut().rev() {
        assert_eq!(client.send(end).reply().summary(), (200, "0123456789"));
    }
}
