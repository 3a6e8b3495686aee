//! `tollfree::job`, on one host and, with the feature `fabric` and as root, between network namespaces.

#![allow(unsafe_code)] // Tests use shared memory through pointers, and filter system calls.

mod atomics;
mod collectives;
mod fan_out;
#[allow(dead_code)] // These tests use a part.
#[path = "../../../tollfree/tests/fabric/hosts.rs"]
mod hosts;
mod membership;
mod messages;
mod nodes;
#[allow(dead_code)] // Its `main` starts nodes by its own command line.
#[path = "../../examples/primes.rs"]
mod primes;
#[allow(dead_code)] // As above.
#[path = "../../examples/shared_memory/main.rs"]
mod shared_memory;
mod space;
#[allow(dead_code)] // These tests use a part.
#[path = "../../../tollfree/tests/mem/support.rs"]
mod support;
