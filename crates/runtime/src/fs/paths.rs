//! The calls that take a path. Each is the standard library's, on a worker.

use std::collections::VecDeque;
use std::fs::{self, DirEntry, Metadata, Permissions};
use std::io;
use std::path::{Path, PathBuf};

use crate::call::on_worker;
use crate::pool::CallSet;

/// How many entries of a folder one trip to a worker fetches.
const ENTRIES_PER_TRIP: usize = 128;

/// A call that has begun runs to its end.
fn in_background<T: Send>(call: impl FnOnce() -> io::Result<T> + Send) -> io::Result<T> {
    tollfree_fiber::interrupted()?;
    on_worker(CallSet::Open, call)
}

macro_rules! calls {
    ($($(#[$doc:meta])* fn $name:ident($($path:ident),+) -> $result:ty = $std:path;)*) => {$(
        $(#[$doc])*
        pub fn $name($($path: impl AsRef<Path>),+) -> io::Result<$result> {
            $(let $path = $path.as_ref();)+
            in_background(|| $std($($path),+))
        }
    )*};
}

calls! {
    /// The absolute path, with every link resolved.
    fn canonicalize(path) -> PathBuf = fs::canonicalize;
    /// Copies a file's contents and permissions, and returns its length.
    fn copy(from, to) -> u64 = fs::copy;
    /// Makes a folder.
    fn create_dir(path) -> () = fs::create_dir;
    /// Makes a folder, and those above it that are missing.
    fn create_dir_all(path) -> () = fs::create_dir_all;
    /// Whether the path leads to anything.
    fn exists(path) -> bool = fs::exists;
    /// Gives a file another name.
    fn hard_link(original, link) -> () = fs::hard_link;
    /// The size, type and times of what the path leads to.
    fn metadata(path) -> Metadata = fs::metadata;
    /// Where a symbolic link points.
    fn read_link(path) -> PathBuf = fs::read_link;
    /// Removes an empty folder.
    fn remove_dir(path) -> () = fs::remove_dir;
    /// Removes a folder and all that is in it.
    fn remove_dir_all(path) -> () = fs::remove_dir_all;
    /// Removes a file.
    fn remove_file(path) -> () = fs::remove_file;
    /// Renames a file or a folder, in place of any file that has the new name.
    fn rename(from, to) -> () = fs::rename;
    /// Makes a symbolic link.
    fn symlink(original, link) -> () = std::os::unix::fs::symlink;
    /// As [`metadata`], but of a symbolic link itself.
    fn symlink_metadata(path) -> Metadata = fs::symlink_metadata;
}

/// Changes the permissions of a file or a folder.
pub fn set_permissions(path: impl AsRef<Path>, permissions: Permissions) -> io::Result<()> {
    let path = path.as_ref();
    in_background(|| fs::set_permissions(path, permissions))
}

/// Lists a folder.
pub fn read_dir(path: impl AsRef<Path>) -> io::Result<ReadDir> {
    let path = path.as_ref();
    Ok(ReadDir { std: Some(in_background(|| fs::read_dir(path))?), fetched: VecDeque::new() })
}

/// The entries of a folder. A cancellation or a deadline is its last item.
#[derive(Debug)]
pub struct ReadDir {
    /// `None` once there is no more to fetch.
    std: Option<fs::ReadDir>,
    fetched: VecDeque<io::Result<DirEntry>>,
}

impl Iterator for ReadDir {
    type Item = io::Result<DirEntry>;

    fn next(&mut self) -> Option<Self::Item> {
        if self.fetched.is_empty() {
            let mut std = self.std.take()?;
            match in_background(|| Ok(std.by_ref().take(ENTRIES_PER_TRIP).collect())) {
                Ok(fetched) => self.fetched = fetched,
                Err(error) => return Some(Err(error)),
            }
            self.std = (self.fetched.len() == ENTRIES_PER_TRIP).then_some(std);
        }
        self.fetched.pop_front()
    }
}
