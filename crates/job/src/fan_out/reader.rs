//! Taking frames from a writer, or a relay, on this host.

use std::io::{Error, ErrorKind, Result};
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::fence;

use tollfree_rma::Import;
use tollfree_rma::port::{self, Line, Port};
use tollfree_rma_protocol::hang_up::HangUpCheck;
use tollfree_shm::ring::Consumer;

use super::layout::{GREETING, HOLE, Layout, View};
use crate::words;

/// What a reader found.
#[derive(Clone, Copy)]
pub enum Found {
    /// The frame at the cursor, which is now pinned.
    Frame(*const [u8]),
    /// No more will come. The writer's state says why, unless that is zero because it went without a word.
    End(u64),
}

pub struct Reader {
    port: Arc<Port>,
    line: Arc<Line>,
    view: View,
    /// The number of the next frame to look for, or of the one that is pinned.
    pub cursor: u64,
    hang_up_check: HangUpCheck,
    _import: Import,
}

impl Reader {
    pub fn attach(line: Line) -> Result<Self> {
        let (port, mut greeting) = (Port::new()?, [0; GREETING]);
        let line = port.add(line)?;
        let is_greeted = port.wait(|| match line.link().unread(&Consumer::default()) {
            Ok((unread, _)) if unread.size() >= GREETING => {
                unread.read(&mut greeting);
                Some(true)
            }
            Ok((_, None)) => None,
            _ => Some(false),
        })?;
        if !is_greeted {
            return Err(Error::new(ErrorKind::ConnectionReset, "the writer has gone, or has too many readers"));
        }
        let (layout, cursor) = Layout::from_greeting(&greeting)?;
        let import = Import::open(&layout.region_name())?;
        let bytes =
            port::mapped_bytes(&import).filter(|bytes| bytes.size() == layout.size()).ok_or_else(words::garbage)?;
        // SAFETY: the region has that size, and the import that maps it is kept beside the view.
        let view = unsafe { View::new(layout, bytes.as_ptr()) };
        Ok(Self { port, line, view, cursor, hang_up_check: HangUpCheck::default(), _import: import })
    }

    pub fn layout(&self) -> Layout {
        self.view.layout
    }

    pub fn pulse(&self) -> u64 {
        self.view.pulse().load(Relaxed)
    }

    /// The writer's node, if it is one.
    pub fn node(&self) -> Option<usize> {
        self.line.peer().node()
    }

    #[inline]
    pub fn wait(&mut self) -> Result<Found> {
        let Self { port, line, view, cursor, .. } = self;
        port.wait(|| look(view, line, cursor))
    }

    #[inline]
    pub fn poll(&mut self) -> Result<Option<Found>> {
        self.port.check()?;
        let found = look(&self.view, &self.line, &mut self.cursor);
        if found.is_none() {
            self.hang_up_check.run(self.line.link());
        }
        Ok(found)
    }

    /// Lets go of the frames below `cursor`, and of the pin.
    #[inline]
    pub fn advance(&mut self, cursor: u64) {
        self.cursor = cursor;
        if self.port.check().is_ok() {
            release(&self.line, cursor);
        }
    }
}

#[inline]
fn release(line: &Line, cursor: u64) {
    // Release: pairs with `Attached::word`.
    line.link().words()[0].store(cursor << 1, Release);
    port::note_wake_up(line.link().wake_reader());
}

#[inline]
fn look(view: &View, line: &Line, cursor: &mut u64) -> Option<Found> {
    let (has_hung_up, state) = (line.link().has_hung_up(), view.state().load(Relaxed));
    // Acquire: pairs with the store in `Writer::end`, so the last frames are seen.
    fence(Acquire);
    loop {
        let [stamp, place] = view.entry(*cursor);
        let seen = stamp.load(Relaxed);
        if seen <= *cursor {
            return (has_hung_up || state != 0).then_some(Found::End(state));
        }
        if seen == *cursor + 1 {
            line.link().words()[0].store(*cursor << 1 | 1, Release);
            // SeqCst: pairs with the fence in `Writer::find_slots`, and with the store of the stamp.
            fence(SeqCst);
            let place = place.load(Relaxed);
            // Acquire: pairs with the store of the place.
            fence(Acquire);
            if let Some(bytes) = view.bytes(place).filter(|_| place != HOLE && stamp.load(Relaxed) == seen) {
                return Some(Found::Frame(bytes));
            }
        }
        *cursor = (*cursor + 1).max(seen.saturating_sub(view.layout.depth));
        release(line, *cursor);
    }
}
