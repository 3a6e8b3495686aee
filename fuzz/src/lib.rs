//! What the fuzz targets share.

mod files;
mod party;
mod scribble;

pub use files::{leaves_no_descriptor, memory_file, with_replies};
pub use party::{Party, Transport};
pub use scribble::Scribble;

/// The bytes of a stream from `place` on. One that is lost, repeated or out of order shows.
pub fn pattern(place: usize, length: usize) -> &'static [u8] {
    const PERIOD: usize = 65_521;
    static BYTES: std::sync::LazyLock<Vec<u8>> = std::sync::LazyLock::new(|| {
        (0..PERIOD + LONGEST).map(|at| ((at % PERIOD).wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 56) as u8).collect()
    });
    &BYTES[place % PERIOD..][..length]
}

const LONGEST: usize = 1 << 19;

/// A length from one byte to two rings. Short ones are the likeliest.
#[derive(Clone, Copy, Debug, arbitrary::Arbitrary)]
pub struct Length {
    digits: u8,
    shift: u8,
}

impl Length {
    pub fn get(self) -> usize {
        1 + (usize::from(self.digits) << (self.shift % 12))
    }
}

/// A field of a header. Small values, and those near an overflow, are the likeliest.
#[derive(Clone, Copy, Debug, arbitrary::Arbitrary)]
pub enum Number {
    Small(u8),
    Medium(u16),
    NearPower { exponent: u8, distance: i8 },
    Any(u64),
}

impl Number {
    pub fn get(self) -> u64 {
        match self {
            Self::Small(value) => value.into(),
            Self::Medium(value) => value.into(),
            Self::NearPower { exponent, distance } => {
                1_u64.checked_shl(u32::from(exponent) % 65).unwrap_or(0).wrapping_add_signed(distance.into())
            }
            Self::Any(value) => value,
        }
    }
}
