//! The manual's links and samples. `docs/reference/testing.md` says how a sample is marked.

#[path = "../support/mod.rs"]
mod support;

mod links;
mod page;
mod samples;
