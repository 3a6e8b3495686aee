//! The handshake between hosts with its messages changed on the way, and any bytes as frames.
//!
//! A side succeeds only if all that it heard was unchanged. A frame that is taken encodes to the same bytes.

#![no_main]
#![allow(dead_code, reason = "the crate's own files are compiled in, to reach what it keeps private")]

#[path = "../../crates/fabric/src/error.rs"]
mod error;
#[path = "../../crates/fabric/src/handshake.rs"]
mod handshake;
#[path = "../../crates/fabric/src/hooks.rs"]
mod hooks;
#[path = "../../crates/fabric/src/secret.rs"]
mod secret;
#[path = "../../crates/fabric/src/wire.rs"]
mod wire;

use std::sync::LazyLock;

use arbitrary::Arbitrary;

use handshake::{Handshake, Hello, Job};
use secret::Secret;
use wire::Head;

#[derive(Debug, Arbitrary)]
struct Change<'a> {
    flips: Vec<(u8, u8)>,
    length: Option<u8>,
    tail: &'a [u8],
}

impl Change<'_> {
    fn apply(&self, message: &[u8]) -> Vec<u8> {
        let mut bytes = message.to_vec();
        for &(place, bits) in &self.flips {
            bytes.get_mut(usize::from(place)).into_iter().for_each(|byte| *byte ^= bits);
        }
        bytes.truncate(self.length.map_or(usize::MAX, usize::from));
        [&bytes, self.tail].concat()
    }
}

fn shake_hands(changes: [Option<Change<'_>>; 4]) {
    static HELLO: LazyLock<Hello> =
        LazyLock::new(|| Hello::own(1, 0, Job::default(), Some(([10, 0, 0, 1], 7).into())).unwrap());
    let mut sides = [false, true].map(|dials| Handshake::new(*HELLO, dials).unwrap());
    let (mut message, mut is_unchanged) = (sides[1].opening().to_vec(), true);
    for (turn, change) in changes.iter().enumerate() {
        let heard = change.as_ref().map_or(message.clone(), |change| change.apply(&message));
        is_unchanged &= heard == message;
        let step = sides[turn % 2].receive(&heard, &Secret::new(b"secret"));
        match step.outcome {
            Some(Ok(hello)) => assert!(is_unchanged && turn >= 2 && hello == *HELLO),
            Some(Err(_)) => return assert!(!is_unchanged),
            None => assert!(turn < 2),
        }
        message = step.reply;
    }
}

libfuzzer_sys::fuzz_target!(|input: ([Option<Change<'_>>; 4], &[u8])| {
    shake_hands(input.0);
    let (mut rest, mut again) = (input.1, Vec::new());
    while let Ok((head, body)) = Head::take(&mut rest) {
        again.extend(head.encode(body.len()).iter().chain(body));
    }
    assert!(input.1.starts_with(&again));
});
