//! A stream's file, whose closing [keeps the process's `fcntl` locks](record_locks).

use std::ops::Deref;

use crate::record_locks;

use crate::fs::file::File;

/// `None` only while it is dropped.
pub struct BulkFile(Option<File>);

impl From<File> for BulkFile {
    fn from(file: File) -> Self {
        Self(Some(file))
    }
}

impl Deref for BulkFile {
    type Target = File;

    fn deref(&self) -> &File {
        self.0.as_ref().expect("it has not been dropped")
    }
}

impl Drop for BulkFile {
    fn drop(&mut self) {
        if let Some(file) = self.0.take() {
            record_locks::close(file.into());
        }
    }
}
