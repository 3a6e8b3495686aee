//! Writes events in the JSON trace format, which Perfetto opens.

use std::collections::HashMap;
use std::io::{self, Write};
use std::ops::Range;

use serde_json::json;
use tollfree_observe::Reason;
use tollfree_observe::trace::Kind;

use super::source::Source;
use super::timeline::{self, Doing};

pub(super) fn write(out: &mut impl Write, sources: &[Source<'_>], period: &Range<u64>) -> io::Result<()> {
    let lost = sources.iter().fold(0, |sum: u64, source| sum.saturating_add(source.reader.lost()));
    write!(
        out,
        "{{\"displayTimeUnit\":\"ns\",\"otherData\":{},\"traceEvents\":[",
        json!({"version": 1, "lost": lost})
    )?;
    for (index, source) in sources.iter().enumerate() {
        let name =
            json!({"ph": "M", "name": "process_name", "pid": source.target.pid, "args": {"name": source.target.name}});
        write!(out, "{}\n{name}", if index == 0 { "" } else { "," })?;
        events(out, source, period)?;
    }
    writeln!(out, "\n]}}")
}

fn events(out: &mut impl Write, source: &Source<'_>, period: &Range<u64>) -> io::Result<()> {
    let pid = source.target.pid;
    for (index, client) in source.group.iter().flat_map(|group| group.clients()).enumerate() {
        let name = format!("{} client {index}", source.group.map(|group| group.name.get()).unwrap_or_default());
        let name =
            json!({"ph": "M", "name": "thread_name", "pid": pid, "tid": client.thread.get(), "args": {"name": name}});
        write!(out, ",\n{name}")?;
    }
    // There are millions of events and few names, so each is quoted once.
    let mut names = HashMap::new();
    let mut line =
        |(name, site): (&'static str, u32), thread: u32, time: Range<u64>, arguments: std::fmt::Arguments<'_>| {
            let name = names
                .entry((name, site))
                .or_insert_with(|| json!(format!("{name} {}", source.site(site)).trim_end()).to_string());
            let [start, length] =
                [time.start.saturating_sub(period.start), time.end - time.start].map(|ns| ns as f64 / 1e3);
            write!(out, ",\n{{\"name\":{name},")?;
            if time.is_empty() { write!(out, "\"ph\":\"i\"") } else { write!(out, "\"ph\":\"X\",\"dur\":{length}") }?;
            write!(out, ",\"ts\":{start},\"pid\":{pid},\"tid\":{thread},\"args\":{{{arguments}}}}}")
        };
    let mut outcome = Ok(());
    timeline::walk(&source.events, period.end, |stretch| match (stretch.doing, stretch.fiber) {
        _ if outcome.is_err() => {}
        (Doing::Running, Some((fiber, site))) => {
            outcome = line(("fiber", site), stretch.thread, stretch.time, format_args!("\"fiber\":{fiber}"))
        }
        (Doing::Asleep, _) => outcome = line(("in the kernel", 0), stretch.thread, stretch.time, format_args!("")),
        _ => {}
    });
    outcome?;
    for event in &source.events {
        let (subject, reason) = (event.subject, Reason::from_code(event.detail as u8).map_or("", Reason::id));
        let mut mark =
            |name, arguments: std::fmt::Arguments<'_>| line(name, event.thread, event.time..event.time, arguments);
        match event.kind {
            Kind::Promoted => mark(("promoted", 0), format_args!("\"fd\":{subject}"))?,
            Kind::Demoted => mark(("demoted", 0), format_args!("\"fd\":{subject},\"reason\":\"{reason}\""))?,
            Kind::Doorbell => mark(("wake the peer", 0), format_args!("\"fd\":{subject}"))?,
            Kind::Ready => mark(("wake a fiber", 0), format_args!("\"fiber\":{subject}"))?,
            Kind::Call => mark(("call", event.detail), format_args!("\"fiber\":{subject}"))?,
            Kind::Batch => mark(("batch", 0), format_args!("\"calls\":{subject}"))?,
            Kind::Sleep | Kind::Wake | Kind::Run | Kind::Park | Kind::Yield | Kind::End => {}
        }
    }
    Ok(())
}
