//! What two samples of one process's counters show.

use std::collections::{BTreeMap, HashMap, HashSet};

use tollfree_observe::Reason;
use tollfree_observe::group::Place;

use super::causes::{Cause, Finding};
use super::gateways::{self, Case};
use super::verdict::Traffic;
use super::{probes, silence};
use crate::advice;
use crate::inspect::{self, GroupSample, Sample, diag};
use crate::text::{nanos, printable, share};

/// Fewer connections or calls than this show no pattern.
const ENOUGH: u64 = 20;

/// Whether its fibers' calls share crossings.
pub fn has_batches(before: &Sample, after: &Sample) -> bool {
    before.groups.iter().zip(&after.groups).any(|(before, after)| {
        let (calls, crossings) = calls(before, after);
        calls >= ENOUGH && crossings < calls - calls / 5
    })
}

/// The bytes between the samples.
pub fn traffic(before: &Sample, after: &Sample) -> Traffic {
    let (before, after) = (before.totals(), after.totals());
    Traffic {
        ring: after.by_ring().saturating_sub(before.by_ring()),
        kernel: after.by_kernel().saturating_sub(before.by_kernel()),
    }
}

/// What an idle process's open connections have carried. Rings count only if they would carry the next bytes too.
pub fn traffic_so_far(sample: &Sample) -> Traffic {
    let is_on = sample.sockets.as_ref().is_some_and(|sockets| !sockets.off);
    sample.connections().iter().fold(Traffic::default(), |sum, open| {
        let (ring, kernel) = (open.counts.by_ring(), open.counts.by_kernel());
        let is_promoted = is_on && open.reason.is_none();
        sum.plus(if is_promoted {
            Traffic { ring, kernel }
        } else {
            Traffic { ring: 0, kernel: kernel.saturating_add(ring) }
        })
    })
}

/// Whether a finding may have to name one of its connections.
pub fn needs_addresses(sample: &Sample) -> bool {
    sample.connections().iter().any(|open| open.reason.is_some_and(|reason| reason != Reason::NotBusy))
}

/// The findings for each process of a family, from its samples before and after.
pub fn apply<'a>(samples: impl Iterator<Item = (&'a Sample, &'a Sample)>) -> Vec<Finding> {
    let (mut findings, mut explained) = (Vec::new(), HashSet::new());
    for (before, after) in samples {
        let (title, Traffic { ring, kernel }) = (after.title(), traffic(before, after));
        if after.sockets.as_ref().is_some_and(|sockets| sockets.off) {
            findings.insert(0, probes::switched_off(&title, after.pid));
        }
        findings.extend(reasons(before, after, &mut explained));
        let outgoing = |sample: &Sample| sample.totals().kernel_out;
        let spilled = after.connections().iter().any(|open| open.reason.is_none() && open.counts.spills > 0);
        if spilled && outgoing(after).saturating_sub(outgoing(before)) > ring {
            let part = share(kernel, kernel.saturating_add(ring));
            findings.push(
                Cause::SlowReader.seen(format!("{title} finds its ring full, and {part} of its bytes take the kernel")),
            );
        }
        for (before, group) in before.groups.iter().zip(&after.groups) {
            findings.extend(fibers(&format!("group {} of {title}", printable(&group.name)), after.pid, before, group));
        }
    }
    findings
}

/// The calls and crossings between the samples, or in all if the group was idle.
fn calls(before: &GroupSample, after: &GroupSample) -> (u64, u64) {
    match after.calls.saturating_sub(before.calls) {
        0 => (after.calls, after.crossings),
        calls => (calls, after.crossings.saturating_sub(before.crossings)),
    }
}

/// A finding for each reason that connections give. An open one counts only if it gave that reason both times.
///
/// Finding a peer takes a pass over the host, so a reason that has been `explained` for one process is left out for the rest.
fn reasons(before: &Sample, after: &Sample, explained: &mut HashSet<u8>) -> Vec<Finding> {
    let earlier: HashMap<_, _> = before.connections().iter().map(|open| (open.fd, open.reason)).collect();
    let closed = after.sockets.as_ref().map_or(&[][..], |sockets| &sockets.closed);
    let mut tally: BTreeMap<Reason, (u64, Option<i32>)> = BTreeMap::new();
    tally.extend(closed.iter().filter_map(|&(reason, count)| Some((reason?, (count, None)))));
    for open in after.connections().iter().filter(|open| earlier.get(&open.fd) == Some(&open.reason)) {
        if let Some(reason) = open.reason.filter(|&reason| reason != Reason::NotBusy) {
            let (count, example) = tally.entry(reason).or_default();
            (*count, *example) = (count.saturating_add(1), example.or(Some(open.fd)));
        }
    }
    tally.retain(|&reason, &mut (count, example)| {
        (example.is_some() || count >= ENOUGH) && explained.insert(reason as u8)
    });
    let finding = |(reason, (count, example)): (Reason, (u64, Option<i32>))| {
        let (title, plural) = (after.title(), if count == 1 { "" } else { "s" });
        let Some(fd) = example else {
            let why = if reason == Reason::NotBusy {
                "before they were busy".into()
            } else {
                format!("in the kernel: {reason}")
            };
            return [for_reason(reason, after, format!("{title} closed {count} connections {why}")), None];
        };
        let evidence = format!("{title} has {count} connection{plural} in the kernel, such as {}", after.route(fd));
        let is_peers_doing = matches!(reason, Reason::NoAnswer | Reason::PeerLeft | Reason::PeerOff);
        let ends = &after.ends(fd);
        if let Some((peer, far_fd)) = is_peers_doing.then(|| inspect::far_end(after.pid, fd, ends)).flatten() {
            let here = |far: Finding| {
                let cause = if far.cause == Cause::NotLaunched { Cause::PeerNotLaunched } else { far.cause };
                cause.seen(format!("{evidence}: in the peer, {}", far.evidence)).with_fix(far.fix)
            };
            return [at_far_end(after.pid, peer, far_fd).map(here), None];
        }
        let case = Case { pid: after.pid, ends, reason, evidence: &evidence };
        let remote = gateways::explain(&case);
        // A far end that seems to be on another host may be behind this one's NAT, so both causes are given.
        let is_covered =
            |local: &Finding| remote.as_ref().is_some_and(|it| it.cause == local.cause || reason == Reason::NoAnswer);
        [for_reason(reason, after, format!("{evidence}: {reason}")).filter(|local| !is_covered(local)), remote]
    };
    tally.into_iter().flat_map(finding).flatten().collect()
}

/// Why the process that holds the far end, as `fd`, keeps the connection in the kernel.
fn at_far_end(near: u32, peer: inspect::Target, fd: i32) -> Option<Finding> {
    let is_apart = diag::namespace_of(near).ok() != diag::namespace_of(peer.pid).ok();
    if !peer.has_pages() {
        let finding = probes::without_counters(peer.pid).unwrap_or_else(|| silence::unseen(&peer));
        let needs_folder = is_apart && finding.cause == Cause::NotLaunched;
        return Some(if needs_folder { finding.with_fix(advice::launch(peer.pid, true)) } else { finding });
    }
    let far = Sample::take_counts(std::slice::from_ref(&peer)).pop()?;
    if far.sockets.as_ref()?.off {
        return Some(probes::switched_off(&far.title(), far.pid));
    }
    match far.connections().iter().find(|open| open.fd == fd)?.reason? {
        Reason::NoAnswer if is_apart => {
            Some(Cause::OtherNamespace.seen(format!("{} has another network namespace", far.title())))
        }
        // Both are launched, and have yet to meet.
        Reason::NoAnswer | Reason::NotBusy => None,
        reason => for_reason(reason, &far, format!("{} says: {reason}", far.title())),
    }
}

fn for_reason(reason: Reason, sample: &Sample, evidence: String) -> Option<Finding> {
    let finding = cause(reason)?.seen(evidence);
    Some(finding.clone().with_fix(match reason {
        Reason::NotBusy => advice::keep_alive([sample.name.as_str()]),
        Reason::NotWaited | Reason::IoUring => "set the program to wait with epoll or poll, and not with io_uring".into(),
        Reason::Shared => "let one process use each connection: open it after the fork, or close the other copies".into(),
        Reason::Nested => "let one process wait on that epoll set directly, and keep the set out of other sets and of poll".into(),
        Reason::Garbled => "connect again; if it recurs, look for what overwrites the peer's memory, or leave that address out with --except".into(),
        Reason::Escaped | Reason::Relayed => "launch the program that gets the socket too, and leave LD_PRELOAD in its environment".into(),
        Reason::Feature => "turn off splicing (in HAProxy, each 'option splice-'), urgent data, O_ASYNC, SO_RCVLOWAT, SO_PEEK_OFF, SO_PASSCRED, time stamps, socket filters, zero copy and kernel TLS for it".into(),
        Reason::Bypassed => "leave that address out with --except, since a write that tollfree cannot see resets a promoted connection".into(),
        _ => finding.fix,
    }))
}

fn cause(reason: Reason) -> Option<Cause> {
    Some(match reason {
        Reason::NotBusy => Cause::ShortConnections,
        Reason::NoAnswer => Cause::PeerNotLaunched,
        Reason::NotLocal => Cause::OtherNamespace,
        Reason::FolderMissing | Reason::FolderReadOnly | Reason::FolderUnsafe => Cause::Folder,
        Reason::NotFound => Cause::NotFound,
        Reason::NoGateway => Cause::NoGateway,
        Reason::GatewayDown => Cause::GatewayDown,
        Reason::NoGain => Cause::GatewayNoGain,
        Reason::GatewayUntrusted => Cause::GatewayUntrusted,
        Reason::GatewayLost => Cause::GatewayLost,
        Reason::Unproven => Cause::Unproven,
        Reason::Excluded => Cause::Excluded,
        Reason::NoDiagnostics => Cause::NetlinkRefused,
        Reason::Credentials => Cause::OtherUser,
        Reason::Version => Cause::Version,
        Reason::Descriptors => Cause::Descriptors,
        Reason::Memory => Cause::Memory,
        Reason::Unpatched => Cause::Unpatched,
        Reason::Sandboxed => Cause::Sandboxed,
        Reason::Off | Reason::PeerOff => Cause::Off,
        Reason::Closing | Reason::PeerLeft | Reason::Unsupported => return None,
        _ => Cause::KernelOnly,
    })
}

fn fibers(title: &str, pid: u32, before: &GroupSample, after: &GroupSample) -> Vec<Finding> {
    let mut findings = Vec::new();
    let (calls, _) = calls(before, after);
    let idle = after.calls == before.calls;
    let batches = after.batch_count().saturating_sub(if idle { 0 } else { before.batch_count() });
    if after.pools.iter().any(|pool| pool.place == Place::Refused) {
        findings.push(Cause::IoUringRefused.seen(format!("{title} runs on epoll, where each call crosses alone")));
    } else if calls >= ENOUGH && batches >= calls - calls / 5 {
        findings.push(Cause::BatchesOfOne.seen(format!("{title} sent {calls} calls in {batches} batches")));
    }
    let is_stuck = |index: usize| {
        before
            .clients
            .get(index)
            .is_some_and(|earlier| earlier.rounds % 2 == 1 && earlier.rounds == after.clients[index].rounds)
    };
    if let Some(index) = (0..after.clients.len()).find(|&index| is_stuck(index)) {
        let (client, thread) = (&after.clients[index], after.clients[index].thread);
        let named =
            |(serial, site): (u64, String)| format!("fiber {serial}, which was spawned at {},", printable(&site));
        let fiber = client
            .running_fiber(pid)
            .map_or("a fiber that only someone who may trace the process can name".into(), named);
        let finding = Cause::Hog.seen(format!("in {title}, {fiber} has held thread {thread} all this time"));
        findings.push(
            finding.with_fix("move its long work or its blocking call into 'blocking', or call 'yield_now' in it"),
        );
    } else if after.hogged > before.hogged {
        let longest = nanos(after.clients.iter().map(|client| client.longest_round).max().unwrap_or(0));
        let times = after.hogged - before.hogged;
        findings.push(Cause::Hog.seen(format!("in {title}, fibers held a client {times} times, for up to {longest}")));
    }
    findings
}
