//! nginx with worker processes, under load from wrk.

use std::fs;

use rustix::process::Signal;

use crate::source;
use crate::support::{Address, Counters, Process, Scratch, children, eventually, kernel_written, launched, needs};
use crate::wrk::{ANSWERS, PAGE_SIZE, load, pages, stop, verdict};

const PROGRAMS: &[&str] = &["nginx", "wrk"];

fn serving(pages: &Scratch, page: &str) -> String {
    format!("root {}; try_files /{page} =404;", pages.root().display())
}

struct Nginx {
    master: Process,
    address: Address,
    files: Scratch,
}

impl Nginx {
    /// `location` says how to answer every request. `http` goes beside the server.
    fn start(http: &str, location: &str) -> Self {
        let (address, files) = (Address::ipv4(), Scratch::new());
        files.write("nginx.conf", fs::read(source("nginx.conf")).unwrap());
        files.write("http.conf", http);
        files.write("server.conf", format!("listen {address};"));
        files.write("location.conf", location);
        let mut command = launched("nginx");
        command.args(["-e", "stderr", "-c", "nginx.conf", "-p"]).arg(files.root());
        Self { master: Process::serving(&mut command, &address), address, files }
    }

    fn workers(&self) -> Vec<u32> {
        children(self.master.pid())
    }
}

/// Loads `front`, and proves that rings carried the pages out of each of the `others` too.
fn assert_promoted_under_load(pages: &Scratch, front: &Nginx, others: &[&Nginx]) {
    let wrk = load(&front.address, pages);
    let client = Counters::of(&wrk);
    let report = stop(wrk);
    assert!(!report.contains("Socket errors"), "{report}");
    for workers in others.iter().chain([&front]).map(|nginx| nginx.workers()) {
        let written: u64 = workers.iter().copied().map(kernel_written).sum();
        assert!(written < (ANSWERS * PAGE_SIZE / 2) as u64, "the kernel was given {written} bytes");
        Counters::of_all(&workers).assert_promoted();
    }
    client.assert_promoted();
}

fn assert_serves_files(http: &str) {
    if needs(PROGRAMS) {
        let pages = pages();
        assert_promoted_under_load(&pages, &Nginx::start(http, &serving(&pages, "old")), &[]);
    }
}

#[test]
fn workers_serve_files_by_writev() {
    assert_serves_files("sendfile off;");
}

#[test]
fn workers_serve_files_by_sendfile() {
    assert_serves_files("sendfile on; tcp_nopush on;");
}

#[test]
fn a_proxy_is_promoted_on_both_sides() {
    if !needs(PROGRAMS) {
        return;
    }
    let pages = pages();
    let back = Nginx::start("sendfile on;", &serving(&pages, "old"));
    let upstream = format!("upstream back {{ server {}; keepalive 16; keepalive_requests 100000000; }}", back.address);
    let front =
        Nginx::start(&upstream, "proxy_pass http://back; proxy_http_version 1.1; proxy_set_header Connection '';");
    assert_promoted_under_load(&pages, &front, &[&back]);
}

#[test]
fn a_reload_under_load_spoils_no_answer() {
    if !needs(PROGRAMS) {
        return;
    }
    let pages = pages();
    let nginx = Nginx::start("sendfile on;", &serving(&pages, "old"));
    let mut wrk = load(&nginx.address, &pages);
    let old_workers = nginx.workers();
    let before = Counters::of_all(&old_workers);

    nginx.files.write("location.conf", serving(&pages, "new"));
    nginx.master.signal(Signal::HUP);
    assert_eq!(verdict(&mut wrk), "new");
    eventually("the old workers have left", || nginx.workers().iter().all(|worker| !old_workers.contains(worker)));
    stop(wrk); // It may count socket errors: on the kernel too, a request can cross an old worker's close.
    before.assert_promoted();
    Counters::of_all(&nginx.workers()).assert_promoted();
}
