//! A queued call never reaches a reused descriptor number.

use std::io::{Read, Write};
use std::os::fd::AsRawFd;
use std::rc::Rc;

use tollfree::net::UnixStream;
use tollfree::yield_now;

use crate::support::*;

everywhere!(a_queued_call_never_reaches_a_reused_number, a_number_that_was_waited_on_can_be_waited_on_again,);

fn a_queued_call_never_reaches_a_reused_number(on: On) {
    passes_in_own_process(&[], || {
        on.run(|| {
            for _ in 0..100 {
                let (old, mut old_peer) = UnixStream::pair().unwrap();
                let (number, old) = (old.as_raw_fd(), Rc::new(old));
                let theirs = old.clone();
                let writer = spawn(move || (&*theirs).write(b"old").unwrap_or(0));
                // The write is queued. Now everything that safe code can do to free the number is done.
                yield_now();
                writer.cancel();
                drop(old);
                let early = UnixStream::pair().unwrap();
                let sent = writer.join().unwrap();
                let late = UnixStream::pair().unwrap();
                assert!([&early.0, &late.0].iter().any(|socket| socket.as_raw_fd() == number));
                for (new, mut new_peer) in [early, late] {
                    (&new).write_all(b"new").unwrap();
                    drop(new);
                    assert_eq!(std::io::read_to_string(&mut new_peer).unwrap(), "new");
                }
                assert_eq!(old_peer.read_to_end(&mut Vec::new()).unwrap(), sent);
            }
        })
    });
}

fn a_number_that_was_waited_on_can_be_waited_on_again(on: On) {
    passes_in_own_process(&[], || {
        on.run(|| {
            let (old, mut old_peer) = UnixStream::pair().unwrap();
            let (number, _clone) = (old.as_raw_fd(), old.try_clone().unwrap());
            assert_eq!(errno(within(SHORT_WAIT, || read_byte(old))), Some(libc::ETIMEDOUT));
            let (new, mut new_peer) = UnixStream::pair().unwrap();
            assert_eq!(new.as_raw_fd(), number);
            let reader = spawn(move || read_byte(new).unwrap());
            // The clone keeps the old socket alive, and with it any registration under the old number.
            old_peer.write_all(&[1]).unwrap();
            pause();
            new_peer.write_all(&[2]).unwrap();
            assert_eq!(reader.join().unwrap(), 2);
        })
    });
}
