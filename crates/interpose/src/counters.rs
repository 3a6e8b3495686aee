//! This process's page of counters, made when it first uses a connection.

use std::os::fd::RawFd;

use tollfree_observe::{Page, Record};

use crate::hidden;
use crate::lock::Lock;

pub static COUNTERS: Lock<Counters> = Lock::new(Counters::NONE);

pub struct Counters {
    tried: bool,
    page: Option<Page>,
    file: Option<RawFd>,
}

impl Counters {
    const NONE: Self = Self { tried: false, page: None, file: None };

    /// Lets go of the parent's page, in a forked child that holds no record of it.
    pub fn forget(&mut self) {
        if let Some(self_file) = self.file {
            hidden::close(self_file)
        }
        *self = Self::NONE;
    }
}

/// The row for the connection in this slot. A process that cannot make the page goes without.
pub fn record(index: usize) -> Option<&'static Record> {
    let mut counters = COUNTERS.lock();
    if !std::mem::replace(&mut counters.tried, true)
        && let Ok((page, file)) = Page::create()
    {
        (counters.page, counters.file) = (Some(page), hidden::copy(file, None));
    }
    // SAFETY: the page is unmapped only by `forget`.
    counters.page.as_ref()?.record(index).map(|record| unsafe { &*std::ptr::from_ref(record) })
}

pub fn retire(record: &Record) {
    if let Some(page) = &COUNTERS.lock().page {
        page.retire(record);
    }
}

/// Gives the descriptor up. Counting goes on, but nobody can read it.
pub fn unpublish() {
    if let Some(a) = COUNTERS.lock().file.take() {
        hidden::close(a)
    }
}
