//! A model of Linux's stream sockets: the connection, which is TCP or Unix, and its doorbells. Nothing here waits.
//!
//! A Unix socket delivers at once. TCP sends as much as the peer's buffer has room for, and on a slow network those
//! bytes stay in flight until [`Sockets::deliver`]. A FIN follows the last byte, and a reset arrives at once.

use std::collections::VecDeque;
use std::io::Read;

use tollfree_socket::kind::Kind;
use tollfree_sys::events::{ERR, HUP, RDHUP, READABLE, WRBAND, WRITABLE};
use tollfree_sys::{Errno, Result};

/// How many bytes of wake-ups fit in a doorbell.
const DOORBELL_CAPACITY: usize = 4 * 278;

/// One side of a promotion's doorbell. Sockets 0 and 1 are the connection's ends.
pub fn doorbell_of(promotion: usize, side: usize) -> usize {
    2 + 2 * promotion + side
}

#[derive(Default)]
pub struct Socket {
    kind: Kind,
    receive_buffer: usize,
    pub send_buffer: usize,
    pub received: VecDeque<u8>,
    pub error: Option<Errno>,
    pub resets_on_close: bool,
    pub is_closed: bool,
    is_read_shut: bool,
    is_write_shut: bool,

    // The rest is TCP's.
    unacknowledged: VecDeque<u8>,
    /// How many of those have been sent.
    pub in_flight: usize,
    acknowledged: usize,
    has_fin: bool,
    /// It has taken bytes for a peer that had closed.
    pub has_sent_to_closed: bool,
    /// `TCP_CLOSE`.
    is_over: bool,
}

pub struct Sockets {
    pub all: Vec<Socket>,
    is_slow: bool,
    /// By sender: how many sends have returned before their bytes had arrived.
    pub late_sends: [usize; 2],
}

impl Sockets {
    pub fn new(kind: Kind, capacity: usize, is_slow: bool) -> Self {
        let mut sockets = Self { all: Vec::new(), is_slow, late_sends: [0; 2] };
        sockets.add_pair(kind, capacity);
        sockets
    }

    pub fn add_doorbell(&mut self) {
        self.add_pair(Kind::Unix, DOORBELL_CAPACITY);
    }

    fn add_pair(&mut self, kind: Kind, size: usize) {
        self.all.extend([(); 2].map(|()| Socket {
            kind,
            receive_buffer: size,
            send_buffer: size,
            ..Socket::default()
        }));
    }

    fn pair(&mut self, at: usize) -> [&mut Socket; 2] {
        self.all.get_disjoint_mut([at, at ^ 1]).unwrap()
    }

    /// Whether all that a socket has sent has arrived.
    pub fn is_settled(&self, at: usize) -> bool {
        self.all[at].unacknowledged.is_empty()
    }

    /// The bytes that count against a socket's send buffer.
    pub fn send_queue(&self, at: usize) -> usize {
        match self.all[at].kind {
            Kind::Unix => self.all[at ^ 1].received.len(),
            Kind::Tcp => self.all[at].unacknowledged.len(),
        }
    }

    /// `TIOCOUTQ`. A Unix socket counts memory, which is more than the bytes.
    pub fn send_queue_memory(&self, at: usize) -> usize {
        self.send_queue(at) * if self.all[at].kind == Kind::Unix { 2 } else { 1 }
    }

    pub fn events(&self, at: usize) -> u32 {
        let (own, queue) = (&self.all[at], self.send_queue(at));
        let (is_writable, writable) = match own.kind {
            Kind::Unix => (4 * queue <= own.send_buffer, WRITABLE | WRBAND),
            Kind::Tcp => (own.is_write_shut || 3 * queue <= 2 * own.send_buffer, WRITABLE),
        };
        let events = [
            (!own.received.is_empty(), READABLE),
            (own.is_read_shut, READABLE | RDHUP),
            (is_writable, writable),
            (own.is_over || (own.is_read_shut && own.is_write_shut), HUP),
            (own.error.is_some(), ERR),
        ];
        events.into_iter().fold(0, |all, (holds, events)| if holds { all | events } else { all })
    }

    pub fn is_readable(&self, at: usize) -> bool {
        self.events(at) & READABLE != 0
    }

    pub fn refuses_sends(&self, at: usize) -> bool {
        self.all[at].is_write_shut || self.all[at].is_over
    }

    pub fn send(&mut self, at: usize, bytes: &[u8]) -> Result<usize> {
        let (count, is_refused) =
            (bytes.len().min(self.all[at].send_buffer.saturating_sub(self.send_queue(at))), self.refuses_sends(at));
        let [own, peer] = self.pair(at);
        match own.kind {
            Kind::Unix if is_refused => return Err(Errno::PIPE),
            Kind::Tcp if is_refused => return Err(own.error.take().unwrap_or(Errno::PIPE)),
            _ if count == 0 => return Err(Errno::AGAIN),
            Kind::Unix => peer.received.extend(&bytes[..count]),
            Kind::Tcp => {
                own.has_sent_to_closed |= peer.is_closed;
                own.unacknowledged.extend(&bytes[..count]);
                self.transmit(at);
                self.late_sends[at] += usize::from(!self.is_settled(at));
            }
        }
        Ok(count)
    }

    pub fn recv(&mut self, at: usize, buffer: &mut [u8], peek: bool) -> Result<usize> {
        let own = &mut self.all[at];
        if own.received.is_empty() {
            return match own.error.take_if(|_| !own.has_fin) {
                Some(error) => Err(error),
                None if own.is_read_shut => Ok(0),
                None if own.is_over => Err(Errno::NOTCONN),
                None => Err(Errno::AGAIN),
            };
        }
        let (count, (front, back)) = (buffer.len().min(own.received.len()), own.received.as_slices());
        front.chain(back).read_exact(&mut buffer[..count]).unwrap();
        if !peek {
            own.received.drain(..count);
            self.transmit(at ^ 1);
        }
        Ok(count)
    }

    pub fn shutdown(&mut self, at: usize, how: i32) {
        let ([own, peer], reads, writes) = (self.pair(at), how != libc::SHUT_WR, how != libc::SHUT_RD);
        own.is_read_shut |= reads;
        own.is_write_shut |= writes;
        if own.kind == Kind::Unix {
            peer.is_write_shut |= reads;
            peer.is_read_shut |= writes;
        }
        self.transmit(at);
    }

    pub fn close(&mut self, at: usize) {
        let [own, peer] = self.pair(at);
        if std::mem::replace(&mut own.is_closed, true) {
            return;
        }
        let has_unread = !std::mem::take(&mut own.received).is_empty();
        match own.kind {
            Kind::Unix if has_unread => peer.error = Some(Errno::CONNRESET),
            Kind::Tcp if has_unread || own.resets_on_close => self.reset(at),
            _ => {}
        }
        self.shutdown(at, libc::SHUT_RDWR);
        self.transmit(at ^ 1);
    }

    /// `connect` to no address, on TCP.
    pub fn disconnect(&mut self, at: usize) {
        let was_over = self.all[at].is_over;
        self.reset(at);
        let own = &mut self.all[at];
        own.received.clear();
        (own.is_read_shut, own.is_write_shut, own.has_fin) = (false, false, false);
        own.error = if was_over { own.error } else { Some(Errno::CONNRESET) };
    }

    /// Has a TCP socket send a reset.
    fn reset(&mut self, at: usize) {
        if self.all[at].is_over {
            return;
        }
        for socket in self.pair(at) {
            let is_close_wait = socket.has_fin && !socket.is_write_shut;
            socket.error = Some(if is_close_wait { Errno::PIPE } else { Errno::CONNRESET });
            (socket.is_over, socket.is_read_shut, socket.is_write_shut, socket.in_flight) = (true, true, true, 0);
            socket.unacknowledged.clear();
        }
    }

    fn transmit(&mut self, at: usize) {
        let is_slow = self.is_slow;
        let [own, peer] = self.pair(at);
        if own.kind == Kind::Unix || own.is_over {
            return;
        }
        own.in_flight = own.unacknowledged.len().min(peer.receive_buffer - peer.received.len());
        if own.is_write_shut && own.unacknowledged.is_empty() {
            (peer.has_fin, peer.is_read_shut) = (true, true);
            (own.is_over, peer.is_over) = (own.has_fin, own.has_fin);
        } else if own.in_flight > 0 && !is_slow {
            self.deliver(at, usize::MAX);
        }
    }

    /// Has up to `most` of a TCP socket's bytes in flight arrive.
    pub fn deliver(&mut self, at: usize, most: usize) {
        let [own, peer] = self.pair(at);
        let count = own.in_flight.min(most);
        if count > 0 && peer.is_read_shut && peer.is_write_shut {
            return self.reset(at ^ 1);
        }
        peer.received.extend(&own.unacknowledged.make_contiguous()[..count]);
        own.unacknowledged.drain(..count);
        own.acknowledged += count;
        self.transmit(at);
    }

    /// `TCP_INFO`, as the offsets and values of the fields that are modelled. Socket 0 connected, so it counts its SYN.
    pub fn tcp_info(&self, at: usize) -> [(usize, usize); 6] {
        const ESTABLISHED: usize = 1;
        const CLOSE: usize = 7;
        let (own, peer) = (&self.all[at], &self.all[at ^ 1]);
        [
            (0, if own.is_over || own.has_fin || own.is_write_shut { CLOSE } else { ESTABLISHED }),
            (24, own.in_flight.div_ceil(64 << 10)),
            (120, own.acknowledged + usize::from(at == 0) + usize::from(peer.has_fin)),
            (128, peer.acknowledged + usize::from(own.has_fin)),
            (144, own.unacknowledged.len() - own.in_flight),
            (200, own.acknowledged + own.in_flight),
        ]
    }
}
