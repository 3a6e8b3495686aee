//! wrk as a client that checks every page.

use rustix::process::Signal;

use crate::source;
use crate::support::{Address, Process, Scratch, launched, noise};

pub const PAGE_SIZE: usize = 20_000;
/// How many right answers `check_pages.lua` takes before it reports a page.
pub const ANSWERS: usize = 5000;

/// A folder with the two pages that `check_pages.lua` knows.
pub fn pages() -> Scratch {
    let pages = Scratch::new();
    pages.write("old", noise(PAGE_SIZE, 1));
    pages.write("new", noise(PAGE_SIZE, 2));
    pages
}

/// Starts wrk, and waits until it has had many right answers with the old page.
pub fn load(address: &Address, pages: &Scratch) -> Process {
    let mut command = launched("wrk");
    command.args(["-t1", "-c8", "-d1h", "--timeout", "1m", "-s"]).arg(source("check_pages.lua"));
    command.args([&format!("http://{address}/"), &ANSWERS.to_string()]).current_dir(pages.root());
    let mut wrk = Process::start(&mut command);
    assert_eq!(verdict(&mut wrk), "old");
    wrk
}

pub fn verdict(wrk: &mut Process) -> String {
    loop {
        if let Some(verdict) = wrk.line().strip_prefix("verdict: ") {
            return verdict.to_owned();
        }
    }
}

/// Ends the load, and gives wrk's report.
pub fn stop(wrk: Process) -> String {
    wrk.signal(Signal::INT);
    let report = wrk.finish();
    assert!(!report.contains("verdict: "), "{report}");
    report
}
