//! `tollfree trace`: has a running process record its events for a while, and collects them.

mod perfetto;
mod summary;
mod timeline;

use std::fs::File;
use std::io::{self, BufWriter, Write};
use std::os::fd::OwnedFd;
use std::path::PathBuf;
use std::thread;
use std::time::Duration;

use clap::Args;
use rustix::fs::{FlockOperation, flock};
use tollfree_observe::group::Group;
use tollfree_observe::trace::{self, Event, Reader, Trace};

use self::summary::Summary;
use crate::inspect::{self, Target};
use crate::text::{self, printable};

/// A ring holds this much time at three million events a second.
const PAUSE: Duration = Duration::from_millis(5);
/// Recording outlives a killed tracer by this long.
const LEASE: u64 = 1_000_000_000;
/// Perfetto cannot open many more. The trace ends early when it has these.
const MOST_EVENTS: usize = 10_000_000;

/// What follows `tollfree trace`.
#[derive(Args)]
pub struct Options {
    /// The process
    #[arg(value_parser = text::parse_pid)]
    pid: u32,

    /// How long to record
    #[arg(long = "for", value_name = "TIME", default_value = "1s", value_parser = text::parse_period)]
    period: Duration,

    /// The file to write, which must not exist [default: tollfree-PID.json]
    #[arg(short, long, value_name = "FILE")]
    output: Option<PathBuf>,

    /// Leave out its descendants
    #[arg(long)]
    alone: bool,

    /// Print the summary as JSON
    #[arg(long)]
    json: bool,
}

/// The events of one page.
struct Source<'a> {
    target: &'a Target,
    group: Option<&'a Group>,
    reader: Reader<'a>,
    events: Vec<Event>,
    /// Locked, to keep other tracers away.
    _file: OwnedFd,
}

impl<'a> Source<'a> {
    fn open(target: &'a Target, group: Option<&'a Group>, trace: &'a Trace, file: OwnedFd) -> io::Result<Self> {
        let taken = |_| io::Error::other(format!("{} is being traced already", target.title()));
        flock(&file, FlockOperation::NonBlockingLockExclusive).map_err(taken)?;
        Ok(Self { target, group, reader: Reader::new(trace), events: Vec::new(), _file: file })
    }

    /// The name that an event refers to by number.
    fn site(&self, number: u32) -> String {
        self.group.map(|group| group.site(number)).unwrap_or_default()
    }
}

pub fn record(options: &Options) -> io::Result<()> {
    let targets = inspect::family_in_use(options.pid, options.alone)?;
    let mut sources = Vec::new();
    for target in &targets {
        let sockets = target.sockets.iter().map(|found| Source::open(target, None, &found.page.trace, found.file()?));
        let groups =
            target.groups.iter().map(|found| Source::open(target, Some(&found.page), &found.page.trace, found.file()?));
        sources.extend(sockets.chain(groups).collect::<io::Result<Vec<_>>>()?);
    }
    let path = options.output.clone().unwrap_or_else(|| format!("tollfree-{}.json", options.pid).into());
    let name = path.to_string_lossy();
    let unwritable = |error| io::Error::other(format!("cannot write '{}': {error}", printable(&name)));
    let mut file = BufWriter::new(File::create_new(&path).map_err(unwritable)?);

    let period = listen(&mut sources, options.period);
    perfetto::write(&mut file, &sources, &period).and_then(|()| file.flush()).map_err(unwritable)?;
    let summary = Summary::of(&sources, &period);
    if options.json { text::print_json(summary.json(&name)) } else { text::print(&summary.text(&name)) }
}

/// Returns when it began and ended.
fn listen(sources: &mut [Source<'_>], period: Duration) -> std::ops::Range<u64> {
    let start = trace::now();
    loop {
        let now = trace::now();
        let left = period.saturating_sub(Duration::from_nanos(now - start));
        let over = left.is_zero() || sources.iter().map(|source| source.events.len()).sum::<usize>() >= MOST_EVENTS;
        for source in sources.iter_mut() {
            source.reader.lease(if over { 0 } else { now + LEASE });
            source.reader.drain(&mut source.events);
        }
        if over {
            return start..trace::now();
        }
        thread::sleep(PAUSE.min(left));
    }
}
