//! Gateways and their links, as text and as metrics.

use std::collections::HashMap;

use tollfree_gateway::status::Peer;

use super::prometheus::{Lines, quoted};
use crate::inspect::{Gateway, link_id};
use crate::text::{bytes, printable, table};

/// A gateway in one line.
pub fn summary(gateway: &Gateway) -> String {
    let state = gateway.status.as_ref().map_or_else(String::clone, |status| {
        let linked = status.peers.iter().filter(|peer| peer.problem.is_none()).count();
        format!(
            "{} on {}, provider {}{}; {linked} of {} peers linked",
            if status.is_draining { "draining" } else { "listening" },
            status.listen,
            printable(&status.provider),
            if status.always { ", --always" } else { "" },
            status.peers.len(),
        )
    });
    format!("{}: {state}", gateway.title())
}

/// Whether a link works, and if not, why.
pub fn link_state(peer: &Peer) -> String {
    peer.problem.map_or("up".into(), |problem| format!("down: {problem}"))
}

/// How many pieces share a message, or a dash if there was none.
pub fn pieces_per_message(pieces: u64, messages: u64) -> String {
    if messages == 0 { "-".into() } else { format!("{:.1}", pieces as f64 / messages as f64) }
}

pub fn render(gateway: &Gateway) -> String {
    let row = |peer @ Peer { counts, .. }: &Peer| {
        let connections = [peer.address.to_string(), peer.carried.to_string(), peer.waiting.to_string()];
        let flow =
            [bytes(counts.bytes_in), bytes(counts.bytes_out), pieces_per_message(counts.pieces, counts.messages)];
        [connections, flow, [counts.resumed.to_string(), counts.resets.to_string(), link_state(peer)]].concat()
    };
    let headings = ["PEER", ">CARRIED", ">WAITING", ">IN", ">OUT", ">PIECES/MSG", ">RESUMED", ">RESETS", "LINK"];
    let rows = Vec::from_iter(gateway.peers().iter().map(row));
    summary(gateway) + "\n" + &if rows.is_empty() { String::new() } else { table(2, &headings, &rows) }
}

pub fn add_metrics(lines: &mut Lines, gateways: &[Gateway]) {
    // The folders of two containers may have one path.
    let mut uses = HashMap::<_, u32>::new();
    for gateway in gateways {
        let index = *uses.entry(&gateway.folder).and_modify(|index| *index += 1).or_default();
        let labels = format!("folder=\"{}\",index=\"{index}\"", quoted(&gateway.folder));
        lines.add("gateway_up", "", &labels, gateway.status.is_ok().into());
        for peer @ Peer { address, counts, .. } in gateway.peers() {
            for (metric, own, value) in [
                ("gateway_links", &*format!(",state=\"{}\"", link_id(peer)), 1),
                ("gateway_connections", ",state=\"carried\"", peer.carried),
                ("gateway_connections", ",state=\"waiting\"", peer.waiting),
                ("gateway_bytes_total", ",direction=\"in\"", counts.bytes_in),
                ("gateway_bytes_total", ",direction=\"out\"", counts.bytes_out),
                ("gateway_pieces_total", "", counts.pieces),
                ("gateway_messages_total", "", counts.messages),
                ("gateway_resumed_total", "", counts.resumed),
                ("gateway_resets_total", "", counts.resets),
            ] {
                lines.add(metric, "", &format!("{labels},peer=\"{address}\"{own}"), value);
            }
        }
    }
}
