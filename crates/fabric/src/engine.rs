//! A process's sessions: making them, finding them by address, and ending them.

#![allow(unsafe_code)] // It answers for what the provider has reported, and for when its endpoints have closed.

use std::collections::{BTreeMap, HashMap};
use std::io::Result;
use std::net::SocketAddr;
use std::os::fd::OwnedFd;
use std::sync::Arc;

use tollfree_sys::clock::{self, MILLI, Nanos};

use crate::cache::Cache;
use crate::dial::Dial;
use crate::error::SessionError;
use crate::handshake::{Handshake, Hello, Job};
use crate::hooks::{Caller, Hooks};
use crate::inbox;
use crate::monitor::MemoryMonitor;
use crate::provider::datagram::{Datagrams, warn_of_fallback};
use crate::provider::domain::{Domain, Event};
use crate::provider::objects::Endpoint;
use crate::provider::sys::{BATCH, Completion};
use crate::provider_socket::find_socket;
use crate::reservation::Reservations;
use crate::resources::Resources;
use crate::secret::{Secret, digest};
use crate::session::{Session, SessionState, Urgency};
use crate::slots::Token;
use crate::transport::Transport;

const REGISTRATION_LIMIT: usize = 1 << 30;
/// The most connections that may be waiting to prove the secret.
const MOST_UNPROVEN: usize = 1024;
/// How long to wait for this side's own dial when two have crossed.
const CROSSING: Nanos = 250 * MILLI;
/// A datagram path is taken to be empty after this many polls in vain. A provider may need several for each message.
const EMPTY_POLLS: usize = 64;

/// How a process takes part.
pub struct Settings {
    /// Where to listen, if anywhere.
    pub listen: Option<SocketAddr>,
    /// What peers must prove that they know.
    pub secret: Secret,
    /// How long a peer may be silent.
    pub timeout: Nanos,
    /// The job that it is a node of.
    pub job: Job,
    /// The most bytes of the program's buffers to keep registered. The default depends on the provider.
    pub registration_limit: Option<usize>,
}

pub struct Engine {
    pub resources: Resources,
    secret: Secret,
    hello: Hello,
    pub sessions: BTreeMap<u32, Session>,
    next_session: u32,
    /// The session to use for each address: the first that became ready, whoever dialed.
    routes: HashMap<SocketAddr, u32>,
    dials: Vec<(SocketAddr, Arc<Dial>)>,
    last_tick: Nanos,
    /// Whether a session is `Proven`.
    has_proven: bool,
    /// Set as the process ends, after which libfabric must not be called.
    pub is_stopped: bool,
}

// SAFETY: libfabric's objects and the cache's counted pointers are all reached through the engine alone, so they move
// between threads together. Whoever submits a transfer answers for its buffer on any thread.
unsafe impl Send for Engine {}

impl Engine {
    /// Loads libfabric, which takes a moment. Unless it is to listen, `peer` picks the provider.
    pub fn open(settings: Settings, peer: SocketAddr, hooks: Hooks, set: Arc<OwnedFd>) -> Result<Self> {
        let Settings { listen, secret, timeout, job, registration_limit } = settings;
        let (domain, datagrams) = Domain::open(listen.unwrap_or(peer), listen.is_some())?;
        let address = listen.map(|_| domain.address()).transpose()?;
        // SAFETY: this is the listener's address, and the listener is never closed.
        std::mem::forget(address.and_then(|address| unsafe { find_socket(hooks, address, None) }));
        let is_exposed = datagrams.is_some_and(Datagrams::exposes_registrations);
        let registration_limit = registration_limit.unwrap_or(if is_exposed { 0 } else { REGISTRATION_LIMIT });
        let monitor = if registration_limit > 0 { MemoryMonitor::start(hooks.spawn) } else { None };
        let resources = Resources {
            domain,
            datagrams,
            cache: Cache::new(registration_limit, monitor),
            reservations: Reservations::default(),
            hooks,
            set,
            last_direct: 0,
            inbox: None,
        };
        let datagram_provider =
            datagrams.map_or(0, |datagrams| digest(datagrams.registrar().provider().as_bytes()) as u64);
        let hello = Hello::own(timeout, datagram_provider, job, address)?;
        Ok(Self {
            resources,
            secret,
            hello,
            sessions: BTreeMap::new(),
            next_session: 0,
            routes: HashMap::new(),
            dials: Vec::new(),
            last_tick: clock::now(),
            has_proven: false,
            is_stopped: false,
        })
    }

    /// Where it listens.
    pub fn address(&self) -> Option<SocketAddr> {
        self.hello.address
    }

    /// For how long it may be left alone, if none of the provider's descriptors is readable.
    pub fn longest_sleep(&self) -> Option<Nanos> {
        // A provider that has declined something gives no sign when it is ready.
        let is_brief = self.sessions.values().any(|it| it.transport.has_staged() || it.loans.is_pushing());
        let time = if is_brief { Some(MILLI) } else { (!self.sessions.is_empty()).then(|| self.period()) };
        self.polling_since().map(|since| (clock::now().saturating_sub(since) / 8).min(MILLI)).or(time)
    }

    fn add(&mut self, endpoint: Endpoint, target: Option<SocketAddr>) -> Result<()> {
        let id = loop {
            self.next_session = self.next_session.checked_add(1).unwrap_or(1);
            if !self.sessions.contains_key(&self.next_session) {
                break self.next_session;
            }
        };
        let hello = Hello { claim: (self.resources.hooks.claim)(), ..self.hello };
        let (handshake, transport) =
            (Handshake::new(hello, target.is_some())?, Transport::new(&self.resources, endpoint, id)?);
        self.sessions.insert(id, Session::new(id, transport, handshake, target));
        Ok(())
    }

    /// Has `dial` told of a session with `address`. Returns whether there was one already.
    pub fn dial(&mut self, address: SocketAddr, dial: Arc<Dial>) -> Result<bool> {
        if let Some(&session) = self.routes.get(&address) {
            dial.resolve(Ok(session));
            return Ok(true);
        }
        if self.is_stopped {
            return Err(std::io::Error::other("the process is ending"));
        }
        if !self.is_dialing(address) {
            self.add(self.resources.domain.connect(address)?, Some(address))?;
        }
        self.dials.push((address, dial));
        Ok(false)
    }

    fn is_dialing(&self, address: SocketAddr) -> bool {
        self.sessions.values().any(|session| session.target == Some(address) && !session.is_ready())
    }

    fn resolve(&mut self, address: SocketAddr, outcome: std::result::Result<u32, SessionError>) {
        self.dials.extract_if(.., |(wanted, _)| *wanted == address).for_each(|(_, dial)| dial.resolve(outcome));
    }

    pub fn end(&mut self, id: u32, cause: SessionError) {
        let Some(session) = self.sessions.remove(&id) else { return };
        self.routes.retain(|_, session| *session != id);
        if let Some(address) = session.target.filter(|_| !session.is_ready()) {
            self.resolve(address, Err(cause));
        }
        if let (SessionState::Handshaking(handshake), None) = (&session.state, session.target)
            && matches!(cause, SessionError::Secret | SessionError::Job)
            && let Some(hello) = handshake.peer().filter(|hello| hello.job.root == self.hello.job.root)
        {
            (self.resources.hooks.on_refusal)(hello.claim, cause);
        }
        if let Some(inbox) = &mut self.resources.inbox {
            let caller = || self.resources.domain.ends(&session.transport.endpoint).ok().map(|[_, far]| far);
            inbox.events.push(inbox::Event::Ended { session: id, far: session.target.or_else(caller), cause });
        }
        session.end(cause);
        // SAFETY: the session's endpoints have just closed, and every other endpoint belongs to a session.
        unsafe { self.resources.reservations.release(id, self.sessions.is_empty()) };
    }

    /// Takes completions, and lets every session send. Returns whether there were any.
    pub fn turn(&mut self, urgency: Urgency) -> bool {
        let has_worked = self.take_completions();
        self.pump(urgency);
        has_worked
    }

    /// The first half of a turn.
    pub fn take_completions(&mut self) -> bool {
        self.complete() + self.drive_datagrams() > 0
    }

    fn complete(&mut self) -> usize {
        if self.is_stopped {
            return 0;
        }
        let mut room = [Completion::default(); BATCH];
        let completions = self.resources.domain.complete(&mut room);
        for completion in completions {
            let (id, token) = Token::decode(completion.token);
            // A session that has ended may have left some behind.
            let Some(session) = self.sessions.get_mut(&id) else { continue };
            let outcome = match completion.error {
                // SAFETY: the provider has just reported it, and its token names this session.
                0 => unsafe { session.complete(token, completion.length as usize, &self.secret, &mut self.resources) },
                // The event that follows says why a connection was never made.
                _ if session.transport.sent == 0 && session.target.is_some() => Ok(()),
                error => Err(SessionError::Disconnected(error)),
            };
            match outcome {
                Ok(()) if matches!(session.state, SessionState::Proven(..)) => self.make_ready(id),
                Ok(()) => {}
                Err(cause) => self.end(id, cause),
            }
        }
        completions.len()
    }

    #[inline]
    fn drive_datagrams(&mut self) -> usize {
        if self.resources.datagrams.is_none() {
            return 0;
        }
        let (mut count, mut lost) = (0, Vec::new());
        for session in self.sessions.values_mut().filter(|session| session.transport.polling_since().is_some()) {
            match session.drive_datagrams(&mut self.resources) {
                Ok(completions) => count += completions,
                Err(cause) => lost.push((session.id, cause)),
            }
        }
        lost.iter().for_each(|&(id, cause)| self.end(id, cause));
        count + lost.len()
    }

    /// If a datagram path has to be polled, since when nothing has moved on any that has.
    #[inline]
    pub fn polling_since(&self) -> Option<Nanos> {
        self.resources.datagrams?;
        self.sessions.values().filter_map(|session| session.transport.polling_since()).max()
    }

    /// Ends a session whose connection has gone, after its last messages.
    fn hang_up(&mut self, id: u32, error: i32) {
        // They are queued already, and no queue is longer than this. Other peers may keep it from ever being empty.
        for _ in 0..self.sessions.len() * 32 {
            if !self.sessions.contains_key(&id) || self.complete() == 0 {
                break;
            }
        }
        let mut cause = SessionError::Disconnected(error);
        if let Some(session) = self.sessions.get_mut(&id).filter(|_| self.resources.datagrams.is_some()) {
            // A peer that goes on sending must not keep the engine here.
            let mut polls = EMPTY_POLLS;
            for _ in 0..EMPTY_POLLS * EMPTY_POLLS {
                match session.drive_datagrams(&mut self.resources) {
                    Ok(0) => polls -= 1,
                    Ok(_) => polls = EMPTY_POLLS,
                    Err(found) => (cause, polls) = (found, 0),
                }
                if polls == 0 {
                    break;
                }
            }
        }
        self.end(id, cause);
    }

    /// Lets every session send.
    pub fn pump(&mut self, urgency: Urgency) {
        let mut broken = None;
        for session in self.sessions.values_mut() {
            session.pump(urgency, &mut self.resources);
            if session.transport.is_broken && broken.is_none() {
                broken = Some(session.id);
            }
        }
        if let Some(id) = broken {
            self.hang_up(id, 0);
        }
    }

    /// Whether some session has more to send than the provider took.
    pub fn is_congested(&self) -> bool {
        self.sessions.values().any(|session| session.transport.is_congested())
    }

    /// Makes a proven session ready.
    ///
    /// When two processes dial each other at once, both should use the same session, so that confirmations can be
    /// piggybacked. So the one with the lower address lets its own dial finish first.
    fn make_ready(&mut self, id: u32) {
        let Some(session @ Session { state: SessionState::Proven(hello, _), .. }) = self.sessions.get(&id) else {
            return;
        };
        let (hello, ends) = (*hello, self.resources.domain.ends(&session.transport.endpoint).ok());
        // A peer behind a translator, or on its own loopback device, names an address that means something else here.
        let claimed = hello.address.filter(|address| ends.is_some_and(|[_, far]| far.ip() == address.ip()));
        let has_crossed = claimed.is_some_and(|address| self.hello.address < Some(address) && self.is_dialing(address));
        if session.target.is_none() && has_crossed && session.silence < CROSSING {
            self.has_proven = true;
            return;
        }
        let address = session.target.or(claimed);
        // Another process listens there now, so the one that did is dead.
        if let Some(&old) = address.and_then(|address| self.routes.get(&address))
            && !matches!(self.sessions[&old].state, SessionState::Ready(known, _) if Hello { claim: hello.claim, ..known } == hello)
        {
            self.end(old, SessionError::Disconnected(0));
        }
        let Some(session) = self.sessions.get_mut(&id) else { return };
        let is_neighbour = hello.kernel == self.hello.kernel;
        let process = (is_neighbour && hello.namespace == self.hello.namespace).then_some(hello.process);
        let caller = Caller { session: id, process, claim: hello.claim };
        if let SessionState::Proven(_, reply) =
            std::mem::replace(&mut session.state, SessionState::Ready(hello, caller))
        {
            session.transport.send_handshake(&reply);
        }
        let suits = |datagrams: Datagrams| !is_neighbour || datagrams.serves_neighbours();
        if self.resources.datagrams.is_some_and(suits) {
            if hello.datagram_provider == self.hello.datagram_provider {
                session.transport.prefer_datagrams();
            } else {
                let peer = ends.map_or_else(|| "a peer".to_owned(), |[_, far]| format!("the peer at {}", far.ip()));
                warn_of_fallback(format_args!("{peer} does not use it"));
            }
        }
        session.silence = 0;
        if let Some((inbox, [_, far])) = self.resources.inbox.as_mut().zip(ends) {
            inbox.events.push(inbox::Event::Ready { session: id, far: far.ip().to_canonical() });
        }
        // SAFETY: the session drops this before it closes the endpoint, whose ends these are.
        session.socket = ends.and_then(|[near, far]| unsafe { find_socket(self.resources.hooks, near, Some(far)) });
        if let Some(address) = address {
            let route = *self.routes.entry(address).or_insert(id);
            self.resolve(address, Ok(route));
        }
        self.make_proven_ready();
    }

    fn make_proven_ready(&mut self) {
        if std::mem::take(&mut self.has_proven) {
            let proven = self.sessions.values().filter(|session| matches!(session.state, SessionState::Proven(..)));
            proven.map(|session| session.id).collect::<Vec<_>>().into_iter().for_each(|id| self.make_ready(id));
        }
    }

    /// Deals with connections that came, were made or went, and opens their datagram paths. Returns whether there were
    /// any.
    pub fn take_events(&mut self) -> bool {
        let (domain, mut has_worked) = (self.resources.domain, false);
        // Strangers must not keep the engine here.
        for event in std::iter::from_fn(|| domain.event()).take(64) {
            has_worked = true;
            let mut sessions = self.sessions.values_mut();
            match event {
                Event::Requested(request) => {
                    let has_room = sessions.filter(|session| !session.is_ready()).count() < MOST_UNPROVEN;
                    // The dialer hears of a failure by the connection's end.
                    let _ = domain.answer(request, has_room).and_then(|endpoint| self.add(endpoint, None));
                }
                Event::Connected(endpoint) => {
                    let session = sessions.find(|session| session.transport.endpoint.id() == endpoint);
                    if let Some(Session { transport, state: SessionState::Handshaking(handshake), .. }) = session {
                        transport.send_handshake(handshake.opening());
                    }
                }
                Event::Ended(endpoint, error) => {
                    let session = sessions.find(|session| session.transport.endpoint.id() == endpoint);
                    if let Some(id) = session.map(|session| session.id) {
                        self.hang_up(id, error);
                    }
                }
            }
        }
        if self.resources.datagrams.is_some() {
            self.sessions
                .values_mut()
                .for_each(|session| has_worked |= session.transport.send_datagram_address(&self.resources));
        }
        has_worked
    }

    /// How often [`tick`](Self::tick) has anything to do.
    pub fn period(&self) -> Nanos {
        (self.hello.timeout / 16).min(125 * MILLI)
    }

    /// Sends heartbeats, and ends the sessions whose peers have been silent for too long.
    pub fn tick(&mut self, now: Nanos) {
        if now - self.last_tick < self.period() {
            return;
        }
        // Time for which this process did not run is not held against its peers.
        let elapsed = (now - std::mem::replace(&mut self.last_tick, now)).min(2 * self.period());
        self.sessions.values_mut().for_each(|session| session.tick(elapsed, self.hello.timeout));
        while let Some(silent) = self.sessions.values().find(|session| session.silence > self.hello.timeout) {
            self.end(silent.id, SessionError::Silent);
        }
        self.make_proven_ready();
        self.resources.cache.forget_freed();
    }

    /// Says `Bye` to every peer, or just hangs up if it `is_late`. It stops once none is left.
    pub fn say_bye(&mut self, is_late: bool) {
        while let Some(session) = self.sessions.values().find(|session| is_late || !session.is_ready()) {
            self.end(session.id, SessionError::Disconnected(0));
        }
        self.sessions.values_mut().for_each(Session::say_bye);
        if self.sessions.is_empty() {
            self.resources.cache.clear();
            self.is_stopped = true;
        }
    }
}
