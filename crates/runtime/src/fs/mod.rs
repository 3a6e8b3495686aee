//! Files whose calls park the fiber. `tollfree::fs` re-exports all that is public here.

mod bulk;
mod file;
mod handle;
mod options;

use std::io::{self, Read, Write};
use std::path::Path;

pub use bulk::reader::Reader;
pub use bulk::writer::Writer;
pub use file::File;
pub use options::OpenOptions;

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
