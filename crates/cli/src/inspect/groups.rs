//! A group's page at one moment.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::sync::atomic::Ordering::Relaxed;

use serde_json::{Value, json};
use tollfree_observe::group::{BATCH_CLASSES, CALLS, Client, Count, Group, Label, Place, Pool, SETS, Wait};

/// A group, with its clients' counts summed.
#[derive(Clone, Debug, Default)]
pub struct GroupSample {
    pub name: String,
    pub clients: Vec<ClientSample>,
    pub pools: Vec<PoolSample>,
    pub fibers: u64,
    pub calls: u64,
    pub crossings: u64,
    pub hogged: u64,
    pub batches: [u64; BATCH_CLASSES],
}

#[derive(Clone, Debug)]
pub struct ClientSample {
    pub thread: u64,
    pub fibers: u64,
    pub calls: u64,
    pub crossings: u64,
    pub rounds: u64,
    pub longest_round: u64,
    /// The address of its pointer to its running fiber, and the offset of that fiber's label.
    running: (u64, u64),
}

#[derive(Clone, Debug)]
pub struct PoolSample {
    pub place: Place,
    pub calls: Vec<&'static str>,
    pub wait: Wait,
    pub threads: u32,
    pub concurrency: u32,
    pub nice: i32,
    pub cpus: Vec<usize>,
    /// Why the workers could not take on the last change.
    pub refusal: Option<String>,
}

impl ClientSample {
    /// The serial number of the fiber that has its turn now, and where it was spawned. It takes the right to trace `pid`.
    pub fn running_fiber(&self, pid: u32) -> Option<(u64, String)> {
        const LONGEST_PATH: u64 = 1024;
        let memory = File::open(format!("/proc/{pid}/mem")).ok()?;
        let word = |address: u64| {
            let mut bytes = [0; 8];
            memory.read_exact_at(&mut bytes, address).ok().map(|()| u64::from_ne_bytes(bytes))
        };
        let (start, mut label) = (word(self.running.0)?.checked_add(self.running.1)?, Label::default());
        for (offset, part) in (0..).step_by(8).zip(&mut label) {
            *part = word(start.checked_add(offset)?)?;
        }
        let [serial, address, length, line] = label;
        let mut file = vec![0; length.min(LONGEST_PATH) as usize];
        memory.read_exact_at(&mut file, address).ok()?;
        Some((serial, format!("{}:{line}", String::from_utf8_lossy(&file))))
    }
}

impl GroupSample {
    pub fn take(page: &Group) -> Self {
        let sum = |pick: &dyn Fn(&Client) -> &Count| {
            page.clients().iter().fold(0, |sum: u64, client| sum.saturating_add(pick(client).get()))
        };
        let client = |row: &Client| ClientSample {
            thread: row.thread.get(),
            fibers: row.fibers.get(),
            calls: row.calls.get(),
            crossings: row.crossings.get(),
            rounds: row.rounds.get(),
            longest_round: row.longest_round.get(),
            running: (row.running.get(), row.label_offset.get()),
        };
        Self {
            name: page.name.get(),
            clients: page.clients().iter().map(client).collect(),
            pools: page.pools.iter().filter_map(PoolSample::take).collect(),
            fibers: sum(&|row| &row.fibers),
            calls: sum(&|row| &row.calls),
            crossings: sum(&|row| &row.crossings),
            hogged: sum(&|row| &row.hogged),
            batches: std::array::from_fn(|class| sum(&|row| &row.batches[class])),
        }
    }

    /// How many fewer crossings there were than calls.
    pub fn saved(&self) -> u64 {
        self.calls.saturating_sub(self.crossings)
    }

    pub fn batch_count(&self) -> u64 {
        self.batches.iter().fold(0, |sum, &count| sum.saturating_add(count))
    }

    /// Each class of batch: its largest size, if it has one, and how many there were.
    pub fn batch_classes(&self) -> impl Iterator<Item = (Option<u64>, u64)> {
        self.batches
            .into_iter()
            .enumerate()
            .map(|(class, count)| ((class + 1 < BATCH_CLASSES).then(|| 1 << class), count))
    }

    pub fn json(&self) -> Value {
        let client = |client: &ClientSample| json!({"thread": client.thread, "fibers": client.fibers, "calls": client.calls, "crossings": client.crossings});
        let batches = self.batch_classes().map(|(most, count)| json!({"at_most": most, "count": count}));
        json!({
            "name": self.name,
            "clients": self.clients.iter().map(client).collect::<Value>(),
            "pools": self.pools.iter().map(PoolSample::json).collect::<Value>(),
            "fibers": self.fibers,
            "calls": self.calls,
            "crossings": self.crossings,
            "crossings_saved": self.saved(),
            "hogged_rounds": self.hogged,
            "batches": batches.collect::<Value>(),
        })
    }
}

impl PoolSample {
    pub fn take(pool: &Pool) -> Option<Self> {
        let (calls, refusal) = (pool.calls.load(Relaxed), pool.refusal.load(Relaxed));
        Some(Self {
            place: pool.place()?,
            calls: summarise(&Vec::from_iter(routed(calls))),
            wait: pool.wait(),
            threads: pool.threads.load(Relaxed),
            concurrency: pool.concurrency.load(Relaxed),
            nice: pool.nice.load(Relaxed),
            cpus: pool.cpus(),
            refusal: (refusal != 0).then(|| std::io::Error::from_raw_os_error(refusal).to_string()),
        })
    }

    pub fn kind(&self) -> &'static str {
        match self.place {
            Place::Ring => "io_uring",
            Place::Epoll | Place::Refused => "epoll",
            Place::Polled => "polled",
            Place::Threads => "threads",
        }
    }

    fn json(&self) -> Value {
        let workers = |value: i64| (self.place == Place::Threads).then_some(value);
        json!({
            "kind": self.kind(),
            "calls": self.calls,
            "wait": spell_wait(self.wait),
            "threads": workers(self.threads.into()),
            "concurrency": workers(self.concurrency.into()),
            "nice": workers(self.nice.into()),
            "cpus": self.cpus,
            "refusal": self.refusal,
        })
    }
}

/// The names of all the sets and calls in a pool's mask.
pub fn routed(mask: u32) -> impl Iterator<Item = &'static str> {
    (0..).zip(SETS.into_iter().chain(CALLS)).filter(move |(bit, _)| mask >> bit & 1 != 0).map(|(_, name)| name)
}

/// A whole set goes by its name, and a part of one by its calls. Calls of no set are named only if there is nothing else.
fn summarise(routed: &[&'static str]) -> Vec<&'static str> {
    let among = |calls: &[&'static str]| Vec::from_iter(calls.iter().copied().filter(|call| routed.contains(call)));
    let sets = SETS.into_iter().zip([&CALLS[..4], &CALLS[4..8], &[]]).filter(|(set, _)| routed.contains(set));
    let spell =
        |(set, calls): (_, &[_])| if (1..calls.len()).contains(&among(calls).len()) { among(calls) } else { vec![set] };
    let names = Vec::from_iter(sets.flat_map(spell));
    if names.is_empty() { among(&CALLS[8..]) } else { names }
}

/// A wait mode, as `ctl` reads it.
pub fn spell_wait(wait: Wait) -> String {
    match wait {
        Wait::Adaptive => "adaptive".into(),
        Wait::None => "none".into(),
        Wait::Some(0 | 1, _) => "any".into(),
        Wait::Some(Wait::ALL, time) => format!("all:{}us", time.as_micros()),
        Wait::Some(count, time) => format!("some:{count}:{}us", time.as_micros()),
    }
}

/// A list of CPUs, as `ctl` reads it.
pub fn spell_cpus(cpus: &[usize]) -> String {
    if cpus.is_empty() { "any".into() } else { cpus.iter().map(usize::to_string).collect::<Vec<_>>().join(",") }
}

#[test]
fn a_part_of_a_set_goes_by_its_calls() {
    assert_eq!(summarise(&["net", "blocking", "accept", "connect", "send", "receive", "close"]), ["net", "blocking"]);
    assert_eq!(summarise(&["net", "file", "accept", "read", "write", "other"]), ["accept", "read", "write"]);
    assert_eq!(summarise(&["close"]), ["close"]);
}
