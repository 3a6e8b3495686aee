//! `tollfree top`: every process's counters, as rates, redrawn at an interval.

mod rates;
mod view;

use std::io::{self, IsTerminal};
use std::time::{Duration, Instant};

use clap::Args;
use ratatui::DefaultTerminal;
use ratatui::crossterm::event::{self, Event, KeyCode, KeyModifiers};

use self::rates::Rates;
use crate::{stat, text};

/// What follows `tollfree top`.
#[derive(Args)]
pub struct Options {
    /// The time between samples
    #[arg(long, value_name = "TIME", default_value = "1s", value_parser = text::parse_period)]
    interval: Duration,

    /// Print one sample, as `stat` does, and end
    #[arg(long)]
    once: bool,

    /// Print one sample as JSON, and end
    #[arg(long)]
    json: bool,
}

pub fn watch(options: &Options) -> io::Result<()> {
    if options.once || options.json {
        let (samples, gateways) = stat::of_host();
        return stat::print(&samples, &gateways, options.json);
    }
    if !io::stdout().is_terminal() {
        return Err(io::Error::other("top needs a terminal: use --once or --json"));
    }
    let outcome = ratatui::try_init().and_then(|mut terminal| redraw(&mut terminal, options.interval));
    ratatui::restore();
    outcome
}

fn redraw(terminal: &mut DefaultTerminal, interval: Duration) -> io::Result<()> {
    let (mut taken, mut rates) = (Instant::now(), Rates::new(stat::of_host()));
    // The choice follows its process as the order changes.
    let mut chosen = None;
    loop {
        let pids: Vec<_> = rates.processes().map(|process| process.now.pid).collect();
        let row = pids.iter().position(|&pid| Some(pid) == chosen).unwrap_or(0);
        terminal.draw(|frame| view::draw(frame, &rates, row))?;
        if !event::poll(interval.saturating_sub(taken.elapsed()))? {
            let before = std::mem::replace(&mut taken, Instant::now());
            rates = rates.then(stat::of_host(), taken - before);
        } else if let Event::Key(key) = event::read()? {
            match key.code {
                KeyCode::Char('q') | KeyCode::Esc => return Ok(()),
                KeyCode::Char('c') if key.modifiers.contains(KeyModifiers::CONTROL) => return Ok(()),
                KeyCode::Up | KeyCode::Char('k') => chosen = pids.get(row.saturating_sub(1)).copied(),
                KeyCode::Down | KeyCode::Char('j') => chosen = pids.get(row + 1).or(pids.last()).copied(),
                _ => {}
            }
        }
    }
}
