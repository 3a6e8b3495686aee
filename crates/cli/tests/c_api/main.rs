//! The C API, as C and C++ programs use it.

#[path = "../support/mod.rs"]
mod support;

mod behaviour;
mod examples;
mod guest;
mod header;
mod job;
mod linking;

use support::CProgram;

/// Builds one of `sources`.
#[track_caller]
fn build(source: &str, options: &[&str]) -> CProgram {
    CProgram::build(format!("c_api/sources/{source}"), options)
}
