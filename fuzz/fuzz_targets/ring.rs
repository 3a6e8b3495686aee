//! Two ends of a promoted connection, in any order of calls, with a peer that may write any control word.
//!
//! Until it does, every byte must arrive, in order. Afterwards, calls must still return, and stay within their buffers.

#![no_main]

use std::os::fd::AsRawFd;

use arbitrary::Arbitrary;
use rustix::io::Errno;
use tollfree_fuzz::{Length, Party, Scribble, Transport, pattern};
use tollfree_observe::Reason;
use tollfree_socket::Guard;
use tollfree_sys::events::{IN, OUT};
use tollfree_sys::{Kernel, Linux};

#[derive(Debug, Arbitrary)]
enum Step {
    Write(Length),
    Read(Length),
    Peek(Length),
    Poll,
    Count,
    Switch {
        off: bool,
    },
    Demote,
    Yield,
    HangUp,
    /// Tells it that the send buffer is about to have this size.
    SendBuffer(Length),
    /// Asks for the unread bytes to be sent again, as before an `exec`.
    Resend {
        answered: bool,
    },
    /// Each line of 128 bytes has its words at the start.
    Scribble {
        line: u8,
        word: u8,
        scribble: Scribble,
    },
}

struct Side {
    party: Party,
    written: usize,
    read: usize,
}

impl Side {
    fn read(&mut self, length: usize, peek: bool, is_honest: bool) {
        let mut buffer = vec![0; length];
        match self.party.read(&mut buffer, peek) {
            Ok(count) if is_honest => {
                assert!(count > 0 && buffer[..count] == *pattern(self.read, count), "wrong bytes at {}", self.read);
                self.read += if peek { 0 } else { count };
            }
            Ok(count) => assert!(count <= length),
            Err(error) => assert!(error == Errno::AGAIN || !is_honest, "{error}"),
        }
    }
}

libfuzzer_sys::fuzz_target!(|input: (Transport, Vec<(bool, Step)>)| {
    let [mut near, mut far] = Party::pair(input.0);
    while !(near.has_rings() && far.has_rings()) {
        near.greet(&mut far);
    }
    let memory = near.offered_file().or(far.offered_file()).expect("one end listened for the other");
    let (mut sides, mut is_honest) = ([near, far].map(|party| Side { party, written: 0, read: 0 }), true);

    for (is_far, step) in input.1 {
        let [side, other] = sides.get_disjoint_mut([usize::from(is_far), usize::from(!is_far)]).unwrap();
        match step {
            Step::Write(length) => match side.party.write(pattern(side.written, length.get())) {
                Ok(count) => side.written += count,
                Err(error) => assert!(error == Errno::AGAIN || !is_honest, "{error}"),
            },
            Step::Read(length) => side.read(length.get(), false, is_honest),
            Step::Peek(length) => side.read(length.get(), true, is_honest),
            Step::Poll if side.party.has_rings() => {
                let is_readable = side.party.lock().connection().poll(IN | OUT, true) & IN != 0;
                assert!(!is_honest || !is_readable || side.read < other.written, "readable, with nothing to read");
            }
            Step::Poll => {}
            Step::Count => {
                let queued = Linux.queued(side.party.socket.as_raw_fd());
                assert!(side.party.lock().connection().unread(queued) <= other.written - side.read || !is_honest);
            }
            Step::Switch { off } => side.party.switch(off),
            Step::Demote => side.party.lock().connection().demote(Reason::Closing),
            Step::Yield => side.party.lock().connection().yield_rings(Reason::Shared),
            Step::SendBuffer(size) => side.party.lock().connection().before_send_buffer(size.get()),
            Step::HangUp => side.party.lock().connection().drop_doorbell(),
            Step::Resend { answered } => {
                side.party.lock().connection().demote(Reason::Escaped);
                side.party.lock().connection().ask_for_resend();
                if answered {
                    other.read(1, true, is_honest);
                }
                side.read(1, true, is_honest);
            }
            Step::Scribble { line, word, scribble } => {
                scribble.apply(&memory, usize::from(line % 10) * 128 + usize::from(word % 6) * 4);
                is_honest = false;
            }
        }
    }

    // A byte that never comes ends in the fuzzer's time-out.
    for (reader, writer) in [(0, 1), (1, 0)] {
        while is_honest && sides[reader].read < sides[writer].written {
            sides[reader].read(1 << 16, false, true);
        }
    }
});
