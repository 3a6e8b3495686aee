//! Builds `libtollfree.so` for the command to embed, because `cargo install` delivers executables only.

use std::hash::{DefaultHasher, Hasher};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::{env, fs, io};

/// What the library is built from, relative to the workspace.
const INPUTS: &[&str] = &[
    "Cargo.toml",
    "Cargo.lock",
    "crates/runtime",
    "crates/blocking",
    "crates/fabric",
    "crates/ffi",
    "crates/fiber",
    "crates/image",
    "crates/job/Cargo.toml",
    "crates/job/src",
    "crates/preload",
    "crates/raw",
    "crates/process",
    "crates/observe",
    "crates/rma",
    "crates/rma-protocol",
    "crates/shm",
    "crates/startup",
    "crates/sys",
    "crates/socket",
    "crates/tollfree/Cargo.toml",
    "crates/tollfree/src",
    "crates/trap",
];

fn main() {
    let workspace = Path::new(&variable("CARGO_MANIFEST_DIR")).join("../..");
    for input in INPUTS {
        println!("cargo::rerun-if-changed={}", workspace.join(input).display());
    }
    let has_fabric = wants_fabric();
    let library = build(&workspace, has_fabric);
    println!("cargo::rustc-env=EMBEDDED_LIBRARY_HAS_FABRIC={has_fabric}");
    // The hash only keeps builds apart. The launcher compares every byte before it uses a copy.
    let mut hash = DefaultHasher::new();
    hash.write(&fs::read(&library).expect("the build should leave libtollfree.so"));
    println!("cargo::rustc-env=EMBEDDED_LIBRARY={}", library.display());
    println!("cargo::rustc-env=EMBEDDED_LIBRARY_HASH={:016x}", hash.finish());
}

/// Whether the library is to reach other hosts. A C program has no cargo features, so by default it does wherever it can.
fn wants_fabric() -> bool {
    println!("cargo::rerun-if-env-changed=TOLLFREE_LIBRARY_FABRIC");
    match env::var("TOLLFREE_LIBRARY_FABRIC").unwrap_or_default().as_str() {
        "" | "auto" => has_fabric_headers(),
        "on" => true,
        "off" => false,
        other => panic!("TOLLFREE_LIBRARY_FABRIC is {other:?}, but must be auto, on or off"),
    }
}

fn has_fabric_headers() -> bool {
    let check = r#"${CC:-cc} $CFLAGS -E -include rdma/fabric.h -x c /dev/null"#;
    let status = Command::new("sh").args(["-c", check]).stdout(Stdio::null()).stderr(Stdio::null()).status();
    status.is_ok_and(|status| status.success())
}

fn build(workspace: &Path, has_fabric: bool) -> PathBuf {
    // The outer cargo holds the lock on its own folders, so sharing them would deadlock.
    // CI names one folder, so that linting and testing build the library only once.
    let own = || Path::new(&variable("OUT_DIR")).join("library");
    let folder = env::var_os("TOLLFREE_LIBRARY_BUILD_DIR").map_or_else(own, PathBuf::from);
    let target = variable("TARGET");
    let flags = variable("CARGO_ENCODED_RUSTFLAGS");
    let flags = flags.split_terminator('\x1f').filter(|flag| !flag.is_empty());
    let status = Command::new(variable("CARGO"))
        .current_dir(workspace)
        .args(["build", "--locked", "--release", "--package", "tollfree-ffi", "--target", &target])
        .args(has_fabric.then_some("--features=fabric"))
        .env("CARGO_TARGET_DIR", &folder)
        .env("CARGO_BUILD_BUILD_DIR", &folder)
        // The command may be linked statically, and the library cannot be.
        .env(
            "CARGO_ENCODED_RUSTFLAGS",
            flags.into_iter().chain(["-Ctarget-feature=-crt-static"]).collect::<Vec<_>>().join("\x1f"),
        )
        // `cargo clippy` puts its driver here.
        .env_remove("RUSTC_WORKSPACE_WRAPPER")
        // Our own standard output is read as instructions to cargo.
        .stdout(io::stderr())
        .status()
        .expect("cargo should start");
    assert!(status.success(), "libtollfree.so did not build: see the errors above");
    folder.join(target).join("release/libtollfree.so")
}

fn variable(name: &str) -> String {
    env::var(name).unwrap_or_else(|error| panic!("{name}: {error}"))
}
