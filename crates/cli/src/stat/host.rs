//! The whole host in Prometheus's text format, summed by service.

use std::collections::{BTreeMap, HashMap};
use std::io;
use std::path::Path;

use tollfree_observe::{Snapshot, off};
use tollfree_socket::settings::Rendezvous;

use super::gateways;
use super::ledger::Ledger;
use super::prometheus::{self, Lines, Series};
use crate::inspect::{self, Gateway, GroupSample, Names, Service, Target, processes};

/// `state` is the ledger's file, if not the usual one.
pub fn render(state: Option<&Path>) -> io::Result<String> {
    // The lock comes first, so that two runs enter their readings in the order in which they took them.
    let mut ledger = Ledger::open(state)?;
    let (targets, unreadable) = inspect::open_host();
    let targets = parents_first(inspect::owners(targets));
    let (services, parents) = (services(&targets), parents(&targets));
    let mut gauges = BTreeMap::<(&str, Series), u64>::new();
    // Children come first, so that their reports are in their parents' sums.
    for ((target, service), parent) in targets.iter().zip(&services).zip(parents).rev() {
        // Under another key, a process that has just ended would have its whole life counted again.
        let Some(started) = processes::stat(target.pid).map(|stat| stat.starttime) else { continue };
        for found in &target.sockets {
            if let Some(parent) = parent.and_then(|it| it.sockets.iter().find(|it| it.inode == found.page.parent())) {
                found.page.report_to(&parent.page, false);
            } else {
                let sums = found.page.unreported();
                ledger.enter(service, (found.inode, started), prometheus::counters(&sums.counts(), &sums.closed()));
            }
        }
        for (found, group) in target.groups.iter().map(|found| (found, GroupSample::take(&found.page))) {
            let counters = [("group_calls_total", group.calls), ("group_crossings_total", group.crossings)];
            ledger.enter(service, (found.inode, started), counters.map(|(name, value)| ((name, String::new()), value)));
        }
        let sockets = Snapshot::take(target.sockets.iter().map(|found| &*found.page));
        let is_off = sockets.as_ref().is_some_and(|sockets| sockets.off);
        let switch = |word, is_so| (("processes", format!(",switch=\"{word}\"")), u64::from(is_so));
        for (series, value) in
            sockets.iter().flat_map(prometheus::gauges).chain([switch("on", !is_off), switch("off", is_off)])
        {
            let sum = gauges.entry((service, series)).or_default();
            *sum = sum.saturating_add(value);
        }
    }
    let (mut lines, labels) =
        (Lines::default(), |service: &str, own: &str| format!("service=\"{}\"{own}", prometheus::quoted(service)));
    lines.add("host_off", "", "", off::holds_for_host(Some(Rendezvous::USUAL.as_bytes())).into());
    lines.add("unreadable_processes", "", "", unreadable.len() as u64);
    gauges.iter().for_each(|((service, (metric, own)), &value)| lines.add(metric, "", &labels(service, own), value));
    ledger.save(|service, metric, own, value| lines.add(metric, "", &labels(service, own), value))?;
    gateways::add_metrics(&mut lines, &Gateway::on_host(targets.iter().map(|target| target.pid)));
    Ok(lines.finish())
}

fn parents_first(mut targets: Vec<Target>) -> Vec<Target> {
    let pids = processes::with_descendants(&Vec::from_iter(targets.iter().map(|target| target.pid)));
    let places: HashMap<_, _> = pids.into_iter().zip(0..).collect();
    targets.sort_by_key(|target| places.get(&target.pid).copied().unwrap_or(u32::MAX));
    targets
}

/// Each process's parent, if that has pages. The kernel is asked, since a page could name any other as its parent.
fn parents(targets: &[Target]) -> Vec<Option<&Target>> {
    let by_pid: HashMap<_, _> = targets.iter().map(|target| (target.pid, target)).collect();
    targets.iter().map(|target| by_pid.get(&(processes::stat(target.pid)?.ppid as u32)).copied()).collect()
}

/// Each process's unit or container, or else the name of its program's master process.
fn services(targets: &[Target]) -> Vec<String> {
    let mut names = Names::default();
    let program =
        |target: &Target| processes::name(processes::master(target.pid)).unwrap_or_else(|_| target.name.clone());
    targets.iter().map(|target| Service::of(target.pid).map_or_else(|| program(target), |it| names.of(&it))).collect()
}
