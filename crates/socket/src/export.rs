//! Handing a socket to a launched program that shares no memory with this one, by `exec` or in a message.
//!
//! The rings are sealed. Their unread bytes never change again, so the new holder can have a copy. Each holder then reads
//! its own copy, and the socket's [marks](crate::marks) say how far all of them together have got. Nobody waits for the peer.
//!
//! The copy travels in a file, as a **record**: five native 32-bit words, and then the bytes. The words are the number of
//! bytes, their position among the marks, the connection's kind, the peer's user, and an error for the next call or zero.

#![allow(unsafe_code)] // It reads and writes straight from a ring.

use libc::iovec;
use tollfree_observe::Reason;
use tollfree_shm::ring::{CAPACITY, Producer, Span};
use tollfree_shm::window::Window;
use tollfree_sys::{Errno, Kernel, RawFd, Result};

use crate::connection::{Connection, Holder};
use crate::env::Env;
use crate::kind::Kind;
use crate::layout::{Channel, flags};
use crate::marks::Token;
use crate::order::Claim;
use crate::sharing::Turn;
use crate::state::{Health, Shared};

type Header = [[u8; 4]; 5];

/// The most that a record takes.
pub const LONGEST_RECORD: usize = size_of::<Header>() + CAPACITY;

impl<E: Env> Connection<'_, E> {
    /// Seals the rings, and puts a token on the socket for the new holder. This process must have taken its turn.
    ///
    /// If it fails, the new holder must be taken as not launched.
    pub fn export(&mut self, token: Token) -> Result<()> {
        let marks = self.marks();
        // The kernel does not show a negative time-out.
        if self.phase().is_final() || self.shared.negative_timeouts != 0 || marks.has_token(token) {
            return Err(Errno::PERM);
        }
        if !self.is_shared() {
            self.share();
        }
        self.yield_rings(Reason::Escaped);
        self.channel().inspect(|channel| channel.own().declare(flags::OTHER_WRITERS | flags::MAY_SHUT_READING));
        self.put_token()?;
        if self.phase().is_demoted() {
            marks.pin_to_kernel();
        }
        marks.set_token(token, true)
    }

    /// Whether a new holder needs a record.
    pub fn needs_record(&mut self) -> bool {
        // Another holder, or the peer, may have aborted the connection.
        self.channel().map(|channel| self.next(channel));
        // The peer may have closed with bytes unread, which the new holder could not find out.
        self.channel().filter(|_| self.unconsumed() > 0).map(|channel| self.ask_kernel(channel, self.env.now()));
        let is_repeated = |this: &Self| this.shared.rx.claim().may_repeat();
        self.has_rings()
            && (self.has_unread_ring_bytes()
                || self.is_bound()
                || self.shared.health.error().is_some()
                || is_repeated(self))
    }

    /// Writes the record of an exported socket to a file, at this offset. Returns its length.
    pub fn write_record(&mut self, file: RawFd, offset: usize) -> Result<usize> {
        let channel = self.channel().ok_or(Errno::INVAL)?;
        let (position, unread) = self.freeze(channel)?;
        let error = self.shared.health.error().map_or(0, Errno::raw_os_error) as u32;
        let mut header: Header =
            [unread.size() as u32, position, self.kind() as u32, self.shared.peer_user, error].map(u32::to_ne_bytes);
        let [first, rest] = channel.incoming(unread);
        transfer(self.env, libc::SYS_pwritev, file, offset, [Window::over(header.as_flattened_mut()), first, rest])
    }

    /// Stops the head for good. Returns the unread bytes, and their position among the marks.
    fn freeze(&mut self, channel: &Channel) -> Result<(u32, Span)> {
        for _ in 0..1 << 10 {
            let unread = self.look(channel).span();
            match self.shared.rx.claim() {
                _ if !self.has_rings() || self.is_bound() => break,
                Claim::Exported(start) => return Ok((start + self.shared.exported, unread)),
                Claim::None | Claim::Asked if unread.size() == 0 => return Ok((0, unread)),
                Claim::None | Claim::Asked => {
                    let start = self.marks().read_position(0)?;
                    if start > Claim::MOST - CAPACITY as u32 {
                        break;
                    }
                    let _ = self.shared.rx.change_claim(channel.peer(), Claim::Exported(start));
                }
                _ => break,
            }
        }
        Err(Errno::BUSY)
    }
}

impl Holder {
    /// Makes a new holder the one that a token stands for.
    pub fn import(&mut self, token: Token) {
        (self.local.sharing.token, self.local.sharing.turn) = (Some(token), Turn::Due);
    }

    /// Then gives it the record that lies at this offset of a file. If that fails, the connection is reset.
    pub fn read_record(&mut self, shared: &mut Shared, env: &impl Env, file: RawFd, offset: usize) -> Result<()> {
        let (channel, mut header) = (Channel::private()?, Header::default());
        let mut read = || {
            transfer(env, libc::SYS_preadv, file, offset, [Window::over(header.as_flattened_mut())])?;
            let [size, position, kind, peer_user, error] = header.map(u32::from_ne_bytes);
            let (ring, mut producer) = (&channel.peer().ring, Producer::default());
            let room = producer.room(ring, size as usize).ok().filter(|room| room.size() == size as usize);
            let bytes = channel.incoming(room.ok_or(Errno::INVAL)?);
            transfer(env, libc::SYS_preadv, file, offset + size_of::<Header>(), bytes)?;
            let _ = producer.publish(ring, size as usize, 0, 0);
            Claim::update(channel.peer(), |_| (size > 0).then_some(Claim::Exported(position)));
            (shared.kind, shared.peer_user, shared.remote) = (Kind::from_code(kind), peer_user, None);
            if (1..4096).contains(&error) {
                shared.health = Health::Resetting(Errno::from_raw_os_error(error as i32));
            }
            Ok(())
        };
        let outcome = read();
        self.adopt(shared, env, channel);
        outcome.inspect_err(|_| self.connection(shared, env).give_up())
    }
}

/// Reads or writes all of these windows.
fn transfer<const N: usize>(
    kernel: &impl Kernel,
    call: i64,
    file: RawFd,
    offset: usize,
    windows: [Window<'_>; N],
) -> Result<usize> {
    let parts = windows.map(|window| iovec { iov_base: window.as_ptr().cast(), iov_len: window.size() });
    // SAFETY: a window may be read and written, and the kernel touches nothing else.
    let count = unsafe { kernel.syscall(call, [file as usize, &raw const parts as usize, N, offset]) }?;
    if count == parts.iter().map(|part| part.iov_len).sum() { Ok(count) } else { Err(Errno::NOSPC) }
}
