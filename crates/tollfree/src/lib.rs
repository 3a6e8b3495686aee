//! Plain blocking code on fibers, whose system calls enter the kernel together.
//!
//! ```
//! use std::io::{Read, Write};
//! use tollfree::net::{TcpListener, TcpStream};
//!
//! fn greet() -> std::io::Result<String> {
//!     let listener = TcpListener::bind("127.0.0.1:0")?;
//!     let address = listener.local_addr()?;
//!     tollfree::spawn(move || listener.accept()?.0.write_all(b"hello"))?;
//!     let mut greeting = String::new();
//!     TcpStream::connect(address)?.read_to_string(&mut greeting)?;
//!     Ok(greeting)
//! }
//!
//! // SAFETY: no fiber waits while a thread-local refers to its stack.
//! let results = unsafe { tollfree::Group::new().run(|_client| greet()) }?;
//! assert_eq!(results[0].as_ref().unwrap(), "hello");
//! # Ok::<(), std::io::Error>(())
//! ```
//!
//! Off a fiber, every call simply blocks the thread.

mod descriptor;
pub mod fs;
pub mod mem;
pub mod net;
mod redirect;
pub mod rpc;
mod vigil;

pub use redirect::{Redirected, Sets, redirect};
pub use tollfree_calls::{Calls, Counters, Group, Pool, Wait, blocking};
pub use tollfree_fiber::{
    Chunks, JoinHandle, Policy, Schedule, Scope, Setting, parallel_for, scope, sequentially, sleep, spawn, sync,
    with_deadline, yield_now,
};

#[cfg(doctest)]
mod manual;
