//! Tests of fibers and batched calls through the public API. Most run once for each way of carrying calls.

#![allow(unsafe_code)] // `Group::run`, filters, signals and `fork`.

mod accepting;
mod backlog;
mod cleanup;
mod differential;
mod faults;
mod fibers;
mod loops;
mod pools;
mod process;
mod progress;
mod promises;
mod schedules;
mod scopes;
mod streams;
mod successors;
mod support;
mod sync;
mod waits;
