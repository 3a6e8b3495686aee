//! Cutting a loop into chunks.

use std::io;
use std::ops::Range;

/// How a [parallel loop](crate::parallel_for) is divided. Each client runs its chunks in rising order.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Chunks {
    /// One chunk for each client, as equal as they can be. Client `k` runs chunk `k`.
    Blocked,
    /// Chunks of this size, dealt to the clients in turn from client 0.
    Cyclic(usize),
    /// Chunks of this size, each taken by the first client that is free.
    Dynamic(usize),
}

/// The chunks of one loop. None is empty, and no two overlap.
#[derive(Clone, Copy)]
pub struct Partition {
    pub chunks: Chunks,
    pub count: usize,
    len: usize,
}

impl Partition {
    pub fn new(len: usize, chunks: Chunks, clients: usize) -> io::Result<Self> {
        let count = match chunks {
            Chunks::Blocked => clients.min(len),
            Chunks::Cyclic(0) | Chunks::Dynamic(0) => {
                return Err(io::Error::new(io::ErrorKind::InvalidInput, "a chunk cannot have a size of 0"));
            }
            Chunks::Cyclic(size) | Chunks::Dynamic(size) => len.div_ceil(size),
        };
        Ok(Self { chunks, count, len })
    }

    /// The items of the chunk with this number, which is below `count`.
    #[inline]
    pub fn range(&self, number: usize) -> Range<usize> {
        let (start, size) = match self.chunks {
            Chunks::Blocked => {
                let (least, longer) = (self.len / self.count, self.len % self.count);
                (number * least + number.min(longer), least + usize::from(number < longer))
            }
            Chunks::Cyclic(size) | Chunks::Dynamic(size) => (number * size, size.min(self.len - number * size)),
        };
        start..start + size
    }
}

#[test]
fn the_chunks_cover_every_item_once() {
    let huge = usize::MAX;
    let small = (0..40).flat_map(|len| (1..9).map(move |size| (len, size)));
    for (len, size) in small.chain([(huge, huge), (huge, huge / 2), (5, huge)]) {
        for chunks in [Chunks::Blocked, Chunks::Cyclic(size), Chunks::Dynamic(size)] {
            let partition = Partition::new(len, chunks, size.min(7)).unwrap();
            let end = (0..partition.count).map(|number| partition.range(number)).fold(0, |end, range| {
                assert!(range.start == end && !range.is_empty(), "{chunks:?} of {len}");
                range.end
            });
            assert_eq!(end, len);
        }
    }
}
