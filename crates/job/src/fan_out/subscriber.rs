//! The reader's handle.

use std::io::{Error, ErrorKind, Result};
use std::ops::Deref;
use std::time::Duration;

use tollfree_fiber::{interrupted, sleep};
use tollfree_rma::port::{self, Line};

use super::layout::{ENDED, LOST};
use super::reader::{Found, Reader};
use super::relay::{LOOK_INTERVAL, Upstream};
use crate::cause::Cause;
use crate::deadline::for_at_most;

/// How often a reader that has no mirror sees whether one has been found.
const SEARCH_INTERVAL: Duration = Duration::from_millis(2);

/// Reads a [`Publisher`](crate::Publisher)'s frames in place. The kernel keeps it from writing them.
pub struct Subscriber {
    reader: Reader,
    /// Set if the writer is on another host, and `reader` reads a mirror.
    upstream: Option<Upstream>,
    /// The number after that of the last frame that the program has had.
    expected: u64,
}

/// A frame's bytes, which stay as they are until this is dropped. For that, the reader trusts the writer.
pub struct Frame<'a> {
    subscriber: &'a mut Subscriber,
    bytes: &'a [u8],
}

impl Subscriber {
    /// Subscribes by the writer's address: `NAME` or `HOST:PORT/NAME`. It starts with the frames that the writer still
    /// keeps, but for the oldest of a full `depth`.
    pub fn open(address: &str) -> Result<Self> {
        let line = Line::dial(address)?;
        let (upstream, reader) = if line.peer().is_remote() {
            Upstream::open(address, line).map(|(upstream, reader)| (Some(upstream), reader))?
        } else {
            (None, Reader::attach(line)?)
        };
        Ok(Self { expected: reader.cursor, reader, upstream })
    }

    /// As [`open`](Self::open), but it waits until there is a writer, or until the caller's deadline.
    pub fn open_waiting(address: &str) -> Result<Self> {
        port::until_found(|| Self::open(address))
    }

    /// Waits for the next frame.
    ///
    /// # Errors
    ///
    /// After the last frame: `BrokenPipe` if the writer was dropped, and `ConnectionReset` if it died.
    #[inline]
    pub fn receive(&mut self) -> Result<Frame<'_>> {
        loop {
            let found = if self.upstream.is_some() { self.wait_on_mirror()? } else { self.reader.wait()? };
            match found {
                Found::Frame(bytes) => return Ok(self.frame(bytes)),
                Found::End(state) if self.recover(state)? => {}
                Found::End(_) => sleep(SEARCH_INTERVAL)?,
            }
        }
    }

    /// As [`receive`](Self::receive), but returns `None` instead of waiting for a frame.
    #[inline]
    pub fn poll(&mut self) -> Result<Option<Frame<'_>>> {
        loop {
            match self.reader.poll()? {
                Some(Found::Frame(bytes)) => return Ok(Some(self.frame(bytes))),
                Some(Found::End(state)) if self.recover(state)? => {}
                Some(Found::End(_)) => return Ok(None),
                None if self.upstream.is_some() => return self.leave_stopped_relay().map(|()| None),
                None => return Ok(None),
            }
        }
    }

    fn wait_on_mirror(&mut self) -> Result<Found> {
        loop {
            match for_at_most(LOOK_INTERVAL / 4, || self.reader.wait()) {
                Ok(Some(found)) => return Ok(found),
                // The caller's own deadline may come first each time.
                outcome => self.leave_stopped_relay().and(outcome)?,
            };
        }
    }

    #[inline(never)]
    fn leave_stopped_relay(&mut self) -> Result<()> {
        let Some(upstream) = &mut self.upstream else { return Ok(()) };
        let left = upstream.leave_if_stopped(&mut self.reader);
        left.map_err(|error| self.blame(ErrorKind::ConnectionReset, &format!("cannot be reached any more: {error}")))
    }

    #[inline]
    fn frame(&mut self, bytes: *const [u8]) -> Frame<'_> {
        // SAFETY: the frame is pinned, and its region mapped, until the next call on `self`, which the `Frame` borrows.
        Frame { subscriber: self, bytes: unsafe { &*bytes } }
    }

    /// Finds another relay if one has gone or has lost the writer, or says why there are no more frames. Returns false while
    /// the search goes on.
    #[cold]
    fn recover(&mut self, state: u64) -> Result<bool> {
        let (kind, what) = match self.upstream.as_mut().filter(|_| state != ENDED) {
            // A writer also drops a relay that has been stopped for long.
            Some(upstream) if state == LOST => {
                if !upstream.is_cut_off()
                    && let Ok(is_found) = upstream.replace(&mut self.reader)
                {
                    return Ok(is_found);
                }
                (ErrorKind::ConnectionReset, "died".to_owned())
            }
            Some(upstream) => match upstream.attach(self.reader.cursor) {
                Ok(reader) => {
                    self.reader = reader;
                    return Ok(true);
                }
                Err(error) if interrupted().is_err() => return Err(error),
                Err(error) => (ErrorKind::ConnectionReset, format!("cannot be reached any more: {error}")),
            },
            None if state == ENDED => (ErrorKind::BrokenPipe, "has ended its frames".to_owned()),
            None => (ErrorKind::ConnectionReset, "died".to_owned()),
        };
        Err(self.blame(kind, &what))
    }

    fn blame(&self, kind: ErrorKind, what: &str) -> Error {
        match self.upstream.as_ref().map_or(self.reader.node(), |upstream| upstream.node) {
            Some(node) => Cause::new(kind, node, format_args!("(the writer) {what}")).into(),
            None => Error::new(kind, format!("the writer {what}")),
        }
    }
}

impl Frame<'_> {
    /// Its number. The writer's first frame has 0.
    pub fn sequence(&self) -> u64 {
        self.subscriber.reader.cursor
    }

    /// How many frames this reader has missed just before it.
    pub fn missed(&self) -> u64 {
        self.sequence() - self.subscriber.expected
    }
}

impl Deref for Frame<'_> {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        self.bytes
    }
}

impl Drop for Frame<'_> {
    #[inline]
    fn drop(&mut self) {
        let Subscriber { reader, upstream, expected } = &mut *self.subscriber;
        *expected = reader.cursor + 1;
        reader.advance(*expected);
        if let Some(upstream) = upstream {
            upstream.report(*expected);
        }
    }
}
