use std::fs;
use std::io::{BufRead, Read, Seek, SeekFrom, Write};
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::time::Duration;

use tollfree::fs::{File, Reader};

use super::{BYTES, MIB, assert_same, cached_bytes, cold, needs_direct_io};
use crate::support::{On, errno, everywhere, refusing, spawn, watched, within};

everywhere!(a_cold_file_is_read_directly, a_deadline_loses_nothing);

const LARGE: usize = 13 * MIB + 12_345;

/// Reads to the end, by turns in each manner.
fn rest(reader: &mut Reader) -> Vec<u8> {
    let (mut all, mut buffer) = (Vec::new(), vec![0; 3 * MIB]);
    loop {
        for size in [1, 70_001, 0, 4096, 3 * MIB] {
            let count = reader.read(&mut buffer[..size]).unwrap();
            all.extend_from_slice(&buffer[..count]);
        }
        let part = reader.fill_buf().unwrap();
        let count = part.len();
        all.extend_from_slice(part);
        reader.consume(count);
        if count == 0 {
            return all;
        }
    }
}

fn assert_read_directly(read: impl FnOnce(&std::path::Path) -> Vec<u8>) {
    let file = cold(LARGE);
    assert_same(&read(file.path()), &BYTES[..LARGE]);
    assert!(!needs_direct_io() || cached_bytes(file.path()) <= 2 * MIB);
}

fn a_cold_file_is_read_directly(on: On) {
    assert_read_directly(|path| on.run(|| rest(&mut Reader::open(path).unwrap())));
}

#[test]
fn a_plain_thread_reads_directly_too() {
    assert_read_directly(|path| watched(|| rest(&mut Reader::open(path).unwrap())));
}

#[test]
fn a_kernel_that_does_not_count_cached_pages_is_asked_for_a_sample() {
    const CACHESTAT: i64 = 451;
    assert_read_directly(|path| refusing(&[CACHESTAT], || rest(&mut Reader::open(path).unwrap())));
}

#[test]
fn a_reader_outlives_its_group() {
    assert_read_directly(|path| {
        let mut reader = On::Uring.run(|| {
            let mut reader = Reader::open(path).unwrap();
            reader.fill_buf().unwrap();
            reader
        });
        watched(|| rest(&mut reader))
    });
}

#[test]
fn a_cached_file_is_read_on_the_spot_and_its_siblings_get_their_turns() {
    let file = cold(LARGE);
    fs::read(file.path()).unwrap();
    // The kernel does not count the reads of an io_uring here.
    let before_and_after = On::Uring.run(|| {
        let (mut reader, before) = (Reader::open(file.path()).unwrap(), thread_counter("syscr"));
        reader.read_exact(&mut vec![0; MIB]).unwrap();
        let (sibling, mut part) = (std::rc::Rc::new(std::cell::Cell::new(false)), vec![0; 128 << 10]);
        let has_run = sibling.clone();
        spawn(move || sibling.set(true));
        for offset in (MIB..9 * MIB).step_by(part.len()) {
            reader.read_exact(&mut part).unwrap();
            assert!(has_run.get() && part == BYTES[offset..][..part.len()]);
        }
        [before, thread_counter("syscr")]
    });
    assert!(before_and_after[1] >= before_and_after[0] + 64, "{before_and_after:?}");
}

fn thread_counter(name: &str) -> usize {
    let counters = fs::read_to_string("/proc/thread-self/io").unwrap();
    counters.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(": ")?.parse().ok()).unwrap()
}

#[test]
fn what_is_cached_does_not_come_from_the_device_again() {
    let (length, cached) = (70 * MIB + 1, 32 * MIB..64 * MIB);
    let file = cold(length);
    file.as_file().write_all_at(&BYTES[cached.clone()], cached.start as u64).unwrap();
    let from_device = || thread_counter("read_bytes");
    let (found, moved) = On::Uring.run(|| {
        let before = from_device();
        (rest(&mut Reader::open(&file).unwrap()), from_device() - before)
    });
    assert_same(&found, &BYTES[..length]);
    assert!(moved < 40 * MIB, "{moved} bytes came from the device");
    assert!(!needs_direct_io() || cached_bytes(file.path()) <= cached.len() + MIB);
}

#[test]
fn every_length_and_start_gives_the_same_bytes() {
    let lengths = [0, 1, 4095, 4096, MIB / 4 + 1, 4 * MIB - 1, 4 * MIB, 4 * MIB + 1, 6 * MIB, 8 * MIB + 511];
    for (length, start) in lengths.map(|length| (length, 0)).into_iter().chain([(9 * MIB, 77_777), (10, 20)]) {
        let file = cold(length);
        let found = On::Uring.run(|| {
            let mut opened = File::open(&file).unwrap();
            opened.seek(SeekFrom::Start(start as u64)).unwrap();
            rest(&mut Reader::new(opened).unwrap())
        });
        assert_same(&found, &BYTES[start.min(length)..length]);
    }
}

#[test]
fn a_file_that_grows_is_read_on() {
    let mut file = cold(LARGE);
    let mut reader = Reader::open(&file).unwrap();
    reader.fill_buf().unwrap();
    for part in [0..LARGE + 5, LARGE + 5..LARGE + 6, LARGE + 6..2 * LARGE] {
        file.write_all(&BYTES[part.start.max(LARGE)..part.end]).unwrap();
        assert_same(&rest(&mut reader), &BYTES[part]);
    }
}

#[test]
fn a_file_that_shrinks_ends_early_and_may_grow_again() {
    let (file, cut) = (cold(24 * MIB), 11 * MIB + 3);
    On::Uring.run(|| {
        let mut reader = Reader::open(&file).unwrap();
        reader.fill_buf().unwrap();
        file.as_file().set_len(cut as u64).unwrap();
        assert_same(&rest(&mut reader), &BYTES[..cut]);
        file.as_file().write_all_at(&BYTES[cut..20 * MIB], cut as u64).unwrap();
        assert_same(&rest(&mut reader), &BYTES[cut..20 * MIB]);
    });
}

fn a_deadline_loses_nothing(on: On) {
    let file = cold(LARGE);
    on.run(|| {
        let (mut reader, mut all, mut buffer, mut timeouts) =
            (Reader::open(&file).unwrap(), Vec::new(), vec![0; MIB], 0);
        loop {
            let count = within(Duration::ZERO, || reader.read(&mut buffer)).unwrap_or_else(|error| {
                assert_eq!(error.raw_os_error(), Some(libc::ETIMEDOUT));
                timeouts += 1;
                reader.read(&mut buffer).unwrap()
            });
            all.extend_from_slice(&buffer[..count]);
            if count == 0 {
                break;
            }
        }
        assert_same(&all, &BYTES[..LARGE]);
        assert!(timeouts > 0);
    });
}

#[test]
fn pipes_and_the_kernels_own_files_are_read_buffered() {
    On::Uring.run(|| {
        let (from, to) = std::io::pipe().unwrap();
        let [from, mut to] = [from.into(), to.into()].map(|end: std::os::fd::OwnedFd| File::from(end));
        spawn(move || to.write_all(&BYTES[..MIB + 1]).unwrap());
        assert_same(&rest(&mut Reader::new(from).unwrap()), &BYTES[..MIB + 1]);
        assert_same(&rest(&mut Reader::open("/proc/version").unwrap()), &fs::read("/proc/version").unwrap());
    });
}

#[test]
fn a_file_that_was_opened_for_direct_io_takes_odd_reads() {
    if needs_direct_io() {
        let file = cold(100_001);
        let opened = File::options().read(true).custom_flags(libc::O_DIRECT).open(&file).unwrap();
        assert_same(&rest(&mut Reader::new(opened).unwrap()), &BYTES[..100_001]);
    }
}

#[test]
fn errors_are_the_kernels() {
    let file = cold(5 * MIB);
    let for_writing = File::options().write(true).open(&file).unwrap();
    assert_eq!(errno(Reader::new(for_writing).unwrap().fill_buf()), Some(libc::EBADF));
    assert_eq!(errno(Reader::open("/").unwrap().fill_buf()), Some(libc::EISDIR));
}
