//! The two ends of a rendezvous proof, with forged messages among their own, and any reply from `sock_diag`.
//!
//! No message may stand in for the timed writes, and no reply may name a socket that was not asked for.

#![no_main]
#![allow(dead_code, reason = "the crate's own files are compiled in, to reach what it keeps private")]

#[path = "../../crates/socket/src/discovery"]
mod discovery {
    pub mod diag;
    mod netlink;
}
#[path = "../../crates/socket/src/kind.rs"]
mod kind;
#[path = "../../crates/socket/src/rendezvous/packet.rs"]
mod packet;
#[path = "../../crates/socket/src/rendezvous/proof.rs"]
mod proof;
#[path = "../../crates/socket/src/rendezvous/schedule.rs"]
mod schedule;
#[path = "../../crates/socket/src/stranger.rs"]
mod stranger;

use std::net::SocketAddr;

use arbitrary::Arbitrary;
use tollfree_fuzz::{Number, leaves_no_descriptor, with_replies};
use tollfree_sys::clock::wall_now;
use tollfree_sys::fd::Owned;
use tollfree_sys::{Kernel, Linux, unix};

use discovery::diag::Diagnostics;
use packet::Arrival;
use proof::{Clue, Proof};

/// Fewer cannot reach the score that convinces.
const FEWEST_WRITES: u64 = 23;

#[derive(Debug, Arbitrary)]
enum Input<'a> {
    Proof(Vec<(bool, Step)>),
    Replies(Vec<&'a [u8]>),
}

/// What one end does, or what is done in its name.
#[derive(Debug, Arbitrary)]
enum Step {
    Advance,
    /// So many true writes, each of which the other end answers or not.
    Write {
        count: u8,
        is_answered: bool,
    },
    Forge(Vec<Number>),
    ForgeGreeting {
        version: Option<u8>,
        level: Number,
        time: Number,
    },
    ForgeReport(Box<[Number; 97]>),
    /// Bytes that the other end did not time.
    Arrive {
        size: u16,
        delay: u32,
        cpu: u8,
    },
    HangUp,
}

struct End {
    socket: Owned,
    proof: Option<Proof>,
    written: u64,
}

fn advance(end: &mut End, other: &End) {
    let Some(outcome) = end.proof.as_mut().map(|proof| proof.advance(&end.socket)) else { return };
    assert!(outcome != Ok(true) || end.written.max(other.written) >= FEWEST_WRITES, "messages alone convinced it");
    end.proof.take_if(|_| outcome != Ok(false));
}

fn arrive(end: &mut End, position: u64, arrival: Arrival) {
    if let Some(proof) = end.proof.as_mut().filter(|proof| proof.wants_arrival(position)) {
        proof.note_arrival(position, arrival);
    }
}

fn write(end: &mut End, other: &mut End) {
    let Some(proof) = &mut end.proof else { return };
    proof.before_write();
    let arrival = Arrival { size: 1, time: wall_now(), cpu: Linux.cpu() };
    proof.after_write(end.written, 1);
    arrive(other, end.written, arrival);
    end.written += 1;
    advance(other, end);
}

fn prove(steps: Vec<(bool, Step)>) {
    let (began, (calling, listening)) = (wall_now(), unix::pair().unwrap());
    let clues = [(calling, Clue::Arrival(began)), (listening, Clue::Write { began, ended: began + 1000 })];
    let mut ends = clues.map(|(socket, clue)| End { proof: Proof::begin(&socket, clue, 0), socket, written: 0 });
    for (is_listener, step) in steps {
        let [end, other] = ends.get_disjoint_mut([is_listener, !is_listener].map(usize::from)).unwrap();
        let forge = |words: &[u32]| {
            let _ = Linux.send(end.socket.raw(), &Vec::from_iter(words.iter().flat_map(|word| word.to_ne_bytes())));
        };
        let word = |number: Number| number.get() as u32;
        match step {
            Step::Advance => advance(end, other),
            Step::Write { count, is_answered } => {
                for _ in 0..count % 48 {
                    write(end, other);
                    if is_answered { write(other, end) } else { advance(end, other) }
                }
            }
            Step::Forge(words) => forge(&Vec::from_iter(words.into_iter().map(word))),
            Step::ForgeGreeting { version, level, time } => {
                let [toll, free] = [*b"toll", *b"free"].map(u32::from_ne_bytes);
                forge(&[toll, free, version.unwrap_or(1).into(), word(level), word(time).wrapping_add(began as u32)]);
            }
            Step::ForgeReport(words) => forge(&words.map(word)),
            Step::Arrive { size, delay, cpu } => {
                let arrival = Arrival { size: size.into(), time: began + u64::from(delay), cpu: cpu.into() };
                arrive(end, other.written, arrival);
            }
            Step::HangUp => drop(Linux.shutdown(end.socket.raw(), libc::SHUT_RDWR)),
        }
    }
}

fn ask(replies: &[&[u8]]) {
    let [local, remote] = [1, 2].map(|port| SocketAddr::from(([127, 0, 0, 1], port)));
    let diagnostics = || with_replies(|| Diagnostics::open().unwrap(), replies);
    let found = [diagnostics().0.tcp(-1, 7, local, remote), diagnostics().0.unix(7)];
    assert!(found.iter().flatten().all(|ends| ends.near == 7 && ![0, 7].contains(&ends.far)), "{found:?}");
    let _ = (diagnostics().0.cookie_of_peer(7), diagnostics().0.receive_buffer(7));
    let _ = (diagnostics().0.queues(local, remote), diagnostics().0.examine(local, remote));
}

libfuzzer_sys::fuzz_target!(|input: Input<'_>| {
    leaves_no_descriptor(|| match input {
        Input::Proof(steps) => prove(steps),
        Input::Replies(replies) => ask(&replies),
    });
});
