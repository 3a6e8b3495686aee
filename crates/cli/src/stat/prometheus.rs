//! Counters in Prometheus's text format. Connections come and go too fast to be series, so they are summed by process.

use std::collections::BTreeMap;

use tollfree_observe::{Counts, Reason, Snapshot};

use crate::inspect::{GroupSample, Sample};

/// Each metric's name, type and help.
const METRICS: [(&str, &str, &str); 26] = [
    ("host_off", "gauge", "Whether 'tollfree ctl --all off' holds."),
    ("processes", "gauge", "Processes that use tollfree, by whether they are switched on."),
    ("unreadable_processes", "gauge", "Processes whose counters are of another version of tollfree."),
    ("lost_connections", "gauge", "Open connections that were promoted and are back in the kernel, by reason."),
    ("ring_memory_bytes", "gauge", "Shared memory that counts against --max-memory."),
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
    ("gateway_up", "gauge", "Whether the gateway in this folder answers."),
    ("gateway_links", "gauge", "Links to peers, by state: up, or the reason that they are not."),
    ("gateway_connections", "gauge", "Connections that a link carries, and those that have asked for it."),
    ("gateway_bytes_total", "counter", "The programs' bytes that a link has carried."),
    (
        "gateway_pieces_total",
        "counter",
        "The pieces in which they came. A piece is one or more writes to one connection.",
    ),
    ("gateway_messages_total", "counter", "A link's messages that held any."),
    ("gateway_resumed_total", "counter", "Connections taken up again after a gateway or a link had failed."),
    ("gateway_resets_total", "counter", "Connections that a gateway has had reset."),
];

/// A metric, and the labels that tell its series apart within one process or service. Each starts with a comma.
pub type Series = (&'static str, String);

/// The counters of sockets. Time is in nanoseconds until it is printed.
pub fn counters(counts: &Counts, closed: &[(Option<Reason>, u64)]) -> Vec<(Series, u64)> {
    let bytes = |route, direction| ("bytes_total", format!(",route=\"{route}\",direction=\"{direction}\""));
    let mut series = vec![
        (bytes("ring", "in"), counts.ring_in),
        (bytes("ring", "out"), counts.ring_out),
        (bytes("kernel", "in"), counts.kernel_in),
        (bytes("kernel", "out"), counts.kernel_out),
        (("doorbells_total", String::new()), counts.doorbells),
        (("spin_seconds_total", String::new()), counts.spin_ns),
        (("spills_total", String::new()), counts.spills),
    ];
    series.extend(closed.iter().map(|&(reason, count)| (("closed_connections_total", state(reason)), count)));
    series
}

/// The gauges of one process's sockets.
pub fn gauges(sockets: &Snapshot) -> Vec<(Series, u64)> {
    let mut tally = BTreeMap::from([(("connections", None), 0)]);
    for connection in &sockets.connections {
        *tally.entry(("connections", connection.reason)).or_default() += 1;
        // Every connection leaves its rings on its way to being closed.
        let is_lost = !matches!(connection.reason, None | Some(Reason::Closing)) && connection.counts.by_ring() > 0;
        if is_lost {
            *tally.entry(("lost_connections", connection.reason)).or_default() += 1;
        }
    }
    let connections = tally.into_iter().map(|((metric, reason), count)| ((metric, state(reason)), count));
    connections.chain([(("ring_memory_bytes", String::new()), sockets.memory)]).collect()
}

fn state(reason: Option<Reason>) -> String {
    format!(",state=\"{}\"", reason.map_or("promoted", Reason::id))
}

/// The lines of each metric, which the format wants together.
#[derive(Default)]
pub struct Lines(BTreeMap<String, String>);

impl Lines {
    pub fn add(&mut self, metric: &str, suffix: &str, labels: &str, value: u64) {
        let value =
            if metric.ends_with("_seconds_total") { (value as f64 / 1e9).to_string() } else { value.to_string() };
        let labels = if labels.is_empty() { String::new() } else { format!("{{{labels}}}") };
        *self.0.entry(metric.into()).or_default() += &format!("tollfree_{metric}{suffix}{labels} {value}\n");
    }

    pub fn finish(self) -> String {
        let metric = |(name, kind, help): (&str, &str, &str)| {
            Some(format!("# HELP tollfree_{name} {help}\n# TYPE tollfree_{name} {kind}\n{}", self.0.get(name)?))
        };
        METRICS.into_iter().filter_map(metric).collect()
    }

    fn sockets(&mut self, labels: &str, sockets: &Snapshot) {
        for ((metric, own), value) in [gauges(sockets), counters(&sockets.totals, &sockets.closed)].concat() {
            self.add(metric, "", &format!("{labels}{own}"), value);
        }
        self.add("on", "", labels, u64::from(!sockets.off));
    }

    fn group(&mut self, labels: &str, group: &GroupSample) {
        self.add("group_clients", "", labels, group.clients.len() as u64);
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

pub fn of_processes(samples: &[Sample]) -> Lines {
    let mut lines = Lines::default();
    for sample in samples {
        let labels = format!("pid=\"{}\",process=\"{}\"", sample.pid, quoted(&sample.name));
        sample.sockets.iter().for_each(|sockets| lines.sockets(&labels, sockets));
        // Two groups may have one name.
        for (index, group) in sample.groups.iter().enumerate() {
            lines.group(&format!("{labels},group=\"{}\",index=\"{index}\"", quoted(&group.name)), group);
        }
    }
    lines
}

/// The format escapes only a backslash, a quote and a newline, so other control characters are spelled out first.
pub fn quoted(name: &str) -> String {
    crate::text::printable(name).replace('\\', "\\\\").replace('"', "\\\"")
}
