//! Java's blocking sockets and NIO selectors.

use crate::echo::assert_promoted_with_itself;
use crate::source;
use crate::support::{Scratch, launched, needs, plain, run};

fn assert_promoted(class: &str) {
    if !needs(&["java", "javac"]) {
        return;
    }
    let classes = Scratch::new();
    run(plain("javac").arg("-d").arg(classes.root()).args(["Echo.java", &format!("{class}.java")].map(source)));
    assert_promoted_with_itself(|| {
        let mut java = launched("java");
        java.args(["-XX:-UsePerfData", "-cp"]).arg(classes.root()).arg(class);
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
