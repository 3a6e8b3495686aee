//! Tests of fibers and batched calls through the public API. Most run once for each way of carrying calls.

#![allow(unsafe_code)] // `Group::run`, filters, signals and `fork`.

mod accepting;
mod backlog;
mod cleanup;
mod differential;
mod examples;
mod faults;
mod fibers;
mod groups;
mod locals;
mod loops;
mod pools;
mod process;
mod progress;
mod promises;
mod schedules;
mod scopes;
mod selects;
mod services;
mod streams;
mod successors;
mod supervision;
mod support;
mod sync;
mod syscalls;
mod waits;
