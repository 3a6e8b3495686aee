//! Gives the library its soname, its own unwinder, and its names their versions.

use std::env;
use std::path::{Path, PathBuf};
use std::process::Command;

fn main() {
    println!("cargo::rerun-if-changed=versions.map");
    let versions = Path::new(&variable("CARGO_MANIFEST_DIR")).join("versions.map");
    link_with("-Wl,-soname,libtollfree.so.1");
    // Signal handlers, fork handlers and threads of ours outlive a `dlclose`.
    link_with("-Wl,-z,nodelete");
    // With these definitions at hand, the linker drops the `libgcc_s` that rustc asks for. See `src/unwinder.rs`.
    link_with("-Wl,--push-state,--whole-archive,-l:libgcc_eh.a,--pop-state");
    link_with("-Wl,--wrap=_Unwind_SetGR,--wrap=_dl_find_object");
    // rustc lists libc's names in a version script of its own, with no version, so that they stand in for any. GNU ld
    // refuses a second script beside such a one, and lld does not. Rust chooses lld unasked only since 1.90.
    if let Some(folder) = bundled_lld() {
        link_with(&format!("-B{}", folder.display()));
    }
    link_with("-fuse-ld=lld");
    // `-Wl,` would split a path at its commas.
    link_with("-Xlinker");
    link_with(&format!("--version-script={}", versions.display()));
}

/// The folder of the toolchain's own `ld.lld`. A distribution's toolchain may leave that to the system.
fn bundled_lld() -> Option<PathBuf> {
    let printed = Command::new(variable("RUSTC")).args(["--print", "sysroot"]).output().ok()?.stdout;
    let sysroot = Path::new(str::from_utf8(&printed).ok()?.trim_end());
    Some(sysroot.join("lib/rustlib").join(variable("HOST")).join("bin/gcc-ld")).filter(|folder| folder.is_dir())
}

fn link_with(argument: &str) {
    println!("cargo::rustc-link-arg-cdylib={argument}");
}

fn variable(name: &str) -> String {
    env::var(name).unwrap_or_else(|error| panic!("{name}: {error}"))
}
