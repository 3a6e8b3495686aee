//! A gateway's state, and the way of the bytes from the rings to the links.

use std::collections::{HashMap, HashSet};
use std::io;
use std::net::{IpAddr, SocketAddr};

use slab::Slab;
use tollfree_shm::hot_set::{HotSet, Scan};
use tollfree_socket::gateway::mirror::Mirror;
use tollfree_socket::gateway::request::Sockets;
use tollfree_sys::Linux;
use tollfree_sys::clock::Nanos;

use crate::callers::{Callers, Stage};
use crate::circuit::{Circuit, Doorbell, Flow, Slot};
use crate::config::Config;
use crate::frame::{Frame, LONGEST_FRAME, LONGEST_MESSAGE, VERSION};
use crate::link::{Link, State};
use crate::status::{Peer, Problem, Status};

/// The most bytes of one circuit in a turn, so that a stream does not hold up the others on its link.
const LONGEST_PIECE: usize = 32 << 10;

/// A gateway without its network. Links are numbered in the order in which their peers were first listed.
pub struct Gateway {
    pub(crate) callers: Callers,
    pub(crate) sockets: Sockets,
    pub(crate) links: Vec<Link>,
    pub(crate) by_host: HashMap<IpAddr, usize>,
    pub(crate) circuits: HotSet<Slot>,
    /// The keys that `circuits` uses.
    pub(crate) keys: Slab<()>,
    /// The circuits that wait for a time that is close.
    pub(crate) timers: HashSet<usize>,
    /// The inodes of the sockets whose circuits have been taken up from an earlier gateway.
    pub(crate) adopted: HashSet<u32>,
    /// The links that hold frames back.
    pub(crate) holding: Vec<usize>,
    /// The next circuit for the upkeep.
    pub(crate) cursor: usize,
    pub(crate) timeout: Nanos,
    pub(crate) max_connections: usize,
    /// Without its peers.
    pub(crate) status: Status,
}

impl Gateway {
    /// Starts listening for programs.
    pub fn new(config: Config, provider: String) -> io::Result<Self> {
        let Config { listen, peers, folder, timeout, always, max_connections } = config;
        let sockets = Sockets::open().map_err(|reason| io::Error::other(reason.to_string()))?;
        let (links, by_host, circuits, keys, timers, adopted, holding, cursor) = Default::default();
        let status = Status { listen, provider, always, is_draining: false, peers: Vec::new() };
        let callers = Callers::listen(folder)?;
        let mut gateway = Self {
            callers,
            sockets,
            links,
            by_host,
            circuits,
            keys,
            timers,
            adopted,
            holding,
            cursor,
            timeout,
            max_connections,
            status,
        };
        gateway.list_peers(&peers);
        Ok(gateway)
    }

    /// Changes the list of peers. The connections to one that it leaves out go back to the kernel.
    pub fn list_peers(&mut self, peers: &[SocketAddr]) {
        self.links.iter_mut().for_each(|link| link.is_listed = false);
        for &address in peers {
            let key = *self.by_host.entry(address.ip()).or_insert_with(|| {
                self.links.push(Link::new(address));
                self.links.len() - 1
            });
            (self.links[key].address, self.links[key].is_listed) = (address, true);
        }
        for link in 0..self.links.len() {
            if !self.links[link].is_listed {
                self.vacate(link);
            }
        }
    }

    /// Returns every connection to the kernel, and takes no more.
    pub(crate) fn drain(&mut self) {
        self.status.is_draining = true;
        (0..self.links.len()).for_each(|link| self.vacate(link));
    }

    /// Ends what is left of that, by a reset where a byte may be missing.
    pub(crate) fn abandon(&mut self) {
        Vec::from_iter(self.keys.iter().map(|(key, ())| key))
            .into_iter()
            .for_each(|key| self.end_alone(key, Mirror::give_up));
    }

    /// Whether the draining is over.
    pub(crate) fn is_drained(&self) -> bool {
        self.status.is_draining && self.keys.is_empty() && self.links.iter().all(|link| link.outbox.is_empty())
    }

    fn vacate(&mut self, link: usize) {
        self.dismiss_candidates(link);
        self.for_each_circuit(link, |circuit| circuit.mirror.drain());
    }

    pub(crate) fn describe(&self) -> Status {
        let describe = |link: &Link| Peer {
            address: link.address,
            problem: match link.state {
                State::Down(problem) => Some(problem),
                State::Greeting => Some(Problem::NotCalled),
                State::Up => None,
            },
            carried: link.circuits.len() as u64,
            waiting: link.candidates.values().filter(|candidate| candidate.caller.is_some()).count() as u64,
            counts: link.counts,
        };
        Status { peers: self.links.iter().filter(|link| link.is_listed).map(describe).collect(), ..self.status.clone() }
    }

    /// Call this when a peer has proved the secret, with whether this gateway has dialed.
    pub fn link_made(&mut self, key: usize, leads: bool, now: Nanos) {
        self.link_lost(key, Problem::Disconnected(0), now);
        let link = &mut self.links[key];
        (link.state, link.leads) = (State::Greeting, leads);
        link.say(Frame::Hello(VERSION, self.status.always));
    }

    /// Call this when a link has ended, or could not be made. Its connections' time-out runs from `since`.
    pub fn link_lost(&mut self, key: usize, problem: Problem, since: Nanos) {
        // A gateway that has drained hangs up straight after its last frames.
        while self.links[key].hold.is_some() && self.take_batch(key, since).is_ok() {}
        let link = &mut self.links[key];
        if matches!(std::mem::replace(&mut link.state, State::Down(problem)), State::Down(_)) {
            return;
        }
        (link.outbox, link.parked, link.unread, link.hold) = Default::default();
        self.dismiss_candidates(key);
        self.for_each_circuit(key, |circuit| _ = circuit.is_paired().then(|| circuit.flow = Flow::Unpaired(since)));
    }

    /// Changes each of a link's circuits.
    pub(crate) fn for_each_circuit(&mut self, link: usize, change: impl Fn(&mut Circuit)) {
        for key in Vec::from_iter(self.links[link].circuits.values().copied()) {
            self.circuits[key].0.as_mut().map(&change);
            self.attend(key);
        }
    }

    pub(crate) fn add(&mut self, circuit: Circuit, caller: usize) -> io::Result<usize> {
        self.circuits.reserve(self.keys.vacant_key())?;
        let key = self.keys.insert(());
        self.links[circuit.link].circuits.insert(circuit.id, key);
        self.callers.serve(caller, circuit.request, key);
        self.circuits.replace(key, Slot(Some(circuit)));
        Ok(key)
    }

    fn remove(&mut self, key: usize) {
        let Slot(Some(circuit)) = self.circuits.replace(key, Slot::default()) else { return };
        let link = &mut self.links[circuit.link];
        link.circuits.remove(&circuit.id);
        let is_broken = circuit.mirror.is_broken();
        link.counts.resets += u64::from(is_broken);
        link.ended.insert(circuit.id, (is_broken, None));
        if link.state == State::Up {
            link.say(Frame::Ended(circuit.id, is_broken));
        }
        if let Doorbell::Unchosen(caller) | Doorbell::Caller(caller) = circuit.doorbell {
            self.callers.all[caller].circuits.remove(&key);
        }
        circuit.adopted_for.map(|inode| self.adopted.remove(&inode));
        self.keys.remove(key);
    }

    /// Moves a circuit to the doorbell that its program has chosen, if it has.
    #[cold]
    pub(crate) fn follow_choice(&mut self, key: usize) {
        let Some(circuit) = &mut self.circuits[key].0 else { return };
        let (Doorbell::Unchosen(caller), Some(choice)) = (circuit.doorbell, circuit.mirror.doorbell_key()) else {
            return;
        };
        self.callers.all[caller].circuits.remove(&key);
        circuit.doorbell = self.callers.doorbell(caller, choice).map_or(Doorbell::None, Doorbell::Caller);
        match circuit.doorbell {
            Doorbell::Caller(chosen) => _ = self.callers.all[chosen].circuits.insert(key),
            _ => circuit.mirror.give_back(),
        }
    }

    /// Call this after changing a circuit. It wakes the program if that is due, and has the far gateway told.
    #[inline]
    pub(crate) fn attend(&mut self, key: usize) {
        if self.circuits[key].0.as_ref().is_some_and(|circuit| matches!(circuit.doorbell, Doorbell::Unchosen(_))) {
            self.follow_choice(key);
        }
        let Some(circuit) = &mut self.circuits[key].0 else { return };
        if let Doorbell::Caller(caller) = circuit.doorbell
            && let Some(token) = circuit.mirror.take_wakeup(&Linux)
        {
            self.callers.owe(caller, token);
        }
        if !circuit.mirror.is_sealed() {
            return self.circuits.heat(key);
        }
        if circuit.mirror.has_timer() {
            self.timers.insert(key);
        }
        let has_news = circuit.is_paired() && circuit.mirror.has_news(true);
        if circuit.mirror.has_ended() && !has_news { self.remove(key) } else { self.circuits.heat(key) }
    }

    /// Takes in what a caller has sent.
    pub(crate) fn hear(&mut self, key: usize, now: Nanos) {
        match self.callers.all.get(key).map(|caller| &caller.stage) {
            Some(Stage::Served(_)) => {}
            Some(Stage::New(_)) => return self.take_request(key, now),
            Some(Stage::Waiting { .. }) => return self.hear_waiting(key),
            None => return,
        }
        let heat = |circuit| _ = self.keys.contains(circuit).then(|| self.circuits.heat(circuit));
        match self.callers.drain(key, heat) {
            Some(true) => {}
            Some(false) => self.callers.all[key].circuits.iter().for_each(|&circuit| self.circuits.heat(circuit)),
            None => self.hang_up(key),
        }
    }

    fn hang_up(&mut self, caller: usize) {
        for key in Vec::from_iter(self.callers.all[caller].circuits.iter().copied()) {
            self.follow_choice(key);
            let has_lost =
                |it: &&mut Circuit| [Doorbell::Unchosen(caller), Doorbell::Caller(caller)].contains(&it.doorbell);
            if let Some(circuit) = self.circuits[key].0.as_mut().filter(has_lost) {
                circuit.doorbell = Doorbell::None;
                circuit.mirror.note_hung_up();
            }
            self.attend(key);
        }
        self.callers.dismiss(caller, None);
    }

    /// Gives each circuit that has news one turn on its link.
    pub(crate) fn collect(&mut self, now: Nanos) {
        let mut scan = Scan::new(now, true);
        while let Some(key) = self.circuits.next_ready(&mut scan) {
            self.take_turn(key, now);
        }
    }

    #[inline]
    fn take_turn(&mut self, key: usize, now: Nanos) {
        let Some(circuit) = &mut self.circuits[key].0 else { return };
        let link = &mut self.links[circuit.link];
        if link.outbox.is_full() {
            circuit.flow = Flow::Parked;
            link.parked.push_back(key);
            return;
        }
        let message = link.outbox.last();
        let room = (LONGEST_MESSAGE - LONGEST_FRAME - message.len()).min(LONGEST_PIECE);
        let (update, pieces) = circuit.mirror.collect(now, room);
        let size = pieces[0].size() + pieces[1].size();
        Frame::Update(circuit.id, update, size as u16).append_to(message);
        for piece in pieces {
            let start = message.len();
            message.resize(start + piece.size(), 0);
            piece.read(&mut message[start..]);
        }
        if size > 0 {
            circuit.count(size);
            link.counts.messages += u64::from(link.outbox.note_bytes());
            link.counts.pieces += 1;
            link.counts.bytes_out += size as u64;
        }
        circuit.is_due = false;
        self.attend(key);
    }

    /// Gives a link's messages to `send`, for as long as that takes them.
    pub fn transmit(&mut self, link: usize, now: Nanos, send: impl FnMut(&[u8]) -> bool) {
        self.links[link].outbox.drain(send);
        // Those that have waited go first, since every scan begins with the same circuits.
        while !self.links[link].outbox.is_full()
            && let Some(key) = self.links[link].parked.pop_front()
        {
            if let Some(circuit) = self.circuits[key].0.as_mut().filter(|it| it.flow == Flow::Parked && it.link == link)
            {
                circuit.flow = Flow::Open;
                self.take_turn(key, now);
            }
        }
    }
}
