//! The client program: a few threads that make paced, pipelined requests and check each byte of the answers.

use std::fs::File;
use std::io::{BufReader, Read, Write};
use std::net::{Ipv4Addr, TcpStream};
use std::path::PathBuf;
use std::sync::{Mutex, MutexGuard};
use std::time::Duration;
use std::{iter, process, thread};

use anyhow::Result;
use fastrand::Rng;
use serde::{Deserialize, Serialize};

use super::dialogue::{self, FILES, Failure};
use super::network::PORT;
use super::server::Service;
use super::turn::Turn;

pub const WORKERS: usize = 3;
/// The pause between a worker's batches.
const PACE: Duration = Duration::from_millis(30);
/// How often orders are looked for, and the tally is written.
pub const TICK: Duration = Duration::from_millis(25);

/// While a file of this name is in the load's folder, it does not pause.
pub const HURRY: &str = "hurry";
/// While this one is, it takes every descriptor that it can get.
pub const STARVE: &str = "starve";
/// While this one is, each connection ends after its next batch.
pub const RECONNECT: &str = "reconnect";
/// The load appends its `Tally` to this file, a line at a time.
pub const TALLIES: &str = "tallies";

#[derive(Clone, Serialize, Deserialize)]
pub struct Load {
    pub service: Service,
    pub server: Ipv4Addr,
    pub folder: PathBuf,
    pub text_seed: u64,
    pub seed: u64,
}

/// Totals since the load started.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Tally {
    pub batches: [u64; WORKERS],
    pub connections: u64,
    pub requests: u64,
    /// Of requests and their checked answers.
    pub bytes: u64,
    /// Reads by other processes.
    pub turns: u64,
    pub breaks: u64,
    pub refusals: u64,
    pub last_failure: String,
}

#[derive(Clone, Copy, Default)]
struct Orders {
    hurry: bool,
    reconnect: bool,
    turn: Option<Turn>,
}

struct Shared {
    service: Service,
    server: Ipv4Addr,
    text: Vec<u8>,
    tally: Mutex<Tally>,
    orders: Mutex<Orders>,
}

impl Load {
    /// Runs until it is killed, or exits at a wrong byte.
    pub fn run(self) -> Result<()> {
        let mut tallies = File::options().append(true).open(self.folder.join(TALLIES))?;
        let text = dialogue::text(self.text_seed);
        let (tally, orders) = Default::default();
        let shared = Shared { service: self.service, server: self.server, text, tally, orders };
        let (shared, mut random) = (&*Box::leak(Box::new(shared)), Rng::with_seed(self.seed));
        let workers: [_; WORKERS] = std::array::from_fn(|worker| {
            let random = random.fork();
            thread::spawn(move || shared.work(worker, random))
        });
        let mut hoard = Vec::new();
        loop {
            thread::sleep(TICK);
            let has = |order: &str| self.folder.join(order).exists();
            let turn = Turn::ALL.into_iter().find(|turn| has(&turn.order()));
            *shared.orders() = Orders { hurry: has(HURRY), reconnect: has(RECONNECT), turn };
            if shared.orders().hurry {
                workers.iter().for_each(|worker| worker.thread().unpark());
            }
            match has(STARVE) {
                true => hoard.extend(iter::from_fn(|| File::open("/dev/null").ok())),
                false => hoard.clear(),
            }
            let line = serde_json::to_string(&*shared.tally())? + "\n";
            tallies.write_all(line.as_bytes())?;
        }
    }
}

impl Shared {
    fn tally(&self) -> MutexGuard<'_, Tally> {
        self.tally.lock().expect("counting does not panic")
    }

    fn orders(&self) -> MutexGuard<'_, Orders> {
        self.orders.lock().expect("copying does not panic")
    }

    fn work(&self, worker: usize, mut random: Rng) {
        loop {
            let Err(failure) = self.converse(worker, &mut random) else { continue };
            let mut tally = self.tally();
            match &failure {
                Failure::Wrong(what) => {
                    eprintln!("a wrong byte: {what}");
                    process::exit(1);
                }
                Failure::Broken(error) => (tally.breaks, tally.last_failure) = (tally.breaks + 1, error.to_string()),
                Failure::Refused(why) => (tally.refusals, tally.last_failure) = (tally.refusals + 1, why.clone()),
            }
            drop(tally);
            thread::sleep(PACE);
        }
    }

    /// One connection's life.
    fn converse(&self, worker: usize, random: &mut Rng) -> Result<(), Failure> {
        let mut socket =
            &TcpStream::connect((self.server, PORT)).map_err(|error| Failure::Refused(error.to_string()))?;
        socket.set_nodelay(true)?;
        let mut input = BufReader::with_capacity(1 << random.u32(9..18), socket);
        dialogue::greet(self.service, socket, &mut input).map_err(|failure| match failure {
            Failure::Broken(error) => Failure::Refused(error.to_string()),
            other => other,
        })?;
        self.tally().connections += 1;

        for _ in 0..random.u32(1..400) {
            let parts = batch(random);
            let requests: Vec<_> =
                parts.iter().map(|part| dialogue::request(self.service, &self.text, part.clone())).collect();
            let requests = requests.concat();
            socket.write_all(&requests)?;
            let orders = *self.orders();
            let turn = orders.turn.filter(|_| random.u32(..4) == 0);
            let taken = turn.map_or(Ok(Vec::new()), |turn| turn.take(socket, 1 << random.u32(..16)))?;
            let (mut answers, mut bytes) = (Read::chain(&taken[..], &mut input), requests.len());
            for part in &parts {
                bytes += dialogue::check(self.service, &self.text, part.clone(), &mut answers)?;
            }
            let excess = answers.into_inner().0.len() + input.buffer().len();
            if excess > 0 {
                return Err(Failure::Wrong(format!("{excess} bytes follow the last answer")));
            }
            if turn.is_some() && taken.is_empty() {
                return Err(Failure::Wrong("another holder saw an end or an error in mid-stream".into()));
            }
            let mut tally = self.tally();
            tally.batches[worker] += 1;
            tally.requests += parts.len() as u64;
            tally.bytes += bytes as u64;
            tally.turns += u64::from(turn.is_some());
            drop(tally);
            if !orders.hurry {
                thread::park_timeout(PACE);
            }
            if orders.reconnect {
                break;
            }
        }
        Ok(())
    }
}

/// The parts of the text to ask for in one write.
///
/// Now and then the last is up to four rings long. An earlier one could leave both ends blocked in a write.
fn batch(random: &mut Rng) -> Vec<std::ops::Range<usize>> {
    let mut lengths: Vec<_> = (0..random.u32(1..6)).map(|_| random.usize(1..4096)).collect();
    if random.u32(..24) == 0 {
        let longest = 1 << random.u32(15..=20);
        lengths.push(random.usize(1..=longest));
    }
    let place = |length| {
        let start = random.usize(..FILES[usize::from(length > 4000)].1 - length);
        start..start + length
    };
    lengths.into_iter().map(place).collect()
}
