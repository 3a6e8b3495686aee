//! Connections between hosts, through `tollfree gateway`. A host is a network namespace with a rendezvous folder of its own.
//!
//! The programs are the containers' `peer.c`, which checks every byte.

#[path = "../containers/network.rs"]
#[allow(dead_code)] // These tests use a part.
mod network;
#[path = "../containers/scene.rs"]
#[allow(dead_code)] // Likewise.
mod scene;
#[path = "../support/mod.rs"]
mod support;

mod hosts;
mod operator;
mod reach;
mod recovery;
mod resets;
mod starting;
