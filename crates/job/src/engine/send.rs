//! The sender's side of a message.

use std::io::Result;
use std::ptr;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicU64, fence};

use tollfree_rma::paged;
use tollfree_rma::port::Loan;
use tollfree_rma_protocol::link::Fault;

use super::direct;
use super::partner::Partner;
use super::record::{EAGER, Kind, Offer, halfway};
use super::state::{Engine, Envelope, Label, Op, Sending};

/// Writes a message or its offer, if there is credit and room.
#[inline(always)]
fn try_write(partner: &mut Partner, kind: Kind, label: Label, body: &[u8]) -> bool {
    let cost = label.cost(if kind == Kind::Eager { body.len() } else { 0 });
    let is_written = cost <= partner.credit && partner.try_write(kind, label.words(), body);
    partner.credit -= if is_written { cost } else { 0 };
    is_written
}

impl Engine {
    /// Starts a send. `None` if it is over already.
    ///
    /// # Safety
    ///
    /// The bytes must stay readable from any thread, and unchanged, until the operation is over or given up.
    #[inline(always)]
    pub unsafe fn send(&mut self, to: usize, label: Label, bytes: *const [u8]) -> Result<Option<usize>> {
        let partner = match self.partner(to) {
            Some(partner) => partner,
            None => self.missing_partner(to)?,
        };
        let is_next = bytes.len() <= EAGER && partner.queued[label.class()].is_empty();
        // SAFETY: the caller answers for the bytes.
        let is_over = is_next && try_write(partner, Kind::Eager, label, unsafe { &*bytes });
        self.traffic.messages += 1;
        self.traffic.bytes += bytes.len() as u64;
        self.traffic.copied_bytes += if bytes.len() <= EAGER { bytes.len() as u64 } else { 0 };
        let op = (!is_over).then(|| self.enqueue(to, label, bytes));
        self.write_to(to);
        Ok(op)
    }

    #[inline(never)]
    fn enqueue(&mut self, to: usize, label: Label, bytes: *const [u8]) -> usize {
        let sending = Sending { to, label, bytes, anchor: None, loan: None, is_offered: false, copy: None };
        let op = self.ops.insert(Op::Sending(sending));
        self.partner(to).into_iter().for_each(|partner| partner.queued[label.class()].push_back(op));
        op
    }

    /// Writes as much of a class's queue as can go.
    pub(super) fn write_queued(&mut self, to: usize, class: usize) {
        while let Some(partner) = self.members[to].partner.as_mut()
            && let Some(&op) = partner.queued[class].front()
            && let Op::Sending(sending) = &mut self.ops[op]
        {
            let Sending { label, bytes, .. } = *sending;
            if bytes.len() <= EAGER {
                // SAFETY: whoever started the send answers for the bytes.
                if !try_write(partner, Kind::Eager, label, unsafe { &*bytes }) {
                    return;
                }
                partner.queued[class].pop_front();
                self.end_send(op, Ok(()));
                continue;
            }
            let is_paged = paged::range_at(bytes.addr()).is_some();
            let address = if is_paged { 0 } else { bytes.cast::<u8>().expose_provenance() as u64 };
            if sending.anchor.is_none() && !is_paged && partner.outgoing.peer().is_remote() {
                // SAFETY: the send lasts until the loan has an outcome, or is recalled.
                sending.loan = unsafe { Loan::new(partner.outgoing.peer(), op as u64, bytes, self.port.waker()) };
                self.lent.push(op);
                self.port.expect(bytes.len());
            }
            let anchor = sending.anchor.get_or_insert_with(|| Box::new(AtomicU64::new(address)));
            let anchor = anchor.as_ptr().expose_provenance() as u64;
            let offer = Offer { len: bytes.len(), id: op as u64, address, anchor };
            if !try_write(partner, Kind::Offer, label, offer.encode().as_flattened()) {
                return;
            }
            sending.is_offered = true;
            partner.queued[class].pop_front();
        }
    }

    pub(super) fn write_pieces(&mut self, to: usize) {
        let Some(partner) = self.members[to].partner.as_mut() else { return };
        while let Some((op, offset)) = partner.pushing.pop_front() {
            let Op::Sending(sending) = &self.ops[op] else { continue };
            // SAFETY: whoever started the send answers for the bytes, or they are its copy.
            let rest = unsafe { &(&*sending.bytes)[offset..] };
            let piece = &rest[..rest.len().min(EAGER)];
            if !partner.try_write(Kind::Piece, [op as u64, offset as u64, 0], piece) {
                return partner.pushing.push_front((op, offset));
            }
            self.traffic.copied_bytes += piece.len() as u64;
            if piece.len() < rest.len() {
                partner.pushing.push_front((op, offset + piece.len()));
            }
        }
    }

    /// Takes a receiver's `Done`, `Push` or `Help`.
    pub(super) fn on_answer(
        &mut self,
        from: usize,
        kind: Kind,
        [id, ticket, address]: [u64; 3],
    ) -> std::result::Result<(), Fault> {
        let op = id as usize;
        let (Some(Op::Sending(sending)), Some(partner)) = (self.ops.get(op), self.members[from].partner.as_mut())
        else {
            return Err(Fault::Garbage);
        };
        if sending.to != from || !sending.is_offered {
            return Err(Fault::Garbage);
        }
        partner.pushing.retain(|&(other, _)| other != op);
        match kind {
            Kind::Push => partner.pushing.push_back((op, 0)),
            Kind::Help => help(partner, sending.bytes, [id, ticket, address]),
            _ => self.end_send(op, Ok(())),
        }
        Ok(())
    }

    /// Ends a send, unless the fabric is writing its bytes. The loan's outcome ends it then.
    pub(super) fn end_send(&mut self, op: usize, outcome: Result<()>) {
        let Op::Sending(sending) = &self.ops[op] else { return };
        let has_moved = match &sending.loan {
            Some(loan) if loan.outcome().is_some() || !loan.recall() => loan.outcome(),
            _ => Some(false),
        };
        let Some(has_moved) = has_moved else { return };
        let envelope = Envelope { node: self.own, tag: sending.label.tag, len: sending.bytes.len() };
        self.lent.retain(|&other| other != op);
        if sending.copy.is_some() {
            self.ops.remove(op);
        } else {
            self.ops[op] = Op::Over(if has_moved { Ok(envelope) } else { outcome.map(|()| envelope) });
        }
    }

    /// Ends the sends whose loans are over.
    pub(super) fn settle_loans(&mut self) {
        for index in (0..self.lent.len()).rev() {
            let op = self.lent[index];
            let Op::Sending(Sending { to, loan: Some(loan), .. }) = &self.ops[op] else { continue };
            match (loan.outcome(), &self.members[*to].departure) {
                (Some(true), _) => self.end_send(op, Ok(())),
                (Some(false), Some(cause)) => self.end_send(op, Err(cause.clone().into())),
                // A loan fails only with its session, and so the node's departure is on its way.
                _ => {}
            }
        }
    }

    /// Gives the program its bytes back, unless the fabric is writing them. An offer that has gone is kept from a copy.
    pub(super) fn give_up_send(&mut self, op: usize) -> bool {
        let Op::Sending(sending) = &mut self.ops[op] else { return false };
        if sending.loan.as_ref().is_some_and(|loan| loan.outcome() != Some(false) && !loan.recall()) {
            return false;
        }
        sending.loan = None;
        self.lent.retain(|&other| other != op);
        let Some(partner) = self.members[sending.to].partner.as_mut() else {
            self.ops.remove(op);
            return true;
        };
        if let Some(anchor) = sending.anchor.as_ref().filter(|_| sending.is_offered) {
            // SAFETY: the caller has not got the bytes back yet.
            let copy = sending.copy.insert(unsafe { &*sending.bytes }.to_vec());
            sending.bytes = ptr::from_ref(&copy[..]);
            // SeqCst, both: they pair with the fence in `direct::read`. Whoever sees this address sees the copy, and
            // whoever sees the program's next write to its buffer sees this address.
            anchor.store(copy.as_ptr().expose_provenance() as u64, SeqCst);
            fence(SeqCst);
            self.port.set_ticking(true);
        } else {
            partner.queued[sending.label.class()].retain(|&other| other != op);
            self.ops.remove(op);
        }
        true
    }
}

/// Writes the second half of a message to its receiver's buffer, unless the receiver has got there first.
fn help(partner: &mut Partner, bytes: *const [u8], [id, ticket, address]: [u64; 3]) {
    let (Some(process), link) = (partner.process(), partner.incoming.link()) else { return };
    // Relaxed: it only decides who copies. `Helped` publishes the bytes.
    if link.words()[1].compare_exchange(ticket, 0, Relaxed, Relaxed).is_err() {
        return;
    }
    // A dead process's id may be another's by now.
    link.probe();
    let half = halfway(bytes.len());
    let rest = ptr::slice_from_raw_parts(bytes.cast::<u8>().wrapping_add(half), bytes.len() - half);
    // SAFETY: the send is not over, and a receiver whose ticket was claimed keeps its buffer until `Helped`.
    let outcome =
        (!link.has_hung_up()).then(|| unsafe { direct::write(process, rest, address.wrapping_add(half as u64)) });
    partner.is_reachable = !matches!(&outcome, Some(Err(error)) if direct::is_forbidden(error));
    partner.tell(Kind::Helped, [id, matches!(outcome, Some(Ok(()))).into(), 0], &[]);
}
