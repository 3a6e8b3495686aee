//! What a test needs from the machine, and skipping it when that is missing.

use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::{env, fs, thread};

/// Where `.ci/test-programs` installs what Debian has only in older versions.
pub const TEST_PROGRAMS: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../../target/programs");

/// Whether these programs are all installed. If not, the test is to return: it has been reported as skipped.
#[must_use]
pub fn needs(programs: &[&str]) -> bool {
    programs.iter().all(|program| needs_that(locate(program).is_some(), program))
}

/// As [`needs`], for the right to start a program as another user.
#[must_use]
pub fn needs_root() -> bool {
    needs_that(rustix::process::geteuid().is_root(), "root, to act as a second user")
}

/// As [`needs`], for anything else. Under `CI=true` nothing may be missing.
#[must_use]
pub fn needs_that(present: bool, what: &str) -> bool {
    if !present {
        assert!(env::var_os("CI").is_none_or(|ci| ci != "true"), "this test needs {what}");
        announce(&format!("SKIPPED: it needs {what}"));
    }
    present
}

/// Says something about this test even if it passes. The test harness would swallow `eprintln!`.
pub fn announce(news: &str) {
    let line = format!("{}: {news}\n", thread::current().name().unwrap_or("a test"));
    io::stderr().write_all(line.as_bytes()).unwrap();
}

/// Finds a program, also among [`TEST_PROGRAMS`], and where Debian keeps servers, off an ordinary user's `PATH`.
pub fn locate(program: impl AsRef<Path>) -> Option<PathBuf> {
    let postgresql =
        fs::read_dir("/usr/lib/postgresql").into_iter().flatten().flatten().map(|entry| entry.path()).max();
    let path = env::var_os("PATH").unwrap_or_default();
    let prefixes = [TEST_PROGRAMS.into()].into_iter().chain(postgresql);
    let folders = prefixes.map(|prefix: PathBuf| prefix.join("bin")).chain(env::split_paths(&path));
    folders.chain(["/usr/sbin".into()]).map(|folder| folder.join(&program)).find(|file| file.is_file())
}
