//! How to open a file.

use std::ffi::CString;
use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;

use rustix::fs::{Mode, OFlags};

use crate::error::invalid;

/// How to open a file, as in [`std::fs::OpenOptions`]. [`OpenOptionsExt`] gives the mode and further flags.
#[derive(Clone, Debug)]
pub struct OpenOptions {
    read: bool,
    write: bool,
    append: bool,
    truncate: bool,
    create: bool,
    create_new: bool,
    mode: u32,
    custom_flags: i32,
}

macro_rules! switches {
    ($($(#[$doc:meta])* $name:ident,)*) => {$(
        $(#[$doc])*
        pub fn $name(&mut self, $name: bool) -> &mut Self {
            self.$name = $name;
            self
        }
    )*};
}

impl OpenOptions {
    /// Everything off.
    pub fn new() -> Self {
        let [read, write, append, truncate, create, create_new] = [false; 6];
        Self { read, write, append, truncate, create, create_new, mode: 0o666, custom_flags: 0 }
    }

    switches! {
        /// Allows reading.
        read,
        /// Allows writing.
        write,
        /// Allows writing, always at the end.
        append,
        /// Empties the file.
        truncate,
        /// Creates the file if it is missing.
        create,
        /// Creates the file, and fails if it exists.
        create_new,
    }

    pub(super) fn open_fd(&self, path: &Path) -> io::Result<OwnedFd> {
        let path = CString::new(path.as_os_str().as_bytes()).map_err(|_| invalid("the path contains a NUL"))?;
        crate::io::open(&path, self.flags()?, Mode::from_bits_retain(self.mode))
    }

    fn flags(&self) -> io::Result<OFlags> {
        let writes = self.write || self.append;
        let mut flags = match (self.read, writes) {
            (true, false) => OFlags::RDONLY,
            (false, true) => OFlags::WRONLY,
            (true, true) => OFlags::RDWR,
            (false, false) => return Err(invalid("a file must be opened to read, write or append")),
        };
        if !writes && (self.truncate || self.create || self.create_new) {
            return Err(invalid("creating or truncating a file needs write or append"));
        }
        if self.append && self.truncate && !self.create_new {
            return Err(invalid("a file cannot be opened both to append and to truncate"));
        }
        flags.set(OFlags::APPEND, self.append);
        flags.set(OFlags::CREATE, self.create || self.create_new);
        flags.set(OFlags::EXCL, self.create_new);
        flags.set(OFlags::TRUNC, self.truncate && !self.create_new);
        Ok(flags | (OFlags::from_bits_retain(self.custom_flags as u32) - OFlags::ACCMODE))
    }
}

impl Default for OpenOptions {
    fn default() -> Self {
        Self::new()
    }
}

impl OpenOptionsExt for OpenOptions {
    fn mode(&mut self, mode: u32) -> &mut Self {
        self.mode = mode;
        self
    }

    fn custom_flags(&mut self, flags: i32) -> &mut Self {
        self.custom_flags = flags;
        self
    }
}
