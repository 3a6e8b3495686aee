//! Sequential file streams. A transfer is known to have been direct if it left the page cache without the file.

mod reading;
mod writing;

use std::fs::{self, File};
use std::io::{self, Write};
use std::os::fd::AsRawFd;
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;
use std::sync::LazyLock;
use std::{env, ptr, thread};

use rustix::fs::{Advice, fadvise};
use tempfile::{NamedTempFile, TempDir};

const MIB: usize = 1 << 20;

/// Bytes in which no two pages are alike.
static BYTES: LazyLock<Vec<u8>> = LazyLock::new(|| {
    let mut bytes = crate::support::pattern(4096).repeat(72 * MIB / 4096);
    bytes.chunks_mut(4096).zip(0_u32..).for_each(|(page, number)| page[..4].copy_from_slice(&number.to_le_bytes()));
    bytes
});

/// A file with the first `length` of `BYTES`, on a disk and not in the page cache.
fn cold(length: usize) -> NamedTempFile {
    let mut file = NamedTempFile::new_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
    file.write_all(&BYTES[..length]).unwrap();
    file.as_file().sync_all().unwrap();
    fadvise(&file, 0, None, Advice::DontNeed).unwrap();
    file
}

fn cached_bytes(path: &Path) -> usize {
    let file = File::open(path).unwrap();
    let length = file.metadata().unwrap().len() as usize;
    let mut pages = vec![0; length.div_ceil(rustix::param::page_size())];
    // SAFETY: nothing reads the new mapping, and `pages` has a byte for each of its pages.
    unsafe {
        let mapping = libc::mmap(ptr::null_mut(), length, libc::PROT_READ, libc::MAP_SHARED, file.as_raw_fd(), 0);
        assert_eq!(libc::mincore(mapping, length, pages.as_mut_ptr()), 0);
        libc::munmap(mapping, length);
    }
    pages.iter().filter(|&&page| page & 1 == 1).count() * rustix::param::page_size()
}

/// Reports the calling test as skipped unless `present`, and then it is to return.
fn needs(what: &str, present: bool) -> bool {
    if !present {
        assert!(env::var_os("CI").is_none_or(|ci| ci != "true"), "this test needs {what}");
        let _ = writeln!(io::stderr(), "{}: SKIPPED: it needs {what}", thread::current().name().unwrap_or("a test"));
    }
    present
}

fn needs_direct_io() -> bool {
    let file = cold(4096);
    let is_allowed = File::options().read(true).custom_flags(libc::O_DIRECT).open(&file).is_ok();
    needs("direct I/O in the target folder", is_allowed && cached_bytes(file.path()) == 0)
}

/// Runs `test` on a thread that alone sees a new file system, in the folder that it is given.
fn on_own(kind: &std::ffi::CStr, options: &std::ffi::CStr, test: impl FnOnce(&Path) + Send) {
    let folder = TempDir::new().unwrap();
    let path = std::ffi::CString::new(folder.path().to_str().unwrap()).unwrap();
    crate::support::refusing(&[], || {
        // SAFETY: the strings last for the calls, which change only this thread's view of the mounts.
        let is_mounted = unsafe {
            libc::unshare(libc::CLONE_NEWNS) == 0
                && libc::mount(ptr::null(), c"/".as_ptr(), ptr::null(), libc::MS_REC | libc::MS_PRIVATE, ptr::null())
                    == 0
                && libc::mount(kind.as_ptr(), path.as_ptr(), kind.as_ptr(), 0, options.as_ptr().cast()) == 0
        };
        if needs("the right to mount", is_mounted) {
            test(folder.path());
        }
    });
}

#[track_caller]
fn assert_holds(path: impl AsRef<Path>, expected: &[u8]) {
    assert_same(&fs::read(path).unwrap(), expected);
}

#[track_caller]
fn assert_same(found: &[u8], expected: &[u8]) {
    assert_eq!(found.len(), expected.len());
    assert!(found == expected, "they differ at {:?}", found.iter().zip(expected).position(|(one, other)| one != other));
}

/// rustdoc does not list the first conversion for a re-exported type, so the API check cannot see it.
#[test]
fn a_file_converts_to_and_from_a_descriptor() {
    let fd = std::os::fd::OwnedFd::from(tollfree::fs::File::open("/").unwrap());
    assert!(tollfree::fs::File::from(fd).metadata().unwrap().is_dir());
}
