//! nginx with worker processes, under load from wrk.

use std::fs;

use rustix::process::Signal;

use crate::source;
use crate::support::{
    Address, Counters, Process, Scratch, children, eventually, kernel_written, launched, needs, noise,
};

const PROGRAMS: &[&str] = &["nginx", "wrk"];
const PAGE_SIZE: usize = 20_000;
/// How many right answers `check_pages.lua` takes before it reports a page.
const ANSWERS: usize = 5000;

/// A folder with the two pages that `check_pages.lua` knows.
fn pages() -> Scratch {
    let pages = Scratch::new();
    pages.write("old", noise(PAGE_SIZE, 1));
    pages.write("new", noise(PAGE_SIZE, 2));
    pages
}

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

    /// Starts wrk, and waits until it has had many right answers with the old page.
    fn load(&self, pages: &Scratch) -> Process {
        let mut command = launched("wrk");
        command.args(["-t1", "-c8", "-d1h", "--timeout", "1m", "-s"]).arg(source("check_pages.lua"));
        command.args([&format!("http://{}/", self.address), &ANSWERS.to_string()]).current_dir(pages.root());
        let mut wrk = Process::start(&mut command);
        assert_eq!(verdict(&mut wrk), "old");
        wrk
    }
}

fn verdict(wrk: &mut Process) -> String {
    loop {
        if let Some(verdict) = wrk.line().strip_prefix("verdict: ") {
            return verdict.to_owned();
        }
    }
}

/// Ends the load, and gives wrk's report.
fn stop(wrk: Process) -> String {
    wrk.signal(Signal::INT);
    let report = wrk.finish();
    assert!(!report.contains("verdict: "), "{report}");
    report
}

/// Loads `front`, and proves that rings carried the pages out of each of the `others` too.
fn assert_promoted_under_load(pages: &Scratch, front: &Nginx, others: &[&Nginx]) {
    let wrk = front.load(pages);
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
    let mut wrk = nginx.load(&pages);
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
