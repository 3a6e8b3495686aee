//! The examples that are servers. Each runs in a copy of this program, on both back ends.

#![allow(dead_code)] // Their `main`s.

#[path = "../../examples/durable_store.rs"]
mod durable_store;
#[path = "../../examples/proxy.rs"]
mod proxy;
#[path = "../../examples/tokio_rpc.rs"]
mod tokio_rpc;

use std::io::{self, BufRead, BufReader, ErrorKind, Lines, Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::process::{self, Child, ChildStdout, Command, Stdio};
use std::sync::mpsc;
use std::time::Duration;
use std::{env, fs, thread};

use rustix::process::{Pid, Signal, kill_process};

use crate::support::*;

const ARGUMENT: &str = "TOLLFREE_TEST_EXAMPLE";
const BACK_ENDS: [&str; 2] = ["auto", "epoll"];

struct Server {
    process: Child,
    lines: Lines<BufReader<ChildStdout>>,
    address: String,
}

/// Runs the example and exits, if this is the copy that is meant to.
fn serve_if_asked(example: fn(&str, &str) -> io::Result<()>) {
    if let Ok(argument) = env::var(ARGUMENT) {
        process::exit(example("127.0.0.1:0", &argument).is_err().into());
    }
}

impl Server {
    /// Runs the calling test again, for it to serve.
    fn start(argument: &str, back_end: &str) -> Option<Self> {
        let mut command = Command::new(env::current_exe().unwrap());
        command.args(["--exact", thread::current().name().unwrap(), "--nocapture"]).stdout(Stdio::piped());
        let mut process = command.env(ARGUMENT, argument).env("TOLLFREE_BACKEND", back_end).spawn().unwrap();
        let lines = BufReader::new(process.stdout.take().unwrap()).lines();
        let mut server = Self { process, lines, address: String::new() };
        server.address = server.after("listening on ")?;
        Some(server)
    }

    fn after(&mut self, words: &str) -> Option<String> {
        self.lines.find_map(|line| Some(line.unwrap().split_once(words)?.1.to_owned()))
    }

    fn signal(&self, signal: Signal) {
        kill_process(Pid::from_child(&self.process), signal).unwrap();
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        let _ = self.process.kill().and_then(|()| self.process.wait());
    }
}

fn read_all(mut stream: &TcpStream) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    stream.read_to_end(&mut bytes).map(|_| bytes)
}

/// How many of the process's connections have a keep-alive timer running.
fn kept_alive(server: &Server) -> usize {
    let links = fs::read_dir(format!("/proc/{}/fd", server.process.id())).unwrap();
    let links: Vec<_> = links.filter_map(|link| fs::read_link(link.ok()?.path()).ok()).collect();
    let is_kept = |line: &&str| {
        let words: Vec<_> = line.split_whitespace().collect();
        words[5].starts_with("02:") && links.contains(&format!("socket:[{}]", words[9]).into())
    };
    fs::read_to_string("/proc/net/tcp").unwrap().lines().filter(is_kept).count()
}

#[test]
fn the_proxy_passes_on_half_closes_and_resets_and_drains() {
    serve_if_asked(proxy::run);
    for back_end in BACK_ENDS {
        watched(|| {
            let upstream = TcpListener::bind("127.0.0.1:0").unwrap();
            let mut proxy = Server::start(&upstream.local_addr().unwrap().to_string(), back_end).unwrap();
            let address = proxy.address.clone();
            let connect = || (TcpStream::connect(&address).unwrap(), upstream.accept().unwrap().0);
            let bytes = pattern(3 << 20);
            let send_all = |mut from: &TcpStream, to: &TcpStream| {
                thread::scope(|threads| {
                    threads.spawn(|| from.write_all(&bytes).and_then(|()| from.shutdown(Shutdown::Write)).unwrap());
                    assert!(read_all(to).unwrap() == bytes);
                })
            };
            let (client, server) = connect();
            while kept_alive(&proxy) < 2 {
                pause();
            }
            send_all(&client, &server);
            send_all(&server, &client);

            let (client, server) = connect();
            rustix::net::sockopt::set_socket_linger(&client, Some(Duration::ZERO)).unwrap();
            drop(client);
            assert_eq!(read_all(&server).unwrap_err().kind(), ErrorKind::ConnectionReset);

            let (client, server) = connect();
            proxy.signal(Signal::TERM);
            proxy.after("draining").unwrap();
            let listeners = fs::read_to_string("/proc/net/tcp").unwrap();
            let port = format!(":{:04X} 00000000:0000 0A", client.peer_addr().unwrap().port());
            let inodes =
                listeners.lines().filter(|line| line.contains(&port)).map(|line| line.split_whitespace().nth(9));
            let links = Vec::from_iter(fs::read_dir(format!("/proc/{}/fd", proxy.process.id())).unwrap().flatten());
            for socket in inodes.map(|inode| format!("socket:[{}]", inode.unwrap())) {
                assert!(links.iter().all(|link| fs::read_link(link.path()).ok() != Some(socket.clone().into())));
            }
            send_all(&server, &client);
            send_all(&client, &server);
            assert_eq!(proxy.after("cut off ").unwrap(), "0 connections");
            assert!(proxy.process.wait().unwrap().success());
        });
    }
}

fn ask(stream: &mut BufReader<TcpStream>, request: &str) -> Option<String> {
    let mut reply = String::new();
    stream.get_mut().write_all(format!("{request}\n").as_bytes()).ok()?;
    stream.read_line(&mut reply).ok()?;
    Some(reply.strip_suffix('\n')?.into())
}

#[test]
fn the_store_loses_no_acknowledged_write_to_a_kill() {
    serve_if_asked(durable_store::run);
    let scratch = tempfile::tempdir().unwrap();
    let (folder, mut acknowledged) = (scratch.path().to_str().unwrap(), Vec::new());
    watched(|| {
        for (life, back_end) in BACK_ENDS.into_iter().cycle().take(4).enumerate() {
            let mut server = Server::start(folder, back_end).unwrap();
            let connect = || BufReader::new(TcpStream::connect(&server.address).unwrap());
            let mut reader = connect();
            for key in &acknowledged {
                assert_eq!(ask(&mut reader, &format!("GET {key}")).unwrap(), format!("VALUE the value of {key}"));
            }
            assert_eq!(ask(&mut reader, "GET torn").unwrap(), "NONE");
            if life == 3 {
                assert!(Server::start(folder, back_end).is_none(), "a second server has taken the folder");
                drop(reader);
                server.signal(Signal::TERM);
                return assert!(server.process.wait().unwrap().success());
            }
            let (report, keys) = mpsc::channel();
            for writer in 0..8 {
                let (mut stream, report) = (connect(), report.clone());
                let mut is_set = move |key: &String| {
                    ask(&mut stream, &format!("SET {key} the value of {key}"))
                        .inspect(|reply| assert_eq!(reply, "OK"))
                        .is_some()
                };
                let keys = (0..).map(move |count| format!("{life}-{writer}-{count}"));
                thread::spawn(move || keys.take_while(&mut is_set).try_for_each(|key| report.send(key)));
            }
            drop(report);
            acknowledged.extend(keys.iter().take(60));
            drop(server);
            acknowledged.extend(keys);
            let mut log = fs::File::options().append(true).open(scratch.path().join("log")).unwrap();
            log.write_all(b"0123456789abcdef torn wri").unwrap();
        }
    });
    assert!(acknowledged.len() >= 180);
}

#[test]
fn rpc_runs_inside_tokio() {
    watched(tokio_rpc::main).unwrap();
}
