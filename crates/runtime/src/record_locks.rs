//! Closing a file stream's descriptors without dropping the process's `fcntl` locks.
//!
//! POSIX drops all of a process's record locks on a file when any descriptor of that file is closed. So while the
//! process holds such a lock, and still has the file open elsewhere, a stream's descriptor is kept. Each later close of
//! a stream closes those whose reason has gone.

use std::fs::{self, File, Metadata};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, RawFd};
use std::os::unix::fs::MetadataExt;
use std::sync::Mutex;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;
use std::{io, process};

use rustix::fs::{OFlags, fcntl_getfl, fcntl_setfl};
use tollfree_fiber::lock;

static KEPT: Mutex<Vec<File>> = Mutex::new(Vec::new());
/// The process that has used `KEPT`, or zero. A forked child may find its parent's lock taken, and leaves the list
/// alone. Relaxed: the lock orders the list.
static KEEPER: AtomicU32 = AtomicU32::new(0);

/// Closes a file, now or once that drops no lock.
pub fn close(file: File) {
    if KEEPER.load(Relaxed) == 0 && is_held(file.as_fd()) {
        KEEPER.store(process::id(), Relaxed);
    }
    match KEEPER.load(Relaxed) {
        0 => drop(file),
        keeper if keeper == process::id() => {
            let mut kept = lock(&KEPT);
            kept.push(file);
            sweep(&mut kept);
        }
        _ if is_held(file.as_fd()) => std::mem::forget(file),
        _ => drop(file),
    }
}

/// Closes the kept descriptors that no longer protect a lock.
fn sweep(kept: &mut Vec<File>) {
    kept.retain(|file| is_held(file.as_fd()));
    if kept.is_empty() {
        return;
    }
    let Ok(entries) = fs::read_dir("/proc/thread-self/fd") else { return };
    let is_kept = |entry: &fs::DirEntry| {
        let number = entry.file_name().to_str().and_then(|name| name.parse::<RawFd>().ok());
        kept.iter().any(|file| Some(file.as_raw_fd()) == number)
    };
    let others = entries.flatten().filter(|entry| !is_kept(entry));
    let open: Vec<_> = others.filter_map(|entry| identity(fs::metadata(entry.path()))).collect();
    // Closing the program's last descriptor of a file is meant to unlock it.
    kept.retain(|file| identity(file.metadata()).is_some_and(|own| open.contains(&own)));
}

fn identity(about: io::Result<Metadata>) -> Option<(u64, u64)> {
    about.ok().map(|about| (about.dev(), about.ino()))
}

/// Duplicates `fd`. A duplicate that was kept is used again, so streams on a locked file do not pile descriptors up.
pub fn duplicate(fd: BorrowedFd<'_>) -> io::Result<File> {
    if KEEPER.load(Relaxed) == process::id() {
        let mut kept = lock(&KEPT);
        if let Some(index) = kept.iter().position(|file| is_duplicate(file, fd) == Ok(true)) {
            return Ok(kept.swap_remove(index));
        }
    }
    fd.try_clone_to_owned().map(File::from)
}

/// Duplicates share their flags, and `O_NONBLOCK` means nothing to a regular file. `kcmp` is often refused.
fn is_duplicate(kept: &File, fd: BorrowedFd<'_>) -> rustix::io::Result<bool> {
    let flags = fcntl_getfl(kept)?;
    if !kept.metadata().is_ok_and(|about| about.is_file()) || fcntl_getfl(fd)? != flags {
        return Ok(false);
    }
    fcntl_setfl(kept, flags ^ OFlags::NONBLOCK)?;
    let seen = fcntl_getfl(fd);
    fcntl_setfl(kept, flags)?;
    Ok(seen? != flags)
}

/// Whether this process holds a record lock on the file.
#[allow(unsafe_code)] // rustix has no `F_OFD_GETLK`.
pub fn is_held(fd: BorrowedFd<'_>) -> bool {
    // Unlike `F_GETLK`, this finds the process's own locks too. It reports only the first lock that it meets.
    let mut first = libc::flock { l_type: libc::F_WRLCK as _, l_whence: 0, l_start: 0, l_len: 0, l_pid: 0 };
    // SAFETY: the kernel reads and writes only `first`.
    let is_answered = unsafe { libc::fcntl(fd.as_raw_fd(), libc::F_OFD_GETLK, &raw mut first) } == 0;
    is_answered && first.l_type != libc::F_UNLCK as _ && (first.l_pid.cast_unsigned() == process::id() || is_listed(fd))
}

/// Looks for a line such as `1: POSIX ADVISORY READ 4242 fe:00:1317 0 EOF`. Reading the list takes milliseconds.
fn is_listed(fd: BorrowedFd<'_>) -> bool {
    let (Ok(locks), Ok(about)) = (fs::read_to_string("/proc/locks"), rustix::fs::fstat(fd)) else { return false };
    let holder = process::id().to_string();
    let inode = format!(":{}", about.st_ino);
    locks.lines().any(|line| {
        let words: Vec<_> = line.split_whitespace().collect();
        matches!(words[..], [_, "POSIX", _, _, pid, file, ..] if pid == holder && file.ends_with(&inode))
    })
}
