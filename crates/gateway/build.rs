//! Finds out whether `tollfree-fabric` has been built with libfabric's headers.

fn main() {
    println!("cargo::rerun-if-changed=build.rs");
    println!("cargo::rustc-check-cfg=cfg(has_fabric)");
    if std::env::var_os("DEP_TOLLFREE_SHIM_BUILT").is_some() {
        println!("cargo::rustc-cfg=has_fabric");
    }
}
