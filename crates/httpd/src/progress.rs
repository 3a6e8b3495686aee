//! Tells a client that reads slowly from one that has stopped.
//!
//! A socket has room again only once its client has read some 200 KiB, so the wait for room says little. The kernel
//! knows more. For a client on this host it shows every read. For any other it shows acknowledgements, which pause for
//! as long as the client's own buffer lasts. And it shows nothing of the bytes that a promoted connection has in shared
//! memory. Where reads are unseen like that, a client gets much longer, unless others are waiting for its place.

use tollfree_socket::Queues;

use crate::socket::Socket;

/// How many times the usual limit a client gets whose reads are unseen.
const UNSEEN_READS_FACTOR: u64 = 30;

/// How far a connection's output has got. Any difference between two of these is progress.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Progress {
    acknowledged: u64,
    /// What the client has yet to read of that, if each of its reads shows here.
    unread_by_client: Option<u32>,
    /// Whether the kernel still holds output that the client has not acknowledged.
    pub is_sending: bool,
}

impl Progress {
    /// `written` is the number of bytes that the socket has taken. If the kernel cannot be asked, nothing ever moves.
    pub fn of(socket: &dyn Socket, written: u64) -> Self {
        let ask = || {
            let (local, remote) = socket.addresses().ok()?;
            let own = Queues::of(local, remote)?;
            let is_promoted = own.acknowledged + u64::from(own.unacknowledged) < written;
            let client = if is_promoted { None } else { Queues::of(remote, local) };
            Some(Self {
                acknowledged: own.acknowledged,
                unread_by_client: client.map(|client| client.unread),
                is_sending: own.unacknowledged > 0,
            })
        };
        ask().unwrap_or_default()
    }
}

/// The last progress that was seen on a connection, and when. Times are in milliseconds.
#[derive(Clone, Copy)]
pub struct Stall {
    progress: Progress,
    since: u64,
}

impl Stall {
    pub fn new(progress: Progress, since: u64) -> Self {
        Self { progress, since }
    }

    pub fn observe(&mut self, progress: Progress, now: u64) {
        if progress != self.progress {
            *self = Self::new(progress, now);
        }
    }

    pub fn is_too_long(&self, now: u64, limit: u64, others_wait: bool) -> bool {
        let factor = if others_wait || self.progress.unread_by_client.is_some() { 1 } else { UNSEEN_READS_FACTOR };
        now.saturating_sub(self.since) > factor * limit
    }
}

#[test]
fn a_client_whose_reads_are_unseen_gets_longer_unless_others_wait() {
    let unseen = Progress { acknowledged: 1, unread_by_client: None, is_sending: true };
    let (mut remote, local) = (Stall::new(unseen, 0), Stall::new(Progress { unread_by_client: Some(1), ..unseen }, 0));
    assert_eq!([60, 61].map(|now| local.is_too_long(now, 60, false)), [false, true]);
    assert_eq!([60, 61].map(|now| remote.is_too_long(now, 60, true)), [false, true]);
    remote.observe(unseen, 1000);
    assert_eq!([1800, 1801].map(|now| remote.is_too_long(now, 60, false)), [false, true]);
    remote.observe(Progress { acknowledged: 2, ..unseen }, 1800);
    assert!(!remote.is_too_long(3600, 60, false));
}
