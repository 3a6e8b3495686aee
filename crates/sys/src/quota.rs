//! Whether the process's control group leaves CPU time to spin with.

use core::ffi::CStr;
use core::sync::atomic::AtomicU8;
use core::sync::atomic::Ordering::Relaxed;

use crate::text;

const UNKNOWN: u8 = 0;
const AMPLE: u8 = 1;
const SMALL: u8 = 2;

/// A longer line is cut, which hides only the innermost groups on its path.
const LONGEST_LINE: usize = 1024;

/// Under a quota of less than two CPUs, a spinner spends time that its peer, or it itself, will be throttled for.
#[inline]
pub fn is_small() -> bool {
    static FINDING: AtomicU8 = AtomicU8::new(UNKNOWN);
    // Relaxed: threads that race all find the same.
    if FINDING.load(Relaxed) == UNKNOWN {
        FINDING.store(if is_small_for(c"/proc/self/cgroup") { SMALL } else { AMPLE }, Relaxed);
    }
    FINDING.load(Relaxed) == SMALL
}

/// Like [`is_small`], for the process whose control groups this file lists.
#[cold]
pub fn is_small_for(groups: &CStr) -> bool {
    let mut found = false;
    let listed = text::for_each_line(groups, &mut [0; LONGEST_LINE], |line| {
        found = found || str::from_utf8(line).is_ok_and(has_small_quota);
    });
    found || listed.is_err() && has_small_quota("0::/")
}

/// Whether the group on one line of `/proc/PID/cgroup`, or a group above it, has a small quota.
fn has_small_quota(line: &str) -> bool {
    let Some((controllers, group)) = line.split_once(':').and_then(|(_, rest)| rest.split_once(':')) else {
        return false;
    };
    let mut ancestors = core::iter::successors(Some(group), |group| Some(group.rsplit_once('/')?.0));
    if controllers.is_empty() {
        ancestors.any(|group| is_under_two(number("", group, "cpu.max", 0), number("", group, "cpu.max", 1)))
    } else {
        let value = |group, file| number("/cpu", group, file, 0);
        controllers.split(',').any(|name| name == "cpu")
            && ancestors.any(|group| is_under_two(value(group, "cpu.cfs_quota_us"), value(group, "cpu.cfs_period_us")))
    }
}

fn is_under_two(quota: Option<u64>, period: Option<u64>) -> bool {
    quota.zip(period).is_some_and(|(quota, period)| quota / 2 < period)
}

fn number(mount: &str, group: &str, file: &str, field: usize) -> Option<u64> {
    let (mut path, mut text) = ([0; LONGEST_LINE + 64], [0; 64]);
    let path = text::format(&mut path, format_args!("/sys/fs/cgroup{mount}{group}/{file}\0"));
    text::read_text(CStr::from_bytes_with_nul(path).ok()?, &mut text)?.split_whitespace().nth(field)?.parse().ok()
}
