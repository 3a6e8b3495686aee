//! What a process has open, from one pass over `/proc/PID/fd`.

use std::io;
use std::mem::MaybeUninit;

use rustix::fs::{Mode, OFlags, RawDir, open, readlinkat_raw};

/// The descriptors that matter to an operator's command.
#[derive(Clone, Debug, Default)]
pub struct OpenFiles {
    /// Each socket's number and inode, in the order of the numbers.
    pub sockets: Vec<(i32, u64)>,
    /// The numbers of tollfree's memfds.
    pub memfds: Vec<i32>,
    pub has_pipe: bool,
    pub has_io_uring: bool,
}

impl OpenFiles {
    pub fn of(pid: u32) -> io::Result<Self> {
        let folder =
            open(format!("/proc/{pid}/fd"), OFlags::RDONLY | OFlags::DIRECTORY | OFlags::CLOEXEC, Mode::empty())?;
        let (mut found, mut listing, mut link) = (Self::default(), [MaybeUninit::uninit(); 16 << 10], [0; 64]);
        let mut entries = RawDir::new(&folder, &mut listing);
        while let Some(entry) = entries.next() {
            let entry = entry?;
            let Some(fd) = entry.file_name().to_str().ok().and_then(|name| name.parse().ok()) else { continue };
            match readlinkat_raw(&folder, entry.file_name(), &mut link[..]) {
                Ok(length) => found.add(fd, &link[..length]),
                Err(rustix::io::Errno::NOENT | rustix::io::Errno::NAMETOOLONG) => {}
                Err(error) => return Err(error.into()),
            }
        }
        Ok(found)
    }

    fn add(&mut self, fd: i32, link: &[u8]) {
        let inode = || str::from_utf8(link.strip_prefix(b"socket:[")?.strip_suffix(b"]")?).ok()?.parse().ok();
        self.sockets.extend(inode().map(|inode| (fd, inode)));
        self.memfds.extend(link.starts_with(b"/memfd:tollfree-").then_some(fd));
        self.has_pipe |= link.starts_with(b"pipe:");
        self.has_io_uring |= link == b"anon_inode:[io_uring]";
    }

    /// The inode of the socket with this number.
    pub fn socket(&self, fd: i32) -> Option<u64> {
        Some(self.sockets[self.sockets.binary_search_by_key(&fd, |&(fd, _)| fd).ok()?].1)
    }
}
