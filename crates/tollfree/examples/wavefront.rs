//! The edit distance between two texts, on two clients.
//!
//! Bands of rows are dealt to the clients in turn. Each works across the table a tile at a time, as soon as a flag brings
//! it the bottom edge of the tile above. The sequential mode runs the same code, and must agree.

#![allow(unsafe_code)] // `Group::run`.

use std::io::{Error, Result};

use tollfree::sync::Flag;
use tollfree::{Chunks, Group, parallel_for, scope, sequentially};

const LENGTH: usize = 768;
const TILE: usize = 64;
const TILES: usize = LENGTH / TILE;

/// Takes a tile's top edge, with its corner, and its left edge. Leaves the bottom and right edges in their places.
fn fill_tile(top: &mut [usize], left: &mut [usize], across: &[u8], down: &[u8]) {
    for (side, letter) in left.iter_mut().zip(down) {
        let mut diagonal = std::mem::replace(&mut top[0], *side);
        for (column, other) in (1..).zip(across) {
            let cost = (diagonal + usize::from(letter != other)).min(top[column].min(top[column - 1]) + 1);
            diagonal = std::mem::replace(&mut top[column], cost);
        }
        *side = top[across.len()];
    }
}

fn distance(across: &[u8], down: &[u8]) -> Result<usize> {
    let bottoms: [[Flag<Vec<usize>>; TILES]; TILES] = Default::default();
    let mut side: Vec<_> = (1..=LENGTH).collect();
    // If a band fails, the loop cancels the waits of the others.
    parallel_for(&mut side, Chunks::Cyclic(TILE), |row, left| {
        for (tile, letters) in across.chunks(TILE).enumerate() {
            let mut edge = match (row / TILE).checked_sub(1) {
                Some(above) => bottoms[above][tile].wait()?.clone(),
                None => (tile * TILE..=(tile + 1) * TILE).collect(),
            };
            fill_tile(&mut edge, left, letters, &down[row..][..TILE]);
            bottoms[row / TILE][tile].set(edge)?;
        }
        Ok(())
    })?;
    Ok(side[LENGTH - 1])
}

/// Fills `text`, with a mark in each place that `stray` picks.
fn write(text: &mut [u8], stray: impl Fn(usize) -> bool) -> Result<()> {
    for (place, letter) in text.iter_mut().enumerate() {
        *letter = if stray(place) { b'?' } else { b'a' + (place * place % 23) as u8 };
    }
    Ok(())
}

fn compare() -> Result<()> {
    let (mut across, mut down) = ([0; LENGTH], [0; LENGTH]);
    scope(|scope| {
        scope.spawn(|| write(&mut across, |_| false))?;
        scope.spawn(|| write(&mut down, |place| place % 10 == 0))
    })?;
    let (parallel, sequential) = (distance(&across, &down)?, sequentially(|| distance(&across, &down))?);
    println!("{parallel} edits in parallel, and {sequential} in sequence");
    // Each stray mark takes one.
    if [parallel, sequential] == [LENGTH.div_ceil(10); 2] { Ok(()) } else { Err(Error::other("that is wrong")) }
}

fn main() -> Result<()> {
    // Client 1 has nothing of its own to do, and stays for the loop.
    // SAFETY: no fiber waits while a thread-local refers to its stack.
    let results = unsafe { Group::new().clients(2).run(|client| if client == 0 { compare() } else { Ok(()) }) }?;
    results.into_iter().collect()
}
