//! `tollfree trace`: has a running process record its events for a while, and collects them.

mod perfetto;
mod source;
mod summary;
mod timeline;

use std::fs::File;
use std::io::{self, BufWriter, Write};
use std::path::PathBuf;
use std::thread;
use std::time::Duration;

use clap::Args;
use tollfree_observe::trace;

use self::source::Source;
use self::summary::Summary;
use crate::inspect::{self, Subject};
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
    /// The process, unit, container or program
    #[arg(value_name = Subject::SPELLING, value_parser = Subject::parse)]
    subject: Subject,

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

pub fn record(options: &Options) -> io::Result<()> {
    crate::descriptors::raise_limit();
    let targets = inspect::in_use(&options.subject, options.alone)?;
    let mut sources = Vec::new();
    for target in &targets {
        let sockets = target.sockets.iter().map(|found| Source::open(target, None, &found.page.trace, found.file()?));
        let groups =
            target.groups.iter().map(|found| Source::open(target, Some(&found.page), &found.page.trace, found.file()?));
        sources.extend(sockets.chain(groups).collect::<io::Result<Vec<_>>>()?);
    }
    let pid = if let Subject::Pid(pid) = options.subject { pid } else { targets[0].pid };
    let path = options.output.clone().unwrap_or_else(|| format!("tollfree-{pid}.json").into());
    let name = path.to_string_lossy();
    let unwritable = |error| io::Error::other(format!("cannot write '{}': {error}", printable(&name)));
    let mut file = BufWriter::new(File::create_new(&path).map_err(unwritable)?);

    let period = collect_events(&mut sources, options.period);
    perfetto::write(&mut file, &sources, &period).and_then(|()| file.flush()).map_err(unwritable)?;
    let summary = Summary::of(&sources, &period);
    if options.json { text::print_json(summary.json(&name)) } else { text::print(&summary.text(&name)) }
}

/// Returns the times at which recording began and ended.
fn collect_events(sources: &mut [Source<'_>], period: Duration) -> std::ops::Range<u64> {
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
