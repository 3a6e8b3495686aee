//! Node, whose sockets are libuv's. From version 22 on, libuv changes its epoll set through io_uring if it can.

use crate::echo::assert_promoted_with_itself;
use crate::source;
use crate::support::{launched, needs, needs_that, plain, run};

fn major_version() -> u32 {
    run(plain("node").args(["--print", "parseInt(process.versions.node)"])).trim().parse().unwrap()
}

#[test]
fn streams_are_promoted() {
    if needs(&["node"]) && needs_that(major_version() >= 22, "Node 22 or later, as from .ci/test-programs") {
        assert_promoted_with_itself(|| {
            let mut node = launched("node");
            node.arg(source("echo.js")).env_remove("UV_USE_IO_URING");
            node
        });
    }
}
