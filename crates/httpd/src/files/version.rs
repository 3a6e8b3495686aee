//! Tells the versions of an open file apart, so that no response holds bytes of two.
//!
//! Bytes belong to a version if `fstat` gave that version both before and after they were read. Two things could hide a
//! write from that rule, and both are waited out before the first read:
//!
//! - File times move once a tick, so a second write in the tick of the first leaves them as they are.
//! - A write sets the times first and copies its bytes afterwards, and a reader can overtake the copy.

use std::fs::{self, Metadata};
use std::io;
use std::os::fd::AsFd;
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;
use std::sync::{Mutex, PoisonError};
use std::time::Duration;

use rustix::fs::{SeekFrom, fstat, seek};
use rustix::time::{ClockId, clock_getres, clock_gettime};

const SECOND: i128 = 1_000_000_000;
/// The longest tick that a kernel can be built with.
const LONGEST_TICK: i128 = SECOND / 100;
/// One call writes at most 2 GiB, which no disk takes this long for.
const LONGEST_WRITE: i128 = 3600 * SECOND;

/// What `fstat` says of a file's content. Times are in nanoseconds since 1970.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Version {
    pub len: u64,
    modified: i128,
    /// Unlike the time of modification, this cannot be set back, as `cp -p` and many builds do.
    changed: i128,
    inode: u64,
    links: u64,
}

impl Version {
    pub fn from_metadata(metadata: &Metadata) -> Self {
        Self {
            len: metadata.len(),
            modified: nanoseconds(metadata.mtime(), metadata.mtime_nsec()),
            changed: nanoseconds(metadata.ctime(), metadata.ctime_nsec()),
            inode: metadata.ino(),
            links: metadata.nlink(),
        }
    }

    #[allow(clippy::useless_conversion, reason = "the fields' types depend on the architecture")]
    pub fn of(file: impl AsFd) -> io::Result<Self> {
        let stat = fstat(file)?;
        Ok(Self {
            len: stat.st_size as u64,
            modified: nanoseconds(stat.st_mtime, stat.st_mtime_nsec),
            changed: nanoseconds(stat.st_ctime, stat.st_ctime_nsec),
            inode: stat.st_ino,
            links: stat.st_nlink.into(),
        })
    }

    /// The time of modification in whole seconds, and never before 1970.
    pub fn modified_second(&self) -> u64 {
        (self.modified / SECOND).max(0) as u64
    }

    /// An entity tag without its quotes. The inode tells apart two files that were made in one tick.
    pub fn tag(&self) -> String {
        format!("{:x}-{:x}-{:x}-{:x}", self.inode, self.modified_second(), self.changed, self.len)
    }

    /// How long to wait until any further write is sure to change the file's times.
    pub fn time_until_stable(&self) -> Option<Duration> {
        let left = time_left_in_tick(self.changed, now())?;
        let tick = clock_getres(ClockId::RealtimeCoarse);
        Some(Duration::from_nanos((left + nanoseconds(tick.tv_sec, tick.tv_nsec)) as u64))
    }

    /// Whether the write that made this version could still be under way.
    pub fn is_recent(&self) -> bool {
        now() - self.changed < LONGEST_WRITE
    }
}

/// The coarse clock that file times are taken from.
fn now() -> i128 {
    let now = clock_gettime(ClockId::RealtimeCoarse);
    nanoseconds(now.tv_sec, now.tv_nsec)
}

fn nanoseconds(seconds: impl Into<i128>, fraction: impl Into<i128>) -> i128 {
    seconds.into() * SECOND + fraction.into()
}

/// A round time suggests a file system that rounds: FAT to two seconds, others to one second or to ten milliseconds.
fn time_left_in_tick(changed: i128, now: i128) -> Option<i128> {
    let rounding = match changed % SECOND {
        0 => 2 * SECOND,
        fraction if fraction % LONGEST_TICK == 0 => LONGEST_TICK,
        _ => 0,
    };
    // A time well ahead of the clock will not be given to the next write either.
    let left = changed + rounding - now;
    (0..=rounding + 2 * LONGEST_TICK).contains(&left).then_some(left)
}

/// Waits for a write or a rename that is under way.
///
/// Both hold the inode's lock, and so does `SEEK_DATA` on ext4, Btrfs and tmpfs. On XFS every read does. No file has
/// data at this offset, so the call fails and leaves the position alone.
pub fn wait_for_writer(file: impl AsFd) {
    let _ = seek(file, SeekFrom::Data(i64::MAX as u64));
}

/// Follows a file that is read in parts, and notices when its content changes.
pub struct Watch(Mutex<Seen>);

struct Seen {
    version: Version,
    /// The path that led to the file, for as long as it does.
    path: Option<PathBuf>,
}

impl Watch {
    pub fn new(version: Version, path: PathBuf) -> Self {
        Self(Mutex::new(Seen { version, path: Some(path) }))
    }

    /// Call this after a read. It fails unless the bytes are of the first version.
    pub fn check(&self, file: impl AsFd) -> io::Result<()> {
        let mut seen = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        if Version::of(&file)? == seen.version {
            return Ok(());
        }
        wait_for_writer(&file);
        let (before, after) = (seen.version, Version::of(&file)?);
        // Renaming, replacing, linking and removing move the time of change too, and leave the content alone.
        let leads_elsewhere = |path: &mut PathBuf| !fs::metadata(path).is_ok_and(|found| found.ino() == after.inode);
        let has_moved = seen.path.take_if(leads_elsewhere).is_some();
        if (before.len, before.modified) != (after.len, after.modified) || (before.links == after.links && !has_moved) {
            return Err(io::Error::other("the file changed while it was being sent"));
        }
        seen.version = after;
        Ok(())
    }
}

#[test]
fn a_file_is_unstable_until_the_clock_has_left_its_tick() {
    let (whole, exact) = (1000 * SECOND, 1000 * SECOND + 123);
    for (changed, age, left) in [
        (exact, 0, Some(0)),
        (exact, 1, None),
        (exact, -5000, Some(5000)),
        (exact, -SECOND, None),
        (whole + LONGEST_TICK, 1, Some(LONGEST_TICK - 1)),
        (whole, SECOND, Some(SECOND)),
        (whole, 2 * SECOND + 1, None),
    ] {
        assert_eq!(time_left_in_tick(changed, changed + age), left, "{changed} at an age of {age}");
    }
}
