//! Moves bytes between one socket and its session. Every model runs this code; they differ in who waits.

use std::io::{self, ErrorKind, Read, Write};
use std::panic::{self, AssertUnwindSafe};
use std::sync::Arc;

use crate::http::{Awaited, Session, Step};
use crate::models::Shared;
use crate::reaper::Handle;
use crate::socket::Socket;

/// The most parts of responses that are sent in one turn, so that a fast download cannot keep others waiting.
const SENDS_PER_TURN: usize = 4;

/// What a connection needs before its next turn.
#[derive(Clone, Copy, PartialEq)]
pub enum Need {
    Input,
    Room,
    /// The connection is over, and is to be dropped.
    Nothing,
}

pub struct Connection<S> {
    shared: Arc<Shared>,
    handle: Arc<Handle<S>>,
    session: Session,
}

impl<S: Socket> Connection<S>
where
    for<'a> &'a S: Read + Write,
{
    pub fn new(shared: &Arc<Shared>, socket: S) -> Self {
        Self { shared: shared.clone(), handle: shared.reaper.register(socket), session: Session::new() }
    }

    pub fn handle(&self) -> &Arc<Handle<S>> {
        &self.handle
    }

    /// Serves a blocking socket to its end.
    pub fn serve(mut self) {
        while self.turn(Need::Input) != Need::Nothing {}
    }

    /// Goes as far as it can now that the need `met` is satisfied. Reads at most once, and only if that was `Input`.
    pub fn turn(&mut self, met: Need) -> Need {
        // A panic ends one connection, not the loop or the worker that others depend on.
        let outcome = panic::catch_unwind(AssertUnwindSafe(|| self.advance(met == Need::Input)));
        outcome.ok().and_then(Result::ok).unwrap_or(Need::Nothing)
    }

    fn advance(&mut self, mut may_read: bool) -> io::Result<Need> {
        let (Shared { site, reaper, .. }, handle) = (&*self.shared, &*self.handle);
        let (mut socket, mut sends) = (&handle.socket, 0);
        loop {
            // A full server makes its clients take turns with those in the listener's queue.
            match self.session.step(site, reaper.is_stopping() || reaper.is_full())? {
                Step::Receive(buffer, awaited) => {
                    reaper.expect(handle, awaited);
                    if !std::mem::take(&mut may_read) {
                        return Ok(Need::Input);
                    }
                    let Some(count) = unless_deferred(socket.read(buffer))? else { return Ok(Need::Input) };
                    self.session.received(count, handle.is_overdue());
                }
                Step::Send(bytes) => {
                    reaper.expect(handle, Awaited::Room);
                    if sends == SENDS_PER_TURN {
                        return Ok(Need::Room);
                    }
                    let Some(count) = unless_deferred(socket.write(bytes))? else { return Ok(Need::Room) };
                    self.session.sent(count);
                    handle.count_written(count);
                    sends += 1;
                }
                Step::EndOutput => socket.end_output()?,
                Step::Close => return Ok(Need::Nothing),
            }
        }
    }
}

impl<S> Drop for Connection<S> {
    fn drop(&mut self) {
        self.shared.reaper.unregister(&self.handle);
    }
}

fn unless_deferred(outcome: io::Result<usize>) -> io::Result<Option<usize>> {
    match outcome {
        Err(error) if matches!(error.kind(), ErrorKind::WouldBlock | ErrorKind::Interrupted) => Ok(None),
        outcome => outcome.map(Some),
    }
}
