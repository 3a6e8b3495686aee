//! Every node of a job sends a block to every node, itself included, and checks those that it gets.
//!
//!     tollfree launch --hosts a,b,c -- target/release/examples/all_to_all

use std::hash::{DefaultHasher, Hasher};
use std::io::{Error, Result};

use tollfree::mem::{Access, Import, Nodes, Region};

const BLOCK: usize = 1 << 20;
/// A region takes memory only as it is touched, so there can be room for the largest job.
const MOST_NODES: usize = 1024;

fn block(from: usize, to: usize) -> Vec<u8> {
    let mut bytes = format!("from node {from} to node {to};").into_bytes().repeat(BLOCK / 16);
    bytes.truncate(BLOCK);
    bytes
}

fn checksum(bytes: &[u8]) -> u64 {
    let mut hasher = DefaultHasher::new();
    hasher.write(bytes);
    hasher.finish()
}

/// Plays one node's part.
pub fn main() -> Result<()> {
    // What is exported before joining can be imported after it.
    let (inbox, receipts) = (Region::new(MOST_NODES * BLOCK, Access::ReadWrite)?, Region::new(1, Access::ReadWrite)?);
    inbox.export("inbox")?;
    receipts.export("receipts")?;
    let nodes = Nodes::join()?;
    let import_all = |name: &str| -> Result<Vec<Import>> {
        nodes.addresses().iter().map(|address| Import::open(&format!("{address}/{name}"))).collect()
    };
    let (inboxes, senders) = (import_all("inbox")?, import_all("receipts")?);

    let mut sends = Vec::new();
    for (to, inbox) in inboxes.iter().enumerate() {
        let bytes = block(nodes.id(), to);
        let sum = checksum(&bytes);
        sends.push(inbox.start_notify(nodes.id() * BLOCK, bytes, sum));
    }
    let (mut bytes, mut remote) = (vec![0; BLOCK], 0);
    for _ in 0..nodes.count() {
        let arrival = inbox.wait()?;
        let from = arrival.range().start / BLOCK;
        inbox.read(arrival.range().start, &mut bytes)?;
        if checksum(&bytes) != arrival.word() || bytes != block(from, nodes.id()) {
            return Err(Error::other(format!("node {from}'s block is damaged")));
        }
        remote += usize::from(arrival.sender().is_remote());
    }
    sends.iter_mut().try_for_each(|send| send.wait())?;

    // A node stays until every other has said that it needs nothing more of it.
    senders.iter().try_for_each(|sender| sender.notify(0, &[], 0))?;
    (0..nodes.count()).try_for_each(|_| receipts.wait().map(drop))?;
    println!("node {} checked {} blocks, {remote} from other hosts", nodes.id(), nodes.count());
    Ok(())
}
