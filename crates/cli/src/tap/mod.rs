//! `tollfree tap`: what a service reads and writes, as packets in a pcapng file.
//!
//! A `source` is one process's queue of records, `streams` turns the records into TCP segments, and `pcapng` writes those.

mod pcapng;
mod source;
mod streams;

use std::collections::BTreeMap;
use std::ffi::{OsStr, OsString};
use std::fs::{self, File, OpenOptions};
use std::io::{self, BufWriter, ErrorKind, IsTerminal, Write};
use std::os::fd::AsFd;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{FileTypeExt, MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::thread;
use std::time::{Duration, Instant};

use clap::Args;
use signal_hook::consts::{SIGINT, SIGTERM};
use tollfree_socket::settings::{self, Settings};

use self::source::Source;
use self::streams::Streams;
use crate::inspect::{self, Subject, Target};
use crate::run;
use crate::text::{self, printable};

/// The time between two looks at queues that were empty.
const PAUSE: Duration = Duration::from_millis(1);
/// The time between two looks for new processes. A child records from its start, on its parent's lease.
const SEARCH_INTERVAL: Duration = Duration::from_millis(200);
/// At the end, calls that have been counted get this long to be recorded.
const GRACE: Duration = Duration::from_millis(500);

/// What follows `tollfree tap`.
#[derive(Args)]
pub struct Options {
    /// The process, unit, container or program
    #[arg(value_name = Subject::SPELLING, value_parser = Subject::parse)]
    subject: Subject,

    /// The file to write, which must be new or a named pipe of yours; - for standard output
    #[arg(short, long, value_name = "FILE")]
    write: PathBuf,

    /// Keep only connections that have this address at either end: PORT, IP:PORT, /PATH or @NAME (repeatable)
    #[arg(long, value_name = "ADDR", value_parser = run::list_entry())]
    only: Vec<OsString>,

    /// How long to capture [default: until Ctrl-C, or until the processes end]
    #[arg(long = "for", value_name = "TIME", value_parser = text::parse_period)]
    period: Option<Duration>,

    /// Leave out its descendants
    #[arg(long)]
    alone: bool,
}

pub fn capture(options: &Options) -> io::Result<()> {
    crate::descriptors::raise_limit();
    let only = options.only.join(OsStr::new(","));
    let filter = Settings::from_variables(|name| (name == settings::ONLY).then(|| only.as_bytes()));
    let filter = filter.map_err(|invalid| io::Error::other(invalid.to_string()))?;
    let mut sources = BTreeMap::new();
    for target in inspect::in_use(&options.subject, options.alone)?.into_iter().filter(|it| !it.sockets.is_empty()) {
        sources.insert(target.pid, Source::open(target)?);
    }
    if sources.is_empty() {
        return Err(io::Error::other(format!("{} has fibers, but no mapped sockets", options.subject)));
    }
    let name = printable(&options.write.to_string_lossy());
    let unwritable = |error: io::Error| io::Error::new(error.kind(), format!("cannot write '{name}': {error}"));
    let output = BufWriter::with_capacity(1 << 18, open(&options.write).map_err(unwritable)?);
    let mut tap = Tap { options, sources, streams: Streams::new(output, filter).map_err(unwritable)?, missed: 0 };
    let outcome = tap.follow();
    let missed = tap.missed.max(tap.streams.missing);
    let gap = if missed == 0 { "no gap".into() } else { format!("a gap of up to {missed} bytes") };
    let _ = writeln!(
        io::stderr(),
        "tollfree: captured {} bytes of {} connections, with {gap}",
        tap.streams.captured,
        tap.streams.count()
    );
    match outcome {
        Err(error) if error.raw_os_error().is_some() && error.kind() != ErrorKind::BrokenPipe => Err(unwritable(error)),
        Err(error) if error.kind() != ErrorKind::BrokenPipe => Err(error),
        _ => Ok(()),
    }
}

/// Nobody but the caller may be able to read the capture.
fn open(path: &Path) -> io::Result<File> {
    if path == Path::new("-") {
        return match io::stdout().is_terminal() {
            true => Err(io::Error::other("it is a terminal; pipe it to 'tshark -r -', or name a file")),
            false => Ok(io::stdout().as_fd().try_clone_to_owned()?.into()),
        };
    }
    let is_own_pipe = |status: fs::Metadata| {
        status.file_type().is_fifo()
            && status.uid() == rustix::process::geteuid().as_raw()
            && status.mode() & 0o044 == 0
    };
    let refusal =
        || io::Error::other("it exists, and is not a pipe that only you can read ('mkfifo -m 600' makes one)");
    match OpenOptions::new().write(true).create_new(true).mode(0o600).open(path) {
        Err(error) if error.kind() == ErrorKind::AlreadyExists => {
            let pipe = is_own_pipe(fs::metadata(path)?)
                .then(|| OpenOptions::new().write(true).open(path))
                .ok_or_else(refusal)??;
            // The name may have been given to another file meanwhile.
            is_own_pipe(pipe.metadata()?).then_some(pipe).ok_or_else(refusal)
        }
        outcome => outcome,
    }
}

struct Tap<'a> {
    options: &'a Options,
    sources: BTreeMap<u32, Source>,
    streams: Streams<'a, BufWriter<File>>,
    /// The bytes that processes counted and that were not received, on any connection.
    missed: u64,
}

impl Tap<'_> {
    fn follow(&mut self) -> io::Result<()> {
        // Relaxed, here and below: the flag orders nothing. A second signal ends a tap that is stuck on a pipe.
        let is_told_to_stop = Arc::new(AtomicBool::new(false));
        for signal in [SIGINT, SIGTERM] {
            signal_hook::flag::register_conditional_default(signal, is_told_to_stop.clone())?;
            signal_hook::flag::register(signal, is_told_to_stop.clone())?;
        }
        self.sources.values_mut().for_each(Source::start);
        let _ = writeln!(io::stderr(), "tollfree: tapping {}", self.options.subject);
        let (start, mut searched) = (Instant::now(), Instant::now());
        let is_over =
            || is_told_to_stop.load(Relaxed) || self.options.period.is_some_and(|period| start.elapsed() >= period);
        while !is_over() && !self.sources.is_empty() {
            if self.drain()? == 0 {
                thread::sleep(PAUSE);
            }
            if searched.elapsed() >= SEARCH_INTERVAL || self.sources.is_empty() {
                self.add_new_processes();
                searched = Instant::now();
            }
        }
        self.drain()?;
        self.sources.values_mut().for_each(Source::stop_counting);
        let deadline = Instant::now() + GRACE;
        while self.sources.values().any(|source| source.missed() > 0) && Instant::now() < deadline {
            thread::sleep(PAUSE);
            self.drain()?;
        }
        self.missed = self.sources.values().map(Source::missed).fold(self.missed, u64::saturating_add);
        Ok(())
    }

    /// Returns how many records there were.
    fn drain(&mut self) -> io::Result<usize> {
        let mut count = 0;
        for (&pid, source) in &mut self.sources {
            count += source.drain(|header, payload| self.streams.add(pid, header, payload))?;
        }
        self.sources.retain(|&pid, source| {
            if source.has_ended {
                self.missed = self.missed.saturating_add(source.missed());
                self.streams.forget(pid);
            }
            !source.has_ended
        });
        self.streams.flush().map(|()| count)
    }

    fn add_new_processes(&mut self) {
        let mut pids = self.options.subject.pids(self.options.alone).unwrap_or_default();
        pids.retain(|pid| !self.sources.contains_key(pid));
        for mut target in pids.into_iter().filter_map(|pid| Target::open(pid).ok()) {
            // A child of `vfork` still shows its parent's page.
            target.sockets.retain(|found| self.sources.values().all(|source| !source.has_page(found.inode)));
            if let (pid, Some(Ok(mut source))) =
                (target.pid, (!target.sockets.is_empty()).then(|| Source::open(target)))
            {
                source.start();
                self.sources.insert(pid, source);
            }
        }
    }
}
