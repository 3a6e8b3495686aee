//! Counters in Prometheus's text format. Connections come and go too fast to be series, so they are summed by process.

use std::collections::BTreeMap;
use std::fmt::Display;

use tollfree_observe::{Reason, Snapshot};

use crate::inspect::{GroupSample, Sample};

/// Each metric's name, type and help.
const METRICS: [(&str, &str, &str); 13] = [
    ("on", "gauge", "Whether connections may leave the kernel."),
    ("connections", "gauge", "Open connections, by state: promoted, or the reason that they are not."),
    ("closed_connections_total", "counter", "Closed connections, by state."),
    ("bytes_total", "counter", "Bytes, by route and direction."),
    ("doorbells_total", "counter", "System calls made to wake a peer."),
    ("spin_seconds_total", "counter", "Time spent spinning or yielding before a sleep."),
    ("spills_total", "counter", "Writes that went to the kernel because the ring was full."),
    ("group_clients", "gauge", "Threads that run fibers."),
    ("group_fibers", "gauge", "Fibers that have not ended."),
    ("group_calls_total", "counter", "Calls made by fibers."),
    ("group_crossings_total", "counter", "Entries into the kernel to make those calls and to wait."),
    ("group_hogged_rounds_total", "counter", "Times that fibers kept their client from crossing for 20 ms."),
    ("group_batch_size", "histogram", "Calls sent together."),
];

/// The lines of each metric, which the format wants together.
#[derive(Default)]
struct Lines(BTreeMap<&'static str, String>);

impl Lines {
    fn add(&mut self, metric: &'static str, suffix: &str, labels: &str, value: impl Display) {
        *self.0.entry(metric).or_default() += &format!("tollfree_{metric}{suffix}{{{labels}}} {value}\n");
    }

    fn sockets(&mut self, labels: &str, sockets: &Snapshot) {
        let state = |reason: Option<Reason>| format!("{labels},state=\"{}\"", reason.map_or("promoted", Reason::id));
        let mut open = BTreeMap::from([(None, 0)]);
        sockets.connections.iter().for_each(|connection| *open.entry(connection.reason).or_default() += 1);
        open.into_iter().for_each(|(reason, count)| self.add("connections", "", &state(reason), count));
        sockets.closed.iter().for_each(|&(why, count)| self.add("closed_connections_total", "", &state(why), count));
        let totals = sockets.totals;
        for (route, direction, count) in [
            ("ring", "in", totals.ring_in),
            ("ring", "out", totals.ring_out),
            ("kernel", "in", totals.kernel_in),
            ("kernel", "out", totals.kernel_out),
        ] {
            self.add("bytes_total", "", &format!("{labels},route=\"{route}\",direction=\"{direction}\""), count);
        }
        self.add("on", "", labels, u8::from(!sockets.off));
        self.add("doorbells_total", "", labels, totals.doorbells);
        self.add("spin_seconds_total", "", labels, totals.spin_ns as f64 / 1e9);
        self.add("spills_total", "", labels, totals.spills);
    }

    fn group(&mut self, labels: &str, group: &GroupSample) {
        self.add("group_clients", "", labels, group.clients.len());
        self.add("group_fibers", "", labels, group.fibers);
        self.add("group_calls_total", "", labels, group.calls);
        self.add("group_crossings_total", "", labels, group.crossings);
        self.add("group_hogged_rounds_total", "", labels, group.hogged);
        let mut so_far = 0_u64;
        for (most, count) in group.batch_classes() {
            so_far = so_far.saturating_add(count);
            let most = most.map_or("+Inf".into(), |most| most.to_string());
            self.add("group_batch_size", "_bucket", &format!("{labels},le=\"{most}\""), so_far);
        }
        self.add("group_batch_size", "_sum", labels, group.calls);
        self.add("group_batch_size", "_count", labels, so_far);
    }
}

pub fn render(samples: &[Sample]) -> String {
    let mut lines = Lines::default();
    for sample in samples {
        let labels = format!("pid=\"{}\",process=\"{}\"", sample.pid, quoted(&sample.name));
        sample.sockets.iter().for_each(|sockets| lines.sockets(&labels, sockets));
        // Two groups may have one name.
        for (index, group) in sample.groups.iter().enumerate() {
            lines.group(&format!("{labels},group=\"{}\",index=\"{index}\"", quoted(&group.name)), group);
        }
    }
    let metric = |(name, kind, help): (&str, &str, &str)| {
        Some(format!("# HELP tollfree_{name} {help}\n# TYPE tollfree_{name} {kind}\n{}", lines.0.get(name)?))
    };
    METRICS.into_iter().filter_map(metric).collect()
}

/// The format escapes only a backslash, a quote and a newline, so other control characters are spelled out first.
fn quoted(name: &str) -> String {
    crate::text::printable(name).replace('\\', "\\\\").replace('"', "\\\"")
}
