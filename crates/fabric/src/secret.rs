//! The job's secret, and randomness.

use std::io::Result;

use hmac::{Hmac, Mac};
use rustix::rand::{GetRandomFlags, getrandom};
use sha2::{Digest, Sha256};

/// The length of a proof.
pub const PROOF: usize = 32;

/// What every process of a job knows. It never travels: each side proves that it has it.
#[derive(Clone)]
pub struct Secret(Hmac<Sha256>);

impl Secret {
    /// Takes text of any length.
    pub fn new(text: &[u8]) -> Self {
        Self(Hmac::new_from_slice(text).expect("HMAC takes a key of any length"))
    }

    fn over(&self, by_dialer: bool, transcript: &[u8]) -> Hmac<Sha256> {
        // The role keeps one side's proof from being reflected as the other's.
        self.0.clone().chain_update([by_dialer.into()]).chain_update(transcript)
    }

    pub(crate) fn prove(&self, by_dialer: bool, transcript: &[u8]) -> [u8; PROOF] {
        self.over(by_dialer, transcript).finalize().into_bytes().into()
    }

    /// A number that is equal only for equal secrets. Guesses can be tested against it, so show it to no stranger.
    pub fn fingerprint(&self) -> u128 {
        // No transcript is empty.
        digest(&self.prove(false, &[]))
    }

    /// Compares in constant time.
    pub(crate) fn accepts(&self, by_dialer: bool, transcript: &[u8], proof: &[u8]) -> bool {
        self.over(by_dialer, transcript).verify_slice(proof).is_ok()
    }
}

/// Bytes from the kernel's generator, which never cuts a request of up to 256 short.
pub fn random<const N: usize>() -> Result<[u8; N]> {
    let mut bytes = [0; N];
    rustix::io::retry_on_intr(|| getrandom(&mut bytes, GetRandomFlags::empty()))?;
    Ok(bytes)
}

/// A short hash of `text`, which is the same in every program.
pub fn digest(text: &[u8]) -> u128 {
    Sha256::digest(text).iter().take(16).fold(0, |sum, &byte| sum << 8 | u128::from(byte))
}
