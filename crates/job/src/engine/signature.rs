//! The arguments of a collective that all its nodes must agree on, packed into one word.
//!
//! ```text
//!  | after a failure: 1 bit | length: 38 | root: 16 | type: 3 | reduction: 3 | collective: 3 |
//! ```

use std::io::ErrorKind;

use crate::cause::Cause;

#[derive(Clone, Copy)]
pub enum Collective {
    Barrier,
    Broadcast,
    Reduce,
    AllReduce,
    Gather,
    AllToAll,
}

/// The team's last collective failed on this node.
pub const AFTER_FAILURE: u64 = 1 << 63;

/// In the order of `Reduction`'s variants, and of each `Number`'s code.
const REDUCTIONS: [&str; 8] = ["sum", "product", "minimum", "maximum", "and", "or", "xor", "?"];
const TYPES: [&str; 8] = ["u8", "i32", "u32", "i64", "u64", "f32", "f64", "?"];

#[inline]
pub fn of(collective: Collective, [reduction, number]: [u8; 2], root: usize, len: usize) -> u64 {
    collective as u64
        | u64::from(reduction) << 3
        | u64::from(number) << 6
        | (root as u64 & 0xffff) << 9
        | (len as u64) << 25 & !AFTER_FAILURE
}

fn describe(signature: u64) -> String {
    let (reduction, number) = (REDUCTIONS[signature as usize >> 3 & 7], TYPES[signature as usize >> 6 & 7]);
    let (root, len) = (signature >> 9 & 0xffff, signature >> 25);
    match signature & 7 {
        0 => "a barrier".to_owned(),
        1 => format!("a broadcast of {len} bytes from node {root}"),
        2 => format!("a reduce ({reduction}) of {len} {number} to node {root}"),
        3 => format!("an all-reduce ({reduction}) of {len} {number}"),
        4 => format!("a gather of {len} bytes each to node {root}"),
        _ => format!("an all-to-all of {len} bytes"),
    }
}

/// Each argument is a node and its signature.
#[cold]
pub fn mismatch((own, ours): (usize, u64), (other, theirs): (usize, u64)) -> Cause {
    if (ours ^ theirs) & AFTER_FAILURE != 0 {
        let [failed, finished] = if ours & AFTER_FAILURE != 0 { [own, other] } else { [other, own] };
        let what = format!("failed in the team's last collective, which node {finished} had finished");
        return Cause::new(ErrorKind::InvalidInput, failed, what);
    }
    let [ours, theirs] = [ours, theirs].map(|signature| signature & !AFTER_FAILURE);
    let what = format!("called {}, but node {own} called {}", describe(theirs), describe(ours));
    Cause::new(ErrorKind::InvalidInput, other, what)
}
