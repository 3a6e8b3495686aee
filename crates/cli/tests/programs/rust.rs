//! Rust: tokio calls libc, and rustix has `syscall` instructions of its own.

use crate::built::assert_promoted;

#[test]
fn tokio_is_promoted() {
    assert_promoted("rust-tokio");
}

#[test]
fn raw_rustix_is_promoted() {
    assert_promoted("rust-rustix");
}
