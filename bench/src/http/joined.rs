//! Fibers on mapped sockets: `tollfree serve` with wrk under `run`, against nginx in the kernel and under `run`.

use anyhow::{Result, ensure};

use super::load::{self, Sample};
use super::server::Contender::{Cluster, LaunchedNginx, LaunchedNginxSendfile, Nginx, NginxSendfile};
use super::server::{PAGE, Server};
use super::targets::{judge, tabulate};
use super::{Report, Run};
use crate::harness::notes;

const CONNECTIONS: u32 = 64;
/// The most that a promoted run may leave in the kernel, as a share of its pages.
const KERNEL_SHARE: f64 = 0.1;

pub fn compare(run: &Run) -> Result<Report> {
    let measure = |server: &Server| {
        let is_promoted = !matches!(server.contender, Nginx | NginxSendfile);
        let (sample, bytes) = load::whole_wrk(run.setup, server, CONNECTIONS, is_promoted.then_some(&[]))?;
        let share = bytes / PAGE.len() as f64;
        ensure!(!is_promoted || share <= KERNEL_SHARE, "{:.0}% of the bytes stayed in the kernel", 100.0 * share);
        Ok(sample)
    };
    let contenders = [Nginx, NginxSendfile, Cluster, LaunchedNginx, LaunchedNginxSendfile];
    let (rounds, mut report) = tabulate(run, &contenders, measure)?;
    let rate = |sample: &Sample| sample.rate;
    for (row, one, other, bound) in
        [("plain", Nginx, NginxSendfile, 4.0), ("launched", LaunchedNginx, LaunchedNginxSendfile, 1.3)]
    {
        let best = if rounds.median(one, rate) > rounds.median(other, rate) { one } else { other };
        notes::gain(&format!("http/joined-{row}"), rounds.ratios(Cluster, best, rate), None);
        let claim = format!("requests a second, cluster over {}", best.name());
        judge(&mut report, &claim, &rounds.ratios(Cluster, best, rate), bound, "x");
    }
    Ok(report)
}
