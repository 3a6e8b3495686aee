//! Caddy, under load from wrk.

use crate::support::{Address, Counters, Process, Scratch, assert_doctor_approves, launched, needs};
use crate::wrk;

struct Caddy {
    process: Process,
    address: Address,
    _files: Scratch,
}

impl Caddy {
    /// `directives` say how to answer every request.
    fn start(directives: &str) -> Self {
        let (address, files) = (Address::ipv4(), Scratch::new());
        // The administration endpoint has a fixed port.
        files.write("Caddyfile", format!("{{\nadmin off\n}}\nhttp://{address} {{\nbind 127.0.0.1\n{directives}\n}}\n"));
        let mut command = launched("caddy");
        command.arg("run").current_dir(files.root());
        command.envs(["XDG_CONFIG_HOME", "XDG_DATA_HOME"].map(|name| (name, files.root())));
        Self { process: Process::serving(&mut command, &address), address, _files: files }
    }
}

#[test]
fn a_proxy_and_the_file_server_behind_it_are_promoted() {
    if !needs(&["caddy", "wrk"]) {
        return;
    }
    let pages = wrk::pages();
    let back = Caddy::start(&format!("root * {}\nrewrite * /old\nfile_server", pages.root().display()));
    // The host is part of a site's address.
    let front = Caddy::start(&format!("reverse_proxy {} {{\nheader_up Host {0}\n}}", back.address));
    let load = wrk::load(&front.address, &pages);
    let ends = [&load, &front.process, &back.process].map(Counters::of);
    assert_doctor_approves(&[front.process.pid(), back.process.pid()]);
    let report = wrk::stop(load);
    assert!(!report.contains("Socket errors"), "{report}");
    ends.iter().for_each(Counters::assert_still_promoted);
}
