//! `tollfree::mem` and `tollfree::rpc` between hosts, which are network namespaces here. The tests need root.

#![allow(unsafe_code)] // Tests change namespaces, map memory and use the fabric's raw calls.

#[path = "../../examples/all_to_all.rs"]
mod all_to_all;
mod datagrams;
mod faults;
mod hosts;
mod jobs;
mod launchers;
mod protection;
mod registrations;
mod settings;
#[allow(dead_code)] // These tests use a part.
#[path = "../mem/support.rs"]
mod support;
mod transfer;
mod verbs;
