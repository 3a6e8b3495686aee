//! Small files, kept for less than a second.
//!
//! An entry is never checked against its file, only read again. So no change can go unseen, whatever it does to
//! timestamps, links or permissions.

use std::collections::HashMap;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, PoisonError, RwLock, RwLockReadGuard, RwLockWriteGuard};
use std::time::Duration;

use super::Document;

/// At this age one request reads the file again, while the others go on with the entry.
const RENEWAL: Duration = Duration::from_millis(400);
const LIFETIME: Duration = Duration::from_millis(800);
const MAX_BYTES: usize = 64 << 20;
/// Roughly what an entry takes beyond its key and its image.
const OVERHEAD: usize = 256;

#[derive(Default)]
pub struct Cache(RwLock<Entries>);

#[derive(Default)]
struct Entries {
    by_key: HashMap<Box<str>, Entry>,
    bytes: usize,
    swept: Duration,
}

struct Entry {
    document: Arc<Document>,
    /// A time before the file was opened.
    read: Duration,
    /// Relaxed: it only picks one request, and publishes nothing.
    is_being_renewed: AtomicBool,
}

impl Cache {
    pub fn get(&self, key: &str, now: Duration) -> Option<Arc<Document>> {
        let entries = self.read();
        let entry = entries.by_key.get(key)?;
        let age = now.saturating_sub(entry.read);
        let serves = age < RENEWAL || (age < LIFETIME && entry.is_being_renewed.swap(true, Relaxed));
        serves.then(|| entry.document.clone())
    }

    /// Keeps `document` if there is room.
    pub fn put(&self, key: &str, document: &Arc<Document>, read: Duration) {
        let mut entries = self.write();
        entries.remove(key);
        entries.sweep(read);
        let bytes = entries.bytes + cost(key, document);
        if bytes <= MAX_BYTES {
            entries.bytes = bytes;
            entries
                .by_key
                .insert(key.into(), Entry { document: document.clone(), read, is_being_renewed: false.into() });
        }
    }

    pub fn forget(&self, key: &str) {
        // Every request for a large or a missing file comes here, and need not hold up the others.
        if self.read().by_key.contains_key(key) {
            self.write().remove(key);
        }
    }

    fn read(&self) -> RwLockReadGuard<'_, Entries> {
        self.0.read().unwrap_or_else(PoisonError::into_inner)
    }

    fn write(&self) -> RwLockWriteGuard<'_, Entries> {
        self.0.write().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Entries {
    fn remove(&mut self, key: &str) {
        self.bytes -= self.by_key.remove(key).map_or(0, |entry| cost(key, &entry.document));
    }

    fn sweep(&mut self, now: Duration) {
        if now >= self.swept + LIFETIME {
            self.by_key.retain(|_, entry| now < entry.read + LIFETIME);
            self.bytes = self.by_key.iter().map(|(key, entry)| cost(key, &entry.document)).sum();
            self.swept = now;
        }
    }
}

fn cost(key: &str, document: &Document) -> usize {
    key.len() + document.in_memory().len() + OVERHEAD
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::files::{Reach, Site};

    fn document(len: u64) -> Arc<Document> {
        let file = tempfile::tempfile().unwrap();
        file.set_len(len).unwrap();
        let metadata = file.metadata().unwrap();
        let site = Site::new("/".as_ref()).unwrap();
        Document::new(&site.root, &site.dates, "page".as_ref(), file, &metadata, Reach::Disk).unwrap().into()
    }

    #[test]
    fn one_request_renews_an_entry_and_none_gets_it_after_a_second() {
        let cache = Cache::default();
        cache.put("/", &document(1), Duration::ZERO);
        let hits = [0, 399, 400, 400, 799, 1000].map(|age| cache.get("/", Duration::from_millis(age)).is_some());
        assert_eq!(hits, [true, true, false, true, true, false]);
    }

    #[test]
    fn a_full_cache_takes_more_only_when_entries_have_expired() {
        let (cache, document) = (Cache::default(), document(100_000));
        let keeps = |key: &str, now| {
            cache.put(key, &document, now);
            cache.get(key, now).is_some()
        };
        let kept = (0..1000).filter(|key| keeps(&key.to_string(), Duration::ZERO)).count();
        assert!((600..=MAX_BYTES / 100_000).contains(&kept), "{kept}");
        assert!(keeps("later", LIFETIME));
    }
}
