//! A key-value server with a log: `durable_store LISTEN FOLDER`.
//!
//! A client sends lines. `SET KEY VALUE` is answered by `OK` once it is on the disk, so that not even `kill -9` loses it.
//! `GET KEY` is answered by `VALUE` and the value, or by `NONE`. Clients that write at once share one sync.

use std::cell::{Cell, RefCell};
use std::collections::HashMap;
use std::io::{self, BufRead, BufReader, Read, Write};
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::process::ExitCode;
use std::time::Duration;

use tollfree::fs::{self, File};
use tollfree::net::{TcpListener, TcpStream};
use tollfree::signal::{SIGINT, SIGTERM, Signals};
use tollfree::sync::{Mutex, Permit, Semaphore};

const MAX_CLIENTS: usize = 900;
const MAX_LINE: u64 = 1 << 20;
const DRAIN_TIME: Duration = Duration::from_secs(1);

struct Store {
    log: File,
    /// Where the next record goes.
    end: Mutex<u64>,
    /// Each value that is on the disk, and where its record ends.
    values: RefCell<HashMap<String, (String, u64)>>,
    /// A sync has failed. The kernel says so only once, and any write since the last sync may be lost.
    is_broken: Cell<bool>,
    _lock: File,
}

/// A line of the log. Its checksum, which is FNV-1a, shows a record that a crash has torn.
fn record(key: &str, value: &str) -> String {
    let text = format!("{key} {value}");
    let sum =
        text.bytes().fold(0xcbf2_9ce4_8422_2325_u64, |sum, byte| (sum ^ u64::from(byte)).wrapping_mul(0x100_0000_01b3));
    format!("{sum:016x} {text}\n")
}

fn parse(line: &[u8]) -> Option<(&str, &str)> {
    let (key, value) = str::from_utf8(line).ok()?.strip_suffix('\n')?.split_once(' ')?.1.split_once(' ')?;
    (record(key, value).as_bytes() == line).then_some((key, value))
}

impl Store {
    /// Reads the log, and replaces it by one that has each key once.
    fn open(folder: &Path) -> io::Result<Self> {
        fs::create_dir_all(folder)?;
        let lock = File::create(folder.join("lock"))?;
        lock.try_lock().map_err(|error| io::Error::other(format!("another server has {folder:?}: {error}")))?;
        let (path, new_path) = (folder.join("log"), folder.join("log.new"));
        let old = if fs::exists(&path)? { fs::read(&path)? } else { Vec::new() };
        let records = old.split_inclusive(|&byte| byte == b'\n').filter_map(parse);
        let values: HashMap<_, _> = records.map(|(key, value)| (key.to_owned(), (value.to_owned(), 0))).collect();
        let compact: String = values.iter().map(|(key, (value, _))| record(key, value)).collect();
        let mut log = File::create(&new_path)?;
        log.write_all(compact.as_bytes())?;
        log.sync_all()?;
        fs::rename(new_path, path)?;
        File::open(folder)?.sync_all()?;
        Ok(Self {
            log,
            end: Mutex::new(compact.len() as u64),
            values: values.into(),
            is_broken: Cell::new(false),
            _lock: lock,
        })
    }

    fn set(&self, key: &str, value: &str) -> io::Result<()> {
        let (record, mut end) = (record(key, value), self.end.lock());
        self.log.write_all_at(record.as_bytes(), *end)?;
        *end += record.len() as u64;
        let place = *end;
        drop(end);
        self.log.sync_data().inspect_err(|_| self.is_broken.set(true))?;
        if self.is_broken.get() {
            return Err(io::Error::other("the disk has failed, and the server must be restarted"));
        }
        // Two writers of one key may get here in either order, and the log's is the one that counts.
        let mut values = self.values.borrow_mut();
        if values.get(key).is_none_or(|known| known.1 < place) {
            values.insert(key.to_owned(), (value.to_owned(), place));
        }
        Ok(())
    }
}

fn converse(store: &Store, mut stream: &TcpStream) -> io::Result<()> {
    let (mut reader, mut line) = (BufReader::new(stream), String::new());
    while reader.by_ref().take(MAX_LINE).read_line(&mut line)? > 0 {
        let Some(request) = line.strip_suffix('\n') else { return stream.write_all(b"ERROR the line has no end\n") };
        let reply = match request.trim_end_matches('\r').splitn(3, ' ').collect::<Vec<_>>()[..] {
            ["GET", key] => {
                store.values.borrow().get(key).map_or("NONE\n".into(), |known| format!("VALUE {}\n", known.0))
            }
            // A write that has begun must end as one, whatever happens to its connection.
            ["SET", key, value] => match tollfree::shielded(|| store.set(key, value)) {
                Ok(()) => "OK\n".into(),
                Err(error) => format!("ERROR {error}\n"),
            },
            _ => "ERROR write GET KEY or SET KEY VALUE\n".into(),
        };
        stream.write_all(reply.as_bytes())?;
        line.clear();
    }
    Ok(())
}

fn serve(listen: &str, folder: &Path) -> io::Result<()> {
    let (store, places) = (&Store::open(folder)?, &Semaphore::new(MAX_CLIENTS));
    let signals = Signals::new([SIGTERM, SIGINT])?;
    let listener = TcpListener::bind(listen)?;
    println!("listening on {}", listener.local_addr()?);
    let report = |error| _ = writeln!(io::stderr(), "durable_store: {error}");
    tollfree::supervise(report, |clients| {
        while let Some(accepted) = tollfree::select! { accepted = &listener => Some(accepted), _ = &signals => None }? {
            let started = accepted.and_then(|(mut stream, _)| {
                clients.spawn(move || match Permit::try_acquire(places) {
                    Some(_place) => converse(store, &stream),
                    None => stream.write_all(b"ERROR there are too many clients\n"),
                })
            });
            if let Err(error) = started {
                report(error);
                tollfree::sleep(Duration::from_millis(100))?;
            }
        }
        drop(listener);
        clients.drain(DRAIN_TIME);
        Ok(())
    })
}

/// Serves until `SIGTERM` or `SIGINT`.
#[allow(unsafe_code)] // `Group::run`.
pub fn run(listen: &str, folder: &str) -> io::Result<()> {
    // SAFETY: no fiber waits while a thread-local refers to its stack.
    unsafe { tollfree::Group::new().name("durable_store").run(|_| serve(listen, folder.as_ref())) }?
        .into_iter()
        .collect()
}

fn main() -> ExitCode {
    let [listen, folder] = &Vec::from_iter(std::env::args().skip(1))[..] else {
        eprintln!("usage: durable_store HOST:PORT FOLDER");
        return ExitCode::from(2);
    };
    run(listen, folder)
        .map_err(|error| eprintln!("durable_store: {error}"))
        .map_or(ExitCode::FAILURE, |()| ExitCode::SUCCESS)
}
