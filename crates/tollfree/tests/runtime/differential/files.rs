//! Scripts for files.

use std::io::{self, IoSlice, IoSliceMut, Read, Seek, SeekFrom, Write};
use std::os::fd::OwnedFd;
use std::os::unix::fs::FileExt;
use std::os::unix::fs::{OpenOptionsExt, PermissionsExt};

use rustix::fs::fcntl_getfl;

use super::api::*;
use crate::differential::Account;
use crate::support::{make_fifo, pattern, pause};

pub fn every_way_to_open(account: &mut Account) {
    let folder = tempfile::tempdir().unwrap();
    for bits in 0..128 {
        let (path, on) = (folder.path().join(bits.to_string()), |bit: u32| bits & (1 << bit) != 0);
        if on(6) {
            fs::write(&path, "before").unwrap();
        }
        let mut options = fs::File::options();
        options.read(on(0)).write(on(1)).append(on(2)).truncate(on(3)).create(on(4)).create_new(on(5)).mode(0o640);
        // Older versions of the standard library give the invalid ways an error number.
        match options.open(&path) {
            Ok(mut file) => {
                account.note(file.metadata().map(|about| (about.permissions().mode(), fcntl_getfl(&file))));
                account.note(file.read(&mut [0; 2]));
                account.note(file.write(b"new"));
            }
            Err(error) => account.note::<()>(Err(error.kind().into())),
        }
        account.note(fs::read_to_string(&path));
    }
}

pub fn failures(account: &mut Account) {
    let folder = tempfile::tempdir().unwrap();
    let (path, link) = (folder.path().join("file"), folder.path().join("link"));
    account.note(fs::read(&path));
    account.note(fs::read(folder.path()));
    account.note(fs::write(folder.path(), ""));
    account.note(fs::read("a\0b"));
    account.note(fs::read(""));
    account.note(fs::read("x".repeat(5000)));
    account.note(fs::write(&path, [0xFF]).and_then(|()| fs::read_to_string(&path)));
    account.note(fs::File::create_new(&path).map(drop));
    std::os::unix::fs::symlink(&path, &link).unwrap();
    account.note(fs::File::options().read(true).custom_flags(libc::O_NOFOLLOW).open(&link).map(drop));
    let mut file = fs::File::open(&link).unwrap();
    account.note(file.read_at(&mut [0], u64::MAX));
    account.note(file.read_exact_at(&mut [0; 2], 0));
    account.note(file.seek(SeekFrom::Current(-1)));
    account.note(file.set_len(0));
    let (reader, writer) = io::pipe().unwrap();
    let [reader, mut writer] = [reader.into(), writer.into()].map(|end: OwnedFd| fs::File::from(end));
    account.note(writer.write(b"abc").and_then(|_| reader.read_at(&mut [0], 0)));
    account.note(writer.write_at(b"abc", 0));
    account.note(fs::File::open("/dev/zero").and_then(|zero| zero.read_at(&mut [1; 4], 9)));
    account.note(fs::write("/dev/full", "x"));
    account.note(fs::read("/dev/null"));
    account.note(fs::read_to_string("/proc/sys/kernel/ostype"));
}

pub fn random_walk(account: &mut Account) {
    let (mut file, bytes) = (fs::File::from(tempfile::tempfile().unwrap()), pattern(20_000));
    let mut state = 1u64;
    let mut below = |bound: usize| {
        state = state.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1_442_695_040_888_963_407);
        (state >> 33) as usize % bound
    };
    for step in 0..400 {
        let (length, offset) = (below(2) * below(10_000) + below(3), below(30_000) as u64);
        let (source, mut buffer) = (&bytes[step..][..length], vec![0; length]);
        let (head, tail) = buffer.split_at_mut(length / 3);
        account.note(match below(9) {
            0 => file.write(source),
            1 => file.write_at(source, offset),
            2 => file.write_vectored(&[IoSlice::new(source), IoSlice::new(b"end")]),
            3 => file.read(&mut buffer),
            4 => file.read_at(&mut buffer, offset),
            5 => file.read_vectored(&mut [IoSliceMut::new(tail), IoSliceMut::new(head)]),
            6 => file.seek(SeekFrom::Start(offset)).map(|at| at as usize),
            7 => file.set_len(offset).map(|()| 0),
            _ => file.try_clone().and_then(|mut clone| clone.write(source)),
        });
        let digest = buffer.iter().fold(0u32, |digest, &byte| digest.wrapping_mul(31).wrapping_add(byte.into()));
        account.note(file.stream_position().map(|at| (at, digest)));
    }
    account.note(file.sync_data().and_then(|()| file.sync_all()));
}

pub fn shared_position(account: &mut Account) {
    let mut file = fs::File::from(tempfile::tempfile().unwrap());
    let writers = [1, 2, 3, 4].map(|mark| {
        let mut clone = file.try_clone().unwrap();
        beside(move || (0..50).try_for_each(|_| clone.write_all(&[mark; 100])))
    });
    writers.into_iter().for_each(|writer| account.note(writer()));
    let mut contents = Vec::new();
    account.note(file.rewind().and_then(|()| file.read_to_end(&mut contents)));
    account.note(Ok([1, 2, 3, 4].map(|mark| contents.chunks(100).filter(|record| *record == [mark; 100]).count())));
}

pub fn named_pipe(account: &mut Account) {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("pipe");
    make_fifo(&path);
    // Whichever end opens first waits for the other.
    for reader_first in [true, false] {
        let theirs = path.clone();
        let reader = beside(move || {
            if !reader_first {
                pause();
            }
            fs::read(theirs)
        });
        if reader_first {
            pause();
        }
        account.note(fs::File::create(&path).and_then(|mut pipe| {
            assert_eq!(pipe.stream_position().unwrap_err().kind(), io::ErrorKind::NotSeekable);
            pipe.write_all(&pattern(300_000))
        }));
        account.note(reader().map(|bytes| bytes == pattern(300_000)));
    }
}

pub fn silent_writer(account: &mut Account) {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("pipe");
    make_fifo(&path);
    let theirs = path.clone();
    let reader = beside(move || fs::File::open(theirs));
    let writer = fs::File::create(&path).unwrap();
    let reader = reader().unwrap();
    account.note(Ok([&reader, &writer].map(fcntl_getfl)));
    drop(writer);
    account.note(io::read_to_string(reader));
}
