//! The receiver's side of a message.

use std::io::{Error, Result};
use std::ops::Range;
use std::ptr;
use std::sync::atomic::Ordering::Relaxed;

use tollfree_rma::paged;
use tollfree_rma::port::Pull;
use tollfree_rma_protocol::link::Fault;
use tollfree_shm::window::Window;

use super::record::{Kind, Offer, halfway};
use super::state::{Engine, Envelope, Label, Method, Op, Pattern, Receiving, Transfer, Unexpected};
use super::{direct, signature};
use crate::cause::invalid;

/// From this length on, a second CPU saves more than it costs to ask for it.
const WORTH_HELP: usize = 64 << 10;

/// An eager message's bytes, or an offer.
pub type Content<'a> = std::result::Result<Window<'a>, Offer>;

#[cold]
fn too_short(Envelope { node, tag, len }: Envelope, room: usize) -> Error {
    invalid(format!(
        "the message from node {node} with the tag {tag} has {len} bytes, and the buffer only {room}: it can still be \
         received"
    ))
}

fn part(buffer: *mut [u8], range: Range<usize>) -> *mut [u8] {
    assert!(range.end <= buffer.len());
    ptr::slice_from_raw_parts_mut(buffer.cast::<u8>().wrapping_add(range.start), range.len())
}

impl Engine {
    /// Starts a receive.
    ///
    /// # Safety
    ///
    /// The buffer must stay writable from any thread, and unused, until the operation is over or given up.
    #[inline(never)]
    pub unsafe fn receive(&mut self, pattern: Pattern, buffer: *mut [u8]) -> Result<usize> {
        if pattern.from.is_none() && (!self.unreported.is_empty() || self.linked == [self.own]) {
            // It may be about to fail, and what has come goes first.
            self.progress(None);
        }
        let Some((from, index)) = self.find_unexpected(&pattern) else {
            self.check_source(pattern.from)?;
            let op = self.ops.insert(Op::Receiving(Receiving { pattern, buffer }));
            self.posted.push_back(op);
            return Ok(op);
        };
        let queue = &mut self.members[from].unexpected[pattern.label.class()];
        let envelope = queue[index].envelope(from);
        if envelope.len > buffer.len() && queue[index].label.signature == pattern.label.signature {
            return Err(too_short(envelope, buffer.len()));
        }
        let Unexpected { stamp, label, mut content } = queue.remove(index).expect("it was just found");
        let op = self.ops.insert(Op::Receiving(Receiving { pattern, buffer }));
        self.take(op, (from, stamp, label), content.as_mut().map(|bytes| Window::over(bytes)).map_err(|offer| *offer));
        self.write_to(from);
        Ok(op)
    }

    /// The envelope of the message that a receive would take now, or why none will come.
    pub fn probe(&mut self, pattern: &Pattern) -> Option<Result<Envelope>> {
        match self.find_unexpected(pattern) {
            Some((from, index)) => Some(Ok(self.members[from].unexpected[0][index].envelope(from))),
            None => self.check_source(pattern.from).err().map(Err),
        }
    }

    /// The oldest match: its node, and its place in that node's queue.
    #[inline]
    fn find_unexpected(&self, pattern: &Pattern) -> Option<(usize, usize)> {
        let first_from = |node: usize| {
            let queue = &self.members.get(node)?.unexpected[pattern.label.class()];
            let index = queue.iter().position(|message| pattern.matches(node, message.label))?;
            Some((queue[index].stamp, node, index))
        };
        let found = pattern.from.map_or_else(|| (0..self.members.len()).filter_map(first_from).min(), first_from);
        found.map(|(_, node, index)| (node, index))
    }

    /// Gives a message to the first receive that it matches and fits, or keeps it.
    #[inline]
    pub(super) fn on_message(&mut self, (from, stamp, label): (usize, u64, Label), content: Content<'_>) {
        let len = content.map_or_else(|offer| offer.len, Window::size);
        let is_match = |op: &Op| matches!(op, Op::Receiving(receiving) if receiving.pattern.matches(from, label));
        while let Some(index) = self.posted.iter().position(|&op| is_match(&self.ops[op]))
            && let Some(op) = self.posted.remove(index)
            && let Op::Receiving(Receiving { pattern, buffer }) = self.ops[op]
        {
            if len <= buffer.len() || pattern.label.signature != label.signature {
                return self.take(op, (from, stamp, label), content);
            }
            self.ops[op] = Op::Over(Err(too_short(Envelope { node: from, tag: label.tag, len }, buffer.len())));
        }
        if self.is_stale(label) {
            return self.decline(from, content.err());
        }
        let content = content.map(|window| {
            let mut bytes = vec![0; len].into_boxed_slice();
            window.read(&mut bytes);
            bytes
        });
        let queue = &mut self.members[from].unexpected[label.class()];
        queue.insert(queue.partition_point(|other| other.stamp < stamp), Unexpected { stamp, label, content });
    }

    /// Drops a collective's message.
    pub(super) fn decline(&mut self, from: usize, offer: Option<Offer>) {
        if let Some((partner, offer)) = self.partner(from).zip(offer) {
            partner.tell(Kind::Done, [offer.id, 0, 0], &[]);
        }
    }

    /// Gives a message to a receive. If their signatures are equal, it must fit.
    #[inline]
    fn take(&mut self, op: usize, (from, stamp, label): (usize, u64, Label), content: Content<'_>) {
        let Op::Receiving(Receiving { pattern, buffer }) = self.ops[op] else { return };
        if pattern.label.signature != label.signature {
            let cause = signature::mismatch((self.own, pattern.label.signature), (from, label.signature));
            self.ops[op] = Op::Over(Err(cause.into()));
            return self.decline(from, content.err());
        }
        match content {
            Ok(bytes) => {
                // SAFETY: whoever started the receive has left the buffer to it.
                bytes.read(unsafe { &mut *buffer });
                self.ops[op] = Op::Over(Ok(Envelope { node: from, tag: label.tag, len: bytes.size() }));
                if let Some(partner) = self.partner(from) {
                    partner.refund(label.cost(bytes.size()));
                }
            }
            Err(offer) => {
                let (buffer, method) = (part(buffer, 0..offer.len), Method::Pieces(0));
                self.begin(Transfer { op, from, stamp, label, offer, buffer, method });
            }
        }
    }

    /// Moves an offered message in the best way that there is.
    #[inline(never)]
    fn begin(&mut self, transfer: Transfer) {
        let (Transfer { from, offer, buffer, .. }, ticket) = (&transfer, self.next_serial());
        let is_direct = offer.address != 0 && paged::range_at(buffer.addr()).is_none();
        let Some(partner) = self.members[*from].partner.as_mut().filter(|_| is_direct) else {
            return self.conclude(transfer, false);
        };
        let (line, len) = (partner.outgoing.clone(), offer.len);
        if line.peer().is_remote() {
            // SAFETY: the receive cannot be given up, or fail, until the pull has an outcome.
            let Some(pull) = (unsafe { Pull::start(line.peer(), offer.id, *buffer, self.port.waker()) }) else {
                return self.conclude(transfer, false);
            };
            self.port.expect(len);
            return self.transfers.push(Transfer { method: Method::Pulled(pull), ..transfer });
        }
        // A sender that has an offer of this node's to read is busy enough.
        let is_busy = |(_, op): (usize, &Op)| matches!(op, Op::Sending(it) if it.to == *from && it.is_offered);
        if len < WORTH_HELP || partner.process().is_none() || self.ops.iter().take(16).any(is_busy) {
            let has_all = self.read(&transfer, 0..len);
            return self.conclude(transfer, has_all);
        }
        // Relaxed, both: the word only decides who copies. The record publishes the ticket.
        let [word, _] = line.link().words();
        word.store(ticket, Relaxed);
        partner.try_write(Kind::Help, [offer.id, ticket, buffer.cast::<u8>().expose_provenance() as u64], &[]);
        let has_first_half = self.read(&transfer, 0..halfway(len));
        if word.swap(0, Relaxed) != ticket {
            return self.transfers.push(Transfer { method: Method::Helped { has_first_half }, ..transfer });
        }
        let has_all = has_first_half && self.read(&transfer, halfway(len)..len);
        self.conclude(transfer, has_all);
    }

    /// Reads part of a message from a sender on this host. Returns whether it could.
    fn read(&mut self, transfer: &Transfer, range: Range<usize>) -> bool {
        let Some(partner) = self.partner(transfer.from) else { return false };
        let Some(process) = partner.process() else { return false };
        // SAFETY: whoever started the receive has left the buffer to it, and a helper writes only the other half.
        let outcome = unsafe { direct::read(process, transfer.offer, range.start, part(transfer.buffer, range)) };
        partner.is_reachable = !outcome.as_ref().is_err_and(direct::is_forbidden);
        // A node that has left has taken its buffers back, and changed no anchor.
        outcome.is_ok() && !partner.has_ended()
    }

    /// Ends a transfer that has all its bytes, or else asks for them in pieces.
    fn conclude(&mut self, transfer: Transfer, has_all: bool) {
        let Transfer { op, from, label, offer, .. } = transfer;
        let member = &mut self.members[from];
        match (&mut member.partner, has_all) {
            (Some(partner), false) => {
                partner.tell(Kind::Push, [offer.id, 0, 0], &[]);
                self.transfers.push(Transfer { method: Method::Pieces(0), ..transfer });
            }
            (None, false) => self.ops[op] = Op::Over(Err(self.departure_of(from))),
            (partner, true) => {
                if let Some(partner) = partner {
                    // A pulled sender has heard from its own fabric.
                    if !matches!(transfer.method, Method::Pulled(_)) {
                        partner.tell(Kind::Done, [offer.id, 0, 0], &[]);
                    }
                    partner.refund(label.cost(0));
                }
                self.ops[op] = Op::Over(Ok(Envelope { node: from, tag: label.tag, len: offer.len }));
            }
        }
    }

    /// Takes a sender's `Helped` or `Piece`. Pieces may be left over from a receive that was given up.
    pub(super) fn on_bytes(
        &mut self,
        from: usize,
        (kind, [id, second, _]): (Kind, [u64; 3]),
        piece: Window<'_>,
    ) -> std::result::Result<(), Fault> {
        let Some(index) = self.transfers.iter().position(|it| (it.from, it.offer.id) == (from, id)) else {
            return if kind == Kind::Piece { Ok(()) } else { Err(Fault::Garbage) };
        };
        let Transfer { buffer, method, .. } = &mut self.transfers[index];
        let len = buffer.len();
        match (kind, method) {
            (Kind::Helped, &mut Method::Helped { has_first_half }) => {
                let transfer = self.transfers.remove(index);
                let has_all = has_first_half && (second == 1 || self.read(&transfer, halfway(len)..len));
                self.conclude(transfer, has_all);
            }
            (Kind::Piece, Method::Pieces(count)) if *count as u64 == second && piece.size() <= len - *count => {
                // SAFETY: whoever started the receive has left the buffer to it.
                piece.read(unsafe { &mut *part(*buffer, *count..len) });
                *count += piece.size();
                if *count == len {
                    let transfer = self.transfers.remove(index);
                    self.conclude(transfer, true);
                }
            }
            (Kind::Piece, _) => {}
            _ => return Err(Fault::Garbage),
        }
        Ok(())
    }

    /// Ends the transfers whose pulls are over.
    pub(super) fn settle_pulls(&mut self) {
        let outcome =
            |transfer: &Transfer| if let Method::Pulled(pull) = &transfer.method { pull.outcome() } else { None };
        while let Some((index, has_all)) =
            self.transfers.iter().enumerate().find_map(|(index, transfer)| Some((index, outcome(transfer)?)))
        {
            let transfer = self.transfers.remove(index);
            let from = transfer.from;
            self.conclude(transfer, has_all);
            self.write_to(from);
        }
    }

    /// Gives the program its buffer back, unless another process is writing to it. No message is lost.
    pub(super) fn give_up_receive(&mut self, op: usize) -> bool {
        if let Some(index) = self.transfers.iter().position(|transfer| transfer.op == op) {
            if !matches!(self.transfers[index].method, Method::Pieces(_)) {
                return false;
            }
            // Only pieces may be asked for again, or a second way could cross with those that are still coming.
            let Transfer { from, stamp, label, offer, .. } = self.transfers.remove(index);
            self.on_message((from, stamp, label), Err(Offer { address: 0, ..offer }));
            self.write_to(from);
        }
        self.posted.retain(|&other| other != op);
        self.ops.remove(op);
        true
    }
}
