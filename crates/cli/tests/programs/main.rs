//! Real, unmodified programs under `tollfree run`.
//!
//! Each test checks the answers first and who carried the bytes last, so a failure says which of the two is wrong.
//! The clients and servers written for these tests are in `sources/`.

#[path = "../support/mod.rs"]
mod support;

mod built;
mod c;
mod caddy;
mod dispatch;
mod echo;
mod etcd;
mod go;
mod grpc;
mod handover;
mod java;
mod memcached;
mod nats;
mod nginx;
mod node;
mod one_shot;
mod options;
mod php;
mod postgresql;
mod python;
mod redis;
mod ruby;
mod rust;
mod wrk;

use std::path::{Path, PathBuf};

fn source(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/programs/sources").join(name)
}
