//! What the holders of a socket tell each other through the socket itself, as locks on ranges of bytes.
//!
//! A socket has no bytes to lock, but the kernel keeps the locks all the same. Every holder can see them, whatever its
//! user or namespaces, and nobody ever waits for one. There are two kinds. A process's lock goes when that process closes
//! the socket or dies. The socket's own lock, an open file description's, stays for as long as the socket does.
//!
//! | mark | whose | meaning |
//! |---|---|---|
//! | kernel | the socket's | It must never be promoted again. |
//! | user | a process's | That process may be reading, writing or waiting, without a look at any new ring. |
//! | discarding | a process's | It is throwing away bytes that were sent again. |
//! | tokens | the socket's | Each stands for a group of holders, or for a copy on its way to one. |
//! | holder | a process's | That process has rings for it. Unlike a token, this does not outlast one that is killed. |
//! | loan | a process's | That process has lent its descriptor, and has closed no copy since. |
//! | relay | the socket's | A relay has it. The range gives the relay's name and user. |
//! | election | a process's | That relay is deciding whether to take it. |
//! | declined | the socket's | The relay found nothing left to carry, so its mark means nothing. |
//! | read, reading | the socket's; a process's | Which exported bytes have been read, and which are being read. |
//! | passed | the socket's | Another holder has gone on beyond bytes that were being read, so they must never come back. |
//!
//! The layout belongs to the handshake's version.

#![allow(unsafe_code)] // rustix has no locks on ranges.

use core::ops::Range;

use libc::{F_GETLK, F_OFD_GETLK, F_OFD_SETLK, F_RDLCK, F_SETLK, F_UNLCK, F_WRLCK};
use tollfree_sys::{Kernel, RawFd, Result};

/// The first byte of the marks. The program's own locks are kept below it.
pub const START: u64 = 1 << 62;

const DISCARDING: u64 = START;
const HOLDER: u64 = START + 2;
const LOAN: u64 = START + 4;
const ELECTION: u64 = START + 6;
const DECLINED: u64 = START + 8;
const KERNEL: u64 = START + 10;
const USER: u64 = START + 12;
const TOKENS: u64 = START + (1 << 40);
/// Only the tokens of copies in messages come before this.
const FRESH: u64 = 1 << 39;
/// The tokens of holders that have the locker start here.
const NEAR_TOKENS: u64 = TOKENS + (1 << 40);
const READ: u64 = NEAR_TOKENS + (1 << 40);
const READING: u64 = READ + (1 << 40);
const PASSED: u64 = READING + (1 << 40);
const RELAY: u64 = START + (1 << 60);

/// Stands for holders that cannot see each other's memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Token(u64);

impl Token {
    /// A token that is unlikely to be any other's, for holders that will find a new ring by the locker or else not at all.
    /// Two that are made at one moment differ in `salt`.
    pub fn fresh(kernel: &impl Kernel, has_locker: bool, salt: bool) -> Self {
        let number = FRESH | ((kernel.now() << 1 | u64::from(salt)) % FRESH);
        Self(if has_locker { NEAR_TOKENS } else { TOKENS } + number)
    }

    /// The token of a copy that is sent to the Unix socket with this inode.
    pub fn for_receiver(inode: u32, is_server: bool) -> Self {
        Self(TOKENS + (u64::from(inode) << 1 | u64::from(is_server)))
    }

    pub(crate) fn is_for_receiver(self) -> bool {
        self.0 < TOKENS + FRESH
    }

    /// Its number, which is never zero.
    pub fn to_bits(self) -> u64 {
        self.0
    }

    /// The token with this number, if there is one.
    pub fn from_bits(bits: u64) -> Option<Self> {
        (TOKENS..READ).contains(&bits).then_some(Self(bits))
    }
}

/// Where to find a relay.
#[derive(Clone, Copy, Debug)]
pub(crate) struct RelayName {
    pub number: u64,
    pub user: u32,
}

impl RelayName {
    pub const BITS: u32 = 56;
}

/// One socket's marks.
pub struct Marks<'a, K>(pub &'a K, pub RawFd);

impl<K: Kernel> Marks<'_, K> {
    fn call(&self, command: i32, kind: i32, range: Range<u64>) -> Result<libc::flock> {
        let (l_start, l_len) = (range.start as i64, (range.end - range.start) as i64);
        let mut lock = libc::flock { l_type: kind as i16, l_whence: 0, l_start, l_len, l_pid: 0 };
        // SAFETY: each command that comes here reads, and may write, one such structure.
        unsafe { self.0.syscall(libc::SYS_fcntl, [self.1 as usize, command as usize, &raw mut lock as usize]) }?;
        Ok(lock)
    }

    fn set(&self, command: i32, byte: u64, is_set: bool) -> Result<()> {
        self.call(command, if is_set { F_RDLCK } else { F_UNLCK }, byte..byte + 1).map(drop)
    }

    /// Some lock that overlaps a range, unless it is this process's own.
    fn find(&self, range: Range<u64>) -> Result<Option<Range<u64>>> {
        if range.is_empty() {
            return Ok(None);
        }
        let found = self.call(F_GETLK, F_WRLCK, range)?;
        let end = if found.l_len == 0 { u64::MAX } else { (found.l_start + found.l_len) as u64 };
        Ok((i32::from(found.l_type) != F_UNLCK).then_some(found.l_start as u64..end))
    }

    /// Whether a range has any lock but `own`. If the kernel will not say, it may have.
    fn has_other(&self, range: Range<u64>, own: Option<Token>) -> bool {
        let own = own.map(|token| token.0).filter(|byte| range.contains(byte)).unwrap_or(range.end);
        self.find(range.start..own) != Ok(None) || self.find(own + 1..range.end) != Ok(None)
    }

    /// Keeps every holder from promoting it again.
    pub fn pin_to_kernel(&self) {
        let _ = self.set(F_OFD_SETLK, KERNEL, true);
    }

    pub(crate) fn is_pinned_to_kernel(&self) -> bool {
        self.has_other(KERNEL..KERNEL + 1, None)
    }

    pub(crate) fn set_user(&self, is_user: bool) -> Result<()> {
        self.set(F_SETLK, USER, is_user)
    }

    pub(crate) fn set_holder(&self) -> Result<()> {
        self.set(F_SETLK, HOLDER, true)
    }

    /// Whether another process has the holder's mark, or a copy has been sent in a message.
    pub(crate) fn has_live_holder(&self) -> bool {
        self.has_other(HOLDER..HOLDER + 1, None) || self.has_other(TOKENS..TOKENS + FRESH, None)
    }

    /// Call this before lending the descriptor.
    pub fn set_loan(&self) {
        let _ = self.set(F_SETLK, LOAN, true);
    }

    /// Whether no copy of the descriptor has been closed since then.
    pub fn has_loan(&self) -> bool {
        self.call(F_OFD_GETLK, F_WRLCK, LOAN..LOAN + 1).is_ok_and(|found| i32::from(found.l_type) != F_UNLCK)
    }

    pub(crate) fn set_discarding(&self, is_discarding: bool) -> Result<()> {
        self.set(F_SETLK, DISCARDING, is_discarding)
    }

    pub(crate) fn has_other_discarder(&self) -> bool {
        self.has_other(DISCARDING..DISCARDING + 1, None)
    }

    /// Puts a token on the socket, or takes it off.
    pub fn set_token(&self, token: Token, is_set: bool) -> Result<()> {
        self.set(F_OFD_SETLK, token.0, is_set)
    }

    /// Whether the socket has a token.
    pub fn has_token(&self, token: Token) -> bool {
        self.find(token.0..token.0 + 1).is_ok_and(|found| found.is_some())
    }

    /// Whether anything rules a new ring out: the kernel's mark, another user, or holders without the locker.
    pub(crate) fn has_obstacle(&self, own: Option<Token>) -> bool {
        self.has_other(KERNEL..NEAR_TOKENS, own)
    }

    /// Whether other tokens stand for holders that have the locker.
    pub(crate) fn has_near_holders(&self, own: Option<Token>) -> bool {
        self.has_other(NEAR_TOKENS..READ, own)
    }

    /// Whether other tokens stand for holders that lack it.
    pub(crate) fn has_far_holders(&self, own: Option<Token>) -> bool {
        self.has_other(TOKENS..NEAR_TOKENS, own)
    }

    /// Makes this process the one relay that may take the socket, unless another is.
    pub(crate) fn elect(&self) -> Result<()> {
        self.call(F_SETLK, F_WRLCK, ELECTION..ELECTION + 1).map(drop)
    }

    pub(crate) fn decline(&self) -> Result<()> {
        self.set(F_OFD_SETLK, DECLINED, true)
    }

    pub(crate) fn is_declined(&self) -> bool {
        self.find(DECLINED..DECLINED + 1).is_ok_and(|found| found.is_some())
    }

    pub(crate) fn set_relay(&self, name: RelayName) -> Result<()> {
        let start = RELAY + name.number;
        self.call(F_OFD_SETLK, F_RDLCK, start..start + u64::from(name.user) + 1).map(drop)
    }

    pub(crate) fn relay(&self) -> Option<RelayName> {
        let range = self.find(RELAY..RELAY + (1 << RelayName::BITS)).ok()??;
        Some(RelayName { number: range.start.checked_sub(RELAY)?, user: (range.end - range.start - 1) as u32 })
    }

    /// How many exported bytes have been read, since the socket was made. Those that a process is reading count.
    pub(crate) fn read_position(&self, at_least: u32) -> Result<u32> {
        // A reader marks its bytes as read before it can lose its own lock, so this order misses none.
        let position = self.end_of(READING, at_least.into()..1 << 32)?;
        if position > at_least.into() {
            // That reader may yet be killed, and then its lock goes.
            self.call(F_OFD_SETLK, F_RDLCK, PASSED..PASSED + position)?;
        }
        Ok(self.end_of(READ, self.end_of(PASSED, position..1 << 32)?..1 << 32)? as u32)
    }

    /// Takes the exported bytes that start at that position. Returns how many it got. They are the last ones, since
    /// another process may have been quicker.
    pub(crate) fn take(&self, position: u32, count: usize) -> Result<usize> {
        let (first, end) = (u64::from(position), u64::from(position) + count as u64);
        if count == 0 || self.call(F_SETLK, F_WRLCK, READING + first..READING + end).is_err() {
            return Ok(0);
        }
        // Others may go on beyond that lock from now on, so whatever is unread within it must be taken.
        let start = self.end_of(READ, first..end)?;
        if start < end {
            self.call(F_OFD_SETLK, F_RDLCK, READ + start..READ + end)?;
        }
        let _ = self.call(F_SETLK, F_UNLCK, READING..READING + end);
        Ok(end.saturating_sub(start) as usize)
    }

    /// Where the last of the locks that overlap these positions ends, or else the first position.
    fn end_of(&self, marks: u64, mut positions: Range<u64>) -> Result<u64> {
        while let Some(found) = self.find(marks + positions.start..marks + positions.end)? {
            positions.start = found.end - marks;
        }
        Ok(positions.start)
    }
}
