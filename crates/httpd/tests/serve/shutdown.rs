//! Stopping a server.

use std::thread;

use tollfree_httpd::Model;

use crate::fixture::{Fixture, HUGE, SHORT};

on_every_model!(
    a_stop_closes_idle_connections_and_finishes_busy_ones,
    a_stop_cuts_what_outlasts_the_grace,
    a_server_may_be_stopped_before_it_has_served,
);

fn a_stop_closes_idle_connections_and_finishes_busy_ones(model: Model) {
    let mut server = Fixture::new(model);
    let (mut idle, mut asking, mut download) = (server.connect(), server.connect(), server.stalled_download());
    assert_eq!(idle.get("/page.txt").status, 200);
    assert_eq!(
        asking.send("GET /page.txt HTTP/1.1\r\nHost: test\r\n\r\nGET /page.txt HTTP/1.1\r\n").reply().status,
        200
    );

    server.stopper.stop();
    idle.assert_closed();
    thread::sleep(SHORT);
    let last = asking.send("Host: test\r\n\r\n").reply();
    assert_eq!((last.summary(), last.field("connection")), ((200, "0123456789"), "close"));
    asking.assert_closed();
    drop(asking);
    assert_eq!(download.rest().unwrap(), HUGE);
    server.await_end();
}

fn a_stop_cuts_what_outlasts_the_grace(model: Model) {
    let mut server = Fixture::with(model, |config| config.timeouts.grace = SHORT);
    let mut download = server.stalled_download();
    server.stopper.stop();
    server.await_end();
    assert!(!download.rest().is_ok_and(|len| len == HUGE));
}

fn a_server_may_be_stopped_before_it_has_served(model: Model) {
    let mut server = Fixture::new(model);
    server.stopper.stop();
    server.await_end();
}
