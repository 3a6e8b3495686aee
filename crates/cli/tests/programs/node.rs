//! Node, whose sockets are libuv's.

use crate::echo::assert_promoted_with_itself;
use crate::source;
use crate::support::{launched, needs};

#[test]
fn streams_are_promoted() {
    if needs(&["node"]) {
        assert_promoted_with_itself(|| {
            let mut node = launched("node");
            // A libuv that uses io_uring keeps its connections in the kernel; conformance/ covers that.
            node.arg(source("echo.js")).env("UV_USE_IO_URING", "0");
            node
        });
    }
}
