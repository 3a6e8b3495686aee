//! Handlers and masks.

use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, OnceLock, mpsc};
use std::thread;

use tollfree::mem::Handler;

use crate::support::*;

#[test]
fn each_region_has_its_own_handler_which_sees_the_bytes() {
    let (_dog, pairs, (report, reports)) = (watchdog(), [pair(8), pair(8)], mpsc::channel());
    let _handlers = [0, 1].map(|index| {
        let report = report.clone();
        pairs[index].0.handle(move |region, _| report.send((index, region.load(0).unwrap())).unwrap()).unwrap()
    });
    for (index, value) in [(1, 11_u64), (0, 22)] {
        pairs[index].1.notify(0, &value.to_le_bytes(), 0).unwrap();
        assert_eq!(reports.recv().unwrap(), (index, value));
    }
}

#[test]
fn masks_nest_and_lose_nothing_even_in_a_flood() {
    let (_dog, (region, import), (report, reports)) = (watchdog(), pair(8), mpsc::channel());
    let handler = region.handle(move |_, taken| report.send(taken.unwrap().word()).unwrap()).unwrap();
    let (outer, inner) = (handler.mask().unwrap(), handler.mask().unwrap());
    (0..QUEUE).for_each(|word| import.notify(0, &[], word).unwrap());
    drop(inner);
    waits(|| import.notify(0, &[], QUEUE));
    assert!(reports.try_recv().is_err());
    drop(outer);
    import.notify(0, &[], QUEUE).unwrap();
    assert!(reports.iter().take(QUEUE as usize + 1).eq(0..=QUEUE));
}

#[test]
fn the_handler_never_runs_under_a_mask() {
    const COUNT: u64 = 20_000;
    let (_dog, (region, import), (report, reports)) = (watchdog(), pair(8), mpsc::channel());
    let masked = Arc::new(AtomicBool::new(false));
    let seen = masked.clone();
    let handler = region.handle(move |_, taken| report.send((taken.unwrap().word(), seen.load(SeqCst))).unwrap());
    let handler = handler.unwrap();
    let sender = thread::spawn(move || (0..COUNT).for_each(|word| import.notify(0, &[], word).unwrap()));
    while !sender.is_finished() {
        let mask = handler.mask().unwrap();
        masked.store(true, SeqCst);
        thread::yield_now();
        masked.store(false, SeqCst);
        drop(mask);
        thread::sleep(std::time::Duration::from_micros(50));
    }
    assert!(reports.iter().take(COUNT as usize).eq((0..COUNT).map(|word| (word, false))));
}

#[test]
fn masking_waits_for_a_call_in_progress_but_not_for_itself() {
    let (_dog, (region, import)) = (watchdog(), pair(8));
    let ((report, reports), (release, released)) = (mpsc::channel(), mpsc::channel::<()>());
    let handler = Arc::new(OnceLock::<Handler>::new());
    let own = Arc::downgrade(&handler);
    let function = move |_: &_, _| {
        report.send(own.upgrade().unwrap().get().unwrap().mask().is_ok()).unwrap();
        let _ = released.recv();
    };
    let handler = handler.get_or_init(|| region.handle(function).unwrap());
    import.notify(0, &[], 0).unwrap();
    assert!(reports.recv().unwrap());
    waits(|| handler.mask());
    drop(release);
    import.notify(0, &[], 0).unwrap();
    assert!(reports.recv().unwrap(), "the mask that timed out is gone");
}

#[test]
fn a_handler_outlives_its_panic_and_leaves_the_rest_when_removed() {
    let (_dog, (region, import), (report, reports)) = (watchdog(), pair(8), mpsc::channel());
    let handler = region.handle(move |_, taken| match taken.unwrap().word() {
        0 => std::panic::resume_unwind(Box::new("on purpose")),
        word => report.send(word).unwrap(),
    });
    (0..2).for_each(|word| import.notify(0, &[], word).unwrap());
    assert_eq!(reports.recv().unwrap(), 1);
    drop(handler);
    import.notify(0, &[], 2).unwrap();
    assert!(reports.recv().is_err() && region.wait().unwrap().word() == 2);
}
