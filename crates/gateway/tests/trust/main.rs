//! What a gateway believes of its callers and its peers. It runs on a thread, and the test plays all the others on loopback.

#![cfg(has_fabric)]

mod callers;
mod peers;
mod scene;
