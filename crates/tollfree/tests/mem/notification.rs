//! Polling, waiting, the descriptor, and pushing back.

use std::collections::HashMap;
use std::io::ErrorKind;
use std::os::fd::AsFd;
use std::thread;

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use tollfree::mem::{Access, Import, Region};

use crate::support::*;

fn is_readable(region: &Region, timeout: Option<&Timespec>) -> bool {
    poll(&mut [PollFd::new(&region.as_fd(), PollFlags::IN)], timeout).unwrap() == 1
}

#[test]
fn a_notification_has_its_range_word_and_sender() {
    let (_dog, (region, name)) = (watchdog(), exported(64, Access::ReadWrite));
    let (one, other) = (Import::open(&name).unwrap(), Import::open(&name).unwrap());
    one.send(0, b"quiet").unwrap();
    assert_eq!(region.poll().unwrap(), None);
    waits(|| region.wait());

    one.notify(10, b"abc", u64::MAX).unwrap();
    let first = region.poll().unwrap().unwrap();
    assert_eq!((first.range(), first.word()), (10..13, u64::MAX));
    assert_eq!(first.sender().process(), Some(std::process::id()));
    assert_eq!(first.sender().user(), Some(rustix::process::geteuid().as_raw()));
    other.notify(64, &[], 0).unwrap();
    drop(other);
    let second = region.wait().unwrap();
    assert!(second.range() == (64..64) && second.sender() != first.sender());
    waits(|| region.wait());
}

#[test]
fn a_flood_pushes_back_on_its_sender_alone() {
    let (_dog, (region, name)) = (watchdog(), exported(8, Access::ReadWrite));
    let (flood, other) = (Import::open(&name).unwrap(), Import::open(&name).unwrap());
    (0..QUEUE).for_each(|word| flood.notify(0, &[], word).unwrap());
    waits(|| flood.notify(0, b"too many", 0));
    assert_eq!(region.load(0).unwrap(), 0);

    other.notify(0, &[], u64::MAX).unwrap();
    thread::scope(|scope| {
        scope.spawn(|| (QUEUE..3 * QUEUE).for_each(|word| flood.notify(0, &[], word).unwrap()));
        let_others_sleep();
        let mut words: Vec<_> = (0..=3 * QUEUE).map(|_| region.wait().unwrap().word()).collect();
        assert!(words[..2].contains(&u64::MAX), "importers take turns");
        words.retain(|&word| word != u64::MAX);
        assert!(words.into_iter().eq(0..3 * QUEUE));
    });
}

#[test]
fn notifications_from_many_processes_come_in_order_and_after_their_bytes() {
    const EACH: u64 = 20_000;
    let sender = role(|argument| {
        let (name, offset) = argument.split_once(' ').unwrap();
        let import = Import::open(name).unwrap();
        (1..=EACH).for_each(|word| import.notify(offset.parse().unwrap(), &word.to_le_bytes(), word).unwrap());
    });
    let (_dog, (region, name)) = (watchdog(), exported(24, Access::ReadWrite));
    let senders = [0, 8, 16].map(|offset| sender.start(&format!("{name} {offset}")));
    let mut last = HashMap::new();
    for _ in 0..3 * EACH {
        let notification = region.wait().unwrap();
        assert_eq!(last.insert(notification.sender(), notification.word()).unwrap_or(0) + 1, notification.word());
        assert!(region.load(notification.range().start).unwrap() >= notification.word());
    }
    senders.into_iter().for_each(Child::finish);
    assert_eq!(region.poll().unwrap(), None);
}

#[test]
fn importers_that_come_notify_and_go_take_up_no_seats() {
    let (_dog, (region, name)) = (watchdog(), exported(8, Access::ReadWrite));
    (0..1500).for_each(|word| Import::open(&name).unwrap().notify(0, &[], word).unwrap());
    let mut words: Vec<_> = std::iter::from_fn(|| region.poll().unwrap()).map(|taken| taken.word()).collect();
    words.sort();
    assert!(words.into_iter().eq(0..1500));
}

#[test]
fn none_is_lost_however_many_the_departed_leave() {
    let (_dog, (region, name)) = (watchdog(), exported(8, Access::ReadWrite));
    for _ in 0..10 {
        let import = Import::open(&name).unwrap();
        (0..QUEUE).for_each(|word| import.notify(0, &[], word).unwrap());
    }
    let mut next = HashMap::new();
    while let Some(taken) = region.poll().unwrap() {
        assert_eq!(next.insert(taken.sender(), taken.word() + 1).unwrap_or(0), taken.word());
    }
    assert_eq!(next.into_values().collect::<Vec<_>>(), [QUEUE; 10]);
}

#[test]
fn several_waiters_each_take_different_ones_and_all_wake_at_an_unexport() {
    let (_dog, (region, import)) = (watchdog(), pair(8));
    let take_all = || {
        let mut words = Vec::new();
        let ended = (0..).try_for_each(|_| region.wait().map(|notification| words.push(notification.word())));
        fails(ended, ErrorKind::BrokenPipe, "unexported");
        words
    };
    let mut words: Vec<_> = thread::scope(|scope| {
        let waiters = [(); 4].map(|()| scope.spawn(take_all));
        for word in 0..2000 {
            import.notify(0, &[], word).unwrap();
            if word % 500 == 499 {
                let_others_sleep();
            }
        }
        region.unexport().unwrap();
        waiters.into_iter().flat_map(|waiter| waiter.join().unwrap()).collect()
    });
    words.sort();
    assert!(words.into_iter().eq(0..2000));
}

#[test]
fn the_descriptor_is_readable_until_everything_was_taken() {
    let (_dog, (region, import)) = (watchdog(), pair(8));
    let now = Some(&Timespec { tv_sec: 0, tv_nsec: 0 });
    import.notify(0, &[], 0).unwrap();
    assert!(is_readable(&region, now) && region.wait().is_ok());
    for _ in 0..3 {
        assert!(region.poll().unwrap().is_none() && !is_readable(&region, now));
        (0..2).for_each(|word| import.notify(0, &[], word).unwrap());
        (0..2).for_each(|word| assert!(is_readable(&region, now) && region.poll().unwrap().unwrap().word() == word));
    }
}

#[test]
fn an_event_loop_misses_no_wake_up_even_from_later_importers() {
    const ROUNDS: u64 = 3000;
    let (_dog, (region, name)) = (watchdog(), exported(8, Access::ReadWrite));
    let (back, reply) = pair(8);
    thread::scope(|scope| {
        scope.spawn(|| {
            let mut import = None;
            for word in 0..ROUNDS {
                import.take_if(|_| word % 100 == 0);
                import.get_or_insert_with(|| Import::open(&name).unwrap()).notify(0, &[], word).unwrap();
                assert_eq!(back.wait().unwrap().word(), word);
            }
        });
        let mut count = 0;
        while count < ROUNDS && is_readable(&region, None) {
            while let Some(notification) = region.poll().unwrap() {
                reply.notify(0, &[], notification.word()).unwrap();
                count += 1;
            }
        }
    });
}
