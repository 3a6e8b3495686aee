//! What two samples of one process's counters show.

use std::collections::{BTreeMap, HashMap};

use tollfree_observe::Reason;
use tollfree_observe::group::Place;

use super::causes::{Cause, Finding};
use super::probes;
use crate::inspect::{Addresses, GroupSample, Sample};
use crate::text::{nanos, printable, share};

/// Fewer connections or calls than this show no pattern.
const ENOUGH: u64 = 20;

/// Whether rings carry a real part of its bytes, or its fibers share crossings.
pub fn is_gaining(before: &Sample, after: &Sample) -> bool {
    let (ring, kernel) = traffic(before, after);
    let by_rings = if ring == 0 && kernel == 0 { after.promoted() > 0 } else { ring > kernel / 4 };
    let by_batches = |(before, after)| {
        let (calls, crossings) = calls(before, after);
        calls >= ENOUGH && crossings < calls - calls / 5
    };
    let is_on = after.sockets.as_ref().is_some_and(|sockets| !sockets.off);
    (by_rings && is_on) || before.groups.iter().zip(&after.groups).any(by_batches)
}

pub fn apply(before: &Sample, after: &Sample) -> Vec<Finding> {
    let mut findings = reasons(before, after);
    let (title, (ring, kernel)) = (after.title(), traffic(before, after));
    if after.sockets.as_ref().is_some_and(|sockets| sockets.off) {
        findings.insert(0, Cause::Off.seen(format!("{title} was switched off with 'tollfree ctl'")));
    }
    let outgoing = |sample: &Sample| sample.totals().kernel_out;
    let spilled = after.connections().iter().any(|open| open.reason.is_none() && open.counts.spills > 0);
    if spilled && outgoing(after).saturating_sub(outgoing(before)) > ring {
        let part = share(kernel, kernel.saturating_add(ring));
        findings.push(
            Cause::SlowReader.seen(format!("{title} finds its ring full, and {part} of its bytes take the kernel")),
        );
    }
    for (before, group) in before.groups.iter().zip(&after.groups) {
        findings.extend(fibers(&format!("group {} of {title}", printable(&group.name)), before, group));
    }
    findings
}

/// The bytes by ring and by kernel between the samples.
fn traffic(before: &Sample, after: &Sample) -> (u64, u64) {
    let (before, after) = (before.totals(), after.totals());
    (after.by_ring().saturating_sub(before.by_ring()), after.by_kernel().saturating_sub(before.by_kernel()))
}

/// The calls and crossings between the samples, or in all if the group was idle.
fn calls(before: &GroupSample, after: &GroupSample) -> (u64, u64) {
    match after.calls.saturating_sub(before.calls) {
        0 => (after.calls, after.crossings),
        calls => (calls, after.crossings.saturating_sub(before.crossings)),
    }
}

/// A finding for each reason that connections give. An open one counts only if it gave that reason both times.
fn reasons(before: &Sample, after: &Sample) -> Vec<Finding> {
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
    let finding = |(reason, (count, example)): (Reason, (u64, Option<i32>))| {
        let cause = cause(reason).filter(|_| example.is_some() || count >= ENOUGH)?;
        let (title, plural) = (after.title(), if count == 1 { "" } else { "s" });
        let Some(fd) = example else {
            let why = if reason == Reason::NotBusy {
                "before they were busy".into()
            } else {
                format!("in the kernel: {reason}")
            };
            return Some(cause.seen(format!("{title} closed {count} connections {why}")));
        };
        let evidence = format!("{title} has {count} connection{plural} in the kernel, such as {}", after.route(fd));
        let peer = if reason == Reason::NoAnswer { silent_peer(after, fd) } else { None };
        Some(match peer {
            Some(peer) => {
                let cause = if peer.cause == Cause::NotLaunched { cause } else { peer.cause };
                cause.seen(format!("{evidence}: at the far end, {}", peer.evidence))
            }
            None => cause.seen(format!("{evidence}: {reason}")),
        })
    };
    tally.into_iter().filter_map(finding).collect()
}

/// Why the process at the far end of `fd` has not answered the handshake.
fn silent_peer(sample: &Sample, fd: i32) -> Option<Finding> {
    let peer = crate::inspect::Target::open(Addresses::default().peer(sample.pid, &sample.ends(fd))?).ok()?;
    let Some(tollfree_observe::Found { page, .. }) = peer.sockets.first() else {
        return probes::without_counters(peer.pid);
    };
    if page.switches.is_off() {
        return Some(Cause::Off.seen(format!("{} is switched off", peer.title())));
    }
    let ends = sample.ends(fd);
    let far = Sample::take_all(std::slice::from_ref(&peer)).pop()?;
    let is_far = |fd| far.ends(fd).local == ends.remote && far.ends(fd).remote == ends.local;
    let reason = far.connections().iter().find(|open| is_far(open.fd))?.reason?;
    Some(cause(reason)?.seen(format!("{} says: {reason}", peer.title())))
}

fn cause(reason: Reason) -> Option<Cause> {
    Some(match reason {
        Reason::NotBusy => Cause::ShortConnections,
        Reason::NoAnswer => Cause::PeerNotLaunched,
        Reason::NotLocal => Cause::OtherNamespace,
        Reason::FolderMissing | Reason::FolderReadOnly | Reason::FolderUnsafe => Cause::Folder,
        Reason::NotFound => Cause::NotFound,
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

fn fibers(title: &str, before: &GroupSample, after: &GroupSample) -> Vec<Finding> {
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
        let thread = after.clients[index].thread;
        findings.push(Cause::Hog.seen(format!("in {title}, a fiber has held thread {thread} all this time")));
    } else if after.hogged > before.hogged {
        let longest = nanos(after.clients.iter().map(|client| client.longest_round).max().unwrap_or(0));
        let times = after.hogged - before.hogged;
        findings.push(Cause::Hog.seen(format!("in {title}, fibers held a client {times} times, for up to {longest}")));
    }
    findings
}
