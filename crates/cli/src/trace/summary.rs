//! Where each fiber's time went, and how many events of each kind there were.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::ops::Range;

use serde_json::{Value, json};
use tollfree_observe::trace::Kind;

use super::source::Source;
use super::timeline::{self, Doing};
use crate::text::{nanos, printable, table};

/// The text shows only the fibers that ran longest. The JSON has all.
const SHOWN: usize = 20;
const COUNTED: [(Kind, &str); 7] = [
    (Kind::Run, "turns"),
    (Kind::Call, "calls"),
    (Kind::Batch, "batches"),
    (Kind::Promoted, "promotions"),
    (Kind::Demoted, "demotions"),
    (Kind::Doorbell, "doorbells"),
    (Kind::Sleep, "sleeps"),
];

pub(super) struct Summary {
    length: u64,
    events: usize,
    lost: u64,
    counts: [usize; COUNTED.len()],
    fibers: Vec<Fiber>,
}

#[derive(Default)]
struct Fiber {
    pid: u32,
    thread: u32,
    number: u32,
    site: String,
    turns: u64,
    longest_turn: u64,
    /// Nanoseconds running, queued, in calls and otherwise parked.
    times: [u64; 4],
}

impl Summary {
    pub fn of(sources: &[Source<'_>], period: &Range<u64>) -> Self {
        let events = || sources.iter().flat_map(|source| &source.events);
        let mut fibers: Vec<_> = sources.iter().flat_map(|source| fibers(source, period.end)).collect();
        fibers.sort_by_key(|fiber| Reverse(fiber.times[0]));
        Self {
            length: period.end - period.start,
            events: events().count(),
            lost: sources.iter().fold(0, |sum, source| sum.saturating_add(source.reader.lost())),
            counts: COUNTED.map(|(kind, _)| events().filter(|event| event.kind == kind).count()),
            fibers,
        }
    }

    fn counts(&self) -> impl Iterator<Item = (&'static str, usize)> {
        COUNTED.iter().map(|(_, name)| *name).zip(self.counts)
    }

    pub fn text(&self, file: &str) -> String {
        // The first three count what only fibers do.
        let shown = self.counts().skip(if self.fibers.is_empty() { 3 } else { 0 });
        let counts: Vec<_> = shown.map(|(name, count)| format!("{count} {name}")).collect();
        let (file, length, Self { events, lost, .. }) = (printable(file), nanos(self.length), self);
        let mut text = format!("wrote {file}: {events} events in {length}, {lost} lost\n{}\n", counts.join(", "));
        let row = |fiber: &Fiber| {
            let numbers = [fiber.thread.into(), fiber.number.into(), fiber.turns].map(|number: u64| number.to_string());
            let times = fiber.times.into_iter().chain([fiber.longest_turn]).map(nanos);
            numbers.into_iter().chain(times).chain([printable(&fiber.site)]).collect()
        };
        if !self.fibers.is_empty() {
            let headings = [
                ">THREAD",
                ">FIBER",
                ">TURNS",
                ">RUNNING",
                ">QUEUED",
                ">IN CALLS",
                ">PARKED",
                ">LONGEST TURN",
                "SPAWNED AT",
            ];
            text += &format!("\n{}", table(0, &headings, &self.fibers.iter().take(SHOWN).map(row).collect::<Vec<_>>()));
        }
        if self.fibers.len() > SHOWN {
            text += &format!("and {} more, which --json lists\n", self.fibers.len() - SHOWN);
        }
        text
    }

    pub fn json(&self, file: &str) -> Value {
        let fiber = |fiber: &Fiber| {
            let [running, queued, calls, parked] = fiber.times;
            json!({
                "pid": fiber.pid, "thread": fiber.thread, "fiber": fiber.number, "spawned_at": fiber.site,
                "turns": fiber.turns, "longest_turn_ns": fiber.longest_turn,
                "running_ns": running, "queued_ns": queued, "in_calls_ns": calls, "parked_ns": parked,
            })
        };
        json!({
            "file": file, "length_ns": self.length, "events": self.events, "lost": self.lost,
            "counts": self.counts().collect::<Value>(),
            "fibers": self.fibers.iter().map(fiber).collect::<Value>(),
        })
    }
}

fn fibers(source: &Source<'_>, end: u64) -> impl Iterator<Item = Fiber> {
    let mut fibers: BTreeMap<(u32, u32), Fiber> = BTreeMap::new();
    timeline::walk(&source.events, end, |stretch| {
        let Some((number, site)) = stretch.fiber else { return };
        let (pid, thread, length) = (source.target.pid, stretch.thread, stretch.time.end - stretch.time.start);
        let fiber = fibers.entry((thread, number)).or_insert_with(|| Fiber { pid, thread, number, ..Fiber::default() });
        if fiber.site.is_empty() {
            fiber.site = source.site(site);
        }
        let column = match stretch.doing {
            Doing::Running => 0,
            Doing::Queued => 1,
            Doing::Calling(_) => 2,
            Doing::Parked | Doing::Asleep => 3,
        };
        fiber.times[column] = fiber.times[column].saturating_add(length);
        if stretch.doing == Doing::Running {
            (fiber.turns, fiber.longest_turn) = (fiber.turns + 1, fiber.longest_turn.max(length));
        }
    });
    fibers.into_values()
}
