//! Whether so many threads queue for the CPUs that a little more work would hold this one up for long.
//!
//! The scheduler is fair. So a thread that works for a moment longer than the others then waits while each of them does.

use core::ffi::CStr;

use crate::text;

/// Among this many threads, a millisecond's work is followed by a wait of a tenth of a second.
const CROWD: u64 = 100;

/// Whether that many are ready to run on this host, and this thread has been getting no more than its share among them.
pub fn is_swamped() -> bool {
    let (load, schedule) = (c"/proc/loadavg", c"/proc/thread-self/schedstat");
    read(load, runnable).is_some_and(|count| count > CROWD) && read(schedule, competitors).is_some_and(|it| it > CROWD)
}

fn read(path: &CStr, parse: fn(&str) -> Option<u64>) -> Option<u64> {
    parse(text::read_text(path, &mut [0; 80])?)
}

fn runnable(load: &str) -> Option<u64> {
    load.split_whitespace().nth(3)?.split_once('/')?.0.parse().ok()
}

/// The time spent waiting for a CPU, over that spent on one.
fn competitors(schedule: &str) -> Option<u64> {
    let mut times = schedule.split_whitespace().map(|time| time.parse::<u64>().ok());
    let (running, waiting) = (times.next()??, times.next()??);
    waiting.checked_div(running)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_kernels_two_files_are_understood() {
        assert_eq!(
            (runnable("0.20 0.18 0.12 512/1080 11206\n"), competitors("2000 900000 17\n")),
            (Some(512), Some(450))
        );
        assert_eq!((runnable(""), competitors("0 0 0\n")), (None, None));
        assert!(read(c"/proc/loadavg", runnable) >= Some(1));
    }
}
