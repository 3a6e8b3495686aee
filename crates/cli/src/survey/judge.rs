//! What stands in a pair's way, and whether to launch it.

use std::collections::HashMap;
use std::path::PathBuf;

use super::estimate::Saving;
use super::pairs::{End, Pair};
use crate::advice;
use crate::doctor::{self, Cause, Finding};
use crate::inspect::{Names, processes};

/// Connections are too short if rings could carry less than this part of their messages.
const TOO_SHORT: f64 = 0.2;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Verdict {
    Launch,
    /// It may save something, but too little to be worth a restart.
    Little,
    NoGain,
    /// Both ends are launched already.
    Launched,
    /// One of the programs could not be seen.
    Unknown,
}

impl Verdict {
    pub fn id(self) -> &'static str {
        match self {
            Self::Launch => "launch",
            Self::Little => "little",
            Self::NoGain => "no-gain",
            Self::Launched => "launched",
            Self::Unknown => "unknown",
        }
    }
}

pub struct Row {
    pub pair: Pair,
    /// The names of the client's and the server's unit or container.
    pub services: [Option<String>; 2],
    pub verdict: Verdict,
    pub saving: Option<Saving>,
    pub obstacles: Vec<Finding>,
    /// How to launch the client and the server, if that remains to be done and could help.
    pub steps: [Option<String>; 2],
}

#[derive(Default)]
struct Judge {
    names: Names,
    launched: HashMap<u32, bool>,
    /// Reading a program's file is slow, and many processes have the same.
    files: HashMap<PathBuf, Option<Finding>>,
}

pub fn all(pairs: Vec<Pair>) -> Vec<Row> {
    let mut judge = Judge::default();
    pairs.into_iter().map(|pair| judge.row(pair)).collect()
}

impl Judge {
    fn row(&mut self, pair: Pair) -> Row {
        let (ends, saving) = ([&pair.client, &pair.server], pair.load.saving());
        let pids = ends.map(|end| end.pids.first().copied());
        let is_launched = |&pid: &u32| processes::is_launched(pid);
        let launched = pids.map(|pid| pid.is_some_and(|pid| *self.launched.entry(pid).or_insert_with_key(is_launched)));
        let mut obstacles = Vec::from_iter(short_connections(&pair));
        if obstacles.is_empty() && saving.is_worthwhile {
            obstacles.extend(pids.into_iter().flatten().filter_map(|pid| self.obstacle_in_file(pid)));
        }
        let verdict = match () {
            () if !obstacles.is_empty() => Verdict::NoGain,
            () if launched == [true; 2] => Verdict::Launched,
            () if ends.iter().any(|end| end.name.is_none()) => Verdict::Unknown,
            () if saving.is_worthwhile => Verdict::Launch,
            () => Verdict::Little,
        };
        let may_gain = matches!(verdict, Verdict::Launch | Verdict::Little);
        let step = |end: usize| pids[end].filter(|_| may_gain && !launched[end]);
        let steps = [0, 1].map(|end| step(end).map(|pid| advice::launch(pid, pair.crosses_namespaces)));
        let services = ends.map(|end| end.service.as_ref().map(|service| self.names.of(service)));
        Row { pair, services, verdict, saving: may_gain.then_some(saving), obstacles, steps }
    }

    fn obstacle_in_file(&mut self, pid: u32) -> Option<Finding> {
        self.files.entry(processes::program(pid)?).or_insert_with(|| doctor::obstacle_in_process(pid)).clone()
    }
}

fn short_connections(pair: &Pair) -> Option<Finding> {
    if pair.closed_per_second == 0.0 || pair.load.promotable() >= TOO_SHORT {
        return None;
    }
    let evidence = match pair.load.traffic {
        Some(traffic) => {
            format!("a connection closes after about {:.0} messages", traffic.messages / pair.closed_per_second)
        }
        None => "its connections close within moments".into(),
    };
    let names = [&pair.client, &pair.server].into_iter().filter_map(|end: &End| end.name.as_deref());
    Some(Cause::ShortConnections.seen(evidence).with_fix(advice::keep_alive(names)))
}
