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

pub mod decode;
pub mod encode;
mod problem;
mod shape;
