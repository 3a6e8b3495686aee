//! What a gateway does as time passes.

use tollfree_socket::TRIM_AFTER;
use tollfree_socket::gateway::mirror::Mirror;
use tollfree_sys::Linux;
use tollfree_sys::clock::{MILLI, Nanos, SECOND};

use crate::callers::Stage;
use crate::circuit::Flow;
use crate::gateway::Gateway;
use crate::link::State;
use crate::trial::{LONGEST_WRITE, Period};

/// How often it is done.
pub const PERIOD: Nanos = 100 * MILLI;
/// So many circuits are looked at each time.
const SLICE: usize = 2048;
/// A connection that has been idle for this long returns to the kernel, where no gateway's death can touch it.
const IDLE_TIME: Nanos = 2 * SECOND;
/// One whose writes have turned out to be long stays there for this long.
const BAR_TIME: Nanos = 30 * SECOND;
/// It takes this many bytes in a period to show that.
const STREAM: u64 = 1 << 20;

impl Gateway {
    /// Takes the steps that must not wait for a whole period.
    pub(crate) fn run_timers(&mut self, now: Nanos) {
        for key in std::mem::take(&mut self.timers) {
            if let Some(circuit) = &mut self.circuits[key].0 {
                circuit.mirror.advance(now);
            }
            self.attend(key);
        }
    }

    pub(crate) fn keep_up(&mut self, now: Nanos) {
        self.callers.accept(now);
        let is_mute = |stage: &Stage| matches!(*stage, Stage::New(since) if now > since + self.timeout);
        let mute = Vec::from_iter(self.callers.all.iter().filter(|(_, it)| is_mute(&it.stage)).map(|(key, _)| key));
        mute.into_iter().for_each(|caller| self.callers.dismiss(caller, None));
        (0..self.links.len()).for_each(|link| self.judge(link, now));
        let end = self.circuits.keys().end;
        for _ in 0..end.min(SLICE) {
            self.cursor = (self.cursor + 1) % end;
            self.inspect(self.cursor, now);
        }
    }

    /// At the leader: starts or ends a trial.
    fn judge(&mut self, key: usize, now: Nanos) {
        let link = &mut self.links[key];
        link.barred.retain(|_, until| now < *until);
        link.ended.retain(|_, (_, since)| now < *since.get_or_insert(now) + self.timeout);
        if link.state != State::Up || !link.leads || link.always {
            return;
        }
        let (counts, before) = (link.counts, std::mem::replace(&mut link.judged, link.counts));
        let (pieces, messages) = (counts.pieces - before.pieces, counts.messages - before.messages);
        let paired = link.candidates.values().filter(|candidate| candidate.is_paired()).count();
        let was_carrying = link.is_carrying();
        link.trial.judge(Period { pieces, messages, carried: link.circuits.len(), paired }, now);
        if link.is_carrying() && !was_carrying {
            Vec::from_iter(link.candidates.keys().copied()).into_iter().for_each(|ends| self.consider(key, ends));
        }
    }

    fn inspect(&mut self, key: usize, now: Nanos) {
        let Some(circuit) = &mut self.circuits[key].0 else { return };
        let (link, (pieces, bytes)) = (&mut self.links[circuit.link], std::mem::take(&mut circuit.traffic));
        if let Flow::Unpaired(since) = circuit.flow {
            if link.state == State::Up && circuit.mirror.may_await_peer() {
                circuit.flow = Flow::Unpaired(now);
            } else if now > since + self.timeout {
                self.end_alone(key, Mirror::give_up);
            }
            return;
        }
        if pieces > 0 {
            circuit.last_busy = now;
        } else if now > circuit.last_busy + TRIM_AFTER {
            circuit.mirror.trim(&Linux);
        }
        let is_stream = bytes > STREAM && bytes > 2 * LONGEST_WRITE * pieces;
        if !link.always && (is_stream || (link.leads && !link.is_carrying()) || now > circuit.last_busy + IDLE_TIME) {
            link.barred.extend(is_stream.then(|| (link.ends(circuit.request), now + BAR_TIME)));
            circuit.mirror.give_back();
        }
        circuit.mirror.advance(now);
        // A holder that has no doorbell cannot say that it has changed anything.
        circuit.is_due |= circuit.mirror.has_news(true);
        if circuit.is_due || circuit.mirror.is_sealed() {
            self.attend(key);
        }
    }
}
