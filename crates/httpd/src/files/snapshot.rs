//! Picks the version of a file that a request gets, also while the file is being written.

use std::fs::File;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::io::{self, ErrorKind, IoSliceMut};
use std::thread;

use rustix::io::{ReadWriteFlags, pread, preadv2, retry_on_intr};

use super::Reach;
use super::version::{Version, wait_for_writer};

/// A file up to this size is read whole. A larger one is read as it is sent.
const SMALL: u64 = 128 << 10;
/// How often a file that keeps changing is tried before its request is refused.
const ATTEMPTS: usize = 3;

/// A version that no write can change unnoticed, with its bytes if it is small.
pub struct Snapshot {
    pub version: Version,
    /// The entity tag, with its quotes.
    pub tag: String,
    pub body: Option<Vec<u8>>,
}

impl Snapshot {
    /// `version` is what the file had when it was opened.
    pub fn take(file: &File, mut version: Version, reach: Reach) -> io::Result<Self> {
        let mut last_body = None;
        for _ in 0..ATTEMPTS {
            let delay = version.time_until_stable();
            match (delay, reach) {
                (None, _) => {}
                (Some(_), Reach::Memory) => return Err(ErrorKind::WouldBlock.into()),
                (Some(delay), Reach::Disk) => thread::sleep(delay),
            }
            if version.is_recent() {
                wait_for_writer(file);
            }
            let body = (version.len <= SMALL).then(|| read_whole(file, version.len, reach)).transpose()?;
            // A large file is checked after each part that is read.
            let after = if body.is_none() && delay.is_none() { version } else { Version::of(file)? };
            if after == version {
                return Ok(Self { version, tag: format!("\"{}\"", version.tag()), body });
            }
            (version, last_body) = (after, body);
        }
        // A small file that is written all the time, such as a log, is taken as it stands between two equal reads.
        // Its times do not identify those bytes, so the tag covers them too.
        for _ in 0..ATTEMPTS {
            wait_for_writer(file);
            let Some(body) = last_body.filter(|_| version.len <= SMALL) else { break };
            version = Version::of(file)?;
            let again = read_whole(file, version.len.min(SMALL), reach)?;
            if again == body && again.len() as u64 == version.len {
                let hash = BuildHasherDefault::<DefaultHasher>::new().hash_one(&body);
                return Ok(Self { version, tag: format!("\"{}-{hash:x}\"", version.tag()), body: Some(body) });
            }
            last_body = Some(again);
        }
        Err(ErrorKind::ResourceBusy.into())
    }
}

/// Up to `len` bytes from the start of the file.
fn read_whole(file: &File, len: u64, reach: Reach) -> io::Result<Vec<u8>> {
    let mut body = vec![0; len as usize];
    if reach == Reach::Disk {
        let mut filled = 0;
        while let count @ 1.. = retry_on_intr(|| pread(file, &mut body[filled..], filled as u64))? {
            filled += count;
        }
        body.truncate(filled);
    } else if preadv2(file, &mut [IoSliceMut::new(&mut body)], 0, ReadWriteFlags::NOWAIT)? < len as usize {
        return Err(ErrorKind::WouldBlock.into());
    }
    Ok(body)
}
