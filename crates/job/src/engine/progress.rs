//! One look at every link.

use std::io::Result;

use tollfree_rma::port;
use tollfree_rma_protocol::link::Fault;
use tollfree_shm::window::Window;

use super::record::{HEAD, Head, Kind, Offer};
use super::state::{Engine, Envelope, Label, Op};

/// The longest body that a link also keeps beside its tail, where it is read with one cache miss fewer.
const SHORT: usize = 80;

impl Engine {
    /// Reads and writes all that can be. Once `wanted` is over, it leaves records in their links, from which a later
    /// receive takes them with one copy fewer.
    #[inline]
    pub fn progress(&mut self, wanted: Option<usize>) {
        for index in (0..self.linked.len()).rev() {
            let node = self.linked[index];
            let mut outcome = self.read_record(node);
            while outcome == Ok(true) && !wanted.is_some_and(|op| self.is_over(op)) {
                outcome = self.read_record(node);
            }
            match outcome {
                Ok(_) => self.write_to(node),
                Err(fault) => self.depart(node, fault),
            }
        }
        if !(self.lent.is_empty() && self.transfers.is_empty()) {
            self.settle_loans();
            self.settle_pulls();
        }
    }

    /// Returns whether there was one.
    #[inline(always)]
    fn read_record(&mut self, from: usize) -> std::result::Result<bool, Fault> {
        let Some(partner) = self.partner(from) else { return Ok(false) };
        if partner.has_broken_protocol {
            return Err(Fault::Garbage);
        }
        // A long record is only looked at here, and consumed once it has been used where it lies.
        let taken = port::take_record(partner.incoming.link(), &mut partner.consumer, |unread| {
            let (head, mut body) = (Head::read(unread)?, [0; SHORT]);
            let Some(short) = body.get_mut(..head.len) else { return Ok(((head, body), 0)) };
            unread.skip(HEAD).read(short);
            Ok(((head, body), head.size()))
        });
        let Some((head, mut body)) = taken? else { return Ok(false) };
        match body.get_mut(..head.len) {
            Some(short) => self.on_record(from, head, Window::over(short))?,
            None => self.read_in_place(from, head)?,
        }
        Ok(true)
    }

    #[inline(never)]
    fn read_in_place(&mut self, from: usize, head: Head) -> std::result::Result<(), Fault> {
        let partner = self.partner(from).ok_or(Fault::Garbage)?;
        let line = partner.incoming.clone();
        let record = line.link().unread(&partner.consumer)?.0.part(0, head.size()).ok_or(Fault::Garbage)?;
        self.on_record(from, head, record.skip(HEAD).take(head.len))?;
        let partner = self.partner(from).ok_or(Fault::Garbage)?;
        port::note_wake_up(line.link().consume(&mut partner.consumer, head.size()));
        Ok(())
    }

    #[inline]
    fn on_record(&mut self, from: usize, head: Head, body: Window<'_>) -> std::result::Result<(), Fault> {
        let [context, tag, signature] = head.words;
        match head.kind {
            Kind::Eager | Kind::Offer => {
                let content = if head.kind == Kind::Eager { Ok(body) } else { Err(Offer::read(body)?) };
                let stamp = self.next_serial();
                self.on_message((from, stamp, Label { context, tag, signature }), content);
                Ok(())
            }
            Kind::Done | Kind::Push | Kind::Help => self.on_answer(from, head.kind, head.words),
            Kind::Helped | Kind::Piece => self.on_bytes(from, (head.kind, head.words), body),
            Kind::Credit | Kind::Abandon | Kind::Ready | Kind::Revoke => self.on_news(from, head, body),
        }
    }

    #[cold]
    fn on_news(&mut self, from: usize, head: Head, body: Window<'_>) -> std::result::Result<(), Fault> {
        let (partner, mut bytes) = (self.partner(from).ok_or(Fault::Garbage)?, vec![0; head.len]);
        body.read(&mut bytes);
        match head.kind {
            Kind::Credit => partner.credit = partner.credit.saturating_add(head.words[0] as usize),
            Kind::Abandon => partner.has_abandoned = true,
            Kind::Ready => self.on_ready(from, bytes.split_at_checked(head.words[0] as usize).ok_or(Fault::Garbage)?),
            _ => self.on_revoke(head.words, &bytes).map_err(|_| Fault::Garbage)?,
        }
        Ok(())
    }

    /// Writes what waits for a node, and sends what was written. It must follow every write to a partner.
    #[inline(always)]
    pub(super) fn write_to(&mut self, node: usize) {
        if self.partner(node).is_some_and(|partner| partner.is_full || partner.has_backlog()) {
            self.write_backlog(node);
        }
        if self.partner(node).is_some_and(|partner| std::mem::take(&mut partner.is_unflushed)) {
            self.port.flush();
        }
    }

    #[inline(never)]
    fn write_backlog(&mut self, node: usize) {
        let Some(partner) = self.partner(node) else { return };
        partner.is_full = false;
        partner.write_control();
        self.write_queued(node, 1);
        self.write_queued(node, 0);
        self.write_pieces(node);
        let Some(partner) = self.members[node].partner.as_ref() else { return };
        if partner.outgoing.want_room(partner.is_full) {
            // Those who sleep have asked only for bytes.
            self.port.wake_all();
        }
        if partner.has_control() {
            self.port.set_ticking(true);
        }
    }

    /// Looks on behalf of operations that no caller may be waiting for, and has that go on while there are any, or
    /// while messages keep coming.
    pub fn tick(&mut self) {
        let before = self.serial;
        self.progress(None);
        let has_control = self.members.iter().filter_map(|member| member.partner.as_ref()).any(|it| it.has_control());
        self.port.set_ticking(
            has_control || self.serial != before || self.ops.iter().any(|(_, op)| !matches!(op, Op::Over(_))),
        );
    }

    /// Has the engine look now and then, even if the program makes no call.
    pub fn keep_going(&mut self) {
        self.port.set_ticking(true);
    }

    /// Ends an operation, and gives its outcome if it was over. `None` while its buffer is in others' hands.
    pub fn give_up(&mut self, op: usize) -> Option<Option<Result<Envelope>>> {
        let is_given_up = match self.ops[op] {
            Op::Over(_) => return Some(self.take_outcome(op)),
            Op::Sending(_) => self.give_up_send(op),
            Op::Receiving(_) => self.give_up_receive(op),
        };
        // Another caller's operation may have been waiting behind this one.
        is_given_up.then(|| self.port.wake_all()).map(|()| None)
    }
}
