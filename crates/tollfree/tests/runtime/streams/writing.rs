use std::fs;
use std::io::{BufRead, Read, Seek, SeekFrom, Write};
use std::ops::RangeInclusive;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::Path;
use std::time::Duration;

use rustix::process::{Pid, Resource, Rlimit, WaitOptions, setrlimit, waitpid};
use tollfree::fs::{File, Reader, Writer};

use super::{BYTES, MIB, assert_holds, assert_same, cached_bytes, cold, needs_direct_io, on_own};
use crate::support::{On, errno, everywhere, in_own_process, passes_in_own_process, spawn, watched, within};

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
        On::Uring.run(|| write_whole(file.path(), &BYTES[..length]).unwrap());
        assert_holds(&file, &BYTES[..length]);
    }
}

#[test]
fn no_space_is_taken_ahead_and_each_flush_leaves_exactly_what_was_written() {
    let file = cold(0);
    let (mut writer, mut written) = (Writer::create(&file).unwrap(), 0);
    for length in [3, 7 * MIB + 1, 7 * MIB + 2, 19 * MIB] {
        writer.write_all(&BYTES[written..length]).unwrap();
        assert!(fs::metadata(&file).unwrap().len() <= length as u64);
        // This is what a killed writer would leave.
        assert!(allocated(file.path()) < length + MIB);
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
    On::Uring.run(|| {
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
    On::Uring.run(|| {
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
        let left = 9 * MIB..=9 * MIB;
        for length in [9 * MIB + 1, 11 * MIB, 30 * MIB] {
            On::Uring.run(|| assert_fails(&folder.join("file"), length, left.clone(), libc::ENOSPC));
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
        On::Uring.run(|| assert_fails(file.path(), 30 * MIB, limit..=limit, libc::EFBIG));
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
        On::Uring.run(|| {
            write_whole(&path, &BYTES[..LARGE]).unwrap();
            // A hole is not cached, so the reader tries the direct way too.
            File::options().write(true).open(&path).unwrap().set_len(60 * MIB as u64).unwrap();
            let mut found = Vec::new();
            Reader::open(&path).unwrap().read_to_end(&mut found).unwrap();
            assert_same(&found, &[&BYTES[..LARGE], &vec![0; 60 * MIB - LARGE]].concat());
        });
    });
}

#[test]
fn a_partial_write_moves_a_files_position() {
    on_own(c"tmpfs", c"size=1m", |folder| {
        let path = folder.join("file");
        let outcome = On::Uring.run(|| errno(File::create(&path).unwrap().write_all(&BYTES[..MIB + 100])));
        assert_eq!(outcome, Some(libc::ENOSPC));
        assert_holds(&path, &BYTES[..MIB]);
    });
}

#[test]
fn the_file_never_shows_bytes_that_were_not_written() {
    for on in [Some(On::Uring), None] {
        let file = cold(0);
        let write = || write_whole(file.path(), &BYTES).unwrap();
        std::thread::scope(|scope| {
            let writer = scope.spawn(|| on.map_or_else(write, |on| on.run(write)));
            let mut checked = 0;
            while !writer.is_finished() {
                // One page of each block that the length has passed.
                while checked + 4096 <= file.as_file().metadata().unwrap().len() as usize {
                    let mut page = [0; 4096];
                    file.as_file().read_exact_at(&mut page, checked as u64).unwrap();
                    assert_same(&page, &BYTES[checked..][..4096]);
                    checked += 2 * MIB;
                }
                std::thread::yield_now();
            }
        });
    }
}

#[test]
fn another_writers_bytes_are_kept() {
    let file = cold(0);
    let mut writer = Writer::create(&file).unwrap();
    writer.write_all(&BYTES[..LARGE]).unwrap();
    file.as_file().write_all_at(b"trailer", 40 * MIB as u64).unwrap();
    writer.finish().unwrap();
    assert_holds(&file, &[&BYTES[..LARGE], &vec![0; 40 * MIB - LARGE], b"trailer"].concat());

    // One that shares the position.
    let mut other = File::create(&file).unwrap();
    let mut writer = Writer::new(other.try_clone().unwrap()).unwrap();
    writer.write_all(&BYTES[..5]).and_then(|()| writer.flush()).unwrap();
    other.write_all(&BYTES[5..12]).unwrap();
    writer.write_all(&BYTES[12..LARGE]).and_then(|()| writer.finish()).unwrap();
    assert_holds(&file, &BYTES[..LARGE]);
}

#[test]
fn a_dropped_writer_reports_only_a_failure_that_nobody_has_seen() {
    let output = in_own_process(&[], || {
        let [mut told, mut untold] = [(); 2].map(|()| Writer::create("/dev/full").unwrap());
        assert!(told.write_all(b"x").and_then(|()| told.flush()).is_err());
        untold.write_all(b"x").unwrap();
    });
    let report = String::from_utf8_lossy(&output.stderr);
    assert!(report.lines().count() == 1 && report.contains("/dev/full") && report.contains("No space"), "{report}");
}

#[test]
fn streams_keep_the_processs_record_locks_and_then_their_descriptors_go() {
    use rustix::fs::{FlockOperation, fcntl_lock};
    passes_in_own_process(&[], || {
        let (file, descriptors) = (cold(0), || fs::read_dir("/proc/self/fd").unwrap().count());
        let about_lock = format!("/proc/self/fdinfo/{}", std::os::fd::AsRawFd::as_raw_fd(&file));
        let is_locked = || fs::read_to_string(&about_lock).unwrap().contains("POSIX");
        let before = descriptors();
        // The lock comes when the direct descriptor is already open.
        let mut writer = Writer::create(&file).unwrap();
        writer.write_all(&BYTES[..LARGE]).unwrap();
        fcntl_lock(&file, FlockOperation::LockExclusive).unwrap();
        writer.finish().unwrap();
        assert_eq!(std::io::copy(&mut Reader::open(&file).unwrap(), &mut std::io::sink()).unwrap(), LARGE as u64);
        assert!(is_locked());
        fcntl_lock(&file, FlockOperation::Unlock).unwrap();
        drop(Reader::open(&file).unwrap());
        assert_eq!(descriptors(), before);

        // A stream that has the last descriptor takes the lock with it.
        let only = cold(0).into_file();
        fcntl_lock(&only, FlockOperation::LockExclusive).unwrap();
        drop(Writer::new(only.into()).unwrap());
        assert_eq!(descriptors(), before);
    });
}
