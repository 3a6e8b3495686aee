//! The manual's links, samples and size. `docs/reference/testing.md` says how a sample is marked.

#[path = "../support/mod.rs"]
mod support;

mod links;
mod page;
mod samples;
mod size;
