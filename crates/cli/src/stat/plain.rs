//! A process's counters as text.

use tollfree_observe::group::Place;
use tollfree_observe::{Connection, Counts, Reason, Snapshot};

use crate::inspect::{GroupSample, PoolSample, Sample, spell_cpus, spell_wait};
use crate::text::{bytes, nanos, printable, share, table};

pub fn render(sample: &Sample) -> String {
    let sockets = sample.sockets.as_ref().map_or("\n".into(), |sockets| connections(sample, sockets));
    sample.title() + &sockets + &sample.groups.iter().map(group).collect::<String>()
}

/// Whether a connection is promoted, and if not, why.
pub fn state(reason: Option<Reason>) -> String {
    reason.map_or("promoted".into(), |reason| format!("kernel: {reason}"))
}

fn connections(sample: &Sample, sockets: &Snapshot) -> String {
    let row = |first: String, route: String, counts: &Counts, last: String| {
        let amounts = [counts.ring_in, counts.ring_out, counts.kernel_in, counts.kernel_out].map(bytes);
        let rest = [counts.doorbells.to_string(), nanos(counts.spin_ns), counts.spills.to_string(), last];
        [first, route].into_iter().chain(amounts).chain(rest).collect()
    };
    let open = |open: &Connection| row(open.fd.to_string(), sample.route(open.fd), &open.counts, state(open.reason));
    let mut rows: Vec<_> = sockets.connections.iter().map(open).collect();
    rows.push(row("all".into(), "open and closed".into(), &sockets.totals, String::new()));
    let headings =
        [">FD", "ADDRESS", ">RING IN", ">RING OUT", ">KERNEL IN", ">KERNEL OUT", ">WAKES", ">SPIN", ">SPILLS", "STATE"];
    let closed = sockets.closed.iter().map(|&(reason, count)| format!("  {count} closed, {}\n", state(reason)));
    format!(
        ": {}, spin {}; {} of {} open connections promoted; {} of bytes by ring; {} of rings\n{}{}",
        if sockets.off { "off" } else { "on" },
        if sockets.spin { "auto" } else { "off" },
        sample.promoted(),
        sockets.connections.len(),
        share(sockets.totals.by_ring(), sockets.totals.by_ring().saturating_add(sockets.totals.by_kernel())),
        bytes(sockets.memory),
        table(2, &headings, &rows),
        closed.collect::<String>(),
    )
}

fn group(group: &GroupSample) -> String {
    let class = |(most, count): (Option<u64>, u64)| match most {
        Some(1) => format!("1: {count}"),
        Some(most) => format!("≤{most}: {count}"),
        None => format!("more: {count}"),
    };
    let batches: Vec<_> = group.batch_classes().filter(|&(_, count)| count > 0).map(class).collect();
    let clients = group.clients.iter().map(|client| {
        [client.thread, client.fibers, client.calls, client.crossings].iter().map(u64::to_string).collect()
    });
    format!(
        "  group {}: {} calls in {} crossings, {} saved\n{}    batches by size: {}\n{}",
        printable(&group.name),
        group.calls,
        group.crossings,
        share(group.saved(), group.calls),
        group.pools.iter().map(|pool| format!("    {}\n", pool_line(pool))).collect::<String>(),
        if batches.is_empty() { "none".into() } else { batches.join(", ") },
        table(4, &[">CLIENT", ">FIBERS", ">CALLS", ">CROSSINGS"], &clients.collect::<Vec<_>>()),
    )
}

/// A pool's place, calls and settings.
pub fn pool_line(pool: &PoolSample) -> String {
    let calls = if pool.calls.is_empty() { "waits only".into() } else { pool.calls.join(" and ") };
    let mut line = format!("pool {} ({calls}): wait={}", pool.kind(), spell_wait(pool.wait));
    if pool.place == Place::Threads {
        line += &format!(" threads={} concurrency={} nice={}", pool.threads, pool.concurrency, pool.nice);
    }
    if matches!(pool.place, Place::Threads | Place::Polled) {
        line += &format!(" cpus={}", spell_cpus(&pool.cpus));
    }
    line + &pool.refusal.as_ref().map(|why| format!("; the last change was refused: {why}")).unwrap_or_default()
}
