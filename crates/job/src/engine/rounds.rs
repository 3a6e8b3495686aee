//! Numbering each team's collectives, and failing one on all its nodes.
//!
//! A node whose collective fails, for whatever reason, **revokes** it at every other member. So none waits for a node
//! that has stopped taking part, all report the first cause, and the team's next collective starts afresh.
//!
//! Others may have finished it by then. The next one's signatures then differ, or a node that tried again would be
//! paired with a call that the others meant as their next.

use std::io::{Error, Result};

use super::record::Kind;
use super::signature::AFTER_FAILURE;
use super::state::{Engine, Label};
use crate::cause::{Cause, invalid};

impl Engine {
    /// Returns the label of the collective that begins.
    #[inline]
    pub fn begin_round(&mut self, context: u64, signature: u64) -> Result<Label> {
        self.check_present()?;
        let rounds = self.teams.entry(context).or_default();
        if std::mem::replace(&mut rounds.is_under_way, true) {
            return Err(invalid("another thread or fiber of this node is in a collective of the same team"));
        }
        Ok(Label {
            context,
            tag: rounds.number,
            signature: signature | if rounds.has_last_failed { AFTER_FAILURE } else { 0 },
        })
    }

    /// Why a collective of these nodes, which are sorted, cannot succeed.
    #[inline]
    pub fn obstacle(&self, label: Label, nodes: &[usize]) -> Option<Error> {
        if !self.has_had_trouble {
            return None;
        }
        let dead = self.dead.iter().find(|node| nodes.binary_search(node).is_ok());
        let revoked = || self.teams.get(&label.context)?.revoked.get(&label.tag);
        dead.and_then(|&node| self.departure(node)).or_else(revoked).map(|cause| cause.clone().into())
    }

    #[inline]
    pub fn end_round(&mut self, label: Label, nodes: &[usize], failure: Option<&Error>) {
        let rounds = self.teams.entry(label.context).or_default();
        (rounds.number, rounds.is_under_way, rounds.has_last_failed) = (label.tag + 1, false, failure.is_some());
        rounds.revoked.remove(&label.tag);
        if let Some(error) = failure {
            self.revoke(label, nodes, error);
        }
    }

    #[cold]
    fn revoke(&mut self, label: Label, nodes: &[usize], error: &Error) {
        let (own, cause) = (self.own, Cause::to_pass_on(error, self.own).encode());
        for &node in nodes.iter().filter(|&&node| node != own) {
            for message in std::mem::take(&mut self.members[node].unexpected[1]) {
                if self.is_stale(message.label) {
                    self.decline(node, message.content.err());
                } else {
                    self.members[node].unexpected[1].push_back(message);
                }
            }
            self.partner(node).into_iter().for_each(|partner| partner.tell(Kind::Revoke, label.words(), &cause));
            self.write_to(node);
        }
    }

    pub(super) fn on_revoke(&mut self, [context, number, _]: [u64; 3], cause: &[u8]) -> Result<()> {
        let rounds = self.teams.entry(context).or_default();
        if number >= rounds.number {
            rounds.revoked.entry(number).or_insert(Cause::decode(cause)?);
            self.has_had_trouble = true;
        }
        Ok(())
    }

    /// Whether a message belongs to a collective that has ended here.
    pub(super) fn is_stale(&self, label: Label) -> bool {
        self.teams.get(&label.context).is_some_and(|rounds| label.tag < rounds.number)
    }
}
