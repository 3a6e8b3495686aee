//! Files, shaped like those of the standard library.
//!
//! Each call that may wait for a disk parks the fiber. [`Reader`] and [`Writer`] move a whole file at the speed of its device.
//!
//! ```
//! use std::io::{BufRead, Write};
//! use tollfree::fs::{Reader, Writer};
//!
//! # let folder = tempfile::tempdir()?;
//! # let path = &folder.path().join("numbers");
//! let mut writer = Writer::create(path)?;
//! (0..1000).try_for_each(|number| writeln!(writer, "{number}"))?;
//! writer.finish()?;
//! assert_eq!(Reader::open(path)?.lines().count(), 1000);
//! # std::io::Result::Ok(())
//! ```

pub use tollfree_runtime::fs::{
    File, OpenOptions, ReadDir, Reader, Writer, canonicalize, copy, create_dir, create_dir_all, exists, hard_link,
    metadata, read, read_dir, read_link, read_to_string, remove_dir, remove_dir_all, remove_file, rename,
    set_permissions, symlink, symlink_metadata, write,
};
