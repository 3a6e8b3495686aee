//! The common case of a receive: the very next record from its node is the short message that it is for.
//!
//! It watches that one link for a moment, and makes no operation. Anything else is left for `progress`.

use tollfree_rma::port;
use tollfree_rma_protocol::link::Fault;
use tollfree_shm::policy::{Peer, may_spin};
use tollfree_sys::Linux;

use super::record::{HEAD, Head, Kind, LEAST};
use super::state::{Engine, Envelope, Pattern};

/// A few microseconds' worth.
const LOOKS: usize = 2048;
/// Looks at the network, for about a round trip on a fast one.
const DRIVES: usize = 96;

impl Engine {
    #[inline(always)]
    pub fn receive_next(&mut self, pattern: Pattern, buffer: &mut [u8]) -> Option<Envelope> {
        let (from, label) = (pattern.from?, pattern.label);
        let member = self.members.get_mut(from).filter(|member| member.unexpected[label.class()].is_empty())?;
        let partner = member.partner.as_mut().filter(|_| self.posted.is_empty())?;
        let (link, consumer) = (partner.incoming.link(), &mut partner.consumer);
        let has_come = || link.unread_size(consumer) != 0;
        if !has_come() {
            let is_remote = partner.incoming.peer().is_remote();
            let may_watch = (is_remote || link.peer_state(false) == Peer::Running)
                && may_spin(&Linux, Peer::Running)
                && !(tollfree_fiber::on_fiber() && tollfree_runtime::others_ready())
                && self.watches.allows();
            if !may_watch {
                return None;
            }
            let has_driven = |_| self.port.poll(|| has_come().then_some(())).is_ok_and(|found| found.is_some());
            if !(if is_remote { (0..DRIVES).any(has_driven) } else { (0..LOOKS).any(|_| has_come()) }) {
                self.watches.failed(1);
                return None;
            }
            self.watches.succeeded();
        }
        let is_wanted = |Head { kind, words: [context, tag, signature], len }| {
            (kind, context, signature) == (Kind::Eager, label.context, label.signature)
                && (pattern.is_any_tag || tag == label.tag)
                && len <= buffer.len()
        };
        // An error takes nothing, and so does a size of zero.
        let taken = port::take_record(link, consumer, |unread| {
            let (record, mut front) = (unread.part(0, LEAST).ok_or(Fault::Garbage)?, [0; LEAST - HEAD]);
            let head = Head::read(record).ok().filter(|&head| is_wanted(head)).ok_or(Fault::Garbage)?;
            record.skip(HEAD).read(&mut front);
            Ok(((head.words[1], head.len, front), if head.size() == LEAST { LEAST } else { 0 }))
        });
        let (tag, len, front) = taken.ok()??;
        match len {
            0 => {}
            8 => buffer[..8].copy_from_slice(&front[..8]),
            _ if len <= front.len() => buffer[..len].copy_from_slice(&front[..len]),
            _ => {
                let record = link.unread(consumer).ok()?.0.part(0, HEAD + len.next_multiple_of(8))?;
                record.skip(HEAD).read(&mut buffer[..len]);
                port::note_wake_up(link.consume(consumer, record.size()));
            }
        }
        partner.refund(label.cost(len));
        self.write_to(from);
        Some(Envelope { node: from, tag, len })
    }
}
