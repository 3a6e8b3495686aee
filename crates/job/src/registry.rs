//! Node 0's list of the nodes, by which each newcomer learns whom to dial.
//!
//! The nodes that were started together, the **founders**, are answered once all have entered. A founder that is
//! refused will never come, so that fails the rest at once.

use std::collections::BTreeMap;
use std::io::{Error, Result};
use std::net::SocketAddr;

use tollfree_rma::port::MAX_NUMBERS;
use tollfree_rma::rpc::Request;

use crate::words::{self, VERSION};

/// Each node that has entered, and where it listens.
pub type Roll = BTreeMap<usize, Option<SocketAddr>>;

pub struct Registry {
    founders: usize,
    roll: Roll,
    next_number: usize,
    waiting: Vec<Request>,
    /// Why the job will never form.
    failure: Option<String>,
}

/// What a node says as it enters. `founders` is zero if another node has started it.
pub fn entry(node: usize, founders: usize, address: Option<SocketAddr>) -> Vec<u8> {
    [words::pack(&[VERSION, node as u64, founders as u64]), spell(address).into_bytes()].concat()
}

fn spell(address: Option<SocketAddr>) -> String {
    address.map(|address| address.to_string()).unwrap_or_default()
}

pub fn read_roll(reply: &[u8]) -> Result<Roll> {
    let row = |line: &str| {
        let (node, address) = line.split_once(' ')?;
        Some((node.parse().ok().filter(|&node| node < MAX_NUMBERS)?, address.parse().ok()))
    };
    String::from_utf8_lossy(reply).lines().map(row).collect::<Option<_>>().ok_or_else(words::garbage)
}

impl Registry {
    pub fn new(founders: usize, address: Option<SocketAddr>) -> Self {
        Self { founders, roll: Roll::from([(0, address)]), next_number: founders, waiting: Vec::new(), failure: None }
    }

    fn is_formed(&self) -> bool {
        self.roll.len() >= self.founders
    }

    /// The roll, once every founder has entered.
    pub fn roll(&self) -> Result<Option<Roll>> {
        self.failure
            .as_deref()
            .map_or_else(|| Ok(self.is_formed().then(|| self.roll.clone())), |why| Err(Error::other(why)))
    }

    pub fn missing(&self) -> Vec<usize> {
        (0..self.founders).filter(|node| !self.roll.contains_key(node)).collect()
    }

    /// Fails the founders that wait, and those to come.
    pub fn fail(&mut self, why: String) {
        let why = self.failure.get_or_insert(why);
        self.waiting.drain(..).for_each(|request| drop(request.fail(why)));
    }

    /// Gives out a number for a node that is about to be started.
    pub fn reserve(&mut self, request: Request) -> Result<()> {
        if self.next_number == MAX_NUMBERS {
            return request.fail(&format!("the job has given out all its {MAX_NUMBERS} numbers"));
        }
        self.next_number += 1;
        request.reply(&words::pack(&[self.next_number as u64 - 1]))
    }

    /// Takes an [`entry`]. An answer fails only if its node has gone, which the others find out for themselves.
    pub fn enter(&mut self, request: Request, mut entry: &[u8]) -> Result<()> {
        let [version, node, founders] = words::take(&mut entry)?.map(|word| word as usize);
        let why = if version as u64 != VERSION {
            format!("it speaks version {version} of the protocol, and node 0 version {VERSION}")
        } else if founders != 0 && founders != self.founders {
            format!("the job has {} nodes, not {founders}", self.founders)
        } else if self.roll.contains_key(&node) || node >= self.next_number {
            "its number has been used already, or was never given out".to_owned()
        } else if let Some(why) = &self.failure {
            return request.fail(why);
        } else {
            self.roll.insert(node, str::from_utf8(entry).ok().and_then(|text| text.parse().ok()));
            self.waiting.push(request);
            if self.is_formed() {
                let rows = self.roll.iter().map(|(node, &address)| format!("{node} {}\n", spell(address)));
                let reply: String = rows.collect();
                self.waiting.drain(..).for_each(|request| drop(request.reply(reply.as_bytes())));
            }
            return Ok(());
        };
        let why = format!("node {node} was refused: {why}");
        let answered = request.fail(&why);
        if !self.is_formed() && !self.roll.contains_key(&node) {
            self.fail(why);
        }
        answered
    }
}

#[cfg(test)]
mod tests {
    use tollfree_rma::rpc::{Client, Server};

    use super::*;

    #[test]
    fn the_last_number_is_given_out_and_then_the_limit_is_named() {
        let name = format!("registry-{}", std::process::id());
        let (server, mut registry) = (Server::bind(&name).unwrap(), Registry::new(MAX_NUMBERS - 1, None));
        let client = Client::connect(&name).unwrap();
        let mut reserve = || {
            let mut call = client.start(b"").unwrap();
            registry.reserve(server.receive().unwrap()).unwrap();
            call.wait()
        };
        assert_eq!(reserve().unwrap(), words::pack(&[MAX_NUMBERS as u64 - 1]));
        assert!(reserve().unwrap_err().to_string().contains("all its 65536 numbers"));
    }
}
