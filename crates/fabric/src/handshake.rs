//! How two processes come to trust a connection.
//!
//! ```text
//!   dialer                  listener
//!     | ------ hello ------> |      a hello: | MAGIC | VERSION | timeout | process | kernel | namespace |
//!     | <----- hello ------- |               | datagram provider | job | claim | nonce | address |
//!     | ------ proof ------> |      a proof: an HMAC of both hellos, under the job's secret
//!     | <----- proof ------- |      or one byte, if the dialer's was wrong
//! ```
//!
//! The dialer goes first, so a stranger who connects gets nothing to test guesses against. The first two words of a
//! hello never move.

use std::net::SocketAddr;
use std::os::unix::fs::MetadataExt;
use std::{fs, io, process};

use tollfree_sys::clock::Nanos;

use crate::error::SessionError;
use crate::hooks::Claim;
use crate::secret::{PROOF, Secret, digest, random};
use crate::wire::{VERSION, words};

const MAGIC: u64 = u64::from_le_bytes(*b"tollfabr");
/// The length of a hello without its address.
const FIXED: usize = 11 * 8 + 16;

/// Tells a job from an earlier one that met at the same place. It is all zeros in a process that is no node.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Job {
    /// A digest of the root's address.
    pub root: u64,
    /// A digest of the job's id.
    pub id: u64,
}

/// What a process says about itself.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Hello {
    /// How long it bears a peer's silence.
    pub timeout: Nanos,
    pub process: u32,
    /// Equal for two processes if and only if they run on one kernel.
    pub kernel: u64,
    /// On one kernel, equal if and only if they share their process ids.
    pub namespace: u64,
    /// A digest of its datagram provider's name, or zero.
    pub datagram_provider: u64,
    pub job: Job,
    /// The only part that changes in a process's life.
    pub claim: Claim,
    /// Where it listens.
    pub address: Option<SocketAddr>,
}

impl Hello {
    pub fn own(timeout: Nanos, datagram_provider: u64, job: Job, address: Option<SocketAddr>) -> io::Result<Self> {
        let unique = || random().map(u64::from_le_bytes);
        let kernel =
            fs::read("/proc/sys/kernel/random/boot_id").map(|boot| digest(&boot) as u64).or_else(|_| unique())?;
        let namespace = fs::metadata("/proc/self/ns/pid").map(|file| file.ino()).or_else(|_| unique())?;
        let (process, claim) = (process::id(), Claim::default());
        Ok(Self { timeout, process, kernel, namespace, datagram_provider, job, claim, address })
    }

    fn encode(self, nonce: [u8; 16]) -> Vec<u8> {
        let Self { timeout, process, kernel, namespace, datagram_provider, job, claim, .. } = self;
        let words = [MAGIC, VERSION, timeout, process.into(), kernel, namespace, datagram_provider, job.root, job.id];
        let claim = [claim.job, u64::from(claim.node) << 1 | u64::from(claim.is_joining)];
        let address = self.address.map(|address| address.to_string()).unwrap_or_default();
        [
            words.map(u64::to_le_bytes).as_flattened(),
            claim.map(u64::to_le_bytes).as_flattened(),
            &nonce,
            address.as_bytes(),
        ]
        .concat()
    }

    fn decode(message: &[u8]) -> Result<Self, SessionError> {
        match (words(message), words(message), message.get(FIXED..).map(str::from_utf8)) {
            (Some([MAGIC, version]), ..) if version != VERSION => Err(SessionError::Version(version)),
            (
                _,
                Some([MAGIC, _, timeout, process, kernel, namespace, datagram_provider, root, id, job, node]),
                Some(Ok(address)),
            ) => {
                let address =
                    (!address.is_empty()).then(|| address.parse()).transpose().map_err(|_| SessionError::Garbage)?;
                Ok(Self {
                    timeout,
                    process: process as u32,
                    kernel,
                    namespace,
                    datagram_provider,
                    job: Job { root, id },
                    claim: Claim { job, node: (node >> 1) as u32, is_joining: node & 1 == 1 },
                    address,
                })
            }
            _ => Err(SessionError::Garbage),
        }
    }
}

/// One side of a handshake.
pub struct Handshake {
    dials: bool,
    job: Job,
    own: Vec<u8>,
    /// The peer's hello, and both hellos as they travelled.
    peer: Option<(Hello, Vec<u8>)>,
}

/// What to do after a message.
#[derive(Debug, PartialEq, Eq)]
pub struct Step {
    /// What to send back, unless it is empty.
    pub reply: Vec<u8>,
    /// How the handshake ended, if it has.
    pub outcome: Option<Result<Hello, SessionError>>,
}

impl Handshake {
    pub fn new(own: Hello, dials: bool) -> io::Result<Self> {
        Ok(Self { dials, job: own.job, own: own.encode(random()?), peer: None })
    }

    /// What the peer has said of itself, proven or not.
    pub fn peer(&self) -> Option<Hello> {
        self.peer.as_ref().map(|(hello, _)| *hello)
    }

    /// What to send as soon as the connection is made.
    pub fn opening(&self) -> &[u8] {
        if self.dials { &self.own } else { &[] }
    }

    pub fn receive(&mut self, message: &[u8], secret: &Secret) -> Step {
        let dials = self.dials;
        let Some((hello, transcript)) = &self.peer else {
            // Even a dialer of another version gets a hello, and so learns why it failed.
            let reply = if dials { Vec::new() } else { self.own.clone() };
            let hello = match Hello::decode(message) {
                Ok(hello) => hello,
                Err(cause) => return Step { reply, outcome: Some(Err(cause)) },
            };
            let hellos = if dials { [&self.own, message] } else { [message, &self.own] };
            let transcript = [&(hellos[0].len() as u64).to_le_bytes(), hellos[0], hellos[1]].concat();
            let reply = if dials { secret.prove(true, &transcript).to_vec() } else { reply };
            self.peer = Some((hello, transcript));
            return Step { reply, outcome: None };
        };
        let is_proven = message.len() == PROOF && secret.accepts(!dials, transcript, message);
        let reply = match (dials, is_proven) {
            (true, _) => Vec::new(),
            (false, true) => secret.prove(false, transcript).to_vec(),
            (false, false) => vec![0],
        };
        // A survivor of an old job would take the new job's nodes for its own, whose addresses they have.
        let is_of_other_job = hello.job.root == self.job.root && hello.job.id != self.job.id;
        let outcome = match (is_proven, is_of_other_job) {
            (false, _) => Err(SessionError::Secret),
            (true, true) => Err(SessionError::Job),
            (true, false) => Ok(*hello),
        };
        Step { reply, outcome: Some(outcome) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn hello(port: u16) -> Hello {
        Hello::own(port.into(), 7, Job { root: 8, id: 9 }, Some(([127, 0, 0, 1], port).into())).unwrap()
    }

    fn sides() -> (Handshake, Handshake) {
        (Handshake::new(hello(1), true).unwrap(), Handshake::new(hello(2), false).unwrap())
    }

    /// The dialer's proof, and how each side ended.
    fn run(dialers: &Secret, listeners: &Secret) -> (Vec<u8>, [Option<Result<Hello, SessionError>>; 2]) {
        let (mut dialer, mut listener) = sides();
        let proof = dialer.receive(&listener.receive(dialer.opening(), listeners).reply, dialers).reply;
        let answer = listener.receive(&proof, listeners);
        (proof, [dialer.receive(&answer.reply, dialers).outcome, answer.outcome])
    }

    #[test]
    fn only_equal_secrets_are_accepted() {
        let (one, other) = (Secret::new(b"one"), Secret::new(b"other"));
        assert_eq!(run(&one, &one).1, [Some(Ok(hello(2))), Some(Ok(hello(1)))]);
        assert_eq!(run(&one, &other).1, [Some(Err(SessionError::Secret)); 2]);
    }

    #[test]
    fn only_another_job_at_the_same_root_is_refused() {
        let secret = Secret::new(b"one");
        for (job, cause) in
            [(Job { root: 8, id: 1 }, Some(SessionError::Job)), (Job { root: 1, id: 1 }, None), (Job::default(), None)]
        {
            let (mut dialer, mut listener) = (Handshake::new(Hello { job, ..hello(1) }, true).unwrap(), sides().1);
            let proof = dialer.receive(&listener.receive(dialer.opening(), &secret).reply, &secret).reply;
            let answer = listener.receive(&proof, &secret);
            let outcomes = [dialer.receive(&answer.reply, &secret).outcome, answer.outcome];
            assert_eq!(outcomes.map(|outcome| outcome.unwrap().err()), [cause; 2]);
        }
    }

    #[test]
    fn a_proof_is_good_neither_again_nor_in_the_other_direction() {
        let (secret, (mut dialer, mut listener)) = (Secret::new(b"one"), sides());
        let own_proof = dialer.receive(&listener.receive(dialer.opening(), &secret).reply, &secret).reply;
        assert_eq!(listener.receive(&run(&secret, &secret).0, &secret).outcome, Some(Err(SessionError::Secret)));
        assert_eq!(dialer.receive(&own_proof, &secret).outcome, Some(Err(SessionError::Secret)));
    }

    #[test]
    fn another_version_is_named_and_anything_else_is_garbage() {
        let receive = |message: &[u8]| sides().1.receive(message, &Secret::new(b"one"));
        let step = receive(b"tollfabr\x02\0\0\0\0\0\0\0");
        let own = [MAGIC, VERSION].map(u64::to_le_bytes).concat();
        assert!(step.outcome == Some(Err(SessionError::Version(2))) && step.reply.starts_with(&own));
        for message in [&b""[..], &own, &[7; 100], &[sides().0.opening(), b"x"].concat()] {
            assert_eq!(receive(message).outcome, Some(Err(SessionError::Garbage)));
        }
    }
}
