//! Many messages, readers and pages, in a job of one.

#![allow(unsafe_code)] // A space is used through pointers.

use tollfree::job::{Job, Publisher, SlowReader, Space, Subscriber};

use crate::child::tenfold;
use crate::{name, needs_descriptors};

#[test]
#[ignore = "counts CPU time"]
fn a_hundred_thousand_sends_wait_for_their_receives() {
    tenfold(10_000, |count| {
        let (job, tags) = (Job::join().unwrap(), 0..count as u64);
        let mut sends: Vec<_> = tags.clone().map(|tag| job.start_send(0, tag, tag.to_ne_bytes())).collect();
        for tag in tags {
            let mut bytes = [0; 8];
            assert_eq!((job.receive(Some(0), None, &mut bytes).unwrap().tag, bytes), (tag, tag.to_ne_bytes()));
        }
        sends.iter_mut().for_each(|send| _ = send.wait().unwrap());
    });
}

#[test]
#[ignore = "takes 10,000 descriptors"]
fn a_thousand_readers_get_each_frame() {
    if !needs_descriptors(12_000) {
        return;
    }
    tenfold(100, |count| {
        let mut writer = Publisher::new(&name("fan"), 256, 4, SlowReader::HoldsBack).unwrap();
        let mut readers: Vec<_> = (0..count).map(|_| Subscriber::open(&name("fan")).unwrap()).collect();
        for length in 1..=100 {
            writer.loan().unwrap().publish(length).unwrap();
            assert!(readers.iter_mut().all(|reader| reader.receive().unwrap().len() == length));
        }
    });
}

#[test]
#[ignore = "takes 400 MB"]
fn a_hundred_thousand_pages_of_a_space_are_written() {
    tenfold(10_000, |pages| {
        let job = Job::join().unwrap();
        let space = Space::new(&job.all(), &[pages << 12]).unwrap();
        // SAFETY: the part lasts as long as the space, and nothing else uses it.
        let word = |page: usize| unsafe { &mut *space.part(0).cast::<usize>().byte_add(page << 12) };
        (0..pages).for_each(|page| *word(page) = page);
        space.barrier().unwrap();
        assert!((0..pages).all(|page| *word(page) == page));
        space.close().unwrap();
    });
}
