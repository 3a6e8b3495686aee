//! Serde values in messages: postcard's bytes, and a trailer with which the receiver checks their type.
//!
//! Postcard does not describe itself, so bytes of one type often decode as another. A sender has only `Serialize` and a
//! receiver only `Deserialize`, so neither can name a whole type. Instead each hashes the **shape** of the one value as
//! serde walks through it, and the two hashes must agree.
//!
//! ```text
//!  | body, in postcard's format | the shape's hash: 8 bytes | a label for each field and variant: 4 bytes each |
//! ```
//!
//! A body that was sent as bytes has no trailer, and is decoded unchecked.

mod decode;
mod encode;
mod shape;

use std::{error, fmt};

pub use decode::decode;
pub use encode::Value;

/// Why a value could not be encoded or decoded. Postcard's own error drops the text that a type gives.
#[derive(Debug)]
struct Problem(Box<str>);

type Outcome<T = ()> = Result<T, Problem>;

impl Problem {
    #[cold]
    fn new(text: impl fmt::Display) -> Self {
        Self(text.to_string().into())
    }
}

impl fmt::Display for Problem {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str(&self.0)
    }
}

impl error::Error for Problem {}

impl From<postcard::Error> for Problem {
    fn from(error: postcard::Error) -> Self {
        Self::new(error)
    }
}

impl serde::ser::Error for Problem {
    fn custom<T: fmt::Display>(text: T) -> Self {
        Self::new(text)
    }
}

impl serde::de::Error for Problem {
    fn custom<T: fmt::Display>(text: T) -> Self {
        Self::new(text)
    }
}
