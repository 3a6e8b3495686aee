//! The charts: what tollfree gains over loopback TCP, beside the Unix socket, which is the free alternative.

use anyhow::{Context, Result};

use super::records::Records;
use crate::harness::figure;
use crate::harness::plot::{self, Bar};

#[derive(Clone, Copy)]
pub struct Chart {
    pub file: &'static str,
    title: &'static str,
    /// Each row, and what the chart calls it.
    rows: &'static [(&'static str, &'static str)],
}

pub const ALL: [Chart; 2] = [
    Chart {
        file: "docs/plots/sockets.svg",
        title: "Unmodified programs: their rate over that on loopback TCP",
        rows: &[
            ("redis-1-apart", "Redis GET, 1 client"),
            ("redis-50-unpinned", "Redis GET, 50 clients"),
            ("redis-1-one-core", "Redis GET, both on one core"),
            ("pgbench-1-unpinned", "PostgreSQL selects, 1 client"),
            ("pgbench-32-unpinned", "PostgreSQL selects, 32 clients"),
            ("application", "nginx, Python, Redis, PostgreSQL"),
        ],
    },
    Chart {
        file: "docs/plots/go.svg",
        title: "Go programs: their rate over that on loopback TCP",
        rows: &[
            ("runtime-go-redis-64", "Redis client, 64 connections"),
            ("runtime-go-http-1", "net/http, 1 connection"),
            ("runtime-go-http-64", "net/http, 64 connections"),
            ("runtime-caddy-64", "Caddy, 64 connections"),
            ("runtime-go-grpc-64", "gRPC, 64 connections"),
        ],
    },
];

impl Chart {
    pub fn draw(self, records: &Records) -> Result<String> {
        let bars = self.rows.iter().map(|(row, label)| bar(records, row, label)).collect::<Result<Vec<_>>>()?;
        plot::bars(self.title, "1x: loopback TCP", ["Unix socket", "tollfree run"], &bars)
    }
}

fn bar(records: &Records, row: &str, label: &str) -> Result<Bar> {
    let record = records.get(row)?;
    let unix = record.unix_ratio().with_context(|| format!("the row {row} has no Unix socket"))?;
    let detail = format!("{} → {} a second", figure(record.figure("kernel")?), figure(record.figure("tollfree")?));
    let ratios = [unix, record.figure("ratio")?].map(|times| (times, format!("{}x", figure(times))));
    Ok(Bar { name: record.name(label), detail, ratios })
}

#[test]
fn a_bar_has_the_recorded_figures() {
    let figures = r#"{"kernel":1000,"unix":1500,"tollfree":3100,"ratio":3}"#;
    let line = format!(r#"{{"row":"a","figures":{figures},"rounds":3,"seconds":1,"machine":""}}"#);
    let bar = bar(&Records::parse(&line).unwrap(), "a", "Redis").unwrap();
    assert_eq!(bar.ratios, [(1.5, "1.50x".into()), (3.0, "3.00x".into())]);
    assert_eq!(bar.detail, "1,000 → 3,100 a second");
}
