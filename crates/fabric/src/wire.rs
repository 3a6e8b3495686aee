//! What travels in libfabric's messages, once the handshake is over: frames, one after another.
//!
//! ```text
//!  | kind: 1 byte | the body's length: 3 bytes | circuit: 4 bytes | three words of 8 bytes | body |
//! ```
//!
//! Numbers are little-endian. [`VERSION`] covers this layout, the handshake's, the datagram path's, and the records
//! that proxies carry.

use tollfree_rma_protocol::link::Fault;

/// The version of the protocol.
pub const VERSION: u64 = 4;
/// The length of a frame without its body.
pub const HEAD: usize = 32;
/// The longest body.
pub const BODY: usize = tollfree_rma_protocol::posted::PIECE;

/// What a frame says. Each is described with its words, and then its body.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    /// The sender is alive.
    Heartbeat,
    /// The sender's process is ending. The receiver hangs up, which shows that it has had everything.
    Bye,
    /// Service; a name. Asks for a new circuit.
    Open,
    /// Verdict, the region's size; its address and key, if it is registered.
    Opened,
    /// The answer to `Open` when there is no such name.
    Unknown,
    /// The opener has gone in good order.
    Close,

    /// Offset; bytes. A piece of a send that is not its last.
    Put,
    /// Offset and length of the whole send; its last bytes. It counts as a transfer.
    Send,
    /// As `Send`, with the notification's word as well.
    Notify,
    /// Offset, length. Asks for one `Data`.
    Get,
    /// Ends a fetch. It counts as a transfer.
    Fetched,
    /// Asks for a `Grant`.
    Ask,

    /// No words; bytes.
    Data,
    /// One if the rest of the send may be written straight into the region.
    Grant,
    /// How many transfers have taken effect, and how many notifications the program has taken.
    Done,
    /// How many transfers have taken effect, and one if the requester broke the protocol. No more will.
    Over,

    /// The length of a burst, and where in it this piece starts; bytes.
    Bytes,
    /// How many more bytes the reader has consumed.
    Credit,
    /// The sender's writer has finished.
    Finish,
    /// The sender's reader has gone.
    Refuse,
    /// The size of a closed server's overflow; bytes. Its pieces come in order, after all `Bytes`, and need no credit.
    Overflow,

    /// Offset; an update's three words. Asks for one `Data` with what the word held.
    Update,
    /// A loan's id, and the address and key of a buffer; its length. It belongs to no circuit.
    Pull,
    /// A loan's id, and one if its bytes were written before this. It belongs to no circuit.
    Pushed,
    /// No words; a message of a [mesh](crate::Mesh). It belongs to no circuit.
    Parcel,
}

const KINDS: [Kind; 25] = {
    use Kind::*;
    [
        Heartbeat, Bye, Open, Opened, Unknown, Close, Put, Send, Notify, Get, Fetched, Ask, Data, Grant, Done, Over,
        Bytes, Credit, Finish, Refuse, Overflow, Update, Pull, Pushed, Parcel,
    ]
};

/// A frame, apart from its body.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Head {
    pub kind: Kind,
    pub circuit: u32,
    pub words: [u64; 3],
}

impl Head {
    /// The words that are not given are zero.
    #[inline]
    pub fn new<const N: usize>(kind: Kind, circuit: u32, given: [u64; N]) -> Self {
        let mut words = [0; 3];
        words[..N].copy_from_slice(&given);
        Self { kind, circuit, words }
    }

    #[inline]
    pub fn encode(self, body: usize) -> [u8; HEAD] {
        let first = self.kind as u64 | (body as u64) << 8 | u64::from(self.circuit) << 32;
        let mut bytes = [0; HEAD];
        let [a, b, c] = self.words;
        bytes.copy_from_slice([first, a, b, c].map(u64::to_le_bytes).as_flattened());
        bytes
    }

    /// Takes the first frame off a message.
    #[inline]
    pub fn take<'a>(message: &mut &'a [u8]) -> Result<(Self, &'a [u8]), Fault> {
        let [first, a, b, c] = words(message.split_off(..HEAD).ok_or(Fault::Garbage)?).ok_or(Fault::Garbage)?;
        let (kind, length) = (KINDS.get(first as u8 as usize), first as u32 as usize >> 8);
        let (&kind, body) = kind.filter(|_| length <= BODY).zip(message.split_off(..length)).ok_or(Fault::Garbage)?;
        Ok((Self { kind, circuit: (first >> 32) as u32, words: [a, b, c] }, body))
    }
}

/// The words with which `bytes` start.
#[inline]
pub fn words<const N: usize>(bytes: &[u8]) -> Option<[u64; N]> {
    bytes.as_chunks().0.first_chunk().map(|words: &[[u8; 8]; N]| words.map(u64::from_le_bytes))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_kind_makes_the_round_trip() {
        for kind in KINDS {
            let head = Head::new(kind, u32::MAX, [1, u64::MAX]);
            let message = [&head.encode(3)[..], b"abcrest"].concat();
            let mut rest = &message[..];
            assert_eq!((Head::take(&mut rest), rest), (Ok((head, &b"abc"[..])), &b"rest"[..]));
        }
    }

    #[test]
    fn a_frame_that_is_cut_short_too_long_or_unknown_is_garbage() {
        let head = Head::new(Kind::Put, 1, []);
        let long = [&head.encode(BODY + 1)[..], &[0; BODY + 1]].concat();
        for mut message in [&head.encode(0)[..HEAD - 1], &head.encode(1), &long, &[KINDS.len() as u8; HEAD]] {
            assert_eq!(Head::take(&mut message), Err(Fault::Garbage));
        }
    }
}
