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
//!
//! | to | use |
//! |---|---|
//! | start threads that run fibers | [`Group`] |
//! | start, join and cancel fibers | [`spawn`], [`scope`], [`parallel_for`] |
//! | wait, or bound a wait | [`sleep`], [`yield_now`], [`with_deadline`], [`sync`] |
//! | clean up after a cancellation | [`shielded`] |
//! | use sockets and files | [`net`], [`fs`] |
//! | call a library that blocks | [`blocking`], [`redirect`] |
//! | choose where calls go and which fiber runs | [`Pool`], [`Wait`], [`Schedule`] |
//! | share memory with other processes, or call them | [`mem`], [`rpc`] |
//!
//! # Errors
//!
//! Every error is an [`io::Error`](std::io::Error). Unless it says otherwise, a call that waits fails with `TimedOut`
//! once a [deadline](with_deadline) has passed, and with the raw error `ECANCELED` once its fiber is
//! [cancelled](JoinHandle::cancel). Neither is `Interrupted`, which `write_all` and its like would retry.
//!
//! ```
//! use std::io::ErrorKind;
//! use std::time::{Duration, Instant};
//!
//! let soon = Instant::now() + Duration::from_millis(1);
//! let outcome = tollfree::with_deadline(soon, || tollfree::sleep(Duration::from_secs(60)));
//! assert_eq!(outcome.unwrap_err().kind(), ErrorKind::TimedOut);
//! ```
//!
//! # Cargo features
//!
//! `fabric` lets [`mem`] and [`rpc`] reach other hosts. It adds no name, and building it takes libfabric's headers.

mod descriptor;
pub mod fs;
pub mod mem;
pub mod net;
pub mod rpc;

pub use tollfree_fiber::{
    Chunks, JoinHandle, Policy, Schedule, Scope, Setting, parallel_for, scope, sequentially, shielded, sleep, spawn,
    sync, with_deadline, yield_now,
};
pub use tollfree_runtime::redirect::{Redirected, Sets, redirect};
pub use tollfree_runtime::{Calls, Counters, Group, Pool, Wait, blocking};

#[cfg(doctest)]
mod manual;
