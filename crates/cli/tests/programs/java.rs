//! Java's blocking sockets, NIO selectors, and Netty's native transport.

use std::path::Path;

use crate::echo::assert_promoted_with_itself;
use crate::source;
use crate::support::{Scratch, TEST_PROGRAMS, launched, needs, needs_that, plain, run};

fn assert_promoted(class: &str) {
    if !needs(&["java", "javac"]) {
        return;
    }
    let classes = Scratch::new();
    let class_path = format!("{}:{TEST_PROGRAMS}/netty/*", classes.root().display());
    let sources = ["Echo.java", &format!("{class}.java")].map(source);
    run(plain("javac").args(["-cp", &class_path, "-d"]).arg(classes.root()).args(sources));
    assert_promoted_with_itself(|| {
        let mut java = launched("java");
        java.args(["-XX:-UsePerfData", "-cp", &class_path, class]);
        java
    });
}

#[test]
fn blocking_sockets_are_promoted() {
    assert_promoted("BlockingEcho");
}

#[test]
fn selectors_are_promoted() {
    assert_promoted("SelectorEcho");
}

#[test]
fn netty_on_native_epoll_is_promoted() {
    if needs_that(Path::new(TEST_PROGRAMS).join("netty").is_dir(), "Netty, as from .ci/test-programs") {
        assert_promoted("NettyEcho");
    }
}
