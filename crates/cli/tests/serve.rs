//! `tollfree serve` as a process: options, signals, descriptors and memory. `tollfree-httpd` tests the protocol.

mod support;

use std::fs::{self, File, Permissions};
use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::os::unix::fs::PermissionsExt;
use std::process::Command;
use std::time::Duration;

use rustix::process::{Pid, Resource, Rlimit, Signal, prlimit};
use support::{Process, Scratch, TOLLFREE, eventually, launched, needs, noise, plain, run};

const MODELS: [&str; 4] = ["cluster", "thread", "pool", "async"];
const HUGE: u64 = 256 << 20;

struct Server {
    process: Process,
    address: String,
    folder: Scratch,
}

impl Server {
    fn start(model: &str) -> Self {
        Self::start_with(&mut Command::new(TOLLFREE), model)
    }

    fn start_with(command: &mut Command, model: &str) -> Self {
        Self::start_with_options(command, model, &[])
    }

    fn start_with_options(command: &mut Command, model: &str, options: &[&str]) -> Self {
        println!("model {model}");
        let folder = Scratch::new();
        folder.write("page", "hello");
        File::create(folder.path("huge")).unwrap().set_len(HUGE).unwrap();
        command.arg("serve").arg(folder.root()).args(["--listen", "0", "--model", model]).args(options);
        let mut process = Process::start(command.args(["--threads", if model == "thread" { "500" } else { "2" }]));
        let port = process.line().split_once(" at http://127.0.0.1:").unwrap().1.trim_end_matches('/').to_owned();
        Self { process, address: format!("127.0.0.1:{port}"), folder }
    }

    fn connect(&self) -> TcpStream {
        TcpStream::connect(&self.address).unwrap()
    }

    /// A connection on which the head of the response has been read.
    fn download(&self) -> BufReader<TcpStream> {
        let mut reader = BufReader::new(ask(self.connect(), "huge"));
        assert!(reader.by_ref().lines().any(|line| line.unwrap().is_empty()));
        reader
    }

    fn descriptors(&self) -> usize {
        fs::read_dir(format!("/proc/{}/fd", self.process.pid())).unwrap().count()
    }

    fn status(&self, field: &str) -> u64 {
        let status = fs::read_to_string(format!("/proc/{}/status", self.process.pid())).unwrap();
        status.split_once(field).unwrap().1.split_whitespace().next().unwrap().parse().unwrap()
    }

    fn is_listening(&self) -> bool {
        let port: u16 = self.address.rsplit(':').next().unwrap().parse().unwrap();
        fs::read_to_string("/proc/net/tcp").unwrap().contains(&format!("0100007F:{port:04X} 00000000:0000 0A"))
    }
}

fn ask(mut socket: TcpStream, name: &str) -> TcpStream {
    socket.write_all(format!("GET /{name} HTTP/1.0\r\n\r\n").as_bytes()).unwrap();
    socket
}

fn response(socket: TcpStream) -> String {
    io::read_to_string(socket).unwrap()
}

#[test]
fn a_signal_lets_a_download_finish_in_bounded_memory() {
    for (model, signal) in MODELS.into_iter().zip([Signal::TERM, Signal::INT].into_iter().cycle()) {
        let server = Server::start(model);
        let mut download = server.download();
        server.process.signal(signal);
        eventually("the port is closed", || !server.is_listening());
        assert_eq!(io::copy(&mut download.by_ref().take(HUGE / 2), &mut io::sink()).unwrap(), HUGE / 2);
        assert!(server.status("VmHWM:") << 10 < HUGE / 8);
        assert_eq!(io::copy(&mut download, &mut io::sink()).unwrap(), HUGE / 2);
        assert_eq!(server.process.finish(), "");
    }
}

#[test]
fn a_second_signal_cuts_a_download() {
    for model in MODELS {
        let server = Server::start(model);
        let mut download = server.download();
        server.process.signal(Signal::INT);
        eventually("the port is closed", || !server.is_listening());
        server.process.signal(Signal::INT);
        server.process.finish();
        assert!(!io::copy(&mut download, &mut io::sink()).is_ok_and(|len| len == HUGE));
    }
}

#[test]
fn more_clients_than_descriptors_are_all_served() {
    for model in MODELS {
        let mut shell = Command::new("sh");
        let server = Server::start_with(shell.args(["-c", "ulimit -n 64 && exec \"$@\"", "sh", TOLLFREE]), model);
        let clients: Vec<_> = (0..120).map(|_| server.connect()).collect();
        eventually("the server is full", || server.descriptors() > 32);
        let clients: Vec<_> = clients.into_iter().map(|client| ask(client, "page")).collect();
        assert!(clients.into_iter().all(|client| response(client).ends_with("hello")));
    }
}

#[test]
fn it_recovers_from_having_no_descriptor_at_all() {
    for model in MODELS {
        let server = Server::start(model);
        let mut early = server.connect();
        early.write_all(b"HEAD /missing HTTP/1.1\r\nHost: test\r\n\r\n").unwrap();
        assert!(BufReader::new(&early).lines().any(|line| line.unwrap().is_empty()));

        let pid = Pid::from_raw(server.process.pid() as i32);
        let maximum = rustix::process::getrlimit(Resource::Nofile).maximum;
        let usual = prlimit(pid, Resource::Nofile, Rlimit { current: Some(3), maximum }).unwrap();
        // An `accept` that is already waiting has its descriptor, so there are more of these than of those.
        let queued: Vec<_> = (0..200).map(|_| server.connect()).collect();
        let refusal = response(ask(early, "page"));
        assert!(refusal.starts_with("HTTP/1.1 503 ") && refusal.contains("Retry-After: 1"), "{refusal}");

        prlimit(pid, Resource::Nofile, usual).unwrap();
        assert!(queued.into_iter().all(|client| response(ask(client, "page")).ends_with("hello")));
        eventually("every connection is closed", || server.descriptors() < 24);
    }
}

/// The acceptor that the kernel woke for it fails, and is no longer needed by the time that it could try again.
#[test]
fn a_client_that_came_while_descriptors_were_short_is_served_when_the_crowd_leaves() {
    const LIMIT: usize = 80;
    for _ in 0..5 {
        let server = Server::start("cluster");
        let limit = Rlimit { current: Some(LIMIT as u64), maximum: Some(LIMIT as u64) };
        prlimit(Pid::from_raw(server.process.pid() as i32), Resource::Nofile, limit).unwrap();
        let mut crowd = Vec::new();
        while !fs::exists(format!("/proc/{}/fd/{}", server.process.pid(), LIMIT - 1)).unwrap() {
            let before = server.descriptors();
            crowd.push(server.connect());
            eventually("it is accepted", || server.descriptors() > before);
        }
        let late: Vec<_> = (0..8).map(|_| ask(server.connect(), "page")).collect();
        std::thread::sleep(Duration::from_millis(25));
        drop(crowd);
        for client in late {
            client.set_read_timeout(Some(Duration::from_secs(20))).unwrap();
            assert!(response(client).starts_with("HTTP/1.1 "));
        }
    }
}

#[test]
fn the_cluster_model_serves_on_epoll_too() {
    let server = Server::start_with(Command::new(TOLLFREE).env("TOLLFREE_BACKEND", "epoll"), "cluster");
    assert!(response(ask(server.connect(), "page")).ends_with("hello"));
    assert_eq!(io::copy(&mut server.download(), &mut io::sink()).unwrap(), HUGE);
    let mut descriptors = fs::read_dir(format!("/proc/{}/fd", server.process.pid())).unwrap().flatten();
    assert!(descriptors.any(|entry| entry.path().read_link().is_ok_and(|to| to.ends_with("anon_inode:[eventpoll]"))));
    server.process.signal(Signal::TERM);
    server.process.finish();
}

#[test]
fn every_model_serves_and_stops_with_both_ends_under_run() {
    const CLIENT: &str = "
import http.client, sys
connection = http.client.HTTPConnection(sys.argv[1])
for _ in range(500):
    connection.request('GET', '/page')
    assert connection.getresponse().read() == b'hello'
print('idle', flush=True)
print(len(connection.sock.recv(1)))";
    if !needs(&["python3"]) {
        return;
    }
    for model in MODELS {
        let server = Server::start_with(&mut launched(TOLLFREE), model);
        let mut client = Process::start(launched("python3").args(["-c", CLIENT, &server.address]));
        assert_eq!(client.line(), "idle");
        server.process.signal(Signal::TERM);
        assert_eq!(client.finish(), "0\n");
        server.process.finish();
    }
}

#[test]
fn a_file_that_may_not_be_read_is_forbidden() {
    if !needs(&["setpriv"]) {
        return;
    }
    for model in MODELS {
        let mut command = plain("setpriv");
        command.args(rustix::process::geteuid().is_root().then_some("--bounding-set=-dac_override,-dac_read_search"));
        let server = Server::start_with(command.args(["--no-new-privs", TOLLFREE]), model);
        fs::set_permissions(server.folder.path("page"), Permissions::from_mode(0o000)).unwrap();
        assert!(response(ask(server.connect(), "page")).starts_with("HTTP/1.1 403 "));
    }
}

#[test]
fn dot_files_need_their_option() {
    for (options, status) in [(&[][..], "404"), (&["--dotfiles"], "200")] {
        let server = Server::start_with_options(&mut Command::new(TOLLFREE), "cluster", options);
        server.folder.write(".env", "secret");
        assert_eq!(&response(ask(server.connect(), ".env"))[9..12], status);
    }
}

#[test]
fn curl_resumes_a_download() {
    if !needs(&["curl"]) {
        return;
    }
    let content = noise(1_000_000, 1);
    for model in MODELS {
        let server = Server::start(model);
        server.folder.write("a b.txt", &content);
        let copy = server.folder.write("copy", &content[..300_001]);
        let url = format!("http://{}/a%20b.txt", server.address);
        run(plain("curl").args(["-q", "-sSf", "--noproxy", "*", "--continue-at", "-", &url, "--output"]).arg(&copy));
        assert!(fs::read_to_string(copy).unwrap() == content);
    }
}

#[test]
fn each_failure_names_its_cause() {
    let folder = Scratch::new();
    folder.write("file", "");
    let taken = TcpListener::bind("127.0.0.1:0").unwrap();
    let taken = taken.local_addr().unwrap().to_string();
    for (arguments, cause) in [
        (&["missing"][..], "tollfree: cannot serve 'missing': No such file"),
        (&["file"], "tollfree: cannot serve 'file': Not a directory"),
        (&[".", "--listen", &taken], &format!("tollfree: cannot listen on {taken}: Address already in use")),
        (&[".", "--listen", "127.0.0.1"], "such as 127.0.0.1:8080"),
        (&[".", "--listen", "127.0.0.1:65536"], "a port up to 65535"),
        (&[".", "--listen", ":80"], "write 127.0.0.1:80 for this machine alone"),
        (&[".", "--model", "fork"], "cluster, thread, pool, async"),
        (&[".", "--threads", "0"], "a whole number from 1"),
        (&[".", "--model", "pool", "--batch", "9"], "--batch applies only to --model cluster"),
    ] {
        let output = Command::new(TOLLFREE).arg("serve").args(arguments).current_dir(folder.root()).output().unwrap();
        let message = String::from_utf8(output.stderr).unwrap();
        assert!(output.status.code() == Some(125) && message.contains(cause), "{arguments:?}: {message}");
    }
}

#[test]
fn the_default_is_the_cluster_model_on_loopback() {
    let help = run(Command::new(TOLLFREE).args(["serve", "--help"]));
    assert!(help.contains("[default: 127.0.0.1:8080]") && help.contains("[default: cluster]"), "{help}");
}
