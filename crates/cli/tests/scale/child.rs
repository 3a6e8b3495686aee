//! Running a test's work in a process of its own, whose CPU time and memory can be capped and counted.

#![allow(unsafe_code)] // rustix has no `getrusage`.

use std::process::{self, Command};
use std::{env, mem, thread};

use rustix::process::{Resource, Rlimit, setrlimit};

use crate::support::run;

const SIZE: &str = "SCALE_SIZE";
const REPORT: &str = "used:";

/// Runs the calling test again, with this size. Returns its microseconds of CPU time and its peak KiB.
fn measure(size: usize) -> [i64; 2] {
    let mut again = Command::new(env::current_exe().unwrap());
    again.args([thread::current().name().unwrap(), "--exact", "--include-ignored", "--nocapture"]);
    let output = run(again.env(SIZE, size.to_string()));
    let figures = output.split_once(REPORT).unwrap().1.split_whitespace().map(|word| word.parse().unwrap());
    Vec::from_iter(figures).try_into().unwrap()
}

/// In the second process, this does the work and exits.
fn play_child(work: impl FnOnce(usize)) {
    let Ok(size) = env::var(SIZE) else { return };
    work(size.parse().unwrap());
    let usages = [libc::RUSAGE_SELF, libc::RUSAGE_CHILDREN].map(|who| {
        // SAFETY: the structure is plain integers, and the kernel writes one.
        unsafe {
            let mut usage: libc::rusage = mem::zeroed();
            assert_eq!(libc::getrusage(who, &mut usage), 0);
            usage
        }
    });
    let times = usages.iter().flat_map(|usage| [usage.ru_utime, usage.ru_stime]);
    let time: i64 = times.map(|time| time.tv_sec * 1_000_000 + time.tv_usec).sum();
    println!("{REPORT} {time} {}", usages[0].ru_maxrss + usages[1].ru_maxrss);
    process::exit(0);
}

/// Does the work with at most 512 MiB of private memory, stacks included, and 20 seconds of CPU time.
pub fn capped(work: impl FnOnce()) {
    play_child(|_| {
        for (resource, most) in [(Resource::Data, 512 << 20), (Resource::Cpu, 20)] {
            setrlimit(resource, Rlimit { current: Some(most), maximum: Some(most) }).unwrap();
        }
        work();
    });
    measure(0);
}

/// Does the work at its usual size and at ten times that.
///
/// A cost that goes with the square would grow a hundredfold. CPU time varies with caches and neighbours, so it may
/// grow thirtyfold, and has three tries.
pub fn tenfold(usual: usize, work: impl FnOnce(usize)) {
    play_child(work);
    let is_in_proportion = |_| {
        let [[time, memory], [more_time, more_memory]] = [usual, 10 * usual].map(measure);
        println!("{time} µs and {memory} KiB, and then {more_time} µs and {more_memory} KiB");
        assert!(more_memory <= 11 * memory, "memory grows faster than the job");
        more_time <= 30 * time
    };
    assert!((0..3).any(is_in_proportion), "CPU time grows faster than the job");
}
