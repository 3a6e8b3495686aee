//! The registration cache, as its counts show it.

use std::{ptr, slice};

use rustix::mm::{self, Advice, MapFlags, MremapFlags, ProtFlags};
use tollfree::mem::{Access, Import, Registrations};

use crate::hosts::*;
use crate::support::*;

const SIZE: usize = 1 << 20;

/// Fresh pages, at `place` unless that is null. They are never freed unless a test does it.
fn map(place: *mut u8, size: usize) -> &'static mut [u8] {
    let flags = if place.is_null() { MapFlags::PRIVATE } else { MapFlags::PRIVATE | MapFlags::FIXED };
    // SAFETY: each test in this file passes only null, or a buffer from here that it is done with.
    unsafe {
        let start = mm::mmap_anonymous(place.cast(), size, ProtFlags::READ | ProtFlags::WRITE, flags).unwrap();
        slice::from_raw_parts_mut(start.cast(), size)
    }
}

/// Hits, misses, evictions and MiB.
fn counts() -> [u64; 4] {
    let now = Registrations::now();
    [now.hits(), now.misses(), now.evictions(), now.bytes() / SIZE as u64]
}

/// Sends new bytes from `buffer`, and checks them by short fetches, which register nothing.
fn send(import: &Import, buffer: &mut [u8], seed: u64) {
    buffer.copy_from_slice(&pattern(seed, buffer.len()));
    import.send(0, buffer).unwrap();
    let mut fetched = vec![0; buffer.len()];
    (0..).zip(fetched.chunks_mut(SIZE / 8)).for_each(|(index, part)| import.fetch(index * SIZE / 8, part).unwrap());
    assert!(fetched == buffer);
}

/// Runs `test` on an import, under a limit of 3 MiB.
fn limited(test: impl FnOnce(&Import)) {
    let role = role(|part| {
        if part == "importer" {
            return test(&import(0, "name"));
        }
        let _region = export("name", 4 * SIZE, Access::ReadWrite);
        linger();
    });
    let Some(network) = Network::new(2) else { return };
    let _exporter = network.node(0, &role, "exporter", &[]);
    network.client(1, &role, "importer", &[("TOLLFREE_MAX_REGISTERED", "3M")]).finish();
}

#[test]
fn a_buffer_is_registered_on_first_use_and_the_one_unused_for_longest_is_evicted() {
    limited(|import| {
        let buffers = [(); 4].map(|()| map(ptr::null_mut(), SIZE));
        assert_eq!(counts(), [0; 4]);
        let steps = [
            (0, [0, 1, 0, 1]),
            (1, [0, 2, 0, 2]),
            (2, [0, 3, 0, 3]),
            (0, [1, 3, 0, 3]),
            (3, [1, 4, 1, 3]),
            (0, [2, 4, 1, 3]),
            (1, [2, 5, 2, 3]),
        ];
        for (seed, (index, expected)) in (0..).zip(steps) {
            send(import, buffers[index], seed);
            assert_eq!(counts(), expected, "step {seed}");
        }
        send(import, &mut buffers[1][100..SIZE / 2], 8);
        send(import, map(ptr::null_mut(), 4 * SIZE), 9);
        assert_eq!(counts(), [3, 6, 2, 3], "a part is a hit, and what is over the limit travels unregistered");
    });
}

#[test]
fn memory_that_has_lost_its_pages_is_registered_afresh() {
    limited(|import| {
        // SAFETY: each is given the start of a buffer that nothing refers to.
        let losses: [fn(*mut u8); 4] = unsafe {
            [
                |start| mm::munmap(start.cast(), SIZE).map(|()| _ = map(start, SIZE)).unwrap(),
                |start| _ = map(start.add(SIZE / 2), 4096),
                |start| mm::madvise(start.add(SIZE - 4096).cast(), 4096, Advice::LinuxDontNeed).unwrap(),
                |start| {
                    let other = map(ptr::null_mut(), SIZE).as_mut_ptr();
                    mm::mremap_fixed(other.cast(), SIZE, SIZE, MremapFlags::MAYMOVE, start.cast()).unwrap();
                },
            ]
        };
        let start = map(ptr::null_mut(), SIZE).as_mut_ptr();
        for (round, lose_pages) in (1..).zip(losses) {
            // SAFETY: it is mapped, and this is the only reference.
            (0..2).for_each(|seed| send(import, unsafe { slice::from_raw_parts_mut(start, SIZE) }, 2 * round + seed));
            assert_eq!(counts(), [round, round, 0, 1]);
            lose_pages(start);
            assert_eq!(counts(), [round, round, 0, 0]);
        }
    });
}
