//! libfabric's objects, as owned values.
//!
//! A domain and all that is made from it must be used by one thread at a time (`FI_THREAD_DOMAIN`). So none of these
//! types is `Send`, and the engine, which holds them all, is.

#![allow(unsafe_code)] // It calls the shim.

pub mod datagram;
pub mod domain;
pub mod objects;
mod signal;
pub mod sys;
#[cfg(test)]
pub mod tests;
