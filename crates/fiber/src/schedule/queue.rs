//! Ready fibers by a key that each inherits from its parent, and equals in the order in which they came.

use std::collections::BTreeMap;

use super::entry;

pub struct Queue<K> {
    /// The key of a fiber with no parent.
    initial: K,
    /// Each fiber's key, and the number of its latest arrival.
    fibers: Vec<Option<(K, u64)>>,
    ready: BTreeMap<(K, u64), usize>,
    arrivals: u64,
    /// The fiber that [`Self::take`] has removed, until its turn is over.
    taken: Option<usize>,
}

impl<K: Copy + Ord> Queue<K> {
    pub fn new(initial: K) -> Self {
        Self { initial, fibers: Vec::new(), ready: BTreeMap::new(), arrivals: 0, taken: None }
    }

    pub fn key(&self, fiber: usize) -> K {
        self.fibers[fiber].map_or(self.initial, |(key, _)| key)
    }

    pub fn spawned(&mut self, fiber: usize, parent: Option<usize>) {
        *entry(&mut self.fibers, fiber) = parent.map(|parent| (self.key(parent), 0));
    }

    /// Changes the key of the running fiber.
    pub fn set_key(&mut self, fiber: usize, key: K) {
        self.withdraw(fiber);
        self.fibers[fiber] = Some((key, 0));
    }

    pub fn push(&mut self, fiber: usize) {
        self.arrivals += 1;
        let place = (self.key(fiber), self.arrivals);
        self.fibers[fiber] = Some(place);
        self.ready.insert(place, fiber);
    }

    pub fn least_key(&self) -> Option<K> {
        self.ready.first_key_value().map(|(&(key, _), _)| key)
    }

    /// The least key of a ready fiber that is no less than `key`.
    pub fn key_from(&self, key: K) -> Option<K> {
        self.ready.range((key, 0)..).next().map(|(&(key, _), _)| key)
    }

    /// Removes the first fiber with this key or, if there is none, with the least.
    pub fn take(&mut self, key: Option<K>) -> Option<usize> {
        self.taken = match key {
            Some(key) => self.ready.range((key, 0)..).next().map(|(&at, _)| at).and_then(|at| self.ready.remove(&at)),
            None => self.ready.pop_first().map(|(_, fiber)| fiber),
        };
        self.taken
    }

    /// Forgets that a fiber was ready, if the client has run it without asking.
    pub fn withdraw(&mut self, fiber: usize) {
        if self.taken.take() != Some(fiber)
            && let Some(place) = &self.fibers[fiber]
        {
            self.ready.remove(place);
        }
    }
}
