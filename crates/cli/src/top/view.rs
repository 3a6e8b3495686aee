//! The screen: processes above, the chosen one's groups and connections below, and then the gateways.

use ratatui::Frame;
use ratatui::layout::{Constraint, Layout, Rect};
use ratatui::style::{Color, Style, Stylize};
use ratatui::text::Line;
use ratatui::widgets::{Block, Cell, Paragraph, Row, Table, TableState};

use super::rates::{Flow, Process, Rates};
use crate::stat::{self, link_state, pieces_per_message, pool_line, state};
use crate::text::{bytes, printable, share};

const FLOW: [(&str, u16); 4] = [(">RING/s", 10), (">KERNEL/s", 10), (">WAKES/s", 8), (">SPIN", 6)];
const LINK: [(&str, u16); 7] = [
    ("PEER", 24),
    (">CARRIED", 7),
    (">WAITING", 7),
    (">BYTES/s", 10),
    (">PIECES/MSG", 10),
    (">RESETS", 6),
    ("LINK", 0),
];

pub fn draw(frame: &mut Frame<'_>, rates: &Rates, chosen: usize) {
    let most = usize::from(frame.area().height / 3) / rates.gateways.len().max(1);
    let heights =
        rates.gateways.iter().map(|gateway| Constraint::Length((gateway.peers().len() + 3).min(most.max(4)) as u16));
    let areas = Layout::vertical([Constraint::Min(4)].into_iter().chain(heights)).split(frame.area());
    draw_processes(frame, areas[0], rates, chosen);
    for (gateway, &area) in rates.gateways.iter().zip(&areas[1..]) {
        let rows = rates.links(gateway).into_iter().map(|(peer, [flow, pieces, messages])| {
            let connections = [peer.address.to_string(), peer.carried.to_string(), peer.waiting.to_string()];
            let rest =
                [bytes(flow), pieces_per_message(pieces, messages), peer.counts.resets.to_string(), link_state(peer)];
            (
                connections.into_iter().chain(rest).collect(),
                if peer.problem.is_none() { Color::Green } else { Color::Red },
            )
        });
        let block = Block::bordered().title(format!(" {} ", stat::summary(gateway)));
        frame.render_widget(table(&LINK, rows).block(block), area);
    }
}

fn draw_processes(frame: &mut Frame<'_>, area: Rect, rates: &Rates, chosen: usize) {
    let processes: Vec<_> = rates.processes().collect();
    let block =
        Block::bordered().title(" tollfree top ".bold()).title(Line::from(" ↑↓ choose  q quit ").right_aligned());
    let Some(process) = processes.get(chosen) else {
        let hint = "No process that you may inspect uses tollfree. Start one with: tollfree run -- PROGRAM";
        return frame.render_widget(Paragraph::new(hint).block(block), area);
    };
    let height = (processes.len() + 3).min(usize::from(area.height / 2).max(4)) as u16;
    let [above, below] = Layout::vertical([Constraint::Length(height), Constraint::Fill(1)]).areas(area);
    let columns =
        [&[(">PID", 7), ("NAME", 16), (">PROMOTED", 11)][..], &FLOW, &[(">CALLS/s", 9), (">SAVED", 6), ("", 0)]];
    let list = table(&columns.concat(), processes.iter().map(summary)).row_highlight_style(Style::new().reversed());
    frame.render_stateful_widget(list.block(block), above, &mut TableState::new().with_selected(chosen));

    let block = Block::bordered().title(format!(" {} ", process.now.title()));
    let (inside, groups) = (block.inner(below), groups(process));
    frame.render_widget(block, below);
    let [first, rest] = Layout::vertical([Constraint::Length(groups.len() as u16), Constraint::Fill(1)]).areas(inside);
    frame.render_widget(Paragraph::new(groups), first);
    if process.now.sockets.is_some() {
        let connections = process.connections();
        let rows = connections.iter().take(rest.height.into()).map(|(connection, rate)| {
            let name = [connection.fd.to_string(), process.now.route(connection.fd)];
            let cells = name.into_iter().chain(flow(*rate)).chain([state(connection.reason)]);
            (cells.collect(), if connection.reason.is_none() { Color::Green } else { Color::Yellow })
        });
        frame.render_widget(table(&[&[(">FD", 5), ("ADDRESS", 33)][..], &FLOW, &[("STATE", 0)]].concat(), rows), rest);
    }
}

fn flow(flow: Flow) -> [String; 4] {
    [bytes(flow.ring), bytes(flow.kernel), flow.doorbells.to_string(), share(flow.spin_ns, 1_000_000_000)]
}

fn summary(process: &Process<'_>) -> (Vec<String>, Color) {
    let (now, (calls, crossings)) = (process.now, process.calls());
    let name = [now.pid.to_string(), printable(&now.name), format!("{}/{}", now.promoted(), now.connections().len())];
    let off = if now.sockets.as_ref().is_some_and(|sockets| sockets.off) { "off" } else { "" };
    let calls = [calls.to_string(), share(calls.saturating_sub(crossings), calls), off.into()];
    (name.into_iter().chain(flow(process.flow())).chain(calls).collect(), Color::Reset)
}

fn groups(process: &Process<'_>) -> Vec<Line<'static>> {
    let mut lines = Vec::new();
    for (group, [calls, crossings, batches]) in process.groups() {
        let (name, clients, fibers) = (printable(&group.name), group.clients.len(), group.fibers);
        let (batch, saved) = (calls as f64 / batches.max(1) as f64, share(calls.saturating_sub(crossings), calls));
        let counts = format!("{clients} clients, {fibers} fibers, {calls} calls/s in batches of {batch:.1}");
        lines.push(format!("group {name}: {counts}, {saved} of crossings saved").bold().into());
        lines.extend(group.pools.iter().map(|pool| Line::from(format!("  {}", pool_line(pool)))));
    }
    lines
}

/// A column whose heading starts with `>` is set to the right, and one of no width takes what is left.
fn table(columns: &[(&'static str, u16)], rows: impl Iterator<Item = (Vec<String>, Color)>) -> Table<'static> {
    let cell = |(text, (heading, _)): (String, &(&str, u16))| {
        Cell::from(if heading.starts_with('>') { Line::from(text).right_aligned() } else { Line::from(text) })
    };
    let row = |cells: Vec<String>| Row::new(cells.into_iter().zip(columns).map(cell));
    let widths =
        columns.iter().map(|&(_, width)| if width == 0 { Constraint::Fill(1) } else { Constraint::Length(width) });
    let header = row(columns.iter().map(|(heading, _)| heading.trim_start_matches('>').into()).collect());
    Table::new(rows.map(|(cells, colour)| row(cells).fg(colour)), widths).header(header.bold())
}
