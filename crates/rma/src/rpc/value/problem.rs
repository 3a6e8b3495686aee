//! The error of encoding and decoding.

use std::{error, fmt};

/// Why a value could not be encoded or decoded. Postcard's own error drops the text that a type gives.
#[derive(Debug)]
pub struct Problem(pub Box<str>);

pub type Outcome<T = ()> = Result<T, Problem>;

impl Problem {
    #[cold]
    pub fn new(text: impl fmt::Display) -> Self {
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
