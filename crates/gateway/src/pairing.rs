//! From two programs' requests to one circuit, and back to a circuit after a failure.
//!
//! ```text
//!   the leader                                        the follower
//!                                  <---- Offer ----   a program has asked
//!   so has one here; look at its socket
//!                                  ---- Probe ---->
//!                                  <---- Probed ---   look at its socket
//!   look again; make a channel     ---- Start ---->   make a channel
//! ```
//!
//! The leader's socket was there before and after the follower's look, so neither is an earlier connection with the same
//! addresses. Their counts of bytes must fit together too.

use std::os::fd::AsFd;

use rustix::rand::{GetRandomFlags, getrandom};
use tollfree_observe::Reason;
use tollfree_socket::gateway::mirror::Mirror;
use tollfree_socket::gateway::request::{Admitted, Progress, Purpose, Request};
use tollfree_socket::handshake::offer_as_gateway;
use tollfree_socket::layout::Channel;
use tollfree_sys::clock::Nanos;
use tollfree_sys::fd::Owned;
use tollfree_sys::{Errno, Kernel, Linux};

use crate::callers::Stage;
use crate::circuit::{Circuit, Doorbell, Flow};
use crate::frame::{Ends, Frame, Garbage};
use crate::gateway::Gateway;
use crate::link::State;
use crate::status::LAYOUT;
use crate::trial::LONGEST_WRITE;

/// The most connections that one link lets wait.
const MOST_CANDIDATES: usize = 1 << 16;

impl Gateway {
    /// Reads a new caller's request, if that has come.
    pub(crate) fn take_request(&mut self, caller: usize, now: Nanos) {
        let outcome = match self.sockets.admit(&self.callers.all[caller].socket) {
            None => return,
            Some(Ok(Admitted { request: Request { purpose: Purpose::Describe, .. }, .. })) => {
                return self.send_status(caller);
            }
            Some(Ok(Admitted { request, inode, file: Some(file) })) => self.adopt(caller, request, inode, &file, now),
            Some(Ok(Admitted { request, inode, .. })) => self.enlist(caller, request, inode),
            Some(Err(reason)) => Err(reason),
        };
        if let Err(reason) = outcome {
            self.callers.dismiss(caller, Some(reason));
        }
    }

    fn send_status(&mut self, caller: usize) {
        let socket = self.callers.all[caller].socket.raw();
        let answer = postcard::to_extend(&self.describe(), vec![LAYOUT]).unwrap_or_default();
        let _ = Linux.set_option(socket, libc::SOL_SOCKET, libc::SO_SNDBUF, &[answer.len().max(1 << 16) as u32]);
        let _ = Linux.send(socket, &answer);
        self.callers.dismiss(caller, None);
    }

    fn enlist(&mut self, caller: usize, request: Request, inode: u32) -> Result<(), Reason> {
        let key = self.by_host.get(&request.far.ip()).copied().filter(|&key| self.links[key].is_listed);
        let key = key.ok_or(Reason::NoGateway)?;
        let link = &mut self.links[key];
        let ends = link.ends(request);
        if link.state != State::Up || self.status.is_draining {
            return Err(Reason::GatewayDown);
        }
        if !link.always && (u64::from(request.mean_size) > LONGEST_WRITE || link.barred.contains_key(&ends)) {
            return Err(Reason::NoGain);
        }
        if link.candidates.len() >= MOST_CANDIDATES {
            return Err(Reason::Memory);
        }
        // Another holder of the socket has asked before, and is now idle.
        if let Some(earlier) = link.candidates.get(&ends).and_then(|candidate| candidate.caller) {
            self.withdraw(earlier, Some(Reason::Shared));
        }
        self.callers.all[caller].stage = Stage::Waiting { link: key, request, inode, reason: Reason::NoAnswer };
        let link = &mut self.links[key];
        link.candidates.entry(ends).or_default().caller = Some(caller);
        if link.leads {
            self.consider(key, ends)
        } else {
            link.say(Frame::Offer(ends))
        }
        Ok(())
    }

    /// A caller that waits has nothing to say, unless it hangs up.
    pub(crate) fn hear_waiting(&mut self, caller: usize) {
        if Linux.recv(self.callers.all[caller].socket.raw(), &mut [0], libc::MSG_PEEK) != Err(Errno::AGAIN) {
            self.withdraw(caller, None);
        }
    }

    /// Forgets the request of a caller that waits, and hangs up.
    fn withdraw(&mut self, caller: usize, reason: Option<Reason>) {
        if let Stage::Waiting { link, request, .. } = self.callers.all[caller].stage {
            let link = &mut self.links[link];
            let ends = link.ends(request);
            if link.candidates.remove(&ends).is_some_and(|candidate| candidate.is_offered) {
                link.candidates.entry(ends).or_default().is_offered = true;
            }
            if !link.leads {
                link.say(Frame::Withdraw(ends));
            }
        }
        self.callers.dismiss(caller, reason);
    }

    /// Has all who wait for a link ask again later.
    pub(crate) fn dismiss_candidates(&mut self, link: usize) {
        let callers = Vec::from_iter(self.links[link].candidates.values().filter_map(|candidate| candidate.caller));
        callers.into_iter().for_each(|caller| self.withdraw(caller, Some(Reason::GatewayDown)));
        if self.links[link].state != State::Up {
            self.links[link].candidates.clear();
        }
    }

    /// The caller that waits for a connection, and how far its socket has come. One whose socket is closing is dismissed.
    fn look(&mut self, link: usize, ends: Ends) -> Option<(usize, Progress)> {
        let caller = self.links[link].candidates.get(&ends)?.caller?;
        let Stage::Waiting { request, inode, .. } = self.callers.all[caller].stage else { return None };
        let progress = self.sockets.progress(inode, request.near, request.far);
        if progress.is_none() {
            self.withdraw(caller, Some(Reason::Closing));
        }
        Some((caller, progress?))
    }

    /// At the leader: probes a connection if both its ends wait and it is to be carried, and else says why not.
    pub(crate) fn consider(&mut self, key: usize, ends: Ends) {
        let link = &mut self.links[key];
        let Some(caller) = link.candidates.get(&ends).filter(|it| it.is_paired()).and_then(|it| it.caller) else {
            return;
        };
        if !link.is_carrying() {
            link.say(Frame::Defer(ends));
            return self.callers.explain(caller, Reason::NoGain);
        }
        let mut id = [0; 8];
        if getrandom(&mut id, GetRandomFlags::empty()) == Ok(id.len()) {
            self.probe(key, ends, u64::from_ne_bytes(id));
        }
    }

    /// Looks at a connection's socket for the probe with this id, and says so.
    fn probe(&mut self, key: usize, ends: Ends, id: u64) {
        let Some((_, progress)) = self.look(key, ends) else { return };
        let link = &mut self.links[key];
        link.candidates.entry(ends).or_default().probe = Some((id, progress));
        link.say(if link.leads { Frame::Probe(ends, id) } else { Frame::Probed(ends, id, progress) });
    }

    /// What this host's socket showed for the probe with this id, if that is still under way.
    fn probed(&self, link: usize, ends: Ends, id: u64) -> Option<Progress> {
        let (own, progress) = self.links[link].candidates.get(&ends)?.probe?;
        (own == id && !self.links[link].circuits.contains_key(&id)).then_some(progress)
    }

    /// Takes in any frame but an update.
    pub(crate) fn negotiate(&mut self, key: usize, frame: Frame, now: Nanos) -> Result<(), Garbage> {
        let link = &mut self.links[key];
        match (link.leads, frame) {
            (true, Frame::Offer(ends)) if link.speaks_for(ends) && link.candidates.len() < 2 * MOST_CANDIDATES => {
                link.candidates.entry(ends).or_default().is_offered = true;
                self.consider(key, ends);
            }
            (true, Frame::Withdraw(ends)) => {
                if let Some(caller) = link.candidates.remove(&ends).and_then(|candidate| candidate.caller) {
                    link.candidates.entry(ends).or_default().caller = Some(caller);
                    self.callers.explain(caller, Reason::NoAnswer);
                }
            }
            (false, Frame::Defer(ends)) => {
                link.candidates
                    .get(&ends)
                    .and_then(|it| it.caller)
                    .inspect(|&it| self.callers.explain(it, Reason::NoGain));
            }
            (false, Frame::Probe(ends, id)) => self.probe(key, ends, id),
            (true, Frame::Probed(ends, id, far)) => {
                let Some(before) = self.probed(key, ends, id) else { return Ok(()) };
                let Some((caller, after)) = self.look(key, ends) else { return Ok(()) };
                if !far.fits_between(before, after) {
                    self.withdraw(caller, Some(Reason::Unproven));
                } else if self.start(key, ends, id, caller, now) {
                    self.links[key].say(Frame::Start(ends, id));
                }
            }
            (false, Frame::Start(ends, id)) => {
                let caller = self.probed(key, ends, id).and_then(|_| self.links[key].candidates.get(&ends)?.caller);
                if !caller.is_some_and(|caller| self.start(key, ends, id, caller, now)) {
                    self.links[key].say(Frame::Ended(id, false));
                }
            }
            (_, Frame::Ended(id, was_broken)) => {
                if let Some(&circuit) = link.circuits.get(&id) {
                    self.end_alone(circuit, |mirror| mirror.follow_end(was_broken));
                }
            }
            (_, Frame::Resume(_, id, _)) if link.ended.contains_key(&id) => {
                link.say(Frame::Ended(id, link.ended[&id].0))
            }
            (_, Frame::Resume(ends, id, arrived)) => {
                if let Some(own) = self.pair_again(key, ends, id, arrived) {
                    self.links[key].say(Frame::Resumed(ends, id, own));
                }
            }
            (_, Frame::Resumed(ends, id, arrived)) => _ = self.pair_again(key, ends, id, arrived),
            _ => return Err(Garbage),
        }
        Ok(())
    }

    /// Gives a caller its channel. Returns whether it did.
    fn start(&mut self, link: usize, ends: Ends, id: u64, caller: usize, now: Nanos) -> bool {
        let Stage::Waiting { request, .. } = self.callers.all[caller].stage else { return false };
        let made = (self.keys.len() < self.max_connections).then(|| Channel::create(c"tollfree-ring").ok()).flatten();
        let added = made.and_then(|(channel, file)| {
            let mut mirror = Mirror::new(channel, id, self.timeout);
            mirror.restart(0);
            offer_as_gateway(&self.callers.all[caller].socket, request, &file).ok()?;
            self.add(Circuit { flow: Flow::Open, ..Circuit::new(mirror, id, link, request, caller, now) }, caller).ok()
        });
        match added {
            Some(circuit) => {
                self.links[link].candidates.remove(&ends);
                self.circuits.heat(circuit);
            }
            None => self.withdraw(caller, Some(Reason::Memory)),
        }
        added.is_some()
    }

    /// Takes up a channel that an earlier gateway has served.
    fn adopt(&mut self, caller: usize, request: Request, inode: u32, file: &Owned, now: Nanos) -> Result<(), Reason> {
        let channel = Channel::open(file.as_fd(), 0).map_err(|_| Reason::Memory)?;
        let (id, link) = (Mirror::id_of(&channel), self.by_host.get(&request.far.ip()).copied());
        let known = link.and_then(|link| self.links[link].circuits.get(&id).copied());
        if let Some(key) = known {
            return self.change_doorbell(key, caller, request);
        }
        let mut mirror = Mirror::resume(channel, self.timeout);
        let Some(link) = link.filter(|_| self.keys.len() < self.max_connections && !self.adopted.contains(&inode))
        else {
            mirror.give_up();
            return Err(Reason::NoGateway);
        };
        if self.status.is_draining || !self.links[link].is_listed {
            mirror.drain();
        }
        let circuit = Circuit { adopted_for: Some(inode), ..Circuit::new(mirror, id, link, request, caller, now) };
        let key = self.add(circuit, caller).map_err(|_| Reason::Memory)?;
        self.adopted.insert(inode);
        self.ask_to_resume(key);
        self.attend(key);
        Ok(())
    }

    /// Follows another holder of a circuit's socket, which has found the earlier gateway dead too.
    fn change_doorbell(&mut self, key: usize, caller: usize, request: Request) -> Result<(), Reason> {
        let is_same = |it: &&mut Circuit| (it.request.near, it.request.far) == (request.near, request.far);
        let circuit = self.circuits[key].0.as_mut().filter(is_same).ok_or(Reason::Credentials)?;
        if let Doorbell::Unchosen(old) | Doorbell::Caller(old) = circuit.doorbell {
            self.callers.all[old].circuits.remove(&key);
        }
        circuit.doorbell = Doorbell::Unchosen(caller);
        circuit.mirror.welcome();
        self.callers.serve(caller, request, key);
        self.attend(key);
        Ok(())
    }

    /// Takes in the peer's hello.
    pub(crate) fn greet(&mut self, key: usize, always: bool) {
        let link = &mut self.links[key];
        (link.state, link.always) = (State::Up, always || self.status.always);
        Vec::from_iter(link.circuits.values().copied()).into_iter().for_each(|circuit| self.ask_to_resume(circuit));
    }

    fn ask_to_resume(&mut self, key: usize) {
        let Some(circuit) = &self.circuits[key].0 else { return };
        let link = &mut self.links[circuit.link];
        if link.state == State::Up {
            link.say(Frame::Resume(link.ends(circuit.request), circuit.id, circuit.mirror.arrived()));
        }
    }

    /// Goes on with a circuit that the far gateway has too. Returns how far the far program's bytes have arrived here.
    fn pair_again(&mut self, link: usize, ends: Ends, id: u64, arrived: u32) -> Option<u32> {
        let link = &mut self.links[link];
        let key = *link.circuits.get(&id)?;
        let circuit = self.circuits[key].0.as_mut().filter(|it| !it.is_paired() && link.ends(it.request) == ends)?;
        circuit.mirror.restart(arrived);
        circuit.flow = Flow::Open;
        link.counts.resumed += 1;
        let own = circuit.mirror.arrived();
        self.attend(key);
        Some(own)
    }

    /// Ends a circuit, and sends the far gateway no update.
    pub(crate) fn end_alone(&mut self, key: usize, end: impl FnOnce(&mut Mirror)) {
        if let Some(circuit) = &mut self.circuits[key].0 {
            end(&mut circuit.mirror);
            circuit.flow = Flow::Unpaired(0);
        }
        self.attend(key);
    }
}
