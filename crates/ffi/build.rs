//! Builds the image for the library to embed, and gives the library its soname, its layout, its own unwinder and its names' versions.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, io};

/// The crates that the image is built from.
const IMAGE_INPUTS: [&str; 9] = ["image", "observe", "process", "raw", "shm", "socket", "startup", "sys", "trap"];

fn main() {
    println!("cargo::rustc-env=QUOTED_IMAGE={:?}", build_image());
    println!("cargo::rerun-if-changed=versions.map");
    let versions = Path::new(&variable("CARGO_MANIFEST_DIR")).join("versions.map");
    println!("cargo::rerun-if-changed=layout.ld");
    link_with("-Xlinker");
    link_with(&format!("--script={}", Path::new(&variable("CARGO_MANIFEST_DIR")).join("layout.ld").display()));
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

fn build_image() -> PathBuf {
    let crates = Path::new(&variable("CARGO_MANIFEST_DIR")).join("..");
    for input in IMAGE_INPUTS.iter().chain(&["../Cargo.toml", "../Cargo.lock"]) {
        println!("cargo::rerun-if-changed={}", crates.join(input).display());
    }
    // The outer cargo holds the lock on its own folders. CI names one folder, so that the image is built only once.
    let folder = env::var_os("TOLLFREE_LIBRARY_BUILD_DIR").unwrap_or_else(|| variable("OUT_DIR").into());
    let (folder, target) = (Path::new(&folder).join("freestanding"), variable("TARGET"));
    let script = format!("--script={}", crates.join("image/layout.ld").display());
    // Any name that the image does not define is an error, since nothing will load libc for it.
    let linking = ["-nostdlib", "-Wl,-Bsymbolic,-z,defs,-z,norelro,--no-eh-frame-hdr", "-Xlinker", &script];
    let status = Command::new(variable("CARGO"))
        .current_dir(&crates)
        .args(["rustc", "--locked", "--profile", "image", "--package", "tollfree-image", "--target", &target])
        .args(["--crate-type", "cdylib", "--"])
        .args(linking.map(|argument| format!("-Clink-arg={argument}")))
        .env("CARGO_TARGET_DIR", &folder)
        .env("CARGO_BUILD_BUILD_DIR", &folder)
        // The user's flags could ask for wider vector registers, or for a runtime.
        .env("CARGO_ENCODED_RUSTFLAGS", "--cfg=freestanding")
        // `cargo clippy` puts its driver here.
        .env_remove("RUSTC_WORKSPACE_WRAPPER")
        // Our own standard output is read as instructions to cargo.
        .stdout(io::stderr())
        .status()
        .expect("cargo should start");
    assert!(status.success(), "the image did not build: see the errors above");
    folder.join(target).join("image/libtollfree_image.so")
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
