//! Sessions that carry plain messages, for a program that drives the engine itself on one thread.

use std::io::{Error, Result};
use std::net::SocketAddr;
use std::os::fd::BorrowedFd;
use std::sync::Arc;
use std::time::Duration;

use rustix::event::epoll::{self, CreateFlags};
use tollfree_sys::clock::{self, Nanos, SECOND};

use crate::dial::Dial;
use crate::engine::{Engine, Settings};
use crate::error::SessionError;
use crate::handshake::Job;
use crate::hooks::{Claim, Hooks};
use crate::inbox::{Event, Inbox};
use crate::secret::Secret;
use crate::session::Urgency;
use crate::wire::{BODY, Head, Kind};

/// It exports nothing, never forks, and is no node of a job.
const HOOKS: Hooks = Hooks {
    spawn: |_, _| Err(Error::other("a mesh has no thread")),
    request_offer: |_, _, _| None,
    close_on_fork: |_| Box::new(()),
    claim: Claim::default,
    on_refusal: |_, _| {},
};

/// A listener, and sessions with any number of peers. Each delivers whole messages in order, until it ends.
pub struct Mesh {
    engine: Engine,
    /// The sessions that have a message staged. Only these are looked at, however many peers there are.
    staged: Vec<u32>,
}

impl Mesh {
    /// The longest message.
    pub const LONGEST: usize = BODY;

    /// Loads libfabric, and listens. A session ends once its peer has been silent for `timeout`.
    pub fn open(listen: SocketAddr, secret: Secret, timeout: Nanos) -> Result<Self> {
        let settings =
            Settings { listen: Some(listen), secret, timeout, job: Job::default(), registration_limit: Some(0) };
        let mut engine = Engine::open(settings, listen, HOOKS, Arc::new(epoll::create(CreateFlags::CLOEXEC)?))?;
        engine.resources.inbox = Some(Inbox::default());
        Ok(Self { engine, staged: Vec::new() })
    }

    /// Where it listens.
    pub fn address(&self) -> Option<SocketAddr> {
        self.engine.address()
    }

    /// libfabric's name for the provider that carries the messages.
    pub fn provider(&self) -> String {
        let resources = &self.engine.resources;
        resources.datagrams.map_or(resources.domain.registrar(), |datagrams| datagrams.registrar()).provider()
    }

    /// Starts a session. An event tells how that ended.
    pub fn dial(&mut self, address: SocketAddr) -> Result<()> {
        self.engine.dial(address, Arc::new(Dial::new(Arc::new(|| {})))).map(drop)
    }

    /// Ends a session.
    pub fn hang_up(&mut self, session: u32, cause: SessionError) {
        self.engine.end(session, cause);
    }

    /// Waits a moment for the peers to have all that was sent, and ends every session.
    pub fn leave(&mut self) {
        let deadline = clock::now() + SECOND;
        while !self.engine.is_stopped {
            self.engine.take_events();
            self.engine.turn(Urgency::Now);
            self.deliver(|_| {});
            self.engine.say_bye(clock::now() > deadline);
            std::thread::sleep(Duration::from_micros(200));
        }
    }

    /// Stages a message for the next [`flush`](Self::flush). Returns false if there is no room yet.
    pub fn send(&mut self, session: u32, message: &[u8]) -> bool {
        if self.staged.last() != Some(&session) {
            self.staged.push(session);
        }
        let transport = self.engine.sessions.get_mut(&session).map(|session| &mut session.transport);
        let body = transport.and_then(|transport| transport.stage(Head::new(Kind::Parcel, 0, []), message.len()));
        body.map(|body| body.copy_from_slice(message)).is_some()
    }

    /// Sends what is staged.
    pub fn flush(&mut self) {
        self.staged.sort_unstable();
        self.staged.dedup();
        let sessions = &mut self.engine.sessions;
        self.staged.retain(|session| sessions.get_mut(session).is_some_and(|session| !session.transport.flush()));
    }

    /// Deals with connections that come and go, and with signs of life. Call it when the second of the
    /// [descriptors](Self::descriptors) is readable, and after each [longest sleep](Self::longest_sleep), or as often as those last.
    pub fn attend(&mut self, now: Nanos) {
        self.engine.tick(now);
        self.engine.take_events();
        self.engine.pump(Urgency::Now);
    }

    /// Takes some of what has arrived. Returns whether anything had, so that more may follow.
    pub fn turn(&mut self) -> bool {
        self.engine.take_completions()
    }

    /// Tells of all that has happened since the last call.
    pub fn deliver(&mut self, mut on_event: impl FnMut(Event<&[u8]>)) {
        let Some(Inbox { events, bytes }) = &mut self.engine.resources.inbox else { return };
        for event in events.drain(..) {
            on_event(match event {
                Event::Message(session, range) => Event::Message(session, &bytes[range]),
                Event::Ready { session, far } => Event::Ready { session, far },
                Event::Ended { session, far, cause } => Event::Ended { session, far, cause },
            });
        }
        bytes.clear();
    }

    /// What to sleep on: for messages, for connections, and for messages again. They need not differ.
    pub fn descriptors(&self) -> [BorrowedFd<'static>; 3] {
        self.engine.resources.domain.descriptors()
    }

    /// Call this just before sleeping on those. It gives zero if there is more to do, and `None` if there is no limit.
    pub fn longest_sleep(&self) -> Option<Nanos> {
        let has_events = self.engine.resources.inbox.as_ref().is_some_and(|inbox| !inbox.events.is_empty());
        match () {
            () if has_events || !self.engine.resources.domain.may_sleep() => Some(0),
            () if self.engine.resources.datagrams.is_some() || !self.staged.is_empty() => self.engine.longest_sleep(),
            () => Some(self.engine.period()),
        }
    }
}
