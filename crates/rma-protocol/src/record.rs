//! What travels on a link: notices of sends, and the frames of calls.
//!
//! A record is published whole, so part of one is garbage. Each is copied out before it is checked.

use crate::link::Fault;
use tollfree_shm::ring::CAPACITY;
use tollfree_shm::window::Window;

#[inline]
fn put<const N: usize>(room: Window<'_>, words: [u64; N]) {
    words.iter().enumerate().for_each(|(index, word)| room.skip(8 * index).write(&word.to_le_bytes()));
}

#[inline]
fn get<const N: usize, A: Copy>(unread: Window<'_, A>) -> Result<[u64; N], Fault> {
    let words = unread.part(0, 8 * N).ok_or(Fault::Garbage)?;
    Ok(std::array::from_fn(|index| {
        let mut word = [0; 8];
        words.skip(8 * index).read(&mut word);
        u64::from_le_bytes(word)
    }))
}

/// Says that a send has arrived.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Notice {
    /// Where the send began.
    pub offset: usize,
    /// How long it was.
    pub length: usize,
    /// The sender's word.
    pub word: u64,
}

impl Notice {
    /// The room that one takes.
    pub const SIZE: usize = 32;

    /// Writes it to the start of `room`.
    #[inline]
    pub fn write(self, room: Window<'_>) {
        put(room, [self.offset as u64, self.length as u64, self.word]);
    }

    /// Reads the first of `unread`, which must be about a region of `limit` bytes.
    #[inline]
    pub fn read(unread: Window<'_>, limit: usize) -> Result<Self, Fault> {
        let [offset, length, word] = get(unread)?;
        let (offset, length) = (offset as usize, length as usize);
        (offset <= limit && length <= limit - offset).then_some(Self { offset, length, word }).ok_or(Fault::Garbage)
    }
}

/// The head of a request or a reply.
///
/// ```text
///  | call: 8 bytes | length: 4 | failed: 2 | trailer: 2 | body | trailer | padding |
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Frame {
    /// The caller's name for the call.
    pub call: u64,
    /// The length of the body.
    pub length: usize,
    /// The length of what follows the body and describes its type. It is zero for plain bytes.
    pub trailer: usize,
    /// Whether the body is the text of a failure.
    pub failed: bool,
}

impl Frame {
    /// The longest body.
    pub const MOST: usize = CAPACITY - 1024;
    /// The longest trailer. With it, the longest body fills a ring.
    pub const MAX_TRAILER: usize = CAPACITY - Self::MOST - Self::HEAD;
    /// The least room that one takes.
    pub const LEAST: usize = 64;
    const HEAD: usize = 16;

    /// The room that it takes with its payload: whole cache lines, so that a writer never disturbs a reader.
    #[inline]
    pub fn size(self) -> usize {
        self.used().next_multiple_of(Self::LEAST)
    }

    /// How much of that room is not padding.
    #[inline]
    pub fn used(self) -> usize {
        Self::HEAD + self.length + self.trailer
    }

    /// Where its body and trailer lie, if it lies at the start of `place`.
    #[inline]
    pub fn payload<A>(self, place: Window<'_, A>) -> Window<'_, A> {
        place.skip(Self::HEAD).take(self.length + self.trailer)
    }

    /// Writes the head to the start of `room`.
    #[inline]
    pub fn write(self, room: Window<'_>) {
        put(room, [self.call, (self.trailer as u64) << 48 | u64::from(self.failed) << 32 | self.length as u64]);
    }

    /// Reads the first head of `unread`, and checks that its payload is there.
    #[inline]
    pub fn read<A: Copy>(unread: Window<'_, A>) -> Result<Self, Fault> {
        let [call, rest] = get(unread)?;
        let (length, failed, trailer) = (rest as u32 as usize, (rest >> 32) as u16, (rest >> 48) as usize);
        let frame = Self { call, length, trailer, failed: failed == 1 };
        let is_in_range = failed <= 1 && length <= Self::MOST && trailer <= Self::MAX_TRAILER;
        (is_in_range && frame.used() <= unread.size()).then_some(frame).ok_or(Fault::Garbage)
    }
}
