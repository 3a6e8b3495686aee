//! One connection's requests and responses, as a state machine. Its caller does the socket's I/O.
//!
//! ```text
//! Open ──last response queued──▶ Ending { linger: None } ──all sent──▶ closed
//!                            └─▶ Ending { linger: Some } ──all sent──▶ Lingering ──end of input──▶ closed
//! ```

use std::io;
use std::mem::MaybeUninit;
use std::ops::Range;

use super::outbox::Outbox;
use super::request::{After, MAX_FIELDS, MAX_HEAD, Request, lower_minor_version};
use super::response::Response;
use super::status::Refusal;
use crate::files::Site;

/// The input buffer starts at this size, and doubles up to `MAX_HEAD` whenever a read fills it.
const FIRST_INPUT: usize = 1 << 10;

/// What the caller is to do next.
pub enum Step<'a> {
    /// Read into this, and call `received`.
    Receive(&'a mut [u8], Awaited),
    /// Write some of this, and call `sent`.
    Send(&'a [u8]),
    /// Shut down the sending side.
    EndOutput,
    Close,
}

/// What a connection can be waiting for. Each has its own time limit.
#[derive(Clone, Copy, PartialEq)]
pub enum Awaited {
    FirstRequest,
    NextRequest,
    RestOfRequest,
    /// Room in the socket for more of a response.
    Room,
    /// The client's close.
    Close,
    /// The client's receipt of a long last response. The kernel gives up on a closed socket's slow client.
    Delivery,
}

#[derive(Clone, Copy, PartialEq)]
enum State {
    Open,
    Ending { linger: Option<Awaited> },
    Lingering(Awaited),
}

pub struct Session {
    state: State,
    input: Vec<u8>,
    unread: Range<usize>,
    /// What is left of the last request's body.
    to_skip: u64,
    has_answered: bool,
    outbox: Outbox,
}

impl Session {
    pub fn new() -> Self {
        let (input, outbox) = (vec![0; FIRST_INPUT], Outbox::default());
        Self { state: State::Open, input, unread: 0..0, to_skip: 0, has_answered: false, outbox }
    }

    /// With `is_last`, the next response is the last. After an error the connection must be closed.
    pub fn step(&mut self, site: &Site, is_last: bool) -> io::Result<Step<'_>> {
        if self.outbox.is_empty() {
            while self.state == State::Open && self.outbox.has_room() && self.answer_one(site, is_last) {}
        }
        if !self.outbox.is_empty() {
            return self.outbox.peek(&site.streams).map(Step::Send);
        }
        Ok(match self.state {
            State::Open => self.ask_for_input(),
            State::Ending { linger: None } => Step::Close,
            State::Ending { linger: Some(awaited) } => {
                self.state = State::Lingering(awaited);
                self.input.resize(MAX_HEAD, 0);
                Step::EndOutput
            }
            State::Lingering(awaited) => Step::Receive(&mut self.input, awaited),
        })
    }

    /// A `count` of zero is the end of the input. So is any read that is `overdue`.
    pub fn received(&mut self, count: usize, overdue: bool) {
        if count > 0 && !overdue {
            self.unread.end += if self.state == State::Open { count } else { 0 };
        } else if self.state == State::Open && !self.unread.is_empty() {
            self.give_up(if overdue { Refusal::TIMEOUT } else { Refusal::malformed("the request is cut short") });
        } else {
            self.state = State::Ending { linger: None };
        }
    }

    pub fn sent(&mut self, count: usize) {
        self.outbox.consume(count);
    }

    /// False if the input holds no whole request.
    fn answer_one(&mut self, site: &Site, is_last: bool) -> bool {
        self.skip_to_request();
        if self.unread.is_empty() {
            return false;
        }
        let mut fields = [const { MaybeUninit::uninit() }; MAX_FIELDS];
        match Request::parse(&self.input[self.unread.clone()], &mut fields) {
            Ok(None) => return false,
            Ok(Some(request)) => {
                let after = if is_last && request.after != After::Close { After::Linger } else { request.after };
                let response = Response { outbox: &mut self.outbox, after, has_body: request.method != "HEAD" };
                let after = response.answer(&request, site);
                self.unread.start += request.head_len;
                (self.to_skip, self.has_answered) = (request.body_len, true);
                self.state = match after {
                    After::Persist | After::KeepAlive => State::Open,
                    After::Close if self.unread.is_empty() && !self.is_input_full() => {
                        State::Ending { linger: self.outbox.is_long().then_some(Awaited::Delivery) }
                    }
                    After::Close | After::Linger => State::Ending { linger: Some(Awaited::Close) },
                };
            }
            Err(refusal) => {
                // A request that has been rewritten is parsed again by the next call.
                if !lower_minor_version(&mut self.input[self.unread.clone()]) {
                    self.give_up(refusal);
                }
            }
        }
        true
    }

    /// Passes over the last request's body, and the empty lines that some clients send between requests.
    fn skip_to_request(&mut self) {
        let body = self.to_skip.min(self.unread.len() as u64);
        self.to_skip -= body;
        self.unread.start += body as usize;
        self.unread.start += self.input[self.unread.clone()].iter().take_while(|byte| b"\r\n".contains(byte)).count();
    }

    fn give_up(&mut self, refusal: Refusal) {
        let has_body = !self.input[self.unread.clone()].starts_with(b"HEAD ");
        Response { outbox: &mut self.outbox, after: After::Linger, has_body }.refuse(refusal);
        self.state = State::Ending { linger: Some(Awaited::Close) };
    }

    /// Whether the last read may have left something in the socket.
    fn is_input_full(&self) -> bool {
        self.unread.end == self.input.len()
    }

    fn ask_for_input(&mut self) -> Step<'_> {
        if self.is_input_full() {
            self.input.resize((2 * self.input.len()).min(MAX_HEAD), 0);
        }
        self.input.copy_within(self.unread.clone(), 0);
        self.unread = 0..self.unread.len();
        let awaited = match (self.unread.is_empty() && self.to_skip == 0, self.has_answered) {
            (false, _) => Awaited::RestOfRequest,
            (true, false) => Awaited::FirstRequest,
            (true, true) => Awaited::NextRequest,
        };
        Step::Receive(&mut self.input[self.unread.end..], awaited)
    }
}
