//! What a fiber can still do once it is cancelled or late.

use std::io::{BufWriter, Write};
use std::time::Duration;

use tollfree::fs::File;
use tollfree::{scope, shielded, sleep, yield_now};

use crate::support::*;

everywhere!(buffered_file_data_is_written, a_loop_of_file_writes_still_ends, a_shield_holds_a_cancellation_back);

fn buffered_file_data_is_written(on: On) {
    let folder = tempfile::tempdir().unwrap();
    let paths: Vec<_> = (0..100).map(|number| folder.path().join(number.to_string())).collect();
    let fill = || {
        let mut logs: Vec<_> = paths.iter().map(|path| BufWriter::new(File::create(path).unwrap())).collect();
        logs.iter_mut().for_each(|log| log.write_all(b"goodbye").unwrap());
        logs
    };
    let assert_written = || assert!(paths.iter().all(|path| std::fs::read(path).unwrap() == b"goodbye"));
    on.run(|| {
        // The cancellation comes before the write, and then while the write is queued.
        for is_early in [true, false] {
            let logs = fill();
            let fiber = spawn(move || drop(logs));
            if !is_early {
                yield_now();
            }
            fiber.cancel();
            fiber.join().unwrap();
            assert_written();
        }
        let logs = fill();
        let late = within(Duration::from_millis(200), move || {
            let _logs = logs;
            errno(sleep(FOR_EVER))
        });
        assert_eq!(late, Some(libc::ETIMEDOUT));
        assert_written();
    });
}

#[test]
fn each_file_that_takes_a_number_has_its_own_late_writes() {
    let files: Vec<_> = (0..100).map(|_| tempfile::tempfile().unwrap()).collect();
    let write_all = || {
        assert_eq!(errno(sleep(FOR_EVER)), Some(libc::ETIMEDOUT));
        files.iter().try_for_each(|file| File::from(file.try_clone()?).write_all(b"x"))
    };
    within(Duration::from_millis(200), write_all).unwrap();
}

fn a_loop_of_file_writes_still_ends(on: On) {
    let file = tempfile::NamedTempFile::new().unwrap();
    on.run(|| {
        let mut log = BufWriter::with_capacity(10, File::create(&file).unwrap());
        assert_eq!(errno(within(Duration::ZERO, || log.get_ref().write(b"x"))), Some(libc::ETIMEDOUT));
        let writer = spawn(move || (0..).find_map(|taken| Some((taken, errno(log.write_all(b"x"))?))).unwrap());
        pause();
        writer.cancel();
        let (taken, error) = writer.join().unwrap();
        assert_eq!((file.as_file().metadata().unwrap().len(), error), (taken, libc::ECANCELED));
    });
}

fn a_shield_holds_a_cancellation_back(on: On) {
    on.run(|| {
        for is_early in [true, false] {
            let (near, mut far) = tcp_pair();
            let fiber = spawn(move || {
                let answer = shielded(|| {
                    (&near).write_all(&[1])?;
                    scope(|scope| scope.spawn(|| read_byte(&near).map(drop)))?;
                    Ok::<_, std::io::Error>(errno(within(SHORT_WAIT, || read_byte(&near))))
                });
                (answer.unwrap(), errno(sleep(FOR_EVER)))
            });
            if is_early {
                fiber.cancel();
            }
            assert_eq!(read_byte(&far).unwrap(), 1);
            fiber.cancel();
            pause();
            far.write_all(&[2]).unwrap();
            assert_eq!(fiber.join().unwrap(), (Some(libc::ETIMEDOUT), Some(libc::ECANCELED)));
        }
    });
}

#[test]
fn a_scope_fails_as_usual_inside_a_shield_and_around_one() {
    let fail = || Err(std::io::Error::from_raw_os_error(libc::EIO));
    On::Uring.run(|| {
        let inside = shielded(|| {
            (errno(scope(|scope| scope.spawn(fail).and_then(|()| sleep(FOR_EVER)))), errno(sleep(SHORT_WAIT)))
        });
        assert_eq!(inside, (Some(libc::EIO), None));
        let around = scope(|scope| {
            scope.spawn(fail)?;
            shielded(pause);
            sleep(FOR_EVER)
        });
        assert_eq!((errno(around), errno(sleep(SHORT_WAIT))), (Some(libc::EIO), None));
    });
}
