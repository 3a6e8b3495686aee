//! What travels on a link between two nodes.
//!
//! ```text
//!  | kind: 4 bytes | the body's length: 4 bytes | three words | body, padded to two words or more |
//! ```

use tollfree_rma_protocol::link::Fault;
use tollfree_shm::window::Window;

pub const HEAD: usize = 32;
/// The shortest record. It shares a cache line with the link's tail.
pub const LEAST: usize = 48;
/// The longest eager message, and so the longest body.
pub const EAGER: usize = 32 << 10;

/// What a record says. Each is described with its words, and then its body.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    /// The length of the sender's address; that, and a bit for each node that has joined. It has
    /// a link to every node that came before it.
    Ready,
    /// The sender is going without having left the job.
    Abandon,
    /// A label; the message.
    Eager,
    /// A label; an offer's four words.
    Offer,
    /// How much credit comes back.
    Credit,
    /// An offer's id. Its bytes are needed no more.
    Done,
    /// An offer's id, the ticket to claim, and the address of the receiver's buffer.
    Help,
    /// An offer's id, and one if the second half was written.
    Helped,
    /// An offer's id. Asks for its pieces, from the start.
    Push,
    /// An offer's id, and an offset; the bytes there.
    Piece,
    /// A team's context and a collective's number; why that has failed.
    Revoke,
}

const KINDS: [Kind; 11] = {
    use Kind::*;
    [Ready, Abandon, Eager, Offer, Credit, Done, Help, Helped, Push, Piece, Revoke]
};

#[derive(Clone, Copy, Debug)]
pub struct Head {
    pub kind: Kind,
    pub words: [u64; 3],
    pub len: usize,
}

impl Head {
    /// The length of the whole record.
    #[inline(always)]
    pub fn size(self) -> usize {
        (HEAD + self.len.next_multiple_of(8)).max(LEAST)
    }

    #[inline(always)]
    pub fn write(self, room: Window<'_>) {
        let [first, second, third] = self.words;
        let words = [self.kind as u64 | (self.len as u64) << 32, first, second, third];
        room.write(words.map(u64::to_le_bytes).as_flattened());
    }

    #[inline(always)]
    pub fn read(unread: Window<'_>) -> Result<Self, Fault> {
        let mut bytes = [[0; 8]; 4];
        unread.part(0, HEAD).ok_or(Fault::Garbage)?.read(bytes.as_flattened_mut());
        let [first, words @ ..] = bytes.map(u64::from_le_bytes);
        let (kind, len) = (KINDS.get(first as u32 as usize), (first >> 32) as usize);
        kind.filter(|_| len <= EAGER).map(|&kind| Self { kind, words, len }).ok_or(Fault::Garbage)
    }
}

/// Where a long message waits.
#[derive(Clone, Copy, Debug)]
pub struct Offer {
    pub len: usize,
    /// The sender's name for it.
    pub id: u64,
    /// Its first byte in the sender's memory, or zero if it can come only in pieces.
    pub address: u64,
    /// The sender's word that holds that address, and changes if the message moves.
    pub anchor: u64,
}

impl Offer {
    pub fn encode(self) -> [[u8; 8]; 4] {
        [self.len as u64, self.id, self.address, self.anchor].map(u64::to_le_bytes)
    }

    pub fn read(body: Window<'_>) -> Result<Self, Fault> {
        let mut bytes = [[0; 8]; 4];
        body.part(0, size_of_val(&bytes)).ok_or(Fault::Garbage)?.read(bytes.as_flattened_mut());
        let [len, id, address, anchor] = bytes.map(u64::from_le_bytes);
        Ok(Self { len: len as usize, id, address, anchor })
    }
}

/// Where a message of `len` bytes is cut, if its sender helps to copy it.
pub fn halfway(len: usize) -> usize {
    len / 2 / 64 * 64
}
