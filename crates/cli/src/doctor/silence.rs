//! Why launched processes count nothing: they may be idle, or at work where tollfree has no part.

use std::collections::HashMap;
use std::thread;
use std::time::{Duration, Instant};

use procfs::process::Process;
use tollfree_observe::Snapshot;

use super::causes::{Cause, Finding};
use crate::inspect::diag::Diag;
use crate::inspect::{Target, processes};

/// Fewer messages or calls than this show no pattern.
const ENOUGH: u64 = 20;

/// Watches a family whose counters stand still, or that has none.
pub fn explain(family: &[Target], period: Duration) -> Option<Finding> {
    let has_sockets = |target: &Target| !target.files.sockets.is_empty();
    match family.iter().find(|target| has_sockets(target)) {
        Some(first) => unseen_calls(&Diag::open(first.pid).ok()?, family, period),
        None if family.iter().any(Target::has_pages) => None,
        None => pipes(family, period),
    }
}

/// The finding for a launched process whose connections carry bytes that it does not count.
pub fn unseen(target: &Target) -> Finding {
    let how = if target.files.has_io_uring { "through io_uring" } else { "by system calls that tollfree cannot see" };
    Cause::UnseenCalls.seen(format!("{} is launched, but moves its bytes {how}", target.title()))
}

fn unseen_calls(diag: &Diag, family: &[Target], period: Duration) -> Option<Finding> {
    let segments =
        || Some(HashMap::<_, _>::from_iter(diag.tcp(None).ok()?.into_iter().map(|it| (it.inode, it.segments))));
    let counted = |target: &Target| Snapshot::take(target.sockets.iter().map(|found| &*found.page)).map(|it| it.totals);
    let (start, counts, before) = (Instant::now(), Vec::from_iter(family.iter().map(counted)), segments()?);
    thread::sleep(period.saturating_sub(start.elapsed()));
    let after = segments()?;
    let moved = |(_, inode): &(i32, u64)| after.get(inode)?.checked_sub(*before.get(inode)?);
    let is_busy = |target: &&Target| target.files.sockets.iter().filter_map(moved).sum::<u64>() >= ENOUGH;
    let busy = family.iter().filter(is_busy).find(|target| processes::is_launched(target.pid))?;
    // Any of its holders may have been the one at work, and may have made a page just now.
    let is_still = |(target, counts): (&Target, _)| Target::open(target.pid).is_ok_and(|now| counted(&now) == counts);
    family.iter().zip(counts).all(is_still).then(|| unseen(busy))
}

fn pipes(family: &[Target], period: Duration) -> Option<Finding> {
    let writes = |target: &Target| Some(Process::new(target.pid as i32).ok()?.io().ok()?.syscw);
    let before: Vec<_> =
        family.iter().filter(|it| it.files.has_pipe).filter_map(|it| Some((it, writes(it)?))).collect();
    thread::sleep(period);
    let (busy, _) = before.into_iter().find(|&(target, before)| writes(target) >= Some(before + ENOUGH))?;
    Some(Cause::NoSockets.seen(format!("{} is busy, and has pipes but no socket", busy.title())))
}
