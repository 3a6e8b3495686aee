//! A FIFO of ready fibers, from which any fiber can be removed in constant time.

use crate::schedule::table::entry;

#[derive(Clone, Copy)]
struct Links {
    previous: usize,
    next: usize,
}

/// A circular doubly linked list. Node 0 is the sentinel, and fiber `n` has node `n + 1`.
pub struct ReadyList {
    nodes: Vec<Option<Links>>,
    len: usize,
}

impl Default for ReadyList {
    fn default() -> Self {
        Self { nodes: vec![Some(Links { previous: 0, next: 0 })], len: 0 }
    }
}

impl ReadyList {
    pub fn len(&self) -> usize {
        self.len
    }

    pub fn first(&self) -> Option<usize> {
        self.nodes[0]?.next.checked_sub(1)
    }

    /// Adds a fiber that is not in the list.
    pub fn push(&mut self, fiber: usize) {
        let last = std::mem::replace(&mut self.links(0).previous, fiber + 1);
        self.links(last).next = fiber + 1;
        *entry(&mut self.nodes, fiber + 1) = Some(Links { previous: last, next: 0 });
        self.len += 1;
    }

    /// Takes any number at all, and says whether it was a fiber in the list.
    pub fn remove(&mut self, fiber: usize) -> bool {
        let Some(Links { previous, next }) = self.nodes[1..].get_mut(fiber).and_then(Option::take) else {
            return false;
        };
        self.links(previous).next = next;
        self.links(next).previous = previous;
        self.len -= 1;
        true
    }

    fn links(&mut self, node: usize) -> &mut Links {
        self.nodes[node].as_mut().expect("links lead only to nodes in the list")
    }
}

#[test]
fn the_order_survives_leaving_from_anywhere() {
    let mut ready = ReadyList::default();
    [5, 0, 9, 2, 7].into_iter().for_each(|fiber| ready.push(fiber));
    assert_eq!([9, 9, 5, 7, 1, usize::MAX].map(|fiber| ready.remove(fiber)), [true, false, true, true, false, false]);
    ready.push(5);
    assert_eq!(ready.len(), 3);
    let order: Vec<_> = std::iter::from_fn(|| ready.first().filter(|&first| ready.remove(first))).collect();
    assert_eq!(order, [0, 2, 5]);
}
