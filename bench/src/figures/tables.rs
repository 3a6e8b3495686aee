//! Which rows the manual shows, and in which columns.

use anyhow::{Context, Result};

use super::records::{Record, Records};
use crate::harness::figure;

struct Table {
    name: &'static str,
    columns: Columns,
    /// Each row's name in the records, and the cells that describe it.
    rows: &'static [(&'static str, &'static str)],
}

#[derive(Clone, Copy)]
enum Columns {
    /// What a Unix socket gains, and what tollfree does.
    Gains,
    /// The rates and the p99s of the kernel and of tollfree.
    Rates,
    /// The same, with a Unix socket's rate.
    RatesAndUnix,
    /// A time or a size, without tollfree and with it.
    Costs,
    /// The speed over a peer's, which the row's cells name.
    Peers,
    /// The same, with tollfree's own time or rate in this unit.
    PeersIn(&'static str),
}

const TABLES: &[Table] = &[
    Table {
        name: "headline",
        columns: Columns::Gains,
        rows: &[
            ("redis-1-apart", "Redis GET, 1 client"),
            ("redis-50-unpinned", "Redis GET, 50 clients"),
            ("pgbench-1-unpinned", "PostgreSQL selects, 1 client"),
            ("pgbench-32-unpinned", "PostgreSQL selects, 32 clients on 2 CPUs"),
            ("runtime-go-http-64", "Go's net/http, 64 connections"),
            ("application", "a web application, whose time goes to Python"),
        ],
    },
    Table {
        name: "library",
        columns: Columns::Peers,
        rows: &[
            ("mem/rpc-iceoryx2", "a 64-byte RPC, both ends spinning | iceoryx2"),
            ("mem/rpc-asleep", "the same, both ends asleep | a Unix socket"),
            ("calls/echo-monoio", "an echo server on fibers, per CPU second | monoio"),
        ],
    },
    Table {
        name: "programs",
        columns: Columns::RatesAndUnix,
        rows: &[
            ("redis-1-apart", "Redis GET, 1 client"),
            ("redis-1-one-core", "the same on one core"),
            ("redis-50-unpinned", "Redis GET, 50 clients"),
            ("pgbench-1-unpinned", "PostgreSQL, 1 client"),
            ("pgbench-32-unpinned", "PostgreSQL, 32 clients"),
            ("nginx-64-unpinned", "nginx, 64 connections"),
            ("nginx-1000-unpinned", "nginx, 1,000 connections"),
            ("nginx-1000-one-core", "the same on one core"),
            ("application", "web application"),
            ("iperf3-default", "iperf3, Gbit/s"),
            ("iperf3-tuned", "the same by `sendfile`"),
        ],
    },
    Table {
        name: "runtimes",
        columns: Columns::Rates,
        rows: &[
            ("runtime-go-http-1", "net/http, 1 connection"),
            ("runtime-nats-64", "nats-server, 64 connections"),
            ("runtime-node-64", "Node, 64 connections"),
        ],
    },
    Table {
        name: "containers",
        columns: Columns::Rates,
        rows: &[
            ("bridge-redis-1", "Redis GET, 1 client, bridge"),
            ("bridge-redis-50", "Redis GET, 50 clients, bridge"),
            ("published-redis-50", "the same, published port"),
            ("bridge-nginx", "nginx, 64 connections, bridge"),
        ],
    },
    Table {
        name: "losses",
        columns: Columns::Rates,
        rows: &[
            ("short-connections", "nginx, a connection a request"),
            ("plain-server", "Redis, only the client launched"),
            ("runtime-go-plain", "Go, only the server launched"),
            ("haproxy-splice", "HAProxy with `splice`"),
            ("bridge-other-host", "Redis, no folder in common"),
        ],
    },
    Table {
        name: "costs",
        columns: Columns::Costs,
        rows: &[
            ("start", "starting `/bin/true`, µs"),
            ("runtime-start-go-dynamic", "starting Go with cgo, µs"),
            ("runtime-start-musl-dynamic", "starting a dynamic musl program, µs"),
            ("fork", "`fork` with 5,000 idle sockets, CPU µs"),
            ("calls-20-unix", "a Unix connection of 20 calls, CPU µs"),
            ("all-promoted", "a request on each of 10,000 idle connections, CPU µs"),
            ("memory", "memory for a connection, both ends, KiB"),
        ],
    },
    Table {
        name: "gateway",
        columns: Columns::Rates,
        rows: &[
            ("gateway-redis-1", "Redis GET, 1 client"),
            ("gateway-redis-8", "Redis GET, 8 clients"),
            ("gateway-redis-50", "Redis GET, 50 clients"),
            ("gateway-redis-500", "Redis GET, 500 clients"),
            ("gateway-nginx", "nginx, 64 connections"),
            ("gateway-iperf3", "iperf3, Gbit/s"),
            ("gateway-short", "nginx, a connection a request"),
        ],
    },
    Table {
        name: "gateway-delayed",
        columns: Columns::Rates,
        rows: &[
            ("delayed-redis-1", "Redis GET, 1 client"),
            ("delayed-redis-8", "Redis GET, 8 clients"),
            ("delayed-redis-50", "Redis GET, 50 clients"),
            ("delayed-redis-500", "Redis GET, 500 clients"),
            ("delayed-nginx", "nginx, 64 connections"),
            ("delayed-iperf3", "iperf3, Gbit/s"),
            ("delayed-short", "nginx, a connection a request"),
        ],
    },
    Table {
        name: "fibers",
        columns: Columns::Peers,
        rows: &[
            ("calls/echo-tokio", "echo server, per CPU second | tokio"),
            ("calls/echo-monoio", "the same | monoio"),
            ("calls/echo-go", "the same | Go"),
            ("calls/proxy-haproxy", "TCP proxy, per CPU second | HAProxy"),
            ("calls/hiredis", "1,000 hiredis clients, per CPU second | threads"),
            ("calls/hiredis-mapped", "the same, with Redis launched | threads"),
            ("calls/spawn-1000", "spawning and joining | tokio"),
            ("calls/nop-256", "no-op calls in batches of 256 | bare io_uring"),
        ],
    },
    Table {
        name: "serve",
        columns: Columns::Peers,
        rows: &[
            ("http/busy-nginx", "400 connections, per CPU second | nginx"),
            ("http/busy-async", "the same | its own epoll model"),
            ("http/lone", "1 connection | its own thread model"),
            ("http/joined-launched", "64 connections, with wrk launched | nginx, launched too"),
        ],
    },
    Table {
        name: "files",
        columns: Columns::Peers,
        rows: &[
            ("files/cold", "reading from the disk | fio's best setting"),
            ("files/cached", "reading from the page cache | the same"),
            ("files/write", "writing to the disk | the same"),
        ],
    },
    Table {
        name: "mem",
        columns: Columns::PeersIn("ns"),
        rows: &[
            ("mem/send-ucx", "sending 8 bytes | UCX"),
            ("mem/bulk-send", "sending 256 KiB | `memcpy`"),
            ("mem/rpc-unix", "RPC of 64 bytes | a Unix socket"),
            ("mem/rpc-asleep", "the same, both ends asleep | a Unix socket"),
            ("mem/rpc-iceoryx2", "RPC of 64 bytes | iceoryx2"),
            ("mem/rpc-long", "RPC of 32 KiB | iceoryx2"),
        ],
    },
    Table {
        name: "fabric",
        columns: Columns::Peers,
        rows: &[
            ("fabric/send-8, fi_pingpong", "sending 8 bytes | libfabric alone"),
            ("fabric/send-8, UCX tag_lat", "the same | UCX"),
            ("fabric/stream-1m, iperf3", "overlapped sends of 1 MiB | iperf3"),
            ("fabric/stream-1m, iperf3 --zerocopy", "the same | `iperf3 --zerocopy`"),
            ("fabric/fetch-1m, iperf3", "one fetch of 1 MiB at a time | iperf3"),
        ],
    },
    Table {
        name: "job",
        columns: Columns::Peers,
        rows: &[
            ("job/host-latency-8", "a message of 8 bytes | Open MPI"),
            ("job/tcp-latency-8", "the same over TCP | Open MPI"),
            ("job/host-all-reduce-1m", "all-reduce of 1 MiB | Open MPI"),
            ("job/tcp-all-reduce-1m", "the same over TCP | Open MPI"),
            ("job/fan-out-64", "fan-out of 64 bytes | iceoryx2"),
            ("job/n-body", "N-body on 2 nodes' shared memory | 1 node"),
            ("job/fft", "an FFT on the same | 1 node"),
        ],
    },
];

/// The lines of the table with this name. They are none if none of its rows has been measured.
pub fn text(name: &str, records: &Records) -> Result<String> {
    if name == "machine" {
        return Ok(format!("Measured on: {}.\n", Vec::from_iter(records.machines()).join("; ")));
    }
    let table = TABLES.iter().find(|table| table.name == name).with_context(|| format!("no table is called {name}"))?;
    if table.rows.iter().all(|(row, _)| records.get(row).is_err()) {
        return Ok(String::new());
    }
    let line = |(row, label): &(&str, &str)| {
        let record = records.get(row)?;
        Ok(format!("| {} | {} |\n", record.name(label), table.columns.cells(record)?))
    };
    [Ok(table.columns.head())].into_iter().chain(table.rows.iter().map(line)).collect()
}

impl Columns {
    fn head(self) -> String {
        let (words, numbers): (&[&str], &[&str]) = match self {
            Self::Gains => (&["rate over that on loopback TCP"], &["Unix socket", "tollfree"]),
            Self::Rates => (&["work"], &["TCP", "tollfree", "gain", "p99, µs"]),
            Self::RatesAndUnix => (&["work"], &["TCP", "Unix", "tollfree", "gain", "p99, µs"]),
            Self::Costs => (&["cost"], &["without", "with tollfree"]),
            Self::Peers => (&["work", "against"], &["speed (range)"]),
            Self::PeersIn(unit) => (&["work", "against"], &[unit, "speed (range)"]),
        };
        let rule = "---|".repeat(words.len()) + &"--:|".repeat(numbers.len());
        format!("| {} |\n|{rule}\n", [words, numbers].concat().join(" | "))
    }

    fn cells(self, record: &Record) -> Result<String> {
        let (number, optional) = (|name| record.figure(name).map(figure), |name| record.figure(name).map(figure).ok());
        let pair = |first, between, second| Some(format!("{} {between} {}", optional(first)?, optional(second)?));
        let gain = || number("ratio").map(|ratio| format!("**{ratio}x**"));
        let p99 = pair("kernel_p99", "→", "tollfree_p99").unwrap_or_default();
        let range = pair("least", "to", "most").map(|range| format!(" ({range})")).unwrap_or_default();
        let unix = optional("unix").unwrap_or_default();
        let cells = match self {
            Self::Gains => vec![record.unix_ratio().map(|ratio| figure(ratio) + "x").unwrap_or_default(), gain()?],
            Self::Rates => vec![number("kernel")?, number("tollfree")?, gain()?, p99],
            Self::RatesAndUnix => vec![number("kernel")?, unix, number("tollfree")?, gain()?, p99],
            Self::Costs => vec![number("kernel")?, number("tollfree")?],
            Self::Peers => vec![gain()? + &range],
            Self::PeersIn(_) => vec![number("tollfree")?, gain()? + &range],
        };
        Ok(cells.join(" | "))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn files_table(rows: &[&str], figures: &str) -> Result<String> {
        let line = |row| format!(r#"{{"row":"files/{row}","figures":{figures},"rounds":3,"seconds":1,"machine":""}}"#);
        text("files", &Records::parse(&rows.iter().map(line).collect::<String>())?)
    }

    #[test]
    fn a_table_is_whole_or_absent() {
        assert_eq!(files_table(&[], "{}").unwrap(), "");
        let error = files_table(&["cold", "cached"], r#"{"ratio":1}"#).unwrap_err();
        assert_eq!(error.to_string(), "the row files/write has no figures: run its suite with --record");
    }

    #[test]
    fn a_row_shows_its_range_and_a_failed_proof() {
        let table = files_table(&["cold", "cached", "write"], r#"{"ratio":0.5,"least":0.4,"most":2,"unproven":1}"#);
        assert!(table.unwrap().ends_with("| the same (unproven) | **0.50x** (0.40 to 2.00) |\n"));
    }
}
