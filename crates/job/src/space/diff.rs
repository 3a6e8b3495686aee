//! The bytes in which a page differs from its twin.
//!
//! ```text
//!  a run: | first word: 2 bytes | words: 2 bytes | for each: a bit for each byte that has changed, and its 8 bytes |
//! ```
//!
//! Only the bytes that have changed are written at the home, so two nodes may write neighbouring bytes.

use std::io::Result;

use tollfree_shm::window::Window;

use crate::words;

/// Appends the runs in which `page` differs from `twin`.
pub fn encode(page: &[u8], twin: &[u8], out: &mut Vec<u8>) {
    let (page, twin) = (page.as_chunks::<8>().0, twin.as_chunks::<8>().0);
    let mut next = 0;
    while let Some(first) = (next..page.len()).find(|&index| page[index] != twin[index]) {
        next = (first..page.len()).find(|&index| page[index] == twin[index]).unwrap_or(page.len());
        out.extend([first as u16, (next - first) as u16].map(u16::to_le_bytes).as_flattened());
        for (new, old) in page[first..next].iter().zip(&twin[first..next]) {
            out.push((0..8).fold(0, |mask, byte| mask | u8::from(new[byte] != old[byte]) << byte));
            out.extend(new);
        }
    }
}

pub fn apply(mut diff: &[u8], page: Window<'_>) -> Result<()> {
    while let Some((&[a, b, c, d], rest)) = diff.split_first_chunk() {
        let [first, count] = [[a, b], [c, d]].map(|bytes| usize::from(u16::from_le_bytes(bytes)));
        let (run, place) = rest.get(..9 * count).zip(page.part(8 * first, 8 * count)).ok_or_else(words::garbage)?;
        for (index, [mask, new @ ..]) in run.as_chunks::<9>().0.iter().enumerate() {
            let word = place.skip(8 * index);
            if *mask == u8::MAX {
                word.write(new);
            } else {
                (0..8).filter(|byte| mask >> byte & 1 == 1).for_each(|byte| word.skip(byte).write(&new[byte..=byte]));
            }
        }
        diff = &rest[run.len()..];
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_diff_writes_exactly_the_bytes_that_changed() {
        let (twin, mut page, mut home, mut diff) = ([1; 64], [1; 64], [7; 64], Vec::new());
        let changed = [0, 3, 8, 9, 10, 11, 12, 13, 14, 15, 40, 63];
        changed.iter().for_each(|&index| page[index] = 2);
        encode(&page, &twin, &mut diff);
        apply(&diff, Window::over(&mut home)).unwrap();
        assert_eq!(home, std::array::from_fn(|index| if changed.contains(&index) { 2 } else { 7 }));
        assert!(apply(&diff, Window::over(&mut [0; 56])).is_err());
    }
}
