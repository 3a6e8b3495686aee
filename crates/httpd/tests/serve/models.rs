//! What sets the models apart.

use std::io::ErrorKind;
use std::num::NonZero;

use tollfree_httpd::{Config, Model, Server};

use crate::fixture::Fixture;

on_every_model!(a_second_server_cannot_share_the_port,);

fn a_second_server_cannot_share_the_port(model: Model) {
    let first = Fixture::new(model);
    let config = Config { listen: first.address, model, threads: NonZero::new(2), ..Config::default() };
    assert_eq!(Server::bind(&first.path(""), config).err().unwrap().kind(), ErrorKind::AddrInUse);
}

#[test]
fn the_fibers_of_a_cluster_make_its_calls() {
    const CLIENTS: u64 = 50;
    const ROUNDS: u64 = 20;
    let mut server =
        Fixture::with(Model::Cluster, |config| (config.threads, config.batch) = (NonZero::new(1), NonZero::new(50)));
    let mut clients: Vec<_> = (0..CLIENTS).map(|_| server.connect()).collect();
    for _ in 0..ROUNDS {
        for client in &mut clients {
            client.send("GET /page.txt HTTP/1.1\r\nHost: test\r\n\r\n");
        }
        assert!(clients.iter_mut().all(|client| client.reply().status == 200));
    }
    server.stopper.stop();
    server.await_end();
    let (calls, crossings) = (server.counters.calls(), server.counters.crossings());
    assert!(calls >= 2 * CLIENTS * ROUNDS, "{calls} calls");
    if std::env::var_os("TOLLFREE_BACKEND").is_none() {
        assert!(crossings < calls / 2, "{crossings} crossings for {calls} calls");
    }
}

#[test]
fn a_full_server_makes_its_clients_take_turns() {
    let server = Fixture::with(Model::Thread, |config| config.threads = NonZero::new(1));
    let (mut first, mut second) = (server.connect(), server.connect());
    second.send("GET /page.txt HTTP/1.1\r\nHost: test\r\n\r\n");
    assert_eq!(first.get("/page.txt").field("connection"), "close");
    drop(first);
    assert_eq!(second.reply().status, 200);
}

#[test]
fn a_pool_has_a_worker_for_each_slow_client() {
    let slow = 5 * std::thread::available_parallelism().unwrap().get();
    let server = Fixture::with(Model::Pool, |config| config.threads = NonZero::new(slow + 1));
    let _downloads: Vec<_> = (0..slow).map(|_| server.stalled_download()).collect();
    assert_eq!(server.get("/page.txt").status, 200);
}
