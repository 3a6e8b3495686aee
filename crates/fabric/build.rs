//! Compiles the shim against libfabric's headers. The library itself is loaded when it is first needed.

fn main() {
    println!("cargo::rustc-check-cfg=cfg(has_shim)");
    println!("cargo::rerun-if-env-changed=TOLLFREE_LIBRARY_FABRIC");
    for file in ["shim.h", "shim.c", "datagram.c", "verbs.c"] {
        println!("cargo::rerun-if-changed=src/provider/{file}");
    }
    #[cfg(feature = "if-installed")]
    compile(cfg!(feature = "libfabric"));
}

#[cfg(feature = "if-installed")]
fn compile(is_required: bool) {
    let variable = |name| std::env::var(name).unwrap_or_default();
    // A static program cannot load the library.
    let is_static = variable("CARGO_CFG_TARGET_FEATURE").contains("crt-static");
    if !is_required && (is_static || variable("TOLLFREE_LIBRARY_FABRIC") == "off") {
        return;
    }
    let outcome = cc::Build::new()
        .files(["src/provider/shim.c", "src/provider/datagram.c", "src/provider/verbs.c"])
        .opt_level(2)
        .cargo_warnings(is_required)
        .try_compile("tollfree_shim");
    match outcome {
        Ok(()) => println!("cargo::rustc-cfg=has_shim\ncargo::metadata=built=1"),
        Err(error) if is_required => {
            println!("cargo::error=the feature `fabric` needs a C compiler and libfabric's headers: {error}");
            println!("cargo::error=install them (on Debian: apt install libfabric-dev), or set CFLAGS=-I/their/folder");
        }
        Err(_) => {}
    }
}
