//! `tollfree::mem` and `tollfree::rpc`, between real processes wherever that matters.

#![allow(unsafe_code)] // Tests fork, change user, filter system calls and use the raw pointers.

mod deadlines;
mod death;
mod events;
mod fibers;
mod garbage;
mod handler;
mod notification;
mod protection;
mod redirect;
mod rpc;
mod setup;
mod spinning;
mod stream;
mod support;
mod transfer;
mod values;
