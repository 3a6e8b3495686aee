//! All that passes between two processes: the handshake, the circuits' turns, and signs of life.
//!
//! A `Done` in a message of its own costs as much as the send that it confirms. So while the program answers each
//! transfer at once with one of its own, as in a ping-pong, the session is **piggybacking**: it holds a `Done` back for
//! a moment so that it can ride with that answer.

#![allow(unsafe_code)] // It passes buffers between the program, the transport and the provider.

use std::collections::{BTreeMap, VecDeque};
use std::net::SocketAddr;
use std::sync::Arc;

use tollfree_rma_protocol::link::{Fault, Want};
use tollfree_rma_protocol::offer::Verdict;
use tollfree_rma_protocol::put::PutTarget;
use tollfree_sys::clock::{self, MICRO, Nanos};

use crate::circuit::{State, refusal};
use crate::error::SessionError;
use crate::handshake::{Handshake, Hello};
use crate::hooks::Caller;
use crate::loans::Loans;
use crate::provider::sys::{BATCH, Completion};
use crate::provider_socket::ProviderSocket;
use crate::proxy::ProxyEnd;
use crate::requester::{Requester, Transfer, WINDOW};
use crate::resources::Resources;
use crate::secret::Secret;
use crate::slots::Token;
use crate::status::{Answer, Need, Status};
use crate::transport::Transport;
use crate::wire::{Head, Kind};

/// An answer within this time starts piggybacking, and a `Done` is held for no longer.
const PIGGYBACK_DELAY: Nanos = 25 * MICRO;
/// How many heartbeats fit in the peer's timeout.
const HEARTBEATS: Nanos = 8;

pub enum SessionState {
    Handshaking(Handshake),
    /// The peer has proved itself, and the last message of the handshake is still to be sent, unless it is empty.
    Proven(Hello, Vec<u8>),
    Ready(Hello, Caller),
}

/// How soon what the peer is owed must go.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Urgency {
    Now,
    /// Another turn is sure to come soon.
    Soon,
}

pub struct Session {
    pub id: u32,
    // It goes before the socket is closed.
    pub socket: Option<ProviderSocket>,
    // The endpoint closes before the circuits' memory goes.
    pub transport: Transport,
    pub loans: Loans,
    pub state: SessionState,
    /// The address that was dialed, if this side did.
    pub target: Option<SocketAddr>,
    /// Each with whether it is in `active`.
    circuits: BTreeMap<u32, (State, bool)>,
    active: VecDeque<u32>,
    /// The dialer's are even.
    next_circuit: u32,
    /// When the last of the peer's transfers took effect.
    last_applied: Nanos,
    is_piggybacking: bool,
    /// Whether the program seems to be waiting for a transfer of its own, and so will not answer.
    is_awaiting: bool,
    pub silence: Nanos,
    /// How long no message has gone, and the transport's count then.
    quiet: (Nanos, u64),
    has_said_bye: bool,
}

impl Session {
    pub fn new(id: u32, transport: Transport, handshake: Handshake, target: Option<SocketAddr>) -> Self {
        Self {
            id,
            socket: None,
            transport,
            loans: Loans::default(),
            state: SessionState::Handshaking(handshake),
            target,
            circuits: BTreeMap::new(),
            active: VecDeque::new(),
            next_circuit: target.is_none().into(),
            last_applied: 0,
            is_piggybacking: false,
            is_awaiting: false,
            silence: 0,
            quiet: (0, 0),
            has_said_bye: false,
        }
    }

    pub fn is_ready(&self) -> bool {
        matches!(self.state, SessionState::Ready(..))
    }

    pub fn caller(&self) -> Option<Caller> {
        if let SessionState::Ready(_, caller) = self.state { Some(caller) } else { None }
    }

    /// Takes one of the provider's completions.
    ///
    /// # Safety
    ///
    /// The provider must have reported `token` for this session, and this must be the one call for that report.
    pub unsafe fn complete(
        &mut self,
        token: Token,
        length: usize,
        secret: &Secret,
        resources: &mut Resources,
    ) -> Result<(), SessionError> {
        match token {
            // SAFETY: the provider has just reported this send.
            Token::Sent(slot) => unsafe { self.transport.reclaim(slot) },
            // SAFETY: the provider has just reported this write.
            Token::Moved(Token::LOANS) => unsafe { self.loans.moved() },
            // SAFETY: the provider has just reported this read or write.
            Token::Moved(circuit) => drop(self.with_requester(circuit, |requester| unsafe { requester.moved() })),
            Token::Received(slot) if !self.transport.is_in_turn(slot) => return Err(SessionError::Garbage),
            Token::Received(slot) => {
                // SAFETY: the buffer is recycled only below, when the message has been dealt with.
                let message = unsafe { self.transport.message(slot, length) };
                self.receive(message, secret, resources)?;
                // SAFETY: the slot is the completion's, and its message has been dealt with.
                unsafe { self.transport.recycle(slot) };
            }
        }
        Ok(())
    }

    /// Drives the datagram path, if there is one, and deals with what comes of it. Returns how many completions there
    /// were.
    pub fn drive_datagrams(&mut self, resources: &mut Resources) -> Result<usize, SessionError> {
        let SessionState::Ready(_, caller) = self.state else { return Ok(0) };
        let mut room = [Completion::default(); BATCH];
        let completions = self.transport.drive_datagrams(&mut room);
        for completion in completions.iter().filter(|completion| completion.error == 0) {
            match Token::decode(completion.token).1 {
                // SAFETY: the provider has just reported this send.
                Token::Sent(slot) => unsafe { self.transport.reclaim(slot) },
                // SAFETY: the provider has just reported this read or write.
                Token::Moved(circuit) => drop(self.with_requester(circuit, |requester| unsafe { requester.moved() })),
                Token::Received(_) => {}
            }
        }
        while let Some(path) = self.transport.datagram_path() {
            // SAFETY: reading a message neither drives the datagram path nor drops it.
            let Some(message) = (unsafe { path.next() }) else { break };
            self.read(message, caller, resources)?;
        }
        Ok(completions.len())
    }

    fn receive(&mut self, message: &[u8], secret: &Secret, resources: &mut Resources) -> Result<(), SessionError> {
        let caller = match &mut self.state {
            SessionState::Ready(_, caller) => *caller,
            SessionState::Proven(..) => return Err(SessionError::Garbage),
            SessionState::Handshaking(handshake) => {
                let step = handshake.receive(message, secret);
                match step.outcome {
                    Some(Ok(hello)) => self.state = SessionState::Proven(hello, step.reply),
                    _ => self.transport.send_handshake(&step.reply),
                }
                return step.outcome.transpose().map(drop);
            }
        };
        self.transport.take_message(message, resources)?.map_or(Ok(()), |frames| self.read(frames, caller, resources))
    }

    /// With a datagram path, only frames count as signs of life, so a datagram path that carries nothing ends its
    /// session.
    fn read(&mut self, mut message: &[u8], caller: Caller, resources: &mut Resources) -> Result<(), SessionError> {
        self.silence = 0;
        while !message.is_empty() {
            let (head, body) = Head::take(&mut message).map_err(|_| SessionError::Garbage)?;
            match head.kind {
                Kind::Heartbeat => {}
                Kind::Bye => return Err(SessionError::Disconnected(0)),
                Kind::Parcel => resources.inbox.as_mut().ok_or(SessionError::Garbage)?.keep(self.id, body),
                Kind::Pull | Kind::Pushed => {
                    let received = self.loans.receive(head, body, &mut self.transport, resources);
                    received.map_err(|_| SessionError::Garbage)?;
                }
                _ => self.dispatch(head, body, caller, resources).map_err(|_| SessionError::Garbage)?,
            }
        }
        // A peer that asks and never reads must not fill this process's memory.
        let is_bounded = self.transport.backlog_size() <= (self.circuits.len() + 8) * 2 * WINDOW;
        if is_bounded { Ok(()) } else { Err(SessionError::Garbage) }
    }

    fn dispatch(&mut self, head: Head, body: &[u8], caller: Caller, resources: &mut Resources) -> Result<(), Fault> {
        let id = head.circuit;
        let Some((state, _)) = self.circuits.get_mut(&id) else {
            // This side has dropped any other circuit, and the peer will hear of it.
            return if head.kind == Kind::Open { self.request_offer(head, body, caller, resources) } else { Ok(()) };
        };
        match (head.kind, state) {
            (Kind::Close, State::AwaitingOffer(_) | State::Responder(_) | State::Proxy(_)) => {
                drop(self.circuits.remove(&id))
            }
            (Kind::Unknown, State::Opening(status, _)) => {
                status.answer(Answer::Unknown);
                self.circuits.remove(&id);
            }
            (Kind::Opened, State::Opening(..)) => {
                let Some((State::Opening(status, proxy_end), is_active)) = self.circuits.remove(&id) else {
                    return Err(Fault::Garbage);
                };
                if let Some(state) = State::opened(status, proxy_end, head, body)? {
                    self.circuits.insert(id, (state, is_active));
                }
            }
            (_, State::Requester(requester)) => {
                requester.receive(head, body)?;
                self.is_awaiting = !requester.is_idle();
            }
            (_, State::Proxy(proxy)) => proxy.receive(head, body)?,
            (_, State::Responder(_)) => {
                self.serve(head, body);
                if head.kind == Kind::Ask || (head.kind == Kind::Send && body.is_empty() && head.words[1] > 0) {
                    resources.last_direct = clock::now();
                }
            }
            _ => return Err(Fault::Garbage),
        }
        self.activate(id);
        Ok(())
    }

    fn request_offer(&mut self, head: Head, name: &[u8], caller: Caller, resources: &Resources) -> Result<(), Fault> {
        let id = head.circuit;
        let name = str::from_utf8(name).ok().filter(|_| id % 2 != self.next_circuit % 2).ok_or(Fault::Garbage)?;
        match (resources.hooks.request_offer)(head.words[0], name, caller) {
            None => self.transport.queue_head(Head::new(Kind::Unknown, id, [])),
            Some(Ok(socket)) if resources.watch(&socket, self.id, id).is_ok() => {
                self.circuits.insert(id, (State::AwaitingOffer(socket), false));
            }
            Some(_) => self.transport.queue_head(refusal(id, Verdict::Full)),
        }
        Ok(())
    }

    fn serve(&mut self, head: Head, body: &[u8]) {
        let circuits = &self.circuits;
        let others = |region: u64, land: &mut dyn FnMut(PutTarget<'_>)| {
            let put_targets = circuits.values().filter_map(|(state, _)| match state {
                State::Responder(responder) => responder.put_target(),
                _ => None,
            });
            put_targets.filter(|put_target| put_target.offer.id == region).take(1).for_each(land);
        };
        let Some((State::Responder(responder), _)) = circuits.get(&head.circuit) else { return };
        let applied = responder.apply(head, body, others, &mut self.transport);
        if let Some((State::Responder(responder), _)) = self.circuits.get_mut(&head.circuit)
            && responder.conclude(head, applied, &mut self.transport)
        {
            self.last_applied = clock::now();
        }
    }

    fn activate(&mut self, id: u32) {
        if let Some((_, is_active @ false)) = self.circuits.get_mut(&id) {
            *is_active = true;
            self.active.push_back(id);
        }
    }

    /// Deals with a circuit's local socket, which is readable or hung up.
    pub fn on_local_event(&mut self, id: u32, has_hung_up: bool, resources: &mut Resources) {
        let Some((state, _)) = self.circuits.get_mut(&id) else { return };
        if let State::AwaitingOffer(socket) = state {
            match State::take_offer(socket, (self.id, id), &mut self.transport, resources) {
                Some(Some(opened)) => *state = opened,
                Some(None) => drop(self.circuits.remove(&id)),
                None => {}
            }
        } else if let Some(link) = state.link() {
            link.drain_doorbell();
            // The offer's socket had the same token, so the event may not be the link's.
            if has_hung_up {
                link.probe();
            }
        }
        self.activate(id);
    }

    /// Asks the peer for a circuit, and returns its number.
    pub fn open(
        &mut self,
        (service, name): (u64, &str),
        status: Arc<Status>,
        proxy_end: Option<ProxyEnd>,
        resources: &Resources,
    ) -> rustix::io::Result<u32> {
        let id = loop {
            let id = self.next_circuit;
            self.next_circuit = if id < Token::CIRCUITS - 2 { id + 2 } else { id % 2 };
            if !self.circuits.contains_key(&id) {
                break id;
            }
        };
        if let Some(proxy_end) = &proxy_end {
            resources.watch(&proxy_end.link, self.id, id)?;
        }
        self.circuits.insert(id, (State::Opening(status, proxy_end), false));
        self.transport
            .queue(Head::new(Kind::Open, id, [service]), name.len(), |body| body.copy_from_slice(name.as_bytes()));
        Ok(id)
    }

    /// Hears that the program has dropped a circuit's handle. A proxy goes on for as long as its link.
    pub fn release(&mut self, id: u32) {
        if let Some((State::Opening(..), _)) = self.circuits.get(&id) {
            self.circuits.remove(&id);
            self.transport.queue_head(Head::new(Kind::Close, id, []));
        }
        self.with_requester(id, |requester| requester.is_orphan = true);
    }

    pub fn with_requester<T>(&mut self, id: u32, change: impl FnOnce(&mut Requester) -> T) -> Option<T> {
        let Some((State::Requester(requester), _)) = self.circuits.get_mut(&id) else { return None };
        let result = change(requester);
        self.activate(id);
        Some(result)
    }

    /// # Safety
    ///
    /// As for [`Circuit::submit`](crate::Circuit::submit).
    pub unsafe fn submit(&mut self, id: u32, transfer: Transfer) -> Option<u64> {
        self.is_piggybacking = clock::now() - self.last_applied < PIGGYBACK_DELAY;
        // SAFETY: the caller answers for the buffer.
        let number = self.with_requester(id, |requester| unsafe { requester.submit(transfer) })??;
        self.is_awaiting = true;
        Some(number)
    }

    /// Gives the circuits turns until none has more to send, or there is no room.
    pub fn pump(&mut self, urgency: Urgency, resources: &mut Resources) {
        self.transport.stage_backlog();
        self.loans.produce(&mut self.transport);
        if self.active.is_empty() {
            self.transport.flush();
            return;
        }
        let mut has_more = true;
        while std::mem::take(&mut has_more) {
            self.visit(|state, transport| {
                let need = match state {
                    State::Requester(requester) => requester.produce(transport, resources),
                    State::Proxy(proxy) => proxy.produce(transport),
                    State::Responder(_) => Need::Watching,
                    State::Opening(..) | State::AwaitingOffer(_) => Need::Nothing,
                };
                has_more |= need == Need::More;
                need
            });
        }
        let (mut is_piggybacking, is_awaiting, last_applied) =
            (self.is_piggybacking, self.is_awaiting, self.last_applied);
        self.visit(|state, transport| {
            let holds = urgency == Urgency::Soon && !transport.has_staged();
            match state {
                State::Responder(responder) => {
                    // Only an answer that is late ends piggybacking. A slow network does not.
                    is_piggybacking = is_piggybacking
                        && !(holds && responder.owes() && clock::now() - last_applied >= PIGGYBACK_DELAY);
                    return responder.report(transport, holds && is_piggybacking && !is_awaiting);
                }
                State::Proxy(proxy) => proxy.report(transport, urgency == Urgency::Soon),
                _ => {}
            }
            Need::Watching
        });
        self.is_piggybacking = is_piggybacking;
        self.transport.flush();
        // Whoever comes first gets the scarce room.
        self.active.rotate_left(self.active.len().min(1));
    }

    #[inline]
    fn visit(&mut self, mut turn: impl FnMut(&mut State, &mut Transport) -> Need) {
        self.active.retain(|id| {
            let Some((state, is_active)) = self.circuits.get_mut(id) else { return false };
            let need = turn(state, &mut self.transport);
            *is_active = matches!(need, Need::More | Need::Watching);
            if need == Need::End {
                self.circuits.remove(id);
            }
            matches!(need, Need::More | Need::Watching)
        });
    }

    /// Asks the program for a wake-up when a circuit can go on.
    pub fn announce(&self) {
        for (state, _) in self.active.iter().filter_map(|id| self.circuits.get(id)) {
            match state {
                State::Responder(responder) if responder.is_full() => responder.link.announce(Want::Room),
                State::Proxy(proxy) => proxy.link.announce(Want::Either),
                _ => {}
            }
        }
    }

    /// Lets time pass, and sends a heartbeat if nothing else has gone for a while.
    pub fn tick(&mut self, elapsed: Nanos, timeout: Nanos) {
        self.silence += elapsed;
        if self.silence > timeout && self.transport.is_on_connection() {
            // On a slow link, heartbeats wait behind long transfers, of whose bytes the provider tells nothing.
            let since_last_data = self.socket.as_ref().and_then(ProviderSocket::since_last_data);
            self.silence = since_last_data.map_or(self.silence, |time| time.min(self.silence));
        }
        self.quiet =
            (if self.quiet.1 == self.transport.sent { self.quiet.0 + elapsed } else { 0 }, self.transport.sent);
        if let SessionState::Ready(hello, _) = self.state
            && self.quiet.0 + elapsed >= hello.timeout / HEARTBEATS
        {
            self.transport.stage_head(Head::new(Kind::Heartbeat, 0, []));
        }
    }

    /// Says `Bye`, if all that the program has handed over has gone. It must follow a pump.
    pub fn say_bye(&mut self) {
        let is_busy = |(state, _): &(State, bool)| matches!(state, State::Requester(requester) if !requester.is_idle());
        let is_sending = self.transport.is_congested() || self.loans.is_pushing();
        if !(self.has_said_bye || is_sending || self.circuits.values().any(is_busy)) {
            self.has_said_bye = self.transport.stage_head(Head::new(Kind::Bye, 0, []));
            self.transport.flush();
        }
    }

    /// Hangs up, and shows every circuit's program that the peer has gone.
    pub fn end(self, cause: SessionError) {
        drop(self.socket);
        drop(self.transport);
        // SAFETY: the endpoints closed with the transport.
        unsafe { self.loans.fail() };
        let fault = if cause == SessionError::Garbage { Fault::Garbage } else { Fault::Died };
        // SAFETY: the endpoints closed with the transport.
        self.circuits.into_values().for_each(|(state, _)| unsafe { state.on_session_end(fault) });
    }
}
