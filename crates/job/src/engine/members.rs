//! Nodes that join and go, and what becomes of the operations that depend on them.

use std::io::{Error, ErrorKind, Result};
use std::net::SocketAddr;

use tollfree_rma::Departure;
use tollfree_rma::port::Line;
use tollfree_rma_protocol::link::Fault;

use super::partner::Partner;
use super::record::Kind;
use super::state::{Engine, Event, Member, Method, Op};
use crate::cause::{Cause, invalid, unknown};

impl Engine {
    fn member(&mut self, node: usize) -> &mut Member {
        self.members.resize_with(self.members.len().max(node + 1), Member::default);
        &mut self.members[node]
    }

    /// Makes `line` the link to a node that has had none.
    pub fn attach(&mut self, node: usize, line: Line) -> Result<()> {
        let Member { partner, has_joined, departure, .. } = self.member(node);
        if partner.is_some() || *has_joined || departure.is_some() || self.has_left {
            return Err(invalid(format!("node {node} has been in this job already")));
        }
        let line = self.port.add(line)?;
        self.members[node].partner = Some(Partner::new(line.clone(), line));
        self.linked.push(node);
        Ok(())
    }

    /// Tells a node that this one can be sent to.
    pub fn say_ready(&mut self, node: usize) {
        let address = self.members[self.own].address.map(|address| address.to_string()).unwrap_or_default();
        let mut joined = vec![0; self.members.len().div_ceil(8)];
        self.joined().for_each(|other| joined[other / 8] |= 1 << (other % 8));
        if let Some(partner) = self.partner(node) {
            partner.tell(Kind::Ready, [address.len() as u64, 0, 0], &[address.as_bytes(), &joined].concat());
        }
        self.write_to(node);
    }

    pub(super) fn on_ready(&mut self, node: usize, (address, joined): (&[u8], &[u8])) {
        if node == 0 {
            self.vouched = joined.to_vec();
        }
        let member = self.member(node);
        if !std::mem::replace(&mut member.has_joined, true) {
            member.address = str::from_utf8(address).ok().and_then(|text| text.parse().ok());
            self.events.push_back(Event::Joined(node));
        }
    }

    /// Records a node that had gone before this one came. It counts only if node 0 saw it join, as the others did.
    pub fn note_gone_before(&mut self, node: usize) {
        let has_joined = self.vouched.get(node / 8).is_some_and(|bits| bits >> (node % 8) & 1 == 1);
        let member = self.member(node);
        (member.has_joined, member.departure) = (has_joined, Some(Cause::gone(node, Fault::Closed)));
    }

    pub fn has_joined(&self, node: usize) -> bool {
        self.members.get(node).is_some_and(|member| member.has_joined)
    }

    pub fn is_linked(&self, node: usize) -> bool {
        self.linked.contains(&node)
    }

    /// Every node that has joined, whether or not it has gone since.
    pub fn joined(&self) -> impl Iterator<Item = usize> {
        (0..self.members.len()).filter(|&node| self.has_joined(node))
    }

    pub fn departure(&self, node: usize) -> Option<&Cause> {
        self.members.get(node)?.departure.as_ref()
    }

    /// Where a node listens, if it does.
    pub fn address(&self, node: usize) -> Result<Option<SocketAddr>> {
        self.members.get(node).filter(|member| member.has_joined).map(|it| it.address).ok_or_else(|| unknown(node))
    }

    #[cold]
    pub(super) fn departure_of(&self, node: usize) -> Error {
        self.departure(node).map_or_else(|| unknown(node), |cause| cause.clone().into())
    }

    pub fn check_present(&self) -> Result<()> {
        if self.has_left { Err(self.departure_of(self.own)) } else { Ok(()) }
    }

    /// Says why a node has no partner, unless it is this one, whose link to itself is made on first use.
    #[cold]
    pub(super) fn missing_partner(&mut self, node: usize) -> Result<&mut Partner> {
        self.check_present()?;
        if node != self.own {
            return Err(self.departure_of(node));
        }
        let [outgoing, incoming] = Line::pair()?.map(|line| self.port.add(line));
        let partner = Partner::new(outgoing?, incoming?);
        self.linked.push(node);
        Ok(self.members[node].partner.insert(partner))
    }

    /// Fails if a receive that found nothing must not wait. For a wildcard, that reports each death once.
    #[inline]
    pub fn check_source(&mut self, from: Option<usize>) -> Result<()> {
        self.check_present()?;
        match from {
            Some(node) if node == self.own || self.partner(node).is_some() => Ok(()),
            Some(node) => Err(self.departure_of(node)),
            None => match self.unreported.pop_front() {
                Some(node) => Err(self.departure_of(node)),
                None if self.is_deserted() => Err(deserted()),
                None => Ok(()),
            },
        }
    }

    /// Whether there have been other nodes, and all have gone.
    fn is_deserted(&self) -> bool {
        self.linked.iter().all(|&node| node == self.own) && self.joined().any(|node| node != self.own)
    }

    /// Deals with a node whose link has ended, after its last record.
    #[cold]
    pub(super) fn depart(&mut self, node: usize, fault: Fault) {
        let has_abandoned = self.partner(node).is_some_and(|partner| partner.has_abandoned);
        let (cause, departure) = match fault {
            _ if has_abandoned => {
                (Cause::new(ErrorKind::ConnectionReset, node, "ended without leaving the job"), Departure::Died)
            }
            Fault::Closed => (Cause::gone(node, fault), Departure::Closed),
            Fault::Died => (Cause::gone(node, fault), Departure::Died),
            Fault::Garbage => (Cause::gone(node, fault), Departure::BrokeProtocol),
        };
        self.unlink(node, &cause);
        if !self.has_joined(node) {
            return;
        }
        self.events.push_back(Event::Left(node, departure));
        // One that dropped its job had finished each collective that it began, so the others may finish them too.
        if departure != Departure::Closed && !has_abandoned {
            self.dead.push(node);
            self.has_had_trouble = true;
        }
        if departure != Departure::Closed && self.fail_posted(|from| from.is_none(), || cause.clone().into()) == 0 {
            self.unreported.push_back(node);
        }
        if self.is_deserted() {
            self.fail_posted(|from| from.is_none(), deserted);
        }
    }

    /// Closes the link to a node, and fails what was addressed to it or expected of it.
    fn unlink(&mut self, node: usize, cause: &Cause) {
        if let Some(partner) = self.members[node].partner.take() {
            self.port.remove(&partner.outgoing);
            self.port.remove(&partner.incoming);
        }
        self.linked.retain(|&other| other != node);
        self.members[node].departure = Some(cause.clone());
        let is_to_node = |(op, state): (usize, &Op)| matches!(state, Op::Sending(it) if it.to == node).then_some(op);
        for op in self.ops.iter().filter_map(is_to_node).collect::<Vec<_>>() {
            self.end_send(op, Err(cause.clone().into()));
        }
        for transfer in self.transfers.extract_if(.., |it| it.from == node && !matches!(it.method, Method::Pulled(_))) {
            self.ops[transfer.op] = Op::Over(Err(cause.clone().into()));
        }
        self.fail_posted(|from| from == Some(node), || cause.clone().into());
        (self.on_departure)(node, cause);
        self.port.wake_all();
    }

    /// Returns how many receives it failed.
    fn fail_posted(&mut self, is_source: impl Fn(Option<usize>) -> bool, error: impl Fn() -> Error) -> usize {
        let before = self.posted.len();
        self.posted.retain(|&op| {
            let fails = matches!(&self.ops[op], Op::Receiving(receiving) if is_source(receiving.pattern.from));
            if fails {
                self.ops[op] = Op::Over(Err(error()));
            }
            !fails
        });
        before - self.posted.len()
    }

    /// Warns every node that this one is about to go without having left.
    pub fn abandon(&mut self) {
        for node in self.linked.clone() {
            self.partner(node).into_iter().for_each(|partner| partner.tell(Kind::Abandon, [0; 3], &[]));
            self.write_to(node);
        }
    }

    /// Closes every link, unless one is still owed a record or is writing to a buffer. Returns whether it did.
    pub fn try_leave(&mut self) -> bool {
        let is_helped = self.transfers.iter().any(|transfer| matches!(transfer.method, Method::Helped { .. }));
        if is_helped || self.members.iter().filter_map(|member| member.partner.as_ref()).any(Partner::has_control) {
            return false;
        }
        let cause = Cause::gone(self.own, Fault::Closed);
        self.has_left = true;
        self.linked.clone().into_iter().chain([self.own]).for_each(|node| self.unlink(node, &cause));
        self.fail_posted(|_| true, || cause.clone().into());
        self.members.iter_mut().for_each(|member| member.unexpected = Default::default());
        true
    }
}

fn deserted() -> Error {
    Error::new(ErrorKind::BrokenPipe, "every other node has left the job")
}
