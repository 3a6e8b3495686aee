//! Write notices: which version of each page is known to exist.

use std::collections::{BTreeMap, HashMap};

use crate::words;

/// How many notices travel in one message.
const MOST: usize = 8192;

/// The newest notice for each page, in the order in which they were learnt. So it never outgrows the space, and a
/// cursor into it says what a peer has yet to hear.
#[derive(Default)]
pub struct Notices {
    /// Each page's version, and that notice's position.
    latest: HashMap<u64, (u64, u64)>,
    /// Each notice's page, and the peer that it came from.
    by_position: BTreeMap<u64, (u64, Option<usize>)>,
    end: u64,
}

impl Notices {
    pub fn version(&self, page: u64) -> u64 {
        self.latest.get(&page).map_or(0, |&(version, _)| version)
    }

    /// Returns whether that was news.
    pub fn learn(&mut self, page: u64, version: u64, source: Option<usize>) -> bool {
        let is_news = version > self.version(page);
        if is_news {
            if let Some((_, old)) = self.latest.insert(page, (version, self.end)) {
                self.by_position.remove(&old);
            }
            self.by_position.insert(self.end, (page, source));
            self.end += 1;
        }
        is_news
    }

    /// Some of the notices from `cursor` on that did not come from `peer`, and the cursor after them. Also returns
    /// whether there are more.
    pub fn since(&self, cursor: u64, peer: usize) -> (Vec<u8>, u64, bool) {
        let mut news = self.by_position.range(cursor..).filter(|(_, (_, source))| *source != Some(peer));
        let mut bytes = Vec::new();
        news.by_ref().take(MOST).for_each(|(_, &(page, _))| words::put(&mut bytes, &[page, self.version(page)]));
        let next = news.next().map(|(&position, _)| position);
        (bytes, next.unwrap_or(self.end), next.is_some())
    }
}

/// The pages and versions that [`Notices::since`] has written.
pub fn read(mut bytes: &[u8]) -> impl Iterator<Item = [u64; 2]> {
    std::iter::from_fn(move || words::take(&mut bytes).ok())
}
