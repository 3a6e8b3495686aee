//! What the tests of the `tollfree` command share.

#![allow(dead_code, unused_imports)] // Each test binary uses a part.

mod needs;

pub use needs::{announce, needs, needs_root, needs_that};
