//! Calls between processes, written straight into mapped memory.

pub(crate) mod client;
mod extent;
mod message;
mod payload;
pub(crate) mod server;
mod value;

pub use client::{Call, Client};
pub use extent::Extent;
#[cfg(fuzzing)]
pub use message::Message;
pub use server::{Event, Request, Server};
