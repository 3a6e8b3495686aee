//! Transfer redirection: in time, half-way and late.

use std::io::ErrorKind;
use std::ops::Range;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::{Duration, Instant};

use tollfree::mem::{Access, Import, Region};

use crate::support::*;

const LARGE: usize = 2 << 20;

/// `message`, but only inside or only outside `run`.
fn split(message: &[u8], run: Range<usize>) -> (Vec<u8>, Vec<u8>) {
    let (mut inside, mut outside) = (vec![0; message.len()], message.to_vec());
    inside[run.clone()].swap_with_slice(&mut outside[run]);
    (inside, outside)
}

#[test]
fn in_time_the_bytes_skip_the_default_buffer() {
    let ((region, import), (destination, _imported)) = (pair(100_000), pair(100_000));
    let (message, mut redirect) = (pattern(1, 100_000), region.redirect(10..90_000, &destination, 10).unwrap());
    import.send(0, &message).unwrap();
    assert_eq!(redirect.finish().unwrap(), 10..90_000);
    assert!((contents(&destination), contents(&region)) == split(&message, 10..90_000));
}

#[test]
fn late_nothing_is_redirected_and_gather_copies_it() {
    let (region, import) = pair(16);
    import.send(1, b"abc").unwrap();
    let mut redirect = region.redirect(0..8, &region, 8).unwrap();
    import.send(4, b"de").unwrap();
    assert_eq!(redirect.gather(1..6).unwrap(), 4..6);
    assert_eq!(contents(&region), b"\0abc\0\0\0\0\0abcde\0\0");

    import.send(0, b"xy").unwrap();
    assert!(region.redirect(0..8, &region, 8).unwrap().gather(0..2).unwrap().is_empty());
    assert_eq!(&contents(&region)[8..11], b"xyb");
}

#[test]
fn a_post_takes_one_run_and_a_dropped_one_takes_none() {
    let (region, import) = pair(16);
    let mut redirect = region.redirect(0..8, &region, 8).unwrap();
    [(0, b"ab"), (2, b"cd"), (0, b"AB"), (4, b"EF")].iter().for_each(|&(at, bytes)| import.send(at, bytes).unwrap());
    assert_eq!(redirect.finish().unwrap(), 0..4);
    drop(region.redirect(0..8, &region, 8).unwrap());
    import.send(6, b"GH").unwrap();
    assert_eq!(contents(&region), b"AB\0\0EFGHabcd\0\0\0\0");
}

#[test]
fn one_send_can_cross_several_posts() {
    let (region, import) = pair(16);
    let mut posts = [(5..7, 8), (1..3, 12)].map(|(buffer, offset)| region.redirect(buffer, &region, offset).unwrap());
    import.send(0, b"abcdefgh").unwrap();
    assert_eq!(posts.each_mut().map(|post| post.finish().unwrap()), [5..7, 1..3]);
    assert_eq!(contents(&region), b"a\0\0de\0\0hfg\0\0bc\0\0");
}

#[test]
fn a_sender_that_has_not_imported_the_destination_uses_the_default_buffer() {
    let ((region, import), (destination, _)) = (pair(4), exported(4, Access::ReadWrite));
    let mut redirect = region.redirect(0..4, &destination, 0).unwrap();
    import.send(0, b"abcd").unwrap();
    assert!(redirect.finish().unwrap().is_empty());
    assert_eq!((contents(&region), contents(&destination)), (b"abcd".to_vec(), vec![0; 4]));
}

#[test]
fn bad_posts_are_explained() {
    let (region, other) = (pair(100).0, pair(100).0);
    fails(region.redirect(90..101, &other, 0), ErrorKind::InvalidInput, "out of bounds");
    fails(region.redirect(0..10, &other, 91), ErrorKind::InvalidInput, "out of bounds");
    fails(region.redirect(5..5, &other, 0), ErrorKind::InvalidInput, "empty");
    fails(region.redirect(0..10, &region, 9), ErrorKind::InvalidInput, "overlaps");
    let read_only = Region::new(10, Access::Read).unwrap();
    fails(region.redirect(0..10, &read_only, 0), ErrorKind::ReadOnlyFilesystem, "read-only");

    let mut posts: Vec<_> = (0..32).map(|at| region.redirect(at..at + 1, &other, at).unwrap()).collect();
    fails(region.redirect(31..33, &region, 50), ErrorKind::InvalidInput, "overlaps 31..32");
    fails(region.redirect(40..41, &region, 50), ErrorKind::QuotaExceeded, "source of 32");
    fails(other.redirect(40..41, &other, 50), ErrorKind::QuotaExceeded, "destination of 32");
    fails(posts[0].gather(0..2), ErrorKind::InvalidInput, "not inside");
    posts[0].finish().unwrap();
    region.redirect(40..41, &other, 50).unwrap().finish().unwrap();
}

/// The receiver posts at three moments that it can only aim for, and may also finish while the sender still copies.
#[test]
fn under_real_races_the_report_is_exact_in_all_three_cases() {
    let sender = role(|names| {
        let [region, _destination, orders] = [0, 1, 2].map(|index| Import::open(&format!("{names}-{index}")).unwrap());
        let mut order = [0; 8];
        for round in 1.. {
            let message = pattern(round, LARGE);
            eventually(|| orders.fetch(0, &mut order).is_ok() && u64::from_le_bytes(order) == round);
            region.notify(0, &message, round).unwrap();
        }
    });
    let (_dog, names) = (watchdog(), name());
    let regions = [LARGE, LARGE, 8].map(|len| Region::new(len, Access::ReadWrite).unwrap());
    (0..3).for_each(|index| regions[index].export(&format!("{names}-{index}")).unwrap());
    let (_sender, [region, destination, orders]) = (sender.start(&names), &regions);

    let (zeros, mut seen, mut round) = (vec![0; LARGE], [0; 4], 0);
    while seen.iter().any(|&count| count < 3) {
        round += 1;
        [region, destination].iter().for_each(|region| region.write(0, &zeros).unwrap());
        // Where both share a CPU, only waking from a sleep can interrupt the sender's copy.
        let pause = Duration::from_micros(if round % 8 < 4 { 0 } else { 30 });
        let await_bytes = |region: &Region, at| {
            while region.load(at).unwrap() == 0 {
                std::thread::sleep(pause);
            }
        };
        let post = || region.redirect(0..LARGE, destination, 0).unwrap();
        let early = (round % 2 == 0).then(post);
        orders.store(0, round).unwrap();
        let mut redirect = early.unwrap_or_else(|| {
            await_bytes(region, if round % 4 == 1 { 0 } else { LARGE - 8 });
            post()
        });
        let cut_short = (round % 4 == 2).then(|| {
            await_bytes(destination, 0);
            (redirect.finish().unwrap(), contents(destination))
        });
        assert_eq!(region.wait().unwrap().word(), round);

        let (run, message) = (redirect.finish().unwrap(), pattern(round, LARGE));
        assert!((contents(destination), contents(region)) == split(&message, run.clone()), "{run:?} is not the truth");
        assert!(cut_short.is_none_or(|then| then == (run.clone(), contents(destination))), "a write came after finish");
        redirect.gather(0..LARGE).unwrap();
        assert!(contents(destination) == message);
        let [late, in_time, half_way, cut] = [0, 1, 2, 3];
        seen[match (run.start, run.end) {
            _ if run.is_empty() => late,
            (0, LARGE) => in_time,
            (_, LARGE) => half_way,
            _ => cut,
        }] += 1;
    }
}

/// Sends a message, and lingers in the middle of its second piece.
fn stall_mid_copy(name: &str) {
    static PAGE: AtomicUsize = AtomicUsize::new(0);
    extern "C" fn stay(_: i32) {
        linger();
        // SAFETY: as below.
        unsafe { libc::mprotect(PAGE.load(Relaxed) as *mut _, 4096, libc::PROT_READ | libc::PROT_WRITE) };
    }
    let (import, message) = (Import::open(name).unwrap(), pattern(1, LARGE));
    let _destination = Import::open(&format!("{name}-destination"));
    PAGE.store((message.as_ptr().addr() + 80_000).next_multiple_of(4096), Relaxed);
    // SAFETY: the page is inside the message, and the fault interrupts nothing but a copy.
    unsafe {
        libc::signal(libc::SIGSEGV, stay as *const () as usize);
        assert_eq!(libc::mprotect(PAGE.load(Relaxed) as *mut _, 4096, libc::PROT_NONE), 0);
    }
    fails(import.send(0, &message), ErrorKind::BrokenPipe, "unexported");
}

#[test]
fn unexporting_the_source_under_a_stalled_sender_gives_no_false_report() {
    let (sender, _dog) = (role(stall_mid_copy), watchdog());
    let ((region, name), destination) =
        (exported(LARGE, Access::ReadWrite), Region::new(LARGE, Access::ReadWrite).unwrap());
    destination.export(&format!("{name}-destination")).unwrap();
    let mut redirect = region.redirect(0..LARGE, &destination, 0).unwrap();
    let mut sender = sender.start(&name);
    sender.await_signal();
    region.unexport().unwrap();
    fails(redirect.finish(), ErrorKind::BrokenPipe, "may yet write");
    sender.finish();
    assert!(contents(&destination)[128 << 10..].iter().all(|&byte| byte == 0), "it took no further piece");
}

#[test]
fn a_sender_that_stops_mid_copy_delays_the_receiver_only_until_it_dies() {
    let sender = role(stall_mid_copy);
    let (_dog, (region, name)) = (watchdog(), exported(2 * LARGE, Access::ReadWrite));
    let mut redirect = region.redirect(0..LARGE, &region, LARGE).unwrap();
    let mut sender = sender.start(&name);
    sender.await_signal();
    waits(|| redirect.finish());

    let killer = std::thread::spawn(|| sender.kill());
    let run = tollfree::with_deadline(Instant::now() + Duration::from_secs(100), || redirect.finish()).unwrap();
    killer.join().unwrap();
    assert_eq!(run, 0..64 << 10);
    assert!(contents(&region)[LARGE..][run.clone()] == pattern(1, LARGE)[run]);

    let mut again = region.redirect(0..LARGE, &region, LARGE).unwrap();
    Import::open(&name).unwrap().send(0, b"next").unwrap();
    assert_eq!(again.finish().unwrap(), 0..4);
}
