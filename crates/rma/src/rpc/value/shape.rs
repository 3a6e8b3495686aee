//! The hash of a value's shape: the types of its leaves, its containers, and its fields and variants.
//!
//! Some things are left out, because one type's `Serialize` and `Deserialize` may disagree on them, as with
//! `#[serde(try_from)]`: a newtype's wrapper, and the name of any type but a unit struct. Tuples and arrays are only
//! their elements. The hash guards against mistakes, and not against a peer, which can send any value that it likes.

use tollfree_rma_protocol::record::Frame;

/// The fractional bits of the golden ratio, and of the square root of 3.
const MULTIPLIER: u64 = 0x9e37_79b9_7f4a_7c15;
const BYTE: u64 = 0xbb67_ae85_84ca_a73b;

const HASH_SIZE: usize = 8;
const LABEL_SIZE: usize = 5;
/// How many labels a trailer holds. Later ones still count in the hash, but cannot be looked up.
const MAX_LABELS: usize = (Frame::MAX_TRAILER - HASH_SIZE) / LABEL_SIZE;

/// One step of serde's walk through a value. Their numbers are part of the protocol.
#[derive(Clone, Copy)]
pub enum Token {
    Bool = 1,
    I8,
    I16,
    I32,
    I64,
    I128,
    U16,
    U32,
    U64,
    U128,
    F32,
    F64,
    Char,
    Str,
    None,
    Some,
    Seq,
    Map,
    Struct,
    /// Ends a sequence, a map or a variant.
    End,
}

/// A field or a variant: a hash of its position and its name.
#[derive(Clone, Copy)]
pub struct Label(u64);

/// The fields of one struct. They enter the shape at its end, when the receiver knows how many there were.
#[derive(Clone, Copy, Default)]
pub struct Fields(u64);

#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub struct Shape(u64);

#[inline(always)]
fn mix(state: u64, word: u64) -> u64 {
    (state ^ word).wrapping_mul(MULTIPLIER).rotate_left(29)
}

impl Label {
    #[inline]
    pub fn new(position: usize, name: &str) -> Self {
        let start = mix(BYTE, (position as u64) << 32 | name.len() as u64);
        let (words, rest) = name.as_bytes().as_chunks();
        let state = words.iter().fold(start, |state, word| mix(state, u64::from_le_bytes(*word)));
        let state = mix(state, rest.iter().fold(0, |word, &byte| word << 8 | u64::from(byte)));
        // Labels are summed and cut short, so every bit of the name must reach every bit of the label.
        Self(mix(state, state >> 32))
    }

    /// Its form in a trailer, whose last byte says whose it is. `owner` is the name of the struct, the enum or the
    /// variant.
    #[inline]
    fn short(self, owner: &str) -> [u8; LABEL_SIZE] {
        let [a, b, c, d] = (self.0 as u32).to_le_bytes();
        [a, b, c, d, Self::new(0, owner).0 as u8]
    }
}

impl Fields {
    #[inline]
    pub fn with(self, field: Label) -> Self {
        Self(self.0.wrapping_add(field.0))
    }
}

impl Shape {
    #[inline(always)]
    pub fn add(&mut self, token: Token) {
        self.0 = mix(self.0, token as u64);
    }

    /// Adds `count` values of the type `u8`. It is a sum, so that a `Vec<u8>` and a borrowed `&[u8]` agree.
    #[inline(always)]
    pub fn add_u8s(&mut self, count: usize) {
        self.0 = self.0.wrapping_add(BYTE.wrapping_mul(count as u64));
    }

    /// Adds a string of bytes, which is a sequence of `u8`.
    #[inline]
    pub fn add_bytes(&mut self, bytes: &[u8]) {
        self.add(Token::Seq);
        self.add_u8s(bytes.len());
        self.add(Token::End);
    }

    /// Adds a unit struct, which has nothing but its name to tell it from another.
    #[inline]
    pub fn add_unit_struct(&mut self, name: &str) {
        self.add_label(Label::new(u32::MAX as usize, name));
    }

    #[inline]
    pub fn add_label(&mut self, label: Label) {
        self.0 = mix(self.0, label.0);
    }

    #[inline]
    pub fn add_fields(&mut self, fields: Fields) {
        self.0 = mix(self.0, fields.0);
    }
}

/// What follows a value's body. `L` holds the labels, each once.
///
/// Serde shows a receiver its names mixed with their aliases. The labels tell it which of those the sender used.
#[derive(Default)]
pub struct Trailer<L> {
    pub shape: Shape,
    labels: L,
}

impl Trailer<Vec<[u8; LABEL_SIZE]>> {
    #[inline]
    pub fn list(&mut self, owner: &str, label: Label) {
        let short = label.short(owner);
        if !self.labels.contains(&short) && self.labels.len() < MAX_LABELS {
            self.labels.push(short);
        }
    }

    /// Its bytes, in two pieces.
    #[inline]
    pub fn encode(&self) -> ([u8; HASH_SIZE], &[u8]) {
        (self.shape.0.to_le_bytes(), self.labels.as_flattened())
    }
}

impl<'a> Trailer<&'a [[u8; LABEL_SIZE]]> {
    /// `None` if the message has none.
    #[inline]
    pub fn decode(bytes: &'a [u8]) -> Option<Self> {
        let (hash, labels) = bytes.split_first_chunk()?;
        Some(Self { shape: Shape(u64::from_le_bytes(*hash)), labels: labels.as_chunks().0 })
    }

    /// The index in `names`, from `first` on, of the name that the sender had at `position`.
    ///
    /// One type's alias may be a name in another type of the same message, so the labels of `owner` come first. The
    /// others count too, because the sender may call that type something else.
    #[inline]
    pub fn find(&self, owner: &str, position: usize, names: &[&str], first: usize) -> Option<usize> {
        let search = |compared: usize| {
            (first..names.len()).find(|&index| {
                let wanted = Label::new(position, names[index]).short(owner);
                self.labels.iter().any(|label| label[..compared] == wanted[..compared])
            })
        };
        search(LABEL_SIZE).or_else(|| search(LABEL_SIZE - 1))
    }

    /// Whether the sender may have left labels out.
    pub fn is_full(&self) -> bool {
        self.labels.len() >= MAX_LABELS
    }
}

pub type OwnTrailer = Trailer<Vec<[u8; LABEL_SIZE]>>;
pub type PeerTrailer<'a> = Trailer<&'a [[u8; LABEL_SIZE]]>;
