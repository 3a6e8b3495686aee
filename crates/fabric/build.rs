//! Compiles the shim against libfabric's headers. The library itself is loaded when it is first needed.

fn main() {
    for file in ["shim.h", "shim.c", "datagram.c", "verbs.c"] {
        println!("cargo::rerun-if-changed=src/provider/{file}");
    }
    #[cfg(feature = "libfabric")]
    if let Err(error) = cc::Build::new()
        .files(["src/provider/shim.c", "src/provider/datagram.c", "src/provider/verbs.c"])
        .opt_level(2)
        .try_compile("tollfree_shim")
    {
        println!("cargo::error=the feature `fabric` needs a C compiler and libfabric's headers: {error}");
        println!("cargo::error=install them (on Debian: apt install libfabric-dev), or set CFLAGS=-I/their/folder");
    }
}
