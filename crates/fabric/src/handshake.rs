//! How two processes come to trust a connection.
//!
//! ```text
//!   dialer                  listener
//!     | ------ card -------> |      a card: | MAGIC | VERSION | timeout | process | kernel | rail | job | nonce | address |
//!     | <----- card -------- |
//!     | ------ proof ------> |      a proof: an HMAC of both cards, under the job's secret
//!     | <----- proof ------- |      or one byte, if the dialer's was wrong
//! ```
//!
//! The dialer goes first, so a stranger who connects gets nothing to test guesses against. The first two words of a card
//! never move.

use std::net::SocketAddr;
use std::os::unix::fs::MetadataExt;
use std::{fs, io, process};

use tollfree_sys::clock::Nanos;

use crate::secret::{PROOF, Secret, digest, random};
use crate::wire::{VERSION, words};
use crate::{Job, Loss};

const MAGIC: u64 = u64::from_le_bytes(*b"tollfabr");
/// The length of a card without its address.
const FIXED: usize = 9 * 8 + 16;

/// What a process says about itself.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Card {
    /// How long it bears a peer's silence.
    pub timeout: Nanos,
    pub process: u32,
    /// Equal for two processes if and only if they run on one kernel.
    pub kernel: u64,
    /// On one kernel, equal if and only if they share their process ids.
    pub namespace: u64,
    /// A digest of its datagram provider's name, or zero.
    pub rail: u64,
    pub job: Job,
    /// Where it listens.
    pub address: Option<SocketAddr>,
}

impl Card {
    pub fn own(timeout: Nanos, rail: u64, job: Job, address: Option<SocketAddr>) -> io::Result<Self> {
        let unique = || random().map(u64::from_le_bytes);
        let kernel =
            fs::read("/proc/sys/kernel/random/boot_id").map(|boot| digest(&boot) as u64).or_else(|_| unique())?;
        let namespace = fs::metadata("/proc/self/ns/pid").map(|file| file.ino()).or_else(|_| unique())?;
        Ok(Self { timeout, process: process::id(), kernel, namespace, rail, job, address })
    }

    fn encode(self, nonce: [u8; 16]) -> Vec<u8> {
        let Self { timeout, process, kernel, namespace, rail, job, .. } = self;
        let words = [MAGIC, VERSION, timeout, process.into(), kernel, namespace, rail, job.root, job.id];
        let address = self.address.map(|address| address.to_string()).unwrap_or_default();
        [words.map(u64::to_le_bytes).as_flattened(), &nonce, address.as_bytes()].concat()
    }

    fn decode(message: &[u8]) -> Result<Self, Loss> {
        match (words(message), words(message), message.get(FIXED..).map(str::from_utf8)) {
            (Some([MAGIC, version]), ..) if version != VERSION => Err(Loss::Version(version)),
            (_, Some([MAGIC, _, timeout, process, kernel, namespace, rail, root, id]), Some(Ok(address))) => {
                let address = (!address.is_empty()).then(|| address.parse()).transpose().map_err(|_| Loss::Garbage)?;
                Ok(Self { timeout, process: process as u32, kernel, namespace, rail, job: Job { root, id }, address })
            }
            _ => Err(Loss::Garbage),
        }
    }
}

/// One side of a handshake.
pub struct Handshake {
    dials: bool,
    job: Job,
    own: Vec<u8>,
    /// The peer's card, and both cards as they travelled.
    heard: Option<(Card, Vec<u8>)>,
}

/// What to do after a message.
#[derive(Debug, PartialEq, Eq)]
pub struct Step {
    /// What to send back, unless it is empty.
    pub reply: Vec<u8>,
    /// How the handshake ended, if it has.
    pub outcome: Option<Result<Card, Loss>>,
}

impl Handshake {
    pub fn new(own: Card, dials: bool) -> io::Result<Self> {
        Ok(Self { dials, job: own.job, own: own.encode(random()?), heard: None })
    }

    /// What to send as soon as the connection is made.
    pub fn opening(&self) -> &[u8] {
        if self.dials { &self.own } else { &[] }
    }

    pub fn hear(&mut self, message: &[u8], secret: &Secret) -> Step {
        let dials = self.dials;
        let Some((card, transcript)) = &self.heard else {
            // Even a dialer of another version gets a card, and so learns why it failed.
            let reply = if dials { Vec::new() } else { self.own.clone() };
            let card = match Card::decode(message) {
                Ok(card) => card,
                Err(loss) => return Step { reply, outcome: Some(Err(loss)) },
            };
            let cards = if dials { [&self.own, message] } else { [message, &self.own] };
            let transcript = [&(cards[0].len() as u64).to_le_bytes(), cards[0], cards[1]].concat();
            let reply = if dials { secret.prove(true, &transcript).to_vec() } else { reply };
            self.heard = Some((card, transcript));
            return Step { reply, outcome: None };
        };
        let is_proven = message.len() == PROOF && secret.accepts(!dials, transcript, message);
        let reply = match (dials, is_proven) {
            (true, _) => Vec::new(),
            (false, true) => secret.prove(false, transcript).to_vec(),
            (false, false) => vec![0],
        };
        // A survivor of an old job would take the new job's nodes for its own, whose addresses they have.
        let is_of_other_job = card.job.root == self.job.root && card.job.id != self.job.id;
        let outcome = match (is_proven, is_of_other_job) {
            (false, _) => Err(Loss::Secret),
            (true, true) => Err(Loss::Job),
            (true, false) => Ok(*card),
        };
        Step { reply, outcome: Some(outcome) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn card(port: u16) -> Card {
        Card::own(port.into(), 7, Job { root: 8, id: 9 }, Some(([127, 0, 0, 1], port).into())).unwrap()
    }

    fn sides() -> (Handshake, Handshake) {
        (Handshake::new(card(1), true).unwrap(), Handshake::new(card(2), false).unwrap())
    }

    /// The dialer's proof, and how each side ended.
    fn meet(dialers: &Secret, listeners: &Secret) -> (Vec<u8>, [Option<Result<Card, Loss>>; 2]) {
        let (mut dialer, mut listener) = sides();
        let proof = dialer.hear(&listener.hear(dialer.opening(), listeners).reply, dialers).reply;
        let answer = listener.hear(&proof, listeners);
        (proof, [dialer.hear(&answer.reply, dialers).outcome, answer.outcome])
    }

    #[test]
    fn only_equal_secrets_meet() {
        let (one, other) = (Secret::new(b"one"), Secret::new(b"other"));
        assert_eq!(meet(&one, &one).1, [Some(Ok(card(2))), Some(Ok(card(1)))]);
        assert_eq!(meet(&one, &other).1, [Some(Err(Loss::Secret)); 2]);
    }

    #[test]
    fn only_another_job_at_the_same_root_is_refused() {
        let secret = Secret::new(b"one");
        for (job, loss) in
            [(Job { root: 8, id: 1 }, Some(Loss::Job)), (Job { root: 1, id: 1 }, None), (Job::default(), None)]
        {
            let (mut dialer, mut listener) = (Handshake::new(Card { job, ..card(1) }, true).unwrap(), sides().1);
            let proof = dialer.hear(&listener.hear(dialer.opening(), &secret).reply, &secret).reply;
            let answer = listener.hear(&proof, &secret);
            let outcomes = [dialer.hear(&answer.reply, &secret).outcome, answer.outcome];
            assert_eq!(outcomes.map(|outcome| outcome.unwrap().err()), [loss; 2]);
        }
    }

    #[test]
    fn a_proof_is_good_neither_again_nor_in_the_other_direction() {
        let (secret, (mut dialer, mut listener)) = (Secret::new(b"one"), sides());
        let own_proof = dialer.hear(&listener.hear(dialer.opening(), &secret).reply, &secret).reply;
        assert_eq!(listener.hear(&meet(&secret, &secret).0, &secret).outcome, Some(Err(Loss::Secret)));
        assert_eq!(dialer.hear(&own_proof, &secret).outcome, Some(Err(Loss::Secret)));
    }

    #[test]
    fn another_version_is_named_and_anything_else_is_garbage() {
        let hear = |message: &[u8]| sides().1.hear(message, &Secret::new(b"one"));
        let step = hear(b"tollfabr\x02\0\0\0\0\0\0\0");
        assert!(step.outcome == Some(Err(Loss::Version(2))) && step.reply.starts_with(b"tollfabr\x03"));
        for message in [&b""[..], b"tollfabr\x03\0\0\0\0\0\0\0", &[7; 100], &[sides().0.opening(), b"x"].concat()] {
            assert_eq!(hear(message).outcome, Some(Err(Loss::Garbage)));
        }
    }
}
