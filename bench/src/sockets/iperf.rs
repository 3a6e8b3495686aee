//! iperf3.

use anyhow::{Context, Result};
use serde_json::Value;

use super::run::{End, Run};
use crate::harness::{Program, Sample, Usage};
use crate::probe::Endpoint;

const IPERF: Program = Program { name: "iperf3", package: "iperf3" };

/// The fastest over loopback TCP: large blocks, sent with `sendfile`.
pub const TUNED: &[&str] = &["--length", "1M", "--zerocopy"];

/// Gbit/s, as the receiver counted them.
pub fn throughput(run: &Run, options: &[&str]) -> Result<Sample> {
    let (port, time) = (Endpoint::unused_port()?.to_string(), run.setup.whole_seconds(1.0));
    let mut server = run.command(End::Server, &IPERF)?;
    server.args(["--server", "--one-off", "--forceflush", "--bind", run.addresses().0, "--port", &port]);
    let _server = run.start(End::Server, &mut server)?.ready("server listening")?;
    let mut client = run.command(End::Client, &IPERF)?;
    client.args(["--client", run.addresses().1, "--port", &port, "--json", "--time", &time.as_secs().to_string()]);
    client.args(options);
    let (output, usage) = Usage::of(|| run.start(End::Client, &mut client)?.finish(time))?;
    let (bytes, bit_rate) = received(&output).with_context(|| format!("no result from iperf3:\n{output}"))?;
    Ok(usage.rate(bit_rate / 1e9, bytes * 8.0 / 1e9, None))
}

fn received(output: &str) -> Option<(f64, f64)> {
    let report: Value = serde_json::from_str(&output[output.find('{')?..]).ok()?;
    let sum = &report["end"]["sum_received"];
    Some((sum["bytes"].as_f64()?, sum["bits_per_second"].as_f64()?))
}

#[test]
fn reads_the_receivers_count() {
    let report = r#"{"end": {"sum_sent": {"bytes": 9}, "sum_received": {"bytes": 5, "bits_per_second": 40.0}}}"#;
    assert_eq!(received(report), Some((5.0, 40.0)));
    assert_eq!(received(r#"{"end": {}, "error": "unable to connect"}"#), None);
}
