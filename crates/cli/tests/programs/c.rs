//! C that no preloaded glibc library can reach: on musl, or linked statically.

use crate::built::assert_promoted;

#[test]
fn dynamic_musl_is_promoted() {
    assert_promoted("c-musl-dynamic");
}

#[test]
fn static_musl_is_promoted() {
    assert_promoted("c-musl-static");
}

#[test]
fn static_glibc_is_promoted() {
    assert_promoted("c-glibc-static");
}

#[test]
fn static_pie_glibc_is_promoted() {
    assert_promoted("c-glibc-staticpie");
}
