//! The demo's table and its verdict.

use super::measurement::{Measurement, Pass};

const GIB: f64 = (1 << 30) as f64;

/// How a figure is compared.
enum Better {
    Lower,
    Higher,
}

/// The two passes side by side.
pub(super) fn render(kernel: &Pass, launched: &Pass) -> String {
    let trips = [&kernel.round_trips, &launched.round_trips];
    let stream = [&kernel.stream, &launched.stream];
    let mut lines = vec![
        String::new(),
        row("", ["kernel".into(), "tollfree".into()], "gain"),
        "64-byte round trips".into(),
        figure("mean latency", "µs", Better::Lower, trips.map(|run| run.seconds * 1e6 / run.messages as f64)),
        figure("CPU per round trip", "µs", Better::Lower, trips.map(|run| run.cpu_seconds * 1e6 / run.messages as f64)),
        kernel_share(trips),
        "stream of 64 KiB blocks".into(),
        figure("throughput", "GiB/s", Better::Higher, stream.map(|run| run.bytes as f64 / GIB / run.seconds)),
        figure("CPU per GiB", "ms", Better::Lower, stream.map(|run| run.cpu_seconds * 1e3 * GIB / run.bytes as f64)),
        kernel_share(stream),
        String::new(),
        "Every byte was checked. CPU is for both processes. The kernel's share is its own count (TCP_INFO).".into(),
        verdict(launched),
    ];
    if cfg!(debug_assertions) {
        lines.push("This is a debug build, so the client and server are slow. Build with --release.".into());
    }
    lines.join("\n") + "\n"
}

fn row(label: &str, [kernel, launched]: [String; 2], gain: &str) -> String {
    format!("  {label:<24}{kernel:>14}{launched:>14}{gain:>9}").trim_end().to_owned()
}

fn figure(label: &str, unit: &str, better: Better, values @ [kernel, launched]: [f64; 2]) -> String {
    let gain = match better {
        Better::Lower => kernel / launched,
        Better::Higher => launched / kernel,
    };
    row(label, values.map(|value| format!("{value:.2} {unit}")), &format!("{gain:.1}x"))
}

fn kernel_share(runs: [&Measurement; 2]) -> String {
    row("bytes through the kernel", runs.map(|run| format!("{:.2}%", run.kernel_percent())), "")
}

fn verdict(launched: &Pass) -> String {
    let runs = [("round trips", &launched.round_trips), ("stream", &launched.stream)];
    let misses: Vec<_> = runs.into_iter().filter_map(|(work, run)| miss(work, run)).collect();
    if misses.is_empty() {
        return "Both connections were promoted: under `tollfree run` their bytes moved through shared memory.".into();
    }
    misses.join("\n")
}

fn miss(work: &str, run: &Measurement) -> Option<String> {
    let reason = if run.reason.is_empty() { String::new() } else { format!(" Reason: {}.", run.reason) };
    if run.kernel_bytes >= run.bytes {
        Some(format!("Promotion did not happen for the {work}: the kernel carried every byte.{reason}"))
    } else if run.kernel_percent() > 50.0 {
        Some(format!("Promotion was only partial for the {work}: the kernel carried most bytes.{reason}"))
    } else {
        None
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn pass(seconds: f64, kernel_bytes: [u64; 2], reason: &str) -> Pass {
        let [round_trips, stream] =
            kernel_bytes.map(|bytes| format!("{seconds} 1 100 10000 {bytes} {reason}").parse().unwrap());
        Pass { round_trips, stream }
    }

    #[test]
    fn a_gain_above_one_always_favours_tollfree() {
        let report = render(&pass(4.0, [10_073; 2], ""), &pass(1.0, [5; 2], ""));
        for (label, end) in [("latency", "4.0x"), ("throughput", "4.0x"), ("through the kernel", "0.05%")] {
            assert!(report.lines().any(|line| line.contains(label) && line.ends_with(end)), "{report}");
        }
        assert!(report.contains("Both connections were promoted"), "{report}");
    }

    #[test]
    fn the_verdict_names_each_connection_that_stayed_in_the_kernel() {
        assert_eq!(
            verdict(&pass(1.0, [10_073, 9_000], "it is shutting down")),
            "Promotion did not happen for the round trips: the kernel carried every byte. Reason: it is shutting down.\n\
             Promotion was only partial for the stream: the kernel carried most bytes. Reason: it is shutting down."
        );
    }
}
