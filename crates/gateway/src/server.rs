//! The gateway's loop, and its links' sessions on libfabric.

#![allow(unsafe_code)] // It chooses the process's scheduling policy.

use std::collections::HashMap;
use std::io::{Error, Result};
use std::mem::MaybeUninit;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, UdpSocket};

use rustix::event::epoll::{self, EventFlags};
use tollfree_fabric::{Event, Mesh, Secret, SessionError};
use tollfree_shm::sleep::{self, Tokens};
use tollfree_sys::clock::{self, MILLI, NEVER, Nanos, SECOND};

use crate::callers::LISTENER;
use crate::config::{Config, Control, Notice};
use crate::frame::LONGEST_MESSAGE;
use crate::gateway::Gateway;
use crate::link::State;
use crate::status::Problem;
use crate::upkeep::PERIOD;

const MESSAGES: u64 = LISTENER + 1;
const CONNECTIONS: u64 = LISTENER + 2;
const STOP: u64 = LISTENER + 3;
const RELOAD: u64 = LISTENER + 4;

/// A dial takes the provider a millisecond or so, during which nothing is carried.
const DIALS_AT_ONCE: usize = 8;
const LONGEST_BACKOFF: Nanos = SECOND;
/// The providers that enter the kernel for each message. With any other, a connection is taken to gain even alone.
const IN_SOFTWARE: [&str; 4] = ["tcp", "net", "sockets", "udp"];

/// A link's place on the network.
#[derive(Clone, Copy, Default)]
struct Line {
    session: Option<u32>,
    dialing: Option<SocketAddr>,
    next_dial: Nanos,
    backoff: Nanos,
    /// What the operator has last been told of it.
    shown: Option<State>,
}

struct Server {
    gateway: Gateway,
    /// By link.
    lines: Vec<Line>,
    by_session: HashMap<u32, usize>,
    /// The sessions that are to be ended.
    unwanted: Vec<u32>,
    /// The last address that called and is not listed, and whether the operator has been told.
    unlisted: Option<(IpAddr, bool)>,
    /// After how much silence a session ends.
    silence: Nanos,
}

/// Runs a gateway until it has been told to stop, and has drained.
pub fn serve(mut config: Config, secret: &[u8], control: &mut impl Control) -> Result<()> {
    const { assert!(LONGEST_MESSAGE <= Mesh::LONGEST) };
    let silence = config.timeout / 2;
    let mut mesh = Mesh::open(config.listen, Secret::new(secret), silence)
        .map_err(|error| Error::new(error.kind(), format!("cannot listen on {}: {error}", config.listen)))?;
    let provider = mesh.provider();
    config.listen = mesh.address().unwrap_or(config.listen);
    config.always |= !IN_SOFTWARE.iter().any(|name| provider.starts_with(name));
    config.peers = others(config.peers);
    let gateway = Gateway::new(config, provider)?;
    let ([messages, connections, signal], [stop, reload]) = (mesh.descriptors(), control.descriptors());
    gateway.callers.watch(messages, MESSAGES, EventFlags::IN)?;
    gateway.callers.watch(connections, CONNECTIONS, EventFlags::IN)?;
    // It fails if this is one of those two.
    let _ = gateway.callers.watch(signal, MESSAGES, EventFlags::IN);
    gateway.callers.watch(stop, STOP, EventFlags::IN | EventFlags::ONESHOT)?;
    gateway.callers.watch(reload, RELOAD, EventFlags::IN)?;
    // A gateway that took the CPU from a program at its first write would have nothing else to send.
    // SAFETY: the kernel only reads the parameter.
    unsafe { libc::sched_setscheduler(0, libc::SCHED_BATCH, &std::mem::zeroed()) };
    control.notify(Notice::Listening(gateway.status.listen, &gateway.status.provider));
    let (lines, by_session, unwanted, unlisted) = Default::default();
    Server { gateway, lines, by_session, unwanted, unlisted, silence }.run(&mut mesh, control)
}

/// This host's address on the way to a peer. Connecting a datagram socket sends nothing.
fn facing(peer: SocketAddr) -> Result<IpAddr> {
    let any = if peer.is_ipv4() { IpAddr::from(Ipv4Addr::UNSPECIFIED) } else { Ipv6Addr::UNSPECIFIED.into() };
    let socket = UdpSocket::bind((any, 0))?;
    socket.connect(peer).and_then(|()| socket.local_addr()).map(|address| address.ip())
}

/// Leaves this host out of a list that all hosts share.
fn others(mut peers: Vec<SocketAddr>) -> Vec<SocketAddr> {
    peers.retain(|&peer| facing(peer).ok() != Some(peer.ip()));
    peers
}

fn problem(cause: SessionError) -> Problem {
    match cause {
        SessionError::Disconnected(number) => Problem::Disconnected(number),
        SessionError::Silent => Problem::Silent,
        SessionError::Secret => Problem::Secret,
        SessionError::Version(_) => Problem::Version,
        SessionError::Job | SessionError::Garbage => Problem::Garbage,
    }
}

impl Server {
    fn run(&mut self, mesh: &mut Mesh, control: &mut impl Control) -> Result<()> {
        let (tokens, mut room) = (Tokens::default(), [MaybeUninit::uninit(); 256]);
        let (mut now, mut next_upkeep, mut has_messages, mut resets) = (clock::now(), 0, false, 0);
        let mut last_moment = NEVER;
        while !self.gateway.is_drained() && now < last_moment {
            if now >= next_upkeep {
                next_upkeep = now + PERIOD;
                mesh.attend(now);
                self.dial(mesh, now);
                self.gateway.keep_up(now);
                self.report(control);
            }
            self.exchange(mesh, has_messages, now);

            let next_hold = self.gateway.next_hold().unwrap_or(NEVER);
            let (circuits, token) = (&mut self.gateway.circuits, tokens.fresh());
            circuits.announce(token);
            sleep::fence();
            let for_mesh = mesh.longest_sleep();
            let longest = match () {
                () if circuits.ready().next().is_some() || self.gateway.is_drained() => 0,
                () if !self.gateway.timers.is_empty() => next_hold.saturating_sub(now).min(MILLI),
                () => next_upkeep.min(next_hold).saturating_sub(now),
            };
            let timeout = clock::timespec(longest.min(for_mesh.unwrap_or(longest)));
            let events =
                epoll::wait(self.gateway.callers.set(), &mut room, Some(&timeout)).map_or(&mut [][..], |it| it.0);
            self.gateway.circuits.retract(token);

            (now, has_messages) = (clock::now(), for_mesh == Some(0) || events.is_empty());
            if for_mesh == Some(0) || events.is_empty() {
                mesh.attend(now);
            }
            for event in events {
                match { event.data }.u64() {
                    MESSAGES => has_messages = true,
                    CONNECTIONS => mesh.attend(now),
                    LISTENER => self.gateway.callers.accept(now),
                    STOP => {
                        (resets, last_moment) = (self.resets(), now + self.gateway.timeout + SECOND);
                        self.gateway.drain();
                    }
                    RELOAD => control.reload().into_iter().for_each(|peers| self.gateway.list_peers(&others(peers))),
                    caller => self.gateway.hear(caller as usize, now),
                }
            }
        }
        self.gateway.abandon();
        self.exchange(mesh, false, now);
        mesh.leave();
        control.notify(Notice::Stopped(self.resets() - resets));
        Ok(())
    }

    fn resets(&self) -> u64 {
        self.gateway.links.iter().map(|link| link.counts.resets).sum()
    }

    /// Takes what the peers have sent, and sends what the programs have written.
    fn exchange(&mut self, mesh: &mut Mesh, has_messages: bool, now: Nanos) {
        self.lines.resize_with(self.gateway.links.len(), Line::default);
        // Peers that keep sending must not keep the gateway here.
        for _ in 0..8 {
            let has_more = has_messages && mesh.turn();
            mesh.deliver(|event| self.take_event(event, now));
            if !has_more {
                break;
            }
        }
        self.unwanted.drain(..).for_each(|session| mesh.hang_up(session, SessionError::Garbage));
        self.gateway.run_timers(now);
        self.gateway.collect(now);
        self.transmit(mesh, now);
        let has_held = !self.gateway.holding.is_empty();
        if let Some((link, problem)) = self.gateway.end_holds(now) {
            self.unwanted.extend(self.lines[link].session);
            self.lose(link, problem, now);
        }
        if has_held {
            self.transmit(mesh, now);
        }
        self.gateway.callers.wake();
    }

    fn transmit(&mut self, mesh: &mut Mesh, now: Nanos) {
        for (link, session) in self.lines.iter().enumerate().filter_map(|(link, line)| Some((link, line.session?))) {
            self.gateway.transmit(link, now, |message| mesh.send(session, message));
        }
        mesh.flush();
    }

    fn take_event(&mut self, event: Event<&[u8]>, now: Nanos) {
        match event {
            Event::Message(session, message) => {
                let Some(&link) = self.by_session.get(&session) else { return };
                if let Err(problem) = self.gateway.receive(link, message, now) {
                    self.unwanted.push(session);
                    self.lose(link, problem, now);
                }
            }
            Event::Ready { session, far } => {
                let Some(&link) = self.gateway.by_host.get(&far).filter(|&&link| self.gateway.links[link].is_listed)
                else {
                    self.unlisted = self.unlisted.filter(|&(last, _)| last == far).or(Some((far, false)));
                    return self.unwanted.push(session);
                };
                let line = &mut self.lines[link];
                if let Some(old) = line.session.replace(session) {
                    self.by_session.remove(&old);
                    self.unwanted.push(old);
                }
                self.by_session.insert(session, link);
                self.gateway.link_made(link, line.dialing.take().is_some(), now);
            }
            Event::Ended { session, far, cause } => {
                let unlinked = far.and_then(|far| self.gateway.by_host.get(&far.ip().to_canonical()));
                // A stranger on the peer's host must not pass for its gateway.
                let is_telling = matches!(cause, SessionError::Secret | SessionError::Version(_));
                let is_its_own = |&&link: &&usize| {
                    let line = self.lines[link];
                    line.session.is_none() && line.dialing.map_or(is_telling, |dialed| far == Some(dialed))
                };
                if let Some(&link) = self.by_session.get(&session).or(unlinked.filter(is_its_own)) {
                    self.lose(link, problem(cause), now);
                }
            }
        }
    }

    fn lose(&mut self, link: usize, problem: Problem, now: Nanos) {
        let line = &mut self.lines[link];
        line.session.take().map(|session| self.by_session.remove(&session));
        line.backoff =
            if self.gateway.links[link].state == State::Up { 0 } else { (line.backoff + PERIOD).min(LONGEST_BACKOFF) };
        (line.dialing, line.next_dial) = (None, now + line.backoff);
        self.gateway.link_lost(
            link,
            problem,
            now.saturating_sub(if problem == Problem::Silent { self.silence } else { 0 }),
        );
    }

    /// Dials some of the peers that have no session, and a higher address than this host.
    fn dial(&mut self, mesh: &mut Mesh, now: Nanos) {
        self.lines.resize_with(self.gateway.links.len(), Line::default);
        let is_due = |&link: &usize| {
            let line = self.lines[link];
            self.gateway.links[link].is_listed
                && line.session.is_none()
                && line.dialing.is_none()
                && now >= line.next_dial
        };
        let (mut due, mut dials) = (Vec::from_iter((0..self.lines.len()).filter(is_due)), 0);
        // The time-out is running for those that have circuits.
        due.sort_by_key(|&link| (self.gateway.links[link].circuits.is_empty(), self.lines[link].next_dial));
        for link in due.into_iter().take(8 * DIALS_AT_ONCE) {
            let (address, is_urgent) =
                (self.gateway.links[link].address, !self.gateway.links[link].circuits.is_empty());
            match facing(address).and_then(|near| (near < address.ip()).then(|| mesh.dial(address)).transpose()) {
                Ok(Some(())) => (self.lines[link].dialing, dials) = (Some(address), dials + usize::from(!is_urgent)),
                Ok(None) => self.lines[link].next_dial = now + 10 * LONGEST_BACKOFF,
                Err(error) => {
                    self.lose(link, Problem::Disconnected(error.raw_os_error().unwrap_or(libc::EHOSTUNREACH)), now)
                }
            }
            if dials == DIALS_AT_ONCE {
                break;
            }
        }
    }

    /// Tells the operator what has changed.
    fn report(&mut self, control: &mut impl Control) {
        for (line, link) in self.lines.iter_mut().zip(&self.gateway.links) {
            let notice = match link.state {
                State::Up => Notice::Linked(link.address),
                State::Greeting | State::Down(Problem::NotCalled) => continue,
                State::Down(problem) => Notice::Unlinked(link.address, problem),
            };
            if line.shown.replace(link.state) != Some(link.state) {
                control.notify(notice);
            }
        }
        if let Some((address, is_shown @ false)) = &mut self.unlisted {
            *is_shown = true;
            control.notify(Notice::Unlisted(*address));
        }
    }
}
