use std::fs;
use std::io::{BufRead, Read, Seek, SeekFrom, Write};
use std::ops::RangeInclusive;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::time::Duration;

use rustix::process::{Pid, Resource, Rlimit, WaitOptions, setrlimit, waitpid};
use tollfree::fs::{File, Reader, Writer};

use super::{BYTES, MIB, assert_holds, assert_same, cached_bytes, cold, needs_direct_io, on_own};
use crate::support::{On, errno, everywhere, passes_in_own_process, spawn, watched, within};

everywhere!(a_large_file_is_written_directly, a_deadline_loses_nothing, a_cancelled_fiber_still_writes_what_it_took);

const LARGE: usize = 17 * MIB + 12_345;

fn write_in_odd_parts(writer: &mut Writer, mut bytes: &[u8]) -> std::io::Result<()> {
    for size in [1, 70_001, 0, 4096, 3 * MIB].into_iter().cycle() {
        let Some((part, rest)) = bytes.split_at_checked(size) else { break };
        writer.write_all(part)?;
        bytes = rest;
    }
    writer.write_all(bytes)
}

fn write_whole(path: &Path, bytes: &[u8]) -> std::io::Result<()> {
    let mut writer = Writer::create(path)?;
    write_in_odd_parts(&mut writer, bytes)?;
    writer.finish()
}

fn allocated(path: &Path) -> usize {
    fs::metadata(path).unwrap().blocks() as usize * 512
}

fn assert_written_directly(write: impl FnOnce(&Path)) {
    let file = cold(0);
    write(file.path());
    assert!(!needs_direct_io() || cached_bytes(file.path()) < 6 * MIB);
    assert!(allocated(file.path()) < LARGE + MIB);
    assert_holds(&file, &BYTES[..LARGE]);
}

fn a_large_file_is_written_directly(on: On) {
    assert_written_directly(|path| on.run(|| write_whole(path, &BYTES[..LARGE]).unwrap()));
}

#[test]
fn a_plain_thread_writes_directly_too() {
    assert_written_directly(|path| watched(|| write_whole(path, &BYTES[..LARGE]).unwrap()));
}

#[test]
fn every_length_gives_the_same_bytes() {
    for length in [0, 1, 4097, MIB / 4, MIB / 4 + 1, 4 * MIB, 4 * MIB + 1, 6 * MIB - 1, 6 * MIB, 6 * MIB + 1] {
        let file = cold(100);
        On::Ring.run(|| write_whole(file.path(), &BYTES[..length]).unwrap());
        assert_holds(&file, &BYTES[..length]);
    }
}

#[test]
fn space_is_taken_ahead_without_showing_and_each_flush_leaves_exactly_what_was_written() {
    let file = cold(0);
    let (mut writer, mut written) = (Writer::create(&file).unwrap(), 0);
    for length in [3, 7 * MIB + 1, 7 * MIB + 2, 19 * MIB] {
        writer.write_all(&BYTES[written..length]).unwrap();
        assert!(fs::metadata(&file).unwrap().len() <= length as u64);
        assert!(length - written < 7 * MIB - 2 || !needs_direct_io() || allocated(file.path()) > 32 * MIB);
        writer.flush().unwrap();
        assert_holds(&file, &BYTES[..length]);
        written = length;
    }
}

#[test]
fn writing_inside_a_file_keeps_what_is_around() {
    let (file, start) = (cold(20 * MIB), 12_345);
    let mut opened = File::options().read(true).write(true).open(&file).unwrap();
    opened.seek(SeekFrom::Start(start as u64)).unwrap();
    let mut writer = Writer::new(opened.try_clone().unwrap()).unwrap();
    write_in_odd_parts(&mut writer, &BYTES[30 * MIB..][..LARGE]).unwrap();
    writer.finish().unwrap();
    assert_eq!(opened.stream_position().unwrap(), (start + LARGE) as u64);
    assert_holds(&file, &[&BYTES[..start], &BYTES[30 * MIB..][..LARGE], &BYTES[start + LARGE..20 * MIB]].concat());
}

#[test]
fn appending_and_pipes_keep_the_order() {
    let file = cold(5);
    On::Ring.run(|| {
        let mut writer = Writer::new(File::options().append(true).open(&file).unwrap()).unwrap();
        write_in_odd_parts(&mut writer, &BYTES[5..9 * MIB]).unwrap();
        writer.finish().unwrap();
        assert_holds(&file, &BYTES[..9 * MIB]);

        let (from, to) = std::io::pipe().unwrap();
        let [mut from, to] = [from.into(), to.into()].map(|end: std::os::fd::OwnedFd| File::from(end));
        let reader = spawn(move || {
            let mut all = Vec::new();
            from.read_to_end(&mut all).map(|_| all).unwrap()
        });
        let mut writer = Writer::new(to).unwrap();
        write_in_odd_parts(&mut writer, &BYTES[..5 * MIB]).unwrap();
        writer.finish().unwrap();
        assert_same(&reader.join().unwrap(), &BYTES[..5 * MIB]);
    });
}

fn a_deadline_loses_nothing(on: On) {
    let file = cold(0);
    on.run(|| {
        let (mut writer, mut rest) = (Writer::create(&file).unwrap(), &BYTES[..LARGE]);
        while !rest.is_empty() {
            let part = &rest[..rest.len().min(100_000)];
            let count = within(Duration::ZERO, || writer.write(part)).or_else(|_| writer.write(part)).unwrap();
            rest = &rest[count..];
        }
        assert_eq!(errno(within(Duration::ZERO, || writer.flush())), Some(libc::ETIMEDOUT));
        writer.finish().unwrap();
    });
    assert_holds(&file, &BYTES[..LARGE]);
}

fn a_cancelled_fiber_still_writes_what_it_took(on: On) {
    let file = cold(0);
    on.run(|| {
        let mut writer = Writer::create(&file).unwrap();
        writer.write_all(&BYTES[..LARGE]).unwrap();
        let finisher = spawn(move || writer.finish());
        finisher.cancel();
        assert_eq!(errno(finisher.join().unwrap()), Some(libc::ECANCELED));
        assert_holds(&file, &BYTES[..LARGE]);
    });
}

#[test]
fn dropping_writes_the_rest_past_a_threads_deadline_and_in_a_cancelled_panic() {
    let (on_thread, in_panic) = (cold(0), cold(0));
    let filled = |file| {
        let mut writer = Writer::create(file).unwrap();
        writer.write_all(&BYTES[..LARGE]).unwrap();
        writer
    };
    watched(|| {
        let writer = filled(&on_thread);
        within(Duration::ZERO, || drop(writer));
    });
    On::Ring.run(|| {
        let writer = filled(&in_panic);
        let fiber = spawn(move || panic!("with {writer:?}"));
        fiber.cancel();
        assert!(fiber.join().is_err());
    });
    assert_holds(&on_thread, &BYTES[..LARGE]);
    assert_holds(&in_panic, &BYTES[..LARGE]);
}

#[test]
fn a_length_that_is_set_between_flushes_stays() {
    let file = cold(0);
    let mut writer = Writer::create(&file).unwrap();
    file.as_file().set_len(9 * MIB as u64 + 1).unwrap();
    writer.write_all(&BYTES[..9 * MIB]).unwrap();
    writer.flush().unwrap();
    file.as_file().set_len(LARGE as u64).unwrap();
    writer.write_all(&BYTES[9 * MIB..16 * MIB]).unwrap();
    writer.finish().unwrap();
    assert_holds(&file, &[&BYTES[..16 * MIB], &vec![0; LARGE - 16 * MIB]].concat());
}

#[test]
fn a_forked_child_can_read_on_but_writes_nothing() {
    passes_in_own_process(&[], || {
        let (from, to, (mut go, started)) = (cold(LARGE), cold(0), std::io::pipe().unwrap());
        let (mut reader, mut writer) = (Reader::open(&from).unwrap(), Writer::create(&to).unwrap());
        reader.fill_buf().unwrap();
        writer.write_all(&BYTES[..9 * MIB]).unwrap();
        // SAFETY: the helpers hold no lock that the child needs, and glibc sees to those of `malloc`.
        let Some(child) = Pid::from_raw(unsafe { libc::fork() }) else {
            drop(started);
            let mut found = Vec::new();
            let has_read = go.read_to_end(&mut found).and_then(|_| reader.read_to_end(&mut found)).is_ok();
            let is_right = has_read && found == BYTES[..LARGE] && writer.finish().is_err();
            // SAFETY: it only ends the process, before the files' owners can remove them.
            unsafe { libc::_exit(i32::from(!is_right)) }
        };
        writer.write_all(&BYTES[9 * MIB..LARGE]).unwrap();
        writer.finish().unwrap();
        drop(started);
        assert_eq!(waitpid(Some(child), WaitOptions::empty()).unwrap().unwrap().1.exit_status(), Some(0));
        assert_holds(&to, &BYTES[..LARGE]);
    });
}

/// Writes `length` bytes where they do not fit.
fn assert_fails(path: &Path, length: usize, left: RangeInclusive<usize>, error: i32) {
    let mut writer = Writer::create(path).unwrap();
    let outcome = write_in_odd_parts(&mut writer, &BYTES[..length]).and_then(|()| writer.flush());
    assert_eq!([errno(outcome), errno(writer.write(b"x")), errno(writer.finish())], [Some(error); 3]);
    let kept = fs::metadata(path).unwrap().len() as usize;
    assert!(left.contains(&kept), "{kept} bytes were kept");
    assert_holds(path, &BYTES[..kept]);
}

#[test]
fn a_full_disk_is_reported_and_what_came_before_the_failure_is_kept() {
    on_own(c"tmpfs", c"size=9m", |folder| {
        // Of the direct writes, which start here, a later one can take the last room from an earlier one.
        let left = 4 * MIB..=9 * MIB;
        for length in [9 * MIB + 1, 11 * MIB, 30 * MIB] {
            On::Ring.run(|| assert_fails(&folder.join("file"), length, left.clone(), libc::ENOSPC));
            assert_fails(&folder.join("file"), length, left.clone(), libc::ENOSPC);
        }
    });
    assert_eq!(errno(write_whole("/dev/full".as_ref(), b"x")), Some(libc::ENOSPC));
}

#[test]
fn a_limit_on_the_size_is_met_only_by_what_is_really_written() {
    passes_in_own_process(&[], || {
        let (file, limit) = (cold(0), 9 * MIB + 100);
        setrlimit(Resource::Fsize, Rlimit { current: Some(limit as u64), maximum: None }).unwrap();
        write_whole(file.path(), &BYTES[..limit]).unwrap();
        // SAFETY: no handler is involved.
        unsafe { libc::signal(libc::SIGXFSZ, libc::SIG_IGN) };
        On::Ring.run(|| assert_fails(file.path(), 30 * MIB, limit..=limit, libc::EFBIG));
    });
}

#[test]
fn a_file_that_is_open_only_for_reading_is_not_written() {
    let file = cold(5);
    let mut writer = Writer::new(File::open(&file).unwrap()).unwrap();
    assert_eq!(errno(writer.write_all(&BYTES[..LARGE])), Some(libc::EBADF));
    assert_holds(&file, &BYTES[..5]);
}

#[test]
fn a_file_system_without_direct_io_works() {
    on_own(c"ramfs", c"", |folder| {
        let path = folder.join("file");
        On::Ring.run(|| {
            write_whole(&path, &BYTES[..LARGE]).unwrap();
            // A hole is not cached, so the reader tries the direct way too.
            File::options().write(true).open(&path).unwrap().set_len(60 * MIB as u64).unwrap();
            let mut found = Vec::new();
            Reader::open(&path).unwrap().read_to_end(&mut found).unwrap();
            assert_same(&found, &[&BYTES[..LARGE], &vec![0; 60 * MIB - LARGE]].concat());
        });
    });
}
