//! Ten times the usual size of everything. It works at a cost in proportion, or is refused with the cause.
//!
//! The ignored tests take gigabytes or thousands of descriptors: run them with `--ignored --test-threads=1`.

mod child;
mod connections;
mod fibers;
mod gateways;
#[path = "../gateway/hosts.rs"]
#[allow(dead_code)] // These tests use a part.
mod hosts;
mod jobs;
mod limits;
mod memory;
#[path = "../containers/network.rs"]
#[allow(dead_code)] // Likewise.
mod network;
#[path = "../containers/scene.rs"]
#[allow(dead_code)] // Likewise.
mod scene;
#[path = "../support/mod.rs"]
mod support;

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

/// Raises the limit for this process and its children, and says whether it is now `count` or more.
fn needs_descriptors(count: u64) -> bool {
    let most = getrlimit(Resource::Nofile).maximum;
    setrlimit(Resource::Nofile, Rlimit { current: most, maximum: most }).unwrap();
    support::needs_that(most.is_none_or(|most| most >= count), &format!("{count} descriptors"))
}

fn name(what: impl std::fmt::Display) -> String {
    format!("scale-{}-{what}", std::process::id())
}

#[track_caller]
fn assert_refused<T>(outcome: std::io::Result<T>, cause: &str) {
    let error = outcome.err().expect("it was not refused").to_string();
    assert!(error.contains(cause), "{error}");
}
