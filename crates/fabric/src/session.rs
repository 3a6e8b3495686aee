//! All that passes between two processes: the handshake, the channels' turns, and signs of life.
//!
//! A `Done` in a message of its own costs as much as the send that it confirms. So while the program answers each
//! transfer at once with one of its own, as in a ping-pong, the session is **conversing**, and holds a `Done` back for a
//! moment so that it can ride with that answer.

use std::collections::{BTreeMap, VecDeque};
use std::net::SocketAddr;
use std::sync::Arc;

use tollfree_rma_protocol::landing::Landing;
use tollfree_rma_protocol::link::{Fault, Want};
use tollfree_rma_protocol::offer::Verdict;
use tollfree_sys::clock::{self, MICRO, Nanos};

use crate::channel::{Answer, Need, State, Status, Tools, refusal};
use crate::handshake::{Card, Handshake};
use crate::importer::{Importer, Transfer, WINDOW};
use crate::pipe::{Pipe, Token};
use crate::provider::{BATCH, Completion};
use crate::relay::StandIn;
use crate::secret::Secret;
use crate::shield::Shield;
use crate::wire::{Head, Kind};
use crate::{Caller, Loss};

/// An answer within this time makes a conversation, and a `Done` is held for no longer.
const MOMENT: Nanos = 25 * MICRO;
/// How many beats fit in the peer's timeout.
const BEATS: Nanos = 8;

pub enum Stage {
    Greeting(Handshake),
    /// The peer has proved itself, and the last message of the handshake is still to be sent, unless it is empty.
    Proven(Card, Vec<u8>),
    Ready(Card, Caller),
}

/// How soon what the peer is owed must go.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Haste {
    Now,
    /// Another turn is sure to come soon.
    Soon,
}

pub struct Session {
    pub id: u32,
    // It goes before the socket is closed.
    pub shield: Option<Shield>,
    // The endpoint closes before the channels' memory goes.
    pub pipe: Pipe,
    pub stage: Stage,
    /// The address that was dialed, if this side did.
    pub target: Option<SocketAddr>,
    /// Each with whether it is in `active`.
    channels: BTreeMap<u32, (State, bool)>,
    active: VecDeque<u32>,
    /// The dialer's are even.
    next_channel: u32,
    /// When the last of the peer's transfers took effect.
    last_applied: Nanos,
    is_conversing: bool,
    /// Whether the program seems to be waiting for a transfer of its own, and so will not answer.
    is_awaiting: bool,
    pub silence: Nanos,
    /// How long no message has gone, and the pipe's count then.
    quiet: (Nanos, u64),
    has_said_bye: bool,
}

impl Session {
    pub fn new(id: u32, pipe: Pipe, handshake: Handshake, target: Option<SocketAddr>) -> Self {
        Self {
            id,
            shield: None,
            pipe,
            stage: Stage::Greeting(handshake),
            target,
            channels: BTreeMap::new(),
            active: VecDeque::new(),
            next_channel: target.is_none().into(),
            last_applied: 0,
            is_conversing: false,
            is_awaiting: false,
            silence: 0,
            quiet: (0, 0),
            has_said_bye: false,
        }
    }

    pub fn is_ready(&self) -> bool {
        matches!(self.stage, Stage::Ready(..))
    }

    /// Takes one of the provider's completions.
    pub fn complete(&mut self, token: Token, length: usize, secret: &Secret, tools: &mut Tools) -> Result<(), Loss> {
        match token {
            Token::Sent(slot) => self.pipe.reclaim(slot),
            Token::Moved(channel) => drop(self.with_importer(channel, Importer::moved)),
            Token::Received(slot) if !self.pipe.is_in_turn(slot) => return Err(Loss::Garbage),
            Token::Received(slot) => {
                // SAFETY: the buffer is recycled only below, when the message has been dealt with.
                #[allow(unsafe_code)]
                let message = unsafe { self.pipe.message(slot, length) };
                self.receive(message, secret, tools)?;
                self.pipe.recycle(slot);
            }
        }
        Ok(())
    }

    /// Drives the rail, if there is one, and deals with what comes of it. Returns how many completions there were.
    pub fn drive_rail(&mut self, tools: &mut Tools) -> Result<usize, Loss> {
        let Stage::Ready(_, caller) = self.stage else { return Ok(0) };
        let mut room = [Completion::default(); BATCH];
        let completions = self.pipe.drive_rail(&mut room);
        for completion in completions.iter().filter(|completion| completion.error == 0) {
            match Token::decode(completion.token).1 {
                Token::Sent(slot) => self.pipe.reclaim(slot),
                Token::Moved(channel) => drop(self.with_importer(channel, Importer::moved)),
                Token::Received(_) => {}
            }
        }
        // SAFETY: reading a message neither drives the rail nor drops it.
        #[allow(unsafe_code)]
        while let Some(message) = self.pipe.rail().and_then(|rail| unsafe { rail.next() }) {
            self.read(message, caller, tools)?;
        }
        Ok(completions.len())
    }

    fn receive(&mut self, message: &[u8], secret: &Secret, tools: &mut Tools) -> Result<(), Loss> {
        let caller = match &mut self.stage {
            Stage::Ready(_, caller) => *caller,
            Stage::Proven(..) => return Err(Loss::Garbage),
            Stage::Greeting(handshake) => {
                let step = handshake.hear(message, secret);
                match step.outcome {
                    Some(Ok(card)) => self.stage = Stage::Proven(card, step.reply),
                    _ => self.pipe.greet(&step.reply),
                }
                return step.outcome.transpose().map(drop);
            }
        };
        self.pipe.sift(message, tools)?.map_or(Ok(()), |frames| self.read(frames, caller, tools))
    }

    /// With a rail, only frames count as signs of life, so a rail that carries nothing ends its session.
    fn read(&mut self, mut message: &[u8], caller: Caller, tools: &mut Tools) -> Result<(), Loss> {
        self.silence = 0;
        while !message.is_empty() {
            let (head, body) = Head::take(&mut message).map_err(|_| Loss::Garbage)?;
            match head.kind {
                Kind::Beat => {}
                Kind::Bye => return Err(Loss::Disconnected(0)),
                _ => self.dispatch(head, body, caller, tools).map_err(|_| Loss::Garbage)?,
            }
        }
        // A peer that asks and never reads must not fill this process's memory.
        let is_bounded = self.pipe.backlog_size() <= (self.channels.len() + 8) * 2 * WINDOW;
        if is_bounded { Ok(()) } else { Err(Loss::Garbage) }
    }

    fn dispatch(&mut self, head: Head, body: &[u8], caller: Caller, tools: &mut Tools) -> Result<(), Fault> {
        let id = head.channel;
        let Some((state, _)) = self.channels.get_mut(&id) else {
            // This side has dropped any other channel, and the peer will hear of it.
            return if head.kind == Kind::Open { self.knock(head, body, caller, tools) } else { Ok(()) };
        };
        match (head.kind, state) {
            (Kind::Close, State::Knocking(_) | State::Gateway(_) | State::Relay(_)) => drop(self.channels.remove(&id)),
            (Kind::Unknown, State::Opening(status, _)) => {
                status.answer(Answer::Unknown);
                self.channels.remove(&id);
            }
            (Kind::Opened, State::Opening(..)) => {
                let (state, is_active) = self.channels.remove(&id).ok_or(Fault::Garbage)?;
                self.channels.extend(state.opened(head, body)?.map(|state| (id, (state, is_active))));
            }
            (_, State::Importer(importer)) => {
                importer.receive(head, body)?;
                self.is_awaiting = !importer.is_idle();
            }
            (_, State::Relay(relay)) => relay.receive(head, body)?,
            (_, State::Gateway(_)) => {
                self.serve(head, body);
                if head.kind == Kind::Ask || head.kind == Kind::Send && body.is_empty() && head.words[1] > 0 {
                    tools.last_direct = clock::now();
                }
            }
            _ => return Err(Fault::Garbage),
        }
        self.activate(id);
        Ok(())
    }

    fn knock(&mut self, head: Head, name: &[u8], caller: Caller, tools: &Tools) -> Result<(), Fault> {
        let id = head.channel;
        let name = str::from_utf8(name).ok().filter(|_| id % 2 != self.next_channel % 2).ok_or(Fault::Garbage)?;
        match (tools.host.knock)(head.words[0], name, caller) {
            None => self.pipe.say(Head::new(Kind::Unknown, id, [])),
            Some(Ok(socket)) if tools.watch(&socket, self.id, id).is_ok() => {
                self.channels.insert(id, (State::Knocking(socket), false));
            }
            Some(_) => self.pipe.say(refusal(id, Verdict::Full)),
        }
        Ok(())
    }

    fn serve(&mut self, head: Head, body: &[u8]) {
        let channels = &self.channels;
        let others = |region: u64, land: &mut dyn FnMut(Landing<'_>)| {
            let landings = channels.values().filter_map(|(state, _)| match state {
                State::Gateway(gateway) => gateway.landing(),
                _ => None,
            });
            landings.filter(|landing| landing.offer.id == region).take(1).for_each(land);
        };
        let Some((State::Gateway(gateway), _)) = channels.get(&head.channel) else { return };
        let applied = gateway.apply(head, body, others, &mut self.pipe);
        if let Some((State::Gateway(gateway), _)) = self.channels.get_mut(&head.channel)
            && gateway.conclude(head, applied, &mut self.pipe)
        {
            self.last_applied = clock::now();
        }
    }

    fn activate(&mut self, id: u32) {
        if let Some((_, is_active @ false)) = self.channels.get_mut(&id) {
            *is_active = true;
            self.active.push_back(id);
        }
    }

    /// Deals with a channel's local socket, which rang or hung up.
    pub fn rang(&mut self, id: u32, has_hung_up: bool, tools: &mut Tools) {
        let Some((state, _)) = self.channels.get_mut(&id) else { return };
        if let State::Knocking(socket) = state {
            match State::seat(socket, (self.id, id), &mut self.pipe, tools) {
                Some(Some(seated)) => *state = seated,
                Some(None) => drop(self.channels.remove(&id)),
                None => {}
            }
        } else if let Some(link) = state.link() {
            link.silence();
            // A knock's socket had the same token, so the event may not be the link's.
            if has_hung_up {
                link.probe();
            }
        }
        self.activate(id);
    }

    /// Asks the peer for a channel, and returns its number.
    pub fn open(
        &mut self,
        (service, name): (u64, &str),
        status: Arc<Status>,
        stand_in: Option<StandIn>,
        tools: &Tools,
    ) -> rustix::io::Result<u32> {
        let id = loop {
            let id = self.next_channel;
            self.next_channel = if id < Token::CHANNELS - 2 { id + 2 } else { id % 2 };
            if !self.channels.contains_key(&id) {
                break id;
            }
        };
        stand_in.as_ref().map(|stand_in| tools.watch(&stand_in.link, self.id, id)).transpose()?;
        self.channels.insert(id, (State::Opening(status, stand_in), false));
        self.pipe
            .insist(Head::new(Kind::Open, id, [service]), name.len(), |body| body.copy_from_slice(name.as_bytes()));
        Ok(id)
    }

    /// Hears that the program has dropped a channel's handle. A relay goes on for as long as its link.
    pub fn release(&mut self, id: u32) {
        if let Some((State::Opening(..), _)) = self.channels.get(&id) {
            self.channels.remove(&id);
            self.pipe.say(Head::new(Kind::Close, id, []));
        }
        self.with_importer(id, |importer| importer.is_orphan = true);
    }

    pub fn with_importer<T>(&mut self, id: u32, change: impl FnOnce(&mut Importer) -> T) -> Option<T> {
        let Some((State::Importer(importer), _)) = self.channels.get_mut(&id) else { return None };
        let result = change(importer);
        self.activate(id);
        Some(result)
    }

    pub fn submit(&mut self, id: u32, transfer: Transfer) -> Option<u64> {
        self.is_conversing = clock::now() - self.last_applied < MOMENT;
        self.with_importer(id, |importer| importer.submit(transfer))?.inspect(|_| self.is_awaiting = true)
    }

    /// Gives the channels turns until none has more to send, or there is no room.
    pub fn pump(&mut self, haste: Haste, tools: &mut Tools) {
        self.pipe.catch_up();
        if self.active.is_empty() {
            self.pipe.flush();
            return;
        }
        let mut has_more = true;
        while std::mem::take(&mut has_more) {
            self.visit(|state, pipe| {
                let need = match state {
                    State::Importer(importer) => importer.produce(pipe, tools),
                    State::Relay(relay) => relay.produce(pipe),
                    State::Gateway(_) => Need::Watching,
                    State::Opening(..) | State::Knocking(_) => Need::Nothing,
                };
                has_more |= need == Need::More;
                need
            });
        }
        let (mut is_conversing, is_awaiting, last_applied) = (self.is_conversing, self.is_awaiting, self.last_applied);
        self.visit(|state, pipe| {
            let holds = haste == Haste::Soon && !pipe.has_staged();
            match state {
                State::Gateway(gateway) => {
                    // Only an answer that is late ends a conversation. A slow network does not.
                    is_conversing =
                        is_conversing && !(holds && gateway.owes() && clock::now() - last_applied >= MOMENT);
                    return gateway.report(pipe, holds && is_conversing && !is_awaiting);
                }
                State::Relay(relay) => relay.report(pipe, holds),
                _ => {}
            }
            Need::Watching
        });
        self.is_conversing = is_conversing;
        self.pipe.flush();
        // Whoever comes first gets the scarce room.
        self.active.rotate_left(self.active.len().min(1));
    }

    #[inline]
    fn visit(&mut self, mut turn: impl FnMut(&mut State, &mut Pipe) -> Need) {
        self.active.retain(|id| {
            let Some((state, is_active)) = self.channels.get_mut(id) else { return false };
            let need = turn(state, &mut self.pipe);
            *is_active = matches!(need, Need::More | Need::Watching);
            if need == Need::End {
                self.channels.remove(id);
            }
            matches!(need, Need::More | Need::Watching)
        });
    }

    /// Asks the program to ring for whatever a channel is waiting for.
    pub fn announce(&self) {
        for (state, _) in self.active.iter().filter_map(|id| self.channels.get(id)) {
            match state {
                State::Gateway(gateway) if gateway.is_full() => gateway.link.announce(Want::Room),
                State::Relay(relay) => relay.link.announce(Want::Either),
                _ => {}
            }
        }
    }

    /// Lets time pass, and sends a beat if nothing else has gone for a while.
    pub fn tick(&mut self, elapsed: Nanos, timeout: Nanos) {
        self.silence += elapsed;
        if self.silence > timeout && self.pipe.is_on_connection() {
            // On a slow link, beats wait behind long transfers, of whose bytes the provider tells nothing.
            let since_last_data = self.shield.as_ref().and_then(Shield::since_last_data);
            self.silence = since_last_data.map_or(self.silence, |time| time.min(self.silence));
        }
        self.quiet = (if self.quiet.1 == self.pipe.sent { self.quiet.0 + elapsed } else { 0 }, self.pipe.sent);
        if let Stage::Ready(card, _) = self.stage
            && self.quiet.0 + elapsed >= card.timeout / BEATS
        {
            self.pipe.tell(Head::new(Kind::Beat, 0, []));
        }
    }

    /// Says `Bye`, if all that the program has handed over has gone. It must follow a pump.
    pub fn take_leave(&mut self) {
        let is_busy = |(state, _): &(State, bool)| matches!(state, State::Importer(importer) if !importer.is_idle());
        if !(self.has_said_bye || self.pipe.is_clogged() || self.channels.values().any(is_busy)) {
            self.has_said_bye = self.pipe.tell(Head::new(Kind::Bye, 0, []));
            self.pipe.flush();
        }
    }

    /// Hangs up, and shows every channel's program that the peer has gone.
    pub fn end(self, loss: Loss) {
        drop(self.shield);
        drop(self.pipe);
        let fault = if loss == Loss::Garbage { Fault::Garbage } else { Fault::Died };
        self.channels.into_values().for_each(|(state, _)| state.lose(fault));
    }
}
