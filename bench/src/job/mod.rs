//! The `job` suite: messages and collectives against Open MPI, fan-out against iceoryx2, and shared virtual memory.
//!
//! Node 0 has one CPU with all its threads, and the other nodes the second. Open MPI runs with `--bind-to core`. A latency
//! or a ping-pong is half a round trip, and `bandwidth-1m` starts eight messages at once. `n-body`, `sort` and `fft` are
//! the example `shared_memory`, on two nodes over TCP and on one.

mod contender;

use std::collections::{BTreeMap, HashSet};
use std::mem::discriminant;

use anyhow::{Context, Result, ensure};

use crate::harness::stats::{median, quantile};
use crate::harness::{self, Options, cpu, figure, network, notes};
use contender::Contender::{self, *};
use contender::Figures;

const HEAD: &str = "\
| row | tollfree | against | | its time over theirs (range) | target | verdict |
|---|--:|---|--:|--:|--:|---|";

/// A row is judged against whichever of these is best in it.
const ON_ONE_HOST: [(&str, &str); 3] = [
    ("vader", "--mca pml ob1 --mca btl self,vader --mca btl_vader_single_copy_mechanism cma"),
    ("vader with two copies", "--mca pml ob1 --mca btl self,vader --mca btl_vader_single_copy_mechanism none"),
    ("UCX", "--mca pml ucx --mca pml_ucx_tls any --mca pml_ucx_devices any -x UCX_TLS=sm,self"),
];
const ON_TCP: [(&str, &str); 3] = [
    ("tcp", "--mca pml ob1 --mca btl self,tcp --mca btl_tcp_if_include lo"),
    (
        "tcp, all eager",
        "--mca pml ob1 --mca btl self,tcp --mca btl_tcp_if_include lo --mca btl_tcp_eager_limit 2097152 \
        --mca btl_tcp_max_send_size 2097152",
    ),
    ("UCX", "--mca pml ucx --mca pml_ucx_tls any --mca pml_ucx_devices any -x UCX_TLS=tcp,self -x UCX_NET_DEVICES=lo"),
];
const MESSAGES: [&str; 6] = ["latency-8", "bandwidth-1m", "ping-pong-1m", "barrier", "all-reduce-8", "all-reduce-1m"];

struct Row {
    name: String,
    work: &'static str,
    ours: Contender,
    against: Vec<Contender>,
    /// The most that tollfree's time may be of the other's.
    target: Option<f64>,
}

fn rows() -> Vec<Row> {
    let (mut rows, nodes) = (Vec::new(), |nodes, is_remote| Tollfree { nodes, is_remote });
    for (place, is_remote, settings, target) in [("host", false, ON_ONE_HOST, 1.0), ("tcp", true, ON_TCP, 1.1)] {
        let against = settings.map(|(name, settings)| OpenMpi { name, settings, is_remote });
        rows.extend(MESSAGES.map(|work| Row {
            name: format!("{place}-{work}"),
            work,
            ours: nodes(2, is_remote),
            against: against.into(),
            target: Some(target),
        }));
    }
    let others = [
        ("fan-out-4m", nodes(9, false), nodes(2, false), Some(1.3)),
        ("fan-out-64", nodes(2, false), Iceoryx, Some(1.0)),
        ("n-body", nodes(2, true), nodes(1, false), Some(1.0 / 1.6)),
        ("sort", nodes(2, true), nodes(1, false), None),
        ("fft", nodes(2, true), nodes(1, false), None),
    ];
    rows.extend(others.map(|(work, ours, theirs, target)| Row {
        name: work.into(),
        work,
        ours,
        against: vec![theirs],
        target,
    }));
    rows
}

/// Prints the report on standard output.
pub fn run(options: &Options) -> Result<()> {
    let rows = options.choose(rows(), |row| (&row.name, row.work))?;
    if options.list {
        return Ok(());
    }
    let mut runs = BTreeMap::<Contender, (Vec<&str>, Vec<Figures>)>::new();
    for (row, contender) in rows.iter().flat_map(|row| row.against.iter().chain([&row.ours]).map(move |&it| (row, it)))
    {
        runs.entry(contender).or_default().0.push(row.work);
    }
    // While the network is still there.
    let mut kinds = HashSet::new();
    runs.keys()
        .filter(|&contender| kinds.insert(discriminant(contender)))
        .try_for_each(|contender| contender.build())?;
    harness::catch_interrupts();
    ensure!(network::isolate()?, "Open MPI listens on every interface, so this needs a private network namespace");
    println!("{}. Rounds: {}, of {} s.\n\n{HEAD}", cpu::describe()?, options.rounds, options.time.as_secs_f64());
    for round in 0..options.rounds {
        // The order reverses every round, so that drift favours nobody.
        let mut order: Vec<_> = runs.iter_mut().collect();
        if round % 2 == 1 {
            order.reverse();
        }
        for (contender, (works, figures)) in order {
            figures.push(contender.measure(works, options.time, cpu::pair()?).with_context(|| contender.to_string())?);
        }
    }
    let missed: Vec<_> =
        rows.iter().filter(|row| !row.report(|contender| &runs[&contender].1)).map(|row| &*row.name).collect();
    ensure!(missed.is_empty() || !options.check, "missed a target: {}", missed.join(", "));
    Ok(())
}

impl Row {
    /// Prints its line, given each contender's rounds. Returns whether the target was met.
    fn report<'a>(&self, rounds: impl Fn(Contender) -> &'a [Figures]) -> bool {
        let series =
            |contender, index: usize| rounds(contender).iter().filter_map(move |it| it[self.work].get(index).copied());
        let middle = |contender, index| median(series(contender, index)).unwrap_or(f64::NAN);
        let best = self.against.iter().copied().min_by(|&one, &other| middle(one, 0).total_cmp(&middle(other, 0)));
        let best = best.expect("every row has a peer");
        let cell = |contender| match middle(contender, 0) {
            nanos if self.work.starts_with("bandwidth") => format!("{} GB/s", figure(f64::from(1 << 20) / nanos)),
            nanos if nanos < 1e6 => format!("{} µs", figure(nanos / 1e3)),
            nanos => format!("{} ms", figure(nanos / 1e6)),
        };
        let (faults, bytes) = (middle(self.ours, 1), middle(self.ours, 2));
        let costs =
            if faults.is_nan() { String::new() } else { format!(", {faults:.0} faults, {} MB", figure(bytes / 1e6)) };
        let ratios = || series(self.ours, 0).zip(series(best, 0)).map(|(ours, theirs)| ours / theirs);
        notes::gain(&format!("job/{}", self.name), ratios().map(f64::recip), None);
        let [least, ratio, most] = [0.0, 0.5, 1.0].map(|share| quantile(ratios(), share).unwrap_or(f64::NAN));
        let is_met = self.target.is_none_or(|bound| ratio <= bound);
        let [bound, verdict] = self.target.map_or(Default::default(), |bound| {
            [format!("≤ {bound}x"), if is_met { "met" } else { "**MISSED**" }.to_owned()]
        });
        let ratio = format!("**{}x** ({} to {})", figure(ratio), figure(least), figure(most));
        println!(
            "| {} | {}{costs} | {best} | {} | {ratio} | {bound} | {verdict} |",
            self.name,
            cell(self.ours),
            cell(best)
        );
        is_met
    }
}
