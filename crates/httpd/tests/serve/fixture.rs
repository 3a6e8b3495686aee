//! A running server and its folder.

use std::fs::{self, File};
use std::io;
use std::net::SocketAddr;
use std::num::NonZero;
use std::path::{Path, PathBuf};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use tempfile::TempDir;
use tollfree_httpd::{Config, Model, Server, Stopper, Timeouts};

use crate::client::{Client, Reply, TIMEOUT};

/// A time limit that a test means to reach.
pub const SHORT: Duration = Duration::from_millis(200);
/// More than a socket's buffers hold, so that the response stalls if the client does not read.
pub const HUGE: u64 = 64 << 20;

/// Serves `site`, which holds `page.txt` and lies beside `secret.txt`.
pub struct Fixture {
    pub address: SocketAddr,
    pub stopper: Stopper,
    pub counters: tollfree::Counters,
    running: Option<JoinHandle<io::Result<()>>>,
    scratch: TempDir,
}

impl Fixture {
    pub fn new(model: Model) -> Self {
        Self::with(model, |_| {})
    }

    /// No time limit is ever reached, unless `adjust` lowers it.
    pub fn with(model: Model, adjust: impl FnOnce(&mut Config)) -> Self {
        let scratch = TempDir::with_prefix("tollfree-test-").unwrap();
        fs::create_dir(scratch.path().join("site")).unwrap();
        fs::write(scratch.path().join("site/page.txt"), "0123456789").unwrap();
        fs::write(scratch.path().join("secret.txt"), "secret").unwrap();
        let never = 10 * TIMEOUT;
        let mut config = Config {
            listen: "127.0.0.1:0".parse().unwrap(),
            model,
            threads: NonZero::new(if model == Model::Thread { 1000 } else { 2 }),
            batch: None,
            dotfiles: false,
            timeouts: Timeouts { request: never, idle: never, response: never, linger: never, grace: never },
        };
        adjust(&mut config);
        let server = Server::bind(&scratch.path().join("site"), config).unwrap();
        let (address, stopper, counters) = (server.local_addr().unwrap(), server.stopper(), server.counters());
        Self { address, stopper, counters, running: Some(thread::spawn(|| server.run())), scratch }
    }

    pub fn path(&self, name: impl AsRef<Path>) -> PathBuf {
        self.scratch.path().join("site").join(name)
    }

    pub fn write(&self, name: impl AsRef<Path>, content: impl AsRef<[u8]>) {
        fs::create_dir_all(self.path(&name).parent().unwrap()).unwrap();
        fs::write(self.path(name), content).unwrap();
    }

    pub fn link(&self, name: &str, target: impl AsRef<Path>) {
        std::os::unix::fs::symlink(target, self.path(name)).unwrap();
    }

    pub fn connect(&self) -> Client {
        Client::connect(self.address)
    }

    /// On a connection of its own.
    pub fn get(&self, target: &str) -> Reply {
        self.connect().get(target)
    }

    /// A client that has the head of a `HUGE` file's response, and has read none of the body.
    pub fn stalled_download(&self) -> Client {
        File::options().create(true).append(true).open(self.path("huge")).unwrap().set_len(HUGE).unwrap();
        let mut client = self.connect();
        client.send("GET /huge HTTP/1.1\r\nHost: test\r\n\r\n");
        assert_eq!(client.head().field("content-length"), HUGE.to_string());
        client
    }

    /// Waits until `Server::run` has succeeded.
    pub fn await_end(&mut self) {
        if let Some(running) = self.running.take() {
            eventually("the server ends", || running.is_finished());
            running.join().unwrap().unwrap();
        }
    }

    /// How many descriptors this process has for things in the folder.
    pub fn open_files(&self) -> usize {
        let targets = fs::read_dir("/proc/self/fd").unwrap().filter_map(|entry| entry.ok()?.path().read_link().ok());
        let scratch = self.scratch.path().canonicalize().unwrap();
        targets.filter(|target| target.starts_with(&scratch)).count()
    }
}

impl Drop for Fixture {
    fn drop(&mut self) {
        self.stopper.stop_now();
        if !thread::panicking() {
            self.await_end();
            // A read ahead may still be under way.
            eventually("the server's files are closed", || self.open_files() == 0);
        }
    }
}

#[track_caller]
pub fn eventually(what: &str, mut happened: impl FnMut() -> bool) {
    let start = Instant::now();
    while !happened() {
        assert!(start.elapsed() < TIMEOUT, "gave up waiting until {what}");
        thread::sleep(Duration::from_millis(5));
    }
}

/// Bytes in which a slip of any size shows.
pub fn pattern(len: usize) -> Vec<u8> {
    (0_u32..).flat_map(u32::to_le_bytes).take(len).collect()
}
