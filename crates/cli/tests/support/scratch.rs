//! A test's files, and bytes to put in them.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use tempfile::TempDir;

/// A folder that every user can read, removed on drop.
pub struct Scratch(TempDir);

impl Scratch {
    /// Makes an empty one.
    pub fn new() -> Self {
        let folder = TempDir::with_prefix("tollfree-test-").unwrap();
        fs::set_permissions(&folder, Permissions::from_mode(0o755)).unwrap();
        Self(folder)
    }

    /// The folder.
    pub fn root(&self) -> &Path {
        self.0.path()
    }

    /// A path in it.
    pub fn path(&self, name: &str) -> PathBuf {
        self.root().join(name)
    }

    /// Writes a file that every user can read.
    pub fn write(&self, name: &str, content: impl AsRef<[u8]>) -> PathBuf {
        let path = self.path(name);
        fs::write(&path, content).unwrap();
        fs::set_permissions(&path, Permissions::from_mode(0o644)).unwrap();
        path
    }
}

/// Reproducible lower-case letters with no period, so that a slip of any size shows.
pub fn noise(size: usize, seed: usize) -> String {
    let mut state = seed as u64;
    let letter = |_| {
        state = state.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1_442_695_040_888_963_407);
        char::from(b'a' + ((state >> 33) % 26) as u8)
    };
    (0..size).map(letter).collect()
}

/// Compares two files, and says where they part instead of printing them.
#[track_caller]
pub fn assert_same_bytes(actual: &Path, expected: &Path) {
    let (actual, expected) = (fs::read(actual).unwrap(), fs::read(expected).unwrap());
    let agreed = || actual.iter().zip(&expected).take_while(|(left, right)| left == right).count();
    assert!(actual == expected, "{} bytes for {} expected, alike for {}", actual.len(), expected.len(), agreed());
}
