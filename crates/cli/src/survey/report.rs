//! The survey as text and as JSON.

use std::fmt::Write;

use serde_json::{Value, json};

use super::hosts::{self, FarHost};
use super::judge::{Row, Verdict};
use super::pairs::{End, Pair};
use super::watch::Host;
use crate::doctor::Finding;
use crate::inspect::Gateway;
use crate::stat;
use crate::text::{bytes, nanos, printable, table};

/// The text lists no more pairs, or hosts, than this.
const MOST_ROWS: usize = 20;

/// A sentence for each thing that the survey could not see.
pub fn unseen(host: &Host, pairs: &[Pair], elsewhere: usize) -> Vec<String> {
    let nameless = pairs.iter().filter(|pair| pair.client.name.is_none() || pair.server.name.is_none()).count();
    let unix = pairs.iter().filter(|pair| pair.load.traffic.is_none()).count();
    let counted = [
        (host.hidden_processes, "processes that you may not inspect, and their containers; run as root to see them"),
        (host.hidden_namespaces, "network namespaces that you may not enter; run as root to see them"),
        (nameless, "pairs with a program that you may not inspect, or that held its sockets too briefly to be named"),
        (unix, "pairs on Unix sockets, whose messages and bytes the kernel does not count; quiet ones are not listed"),
        (elsewhere, "TCP connections whose far end is on another host, or behind NAT that changes its port"),
    ];
    let lines = counted.into_iter().filter(|&(count, _)| count > 0).map(|(count, what)| format!("{what}: {count}"));
    let missed = "some TCP connections that closed during the survey, so their rates are too low";
    lines.chain(host.missed_closings.then(|| missed.into())).collect()
}

/// The mean time for which a connection is open, by Little's law, unless none closed.
fn lifetime(pair: &Pair) -> Option<f64> {
    (pair.closed_per_second > 0.0).then(|| pair.open.max(1) as f64 / pair.closed_per_second)
}

pub fn json(rows: &[Row], hosts: &[FarHost<'_>], gateways: &[Gateway], unseen: &[String], seconds: f64) -> Value {
    let row = |row: &Row| {
        let Row { pair, services, steps, .. } = row;
        let end = |end: &End, at: usize| json!({"name": end.name, "pids": end.pids, "service": services[at], "apply": steps[at]});
        json!({
            "client": end(&pair.client, 0),
            "server": end(&pair.server, 1),
            "address": pair.address,
            "transport": if pair.load.traffic.is_some() { "tcp" } else { "unix" },
            "crosses_namespaces": pair.crosses_namespaces,
            "connections": pair.open,
            "closed_per_second": pair.closed_per_second,
            "lifetime_seconds": lifetime(pair),
            "messages_per_second": pair.load.traffic.map(|traffic| traffic.messages),
            "bytes_per_second": pair.load.traffic.map(|traffic| traffic.bytes),
            "cpus": pair.load.cpu,
            "system_cpus": pair.load.system,
            "saving_cpus": row.saving.map(|saving| json!({"least": saving.least, "most": saving.most})),
            "verdict": row.verdict.id(),
            "obstacles": row.obstacles.iter().map(Finding::json).collect::<Value>(),
        })
    };
    json!({
        "seconds": seconds,
        "pairs": rows.iter().map(row).collect::<Value>(),
        "hosts": hosts.iter().map(FarHost::json).collect::<Value>(),
        "gateways": gateways.iter().map(Gateway::json).collect::<Value>(),
        "unseen": unseen,
    })
}

pub fn text(rows: &[Row], hosts: &[FarHost<'_>], gateways: &[Gateway], unseen: &[String], seconds: f64) -> String {
    let (shown, rest) = rows.split_at(rows.len().min(MOST_ROWS));
    let headings = [
        ">#",
        "CLIENT",
        "SERVER",
        "ADDRESS",
        ">CONNS",
        ">MSG/S",
        ">BYTES/S",
        ">LIFE",
        ">CPUS",
        ">WOULD SAVE",
        "VERDICT",
    ];
    let cells: Vec<_> = (1..).zip(shown).map(|(number, row)| cells(number, row, seconds)).collect();
    let mut text = match rows {
        [] if !hosts.is_empty() => format!("No local pair talked in {seconds:.1} s.\n"),
        [] => format!("No local pair talked in {seconds:.1} s. Run the survey while the host is under load.\n"),
        _ => table(0, &headings, &cells),
    };
    if !rest.is_empty() {
        let _ = writeln!(text, "and {} quieter pairs, which --json lists", rest.len());
    }
    for (number, row) in (1..).zip(shown) {
        text += &remarks(number, row);
    }
    if !hosts.is_empty() {
        let _ = write!(text, "\n{}", hosts::text(hosts, MOST_ROWS));
    }
    gateways.iter().for_each(|gateway| _ = writeln!(text, "\n{}", stat::summary(gateway)));
    if !unseen.is_empty() {
        text += "\nNot seen:\n";
        unseen.iter().for_each(|line| _ = writeln!(text, "  {line}"));
    }
    text
}

fn cells(number: usize, row: &Row, seconds: f64) -> Vec<String> {
    let (pair, unknown) = (&row.pair, || "?".to_owned());
    let life = match (lifetime(pair), pair.load.traffic) {
        (None, _) => format!("> {seconds:.0} s"),
        (Some(life), Some(_)) if pair.open > 0 => nanos((life * 1e9) as u64),
        (Some(life), _) => format!("< {}", nanos((life * 1e9) as u64)),
    };
    vec![
        number.to_string(),
        program(&pair.client),
        program(&pair.server),
        printable(&pair.address),
        pair.open.to_string(),
        pair.load.traffic.map_or_else(unknown, |traffic| format!("{:.0}", traffic.messages)),
        pair.load.traffic.map_or_else(unknown, |traffic| bytes(traffic.bytes as u64)),
        life,
        format!("{:.2}", pair.load.cpu),
        match row.saving {
            Some(saving) if saving.most - saving.least < 0.005 => "0".into(),
            Some(saving) => format!("{:.2} to {:.2}", saving.least, saving.most),
            None => "-".into(),
        },
        row.verdict.id().into(),
    ]
}

fn program(end: &End) -> String {
    let (Some(name), Some(pid)) = (&end.name, end.pids.first()) else { return "?".into() };
    match end.pids.len() {
        1 => format!("{} ({pid})", printable(name)),
        count => format!("{} ({pid} +{})", printable(name), count - 1),
    }
}

fn remarks(number: usize, row: &Row) -> String {
    let mut text = String::new();
    if row.verdict == Verdict::Launch {
        let _ = writeln!(text, "\n{number}: to launch it");
        for (end, step) in [(&row.pair.server, &row.steps[1]), (&row.pair.client, &row.steps[0])] {
            step.iter().for_each(|step| _ = writeln!(text, "  {}: {step}", program(end)));
        }
    }
    row.obstacles.iter().for_each(|obstacle| _ = write!(text, "\n{number}: {obstacle}"));
    text
}
