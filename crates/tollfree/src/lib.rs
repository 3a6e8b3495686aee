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
//! | start threads that run fibers, and reach them | [`Group`], [`GroupHandle`], [`Monitor`] |
//! | start, join and cancel fibers | [`spawn`], [`scope`], [`supervise`], [`parallel_for`] |
//! | wait, or bound a wait | [`sleep`], [`yield_now`], [`select!`], [`with_timeout`], [`with_deadline`], [`sync`] |
//! | clean up after a cancellation | [`is_cancellation`], [`shielded`] |
//! | keep something for each fiber | [`fiber_local!`], [`set_name`] |
//! | use sockets, files, signals and child processes | [`net`], [`fs`], [`signal`], [`process`] |
//! | batch any other system call | [`Syscall`], [`batch`] |
//! | call a library that blocks | [`blocking`], [`redirect`] |
//! | choose where calls go and which fiber runs | [`Pool`], [`Wait`], [`Schedule`] |
//! | share memory with other processes, or call them | [`mem`], [`rpc`] |
//! | run one program on many nodes: messages, fan-out, shared virtual memory | [`job`] |
//!
//! # Errors
//!
//! Every error is an [`io::Error`](std::io::Error). Unless it says otherwise, a call that waits fails with `TimedOut`
//! once a [deadline](with_deadline) has passed, and with the raw error [`ECANCELED`](is_cancellation) once its fiber is
//! [cancelled](JoinHandle::cancel). Neither is `Interrupted`, which `write_all` and its like would retry.
//!
//! ```
//! use std::io::ErrorKind;
//! use std::time::Duration;
//!
//! let outcome = tollfree::with_timeout(Duration::from_millis(1), || tollfree::sleep(Duration::from_secs(60)));
//! assert_eq!(outcome.unwrap_err().kind(), ErrorKind::TimedOut);
//! ```
//!
//! # Cargo features
//!
//! `fabric` lets [`mem`] and [`rpc`] reach other hosts. It adds no name, and building it takes libfabric's headers.

mod descriptor;
pub mod fs;
pub mod job;
pub mod mem;
pub mod net;
pub mod process;
pub mod rpc;
pub mod signal;

pub use tollfree_fiber::{
    Chunks, JoinHandle, LocalKey, Policy, RemoteHandle, Schedule, Scope, Setting, fiber_local, is_cancellation, name,
    parallel_for, scope, sequentially, set_name, shielded, sleep, spawn, supervise, sync, with_deadline, with_timeout,
    yield_now,
};
pub use tollfree_runtime::redirect::{Redirected, Sets, redirect};
pub use tollfree_runtime::sources::{Readable, Source, Writable};
pub use tollfree_runtime::{
    Calls, Counters, Group, GroupHandle, Monitor, Pool, Syscall, Wait, batch, blocking, select,
};

#[cfg(doctest)]
mod manual;
