//! Calls between processes, written straight into mapped memory.

mod client;
mod extent;
mod message;
mod server;
mod value;

pub use client::{Call, Client};
pub use extent::Extent;
#[cfg(fuzzing)]
pub use message::Message;
pub use server::{Request, Server};
