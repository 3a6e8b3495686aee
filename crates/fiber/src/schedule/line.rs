//! Fibers in the order in which they came, any of which can leave in constant time.

use super::entry;

#[derive(Clone, Copy)]
struct Links {
    ahead: usize,
    behind: usize,
}

/// A ring of links. Place 0 stands for both ends, and fiber `n` has place `n + 1`.
pub struct Line {
    places: Vec<Option<Links>>,
    len: usize,
}

impl Default for Line {
    fn default() -> Self {
        Self { places: vec![Some(Links { ahead: 0, behind: 0 })], len: 0 }
    }
}

impl Line {
    pub fn len(&self) -> usize {
        self.len
    }

    pub fn first(&self) -> Option<usize> {
        self.places[0]?.behind.checked_sub(1)
    }

    /// Adds a fiber that is not in the line.
    pub fn push(&mut self, fiber: usize) {
        let last = std::mem::replace(&mut self.links(0).ahead, fiber + 1);
        self.links(last).behind = fiber + 1;
        *entry(&mut self.places, fiber + 1) = Some(Links { ahead: last, behind: 0 });
        self.len += 1;
    }

    /// Takes any number at all, and says whether it was a fiber in the line.
    pub fn remove(&mut self, fiber: usize) -> bool {
        let Some(Links { ahead, behind }) = self.places[1..].get_mut(fiber).and_then(Option::take) else {
            return false;
        };
        self.links(ahead).behind = behind;
        self.links(behind).ahead = ahead;
        self.len -= 1;
        true
    }

    fn links(&mut self, place: usize) -> &mut Links {
        self.places[place].as_mut().expect("links lead only to places in the line")
    }
}

#[test]
fn the_order_survives_leaving_from_anywhere() {
    let mut line = Line::default();
    [5, 0, 9, 2, 7].into_iter().for_each(|fiber| line.push(fiber));
    assert_eq!([9, 9, 5, 7, 1, usize::MAX].map(|fiber| line.remove(fiber)), [true, false, true, true, false, false]);
    line.push(5);
    assert_eq!(line.len(), 3);
    let order: Vec<_> = std::iter::from_fn(|| line.first().filter(|&first| line.remove(first))).collect();
    assert_eq!(order, [0, 2, 5]);
}
