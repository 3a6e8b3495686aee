//! The pages that `stat`, `ctl` and `trace` read, with any word changed while both sides use them.
//!
//! Neither the reader nor the process may panic, and the reader's work must stay bounded.

#![no_main]

use std::mem::offset_of;

use arbitrary::Arbitrary;
use tollfree_fuzz::Scribble;
use tollfree_observe::group::Group;
use tollfree_observe::trace::{EVENTS, Kind, Reader, THREADS, ThreadRing as Seat, Trace};
use tollfree_observe::{Counter, Layout, Page, Snapshot, Sockets};

#[derive(Debug, Arbitrary)]
enum Step {
    /// The pages are megabytes long, so a word is counted from one of the places that matter.
    Scribble {
        landmark: u8,
        word: u16,
        scribble: Scribble,
    },
    /// What the process does.
    Use(u32),
    Read,
}

/// `exercise` uses the page as its process does, and `inspect` as a command does.
fn fuzz<T: Layout>(
    steps: &[Step],
    landmarks: &[usize],
    trace: impl Fn(&T) -> &Trace,
    exercise: impl Fn(&T, u32),
    inspect: impl Fn(&T),
) {
    let (page, file) = Page::<T>::create().unwrap();
    let (mut reader, mut seat) = (Reader::new(trace(&page)), Seat::default());
    reader.lease(u64::MAX);
    for step in steps.iter().take(24) {
        match *step {
            Step::Scribble { landmark, word, scribble } => {
                scribble.apply(&file, landmarks[usize::from(landmark) % landmarks.len()] + 4 * usize::from(word));
            }
            Step::Use(number) => {
                exercise(&page, number);
                trace(&page).record_at(1, &mut seat, Kind::Run, number, number);
            }
            Step::Read => {
                let mut events = Vec::new();
                reader.drain(&mut events);
                assert!(events.len() <= THREADS * EVENTS);
                std::hint::black_box(reader.lost());
                inspect(&page);
            }
        }
    }
    // It is found only under the right magic.
    let mut magic = [0; 8];
    rustix::io::pread(&file, &mut magic, 0).unwrap();
    assert_eq!(Page::<T>::find(std::process::id()).is_ok_and(|found| found.len() == 1), magic == T::MAGIC);
}

fn use_sockets(page: &Sockets, number: u32) {
    let Some(record) = page.record(number as usize >> (number % 32)) else { return };
    record.describe(number as i32, None);
    record.add(Counter::RingIn, number as usize);
    if number & 32 != 0 {
        page.retire(record);
    }
}

fn inspect_sockets(page: &Sockets) {
    let snapshot = Snapshot::take([page].into_iter()).expect("there is a page");
    assert!(snapshot.connections.len() <= 1 << 17 && snapshot.totals.by_ring() >= snapshot.totals.ring_in);
}

fn use_group(page: &Group, number: u32) {
    page.publish(number as usize);
    page.add_site("here");
    page.clients().iter().take(1).for_each(|client| client.count_batch(u64::from(number) + 1));
}

fn inspect_group(page: &Group) {
    // A stray byte becomes a replacement character of three.
    assert!([page.name.get(), page.site(1)].iter().all(|text| text.len() <= 3 * 127));
    assert!(page.clients().len() <= 4096);
    for pool in &page.pools {
        let (wait, cpus) = (pool.wait(), pool.cpus());
        pool.set_wait(wait);
        pool.set_cpus(&cpus);
        assert_eq!((pool.wait(), pool.cpus()), (wait, cpus));
    }
}

libfuzzer_sys::fuzz_target!(|input: (bool, Vec<Step>)| match input {
    (false, steps) => {
        fuzz(&steps, &[0, offset_of!(Sockets, trace)], |page| &page.trace, use_sockets, inspect_sockets);
    }
    (true, steps) => {
        // The count of sites lies just before the 1,024 sites, and they before the events.
        let landmarks = [0, offset_of!(Group, trace) - 1025 * 128, offset_of!(Group, trace)];
        fuzz(&steps, &landmarks, |page| &page.trace, use_group, inspect_group);
    }
});
