//! The folder that is served.
//!
//! A file is first sought in the kernel's caches alone, with calls that refuse to wait. Only if that fails is it sought
//! on the disk, inside `tollfree::blocking`, so that a fiber which needs the disk holds up no other.

mod beneath;
mod cache;
mod dates;
mod document;
mod reach;
mod snapshot;
mod stream;
mod version;

use std::ffi::OsStr;
use std::io::{self, ErrorKind};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::sync::Arc;

use beneath::Root;
use cache::Cache;
pub use dates::{Dates, Meaning};
pub use document::Document;
use reach::Reach;
pub use stream::{Stream, Streams};

use crate::clock;

const INDEXES: [&str; 2] = ["index.html", "index.htm"];

pub struct Site {
    root: Root,
    cache: Cache,
    pub dates: Dates,
    pub streams: Streams,
}

pub enum Found {
    Document(Arc<Document>),
    /// A folder, named as if it were a file.
    Folder,
}

impl Site {
    pub fn new(folder: &Path) -> io::Result<Self> {
        Ok(Self { root: Root::new(folder)?, cache: Cache::default(), dates: Dates::new(), streams: Streams::new() })
    }

    /// Sets whether names that start with a dot are found. By default only `.well-known` is.
    pub fn with_dotfiles(mut self, allowed: bool) -> Self {
        self.root.allows_dotfiles = allowed;
        self
    }

    /// What was loaded under `key` a moment ago. On `None`, the caller is to load it.
    pub fn cached(&self, key: &str) -> Option<Arc<Document>> {
        self.cache.get(key, clock::now())
    }

    /// Finds the file called `name`, or the index of a folder whose name is empty or ends in `/`.
    pub fn load(&self, key: &str, name: &[u8]) -> io::Result<Found> {
        let started = clock::now();
        let found = match self.find(name, Reach::Memory) {
            Err(error) if error.kind() != ErrorKind::NotFound => tollfree::blocking(|| self.find(name, Reach::Disk)),
            found => found,
        };
        match &found {
            Ok(Found::Document(document)) if !document.is_on_disk() => self.cache.put(key, document, started),
            _ => self.cache.forget(key),
        }
        found
    }

    fn find(&self, name: &[u8], reach: Reach) -> io::Result<Found> {
        let path = Path::new(OsStr::from_bytes(name));
        if name.last().is_some_and(|&last| last != b'/') {
            return self.open(path, reach);
        }
        for index in INDEXES {
            match self.open(&path.join(index), reach) {
                Ok(Found::Folder) => {}
                Err(error) if error.kind() == ErrorKind::NotFound => {}
                found => return found,
            }
        }
        Err(ErrorKind::NotFound.into())
    }

    fn open(&self, path: &Path, reach: Reach) -> io::Result<Found> {
        let file = self.root.open(path, reach)?;
        match file.metadata()? {
            metadata if metadata.is_file() => {
                Ok(Found::Document(Document::new(&self.root, &self.dates, path, file, &metadata, reach)?.into()))
            }
            metadata if metadata.is_dir() => Ok(Found::Folder),
            _ => Err(ErrorKind::NotFound.into()),
        }
    }
}

#[cfg(test)]
mod tests {
    use rustix::io::Errno;

    use super::*;

    #[test]
    fn a_name_that_the_kernel_knows_is_found_without_the_disk() {
        let folder = tempfile::tempdir().unwrap();
        std::fs::File::create(folder.path().join("large")).unwrap().set_len(1 << 20).unwrap();
        let site = Site::new(folder.path()).unwrap();
        // This waits until the file is no longer new.
        site.find(b"large", Reach::Disk).unwrap();
        // A mount anywhere on the machine makes the kernel give up a lookup that is under way.
        match (0..100).map(|_| site.find(b"large", Reach::Memory)).reduce(Result::or).unwrap() {
            Err(error) if matches!(Errno::from_io_error(&error), Some(Errno::NOSYS | Errno::INVAL | Errno::PERM)) => {
                assert!(std::env::var_os("CI").is_none_or(|ci| ci != "true"), "this test needs RESOLVE_CACHED");
                eprintln!("SKIPPED: it needs openat2 with RESOLVE_CACHED");
            }
            found => assert!(matches!(found.unwrap(), Found::Document(document) if document.len == 1 << 20)),
        }
    }
}
