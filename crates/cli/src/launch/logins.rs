//! The order in which nodes start.
//!
//! By default sshd turns away some logins while ten others are under way (`MaxStartups`). So each host gets only a few
//! at a time, and the next starts when one of those has reached its shell or has failed.

use std::collections::{HashMap, VecDeque};
use std::net::IpAddr;

use super::hosts::Host;

/// This leaves room for other people's logins.
const AT_ONCE: usize = 8;

pub struct Logins {
    /// The nodes that have not started, for each machine.
    waiting: Vec<VecDeque<usize>>,
    /// Each node's index in `waiting`.
    machines: Vec<usize>,
}

impl Logins {
    /// Also gives the nodes that start at once.
    pub fn plan(hosts: &[Host]) -> (Self, Vec<usize>) {
        let mut indexes = HashMap::new();
        let mut index_of = |host| {
            let next = indexes.len();
            *indexes.entry(machine(host)).or_insert(next)
        };
        let machines: Vec<_> = hosts.iter().map(&mut index_of).collect();
        let mut waiting = vec![VecDeque::new(); indexes.len()];
        machines.iter().enumerate().for_each(|(id, &machine)| waiting[machine].push_back(id));
        let first = waiting.iter_mut().flat_map(|nodes| nodes.drain(..nodes.len().min(AT_ONCE))).collect();
        (Self { waiting, machines }, first)
    }

    /// The node to start now that the login of node `id` is over.
    pub fn next_after(&mut self, id: usize) -> Option<usize> {
        self.waiting[self.machines[id]].pop_front()
    }

    /// No more nodes start.
    pub fn cancel(&mut self) {
        self.waiting.iter_mut().for_each(VecDeque::clear);
    }
}

/// The same for the spellings of one host that need no look-up, and for all its users.
fn machine(host: &Host) -> String {
    match host.name.parse::<IpAddr>() {
        Ok(address) if address.is_loopback() => "localhost".into(),
        Ok(address) => address.to_string(),
        Err(_) => host.name.trim_end_matches('.').to_ascii_lowercase(),
    }
}

#[test]
fn each_machine_has_its_own_queue_under_all_its_spellings() {
    let hosts = format!("{} me@127.0.0.2 ::1 b", "LocalHost ".repeat(AT_ONCE));
    let (mut logins, first) = Logins::plan(&super::hosts::parse_list(&hosts).unwrap());
    assert_eq!(first, [0, 1, 2, 3, 4, 5, 6, 7, 10]);
    assert_eq!([10, 3, 8, 9].map(|id| logins.next_after(id)), [None, Some(8), Some(9), None]);
}
