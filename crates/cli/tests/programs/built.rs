//! The compiled programs, which the script `build` makes. A name says how the program is linked.

use std::path::{Path, PathBuf};
use std::process::Command;

use crate::echo::assert_promoted_with_itself;
use crate::support::{TEST_PROGRAMS, launched, needs, needs_that, plain, run};

/// Brings a program up to date and gives its path, unless the test is to be skipped.
pub fn program(name: &str) -> Option<PathBuf> {
    if !(has_compiler(name) && needs(&["cc", "readelf"])) {
        return None;
    }
    // With no watchdog: a cold build on a busy machine can outlast any.
    let script = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/programs/build");
    let build = Command::new(script).arg(name).output().unwrap();
    assert!(build.status.success(), "cannot build {name}:\n{}", String::from_utf8_lossy(&build.stderr));

    let path = Path::new(TEST_PROGRAMS).join("built").join(name);
    let headers = run(plain("readelf").args(["--wide", "--program-headers", "--section-headers"]).arg(&path));
    assert_eq!(headers.contains(" INTERP "), !name.contains("static"), "{name} is linked otherwise:\n{headers}");
    assert!(!headers.contains(".symtab"), "{name} is not stripped");
    Some(path)
}

fn has_compiler(name: &str) -> bool {
    match name.split('-').collect::<Vec<_>>()[..] {
        ["go", version, ..] => {
            let is_installed = Path::new(TEST_PROGRAMS).join("go").join(version).is_dir();
            needs_that(is_installed, &format!("Go ({version}), as from .ci/test-programs"))
        }
        ["c", "musl", ..] => needs(&["musl-gcc"]),
        ["rust", ..] => needs(&["cargo"]),
        _ => true,
    }
}

/// As [`assert_promoted_with_itself`], for a compiled echo program.
pub fn assert_promoted(name: &str) {
    if let Some(program) = program(name) {
        assert_promoted_with_itself(|| launched(&program));
    }
}
