//! Files, shaped like those of the standard library.
//!
//! Opening, reading, writing and syncing park the fiber. For the rest of [`std::fs`], call it inside
//! [`blocking`](crate::blocking). [`Reader`] and [`Writer`] move a whole file at the speed of its device.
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

pub use tollfree_runtime::fs::{File, OpenOptions, Reader, Writer, read, read_to_string, write};
