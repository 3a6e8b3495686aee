//! Files whose calls park the fiber. `tollfree::fs` re-exports them.

mod bulk;
mod file;
mod handle;
mod options;
mod paths;
mod shared_sync;

use std::io::{self, Read, Write};
use std::path::Path;

pub use bulk::reader::Reader;
pub use bulk::writer::Writer;
pub use file::File;
pub use options::OpenOptions;
pub use paths::{
    ReadDir, canonicalize, copy, create_dir, create_dir_all, exists, hard_link, metadata, read_dir, read_link,
    remove_dir, remove_dir_all, remove_file, rename, set_permissions, symlink, symlink_metadata,
};

/// A file's descriptor for the library's own use, which does not count as lending it to the program.
pub fn descriptor_of(file: &File) -> std::os::fd::BorrowedFd<'_> {
    file.fd()
}

/// Reads a whole file.
pub fn read(path: impl AsRef<Path>) -> io::Result<Vec<u8>> {
    let mut file = File::open(path)?;
    let mut bytes = Vec::new();
    bytes.try_reserve_exact(file.metadata()?.len().try_into().unwrap_or(usize::MAX))?;
    file.read_to_end(&mut bytes)?;
    Ok(bytes)
}

/// Reads a whole file, which must be UTF-8.
pub fn read_to_string(path: impl AsRef<Path>) -> io::Result<String> {
    String::from_utf8(read(path)?).map_err(|error| io::Error::new(io::ErrorKind::InvalidData, error.utf8_error()))
}

/// Creates or replaces a file with these contents.
pub fn write(path: impl AsRef<Path>, contents: impl AsRef<[u8]>) -> io::Result<()> {
    File::create(path)?.write_all(contents.as_ref())
}
