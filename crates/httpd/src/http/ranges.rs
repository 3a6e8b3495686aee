//! The `Range` field.

use std::ops::Range;

use super::request::{items, number};

const MAX_RANGES: usize = 16;

/// The parts that `field` asks for and that exist in a file of `len` bytes, which may be none.
///
/// `None` means that the field is to be ignored: it is malformed, or would cost more than the whole file.
pub fn select(field: &str, len: u64) -> Option<Vec<Range<u64>>> {
    let (_, list) = field.split_once('=').filter(|(unit, _)| unit.eq_ignore_ascii_case("bytes"))?;
    let mut ranges =
        items(list.as_bytes()).take(MAX_RANGES + 1).map(|item| one(item, len)).collect::<Option<Vec<_>>>()?;
    if len == 0 || ranges.is_empty() || ranges.len() > MAX_RANGES {
        return None;
    }
    ranges.retain(|range| !range.is_empty());
    ranges.iter().try_fold(len, |left, range| left.checked_sub(range.end - range.start)).map(|_| ranges)
}

fn one(item: &[u8], len: u64) -> Option<Range<u64>> {
    let dash = item.iter().position(|&byte| byte == b'-')?;
    match (&item[..dash], &item[dash + 1..]) {
        ([], suffix) => Some(len.saturating_sub(number(suffix)?)..len),
        (first, []) => Some(number(first)?..len),
        (first, last) => {
            let (first, last) = (number(first)?, number(last)?);
            (first <= last).then(|| first..len.min(last.saturating_add(1)))
        }
    }
}

#[cfg(test)]
proptest::proptest! {
    #[test]
    fn ranges_lie_within_the_file(field in "bytes=(([0-9]{0,2}|9{20})-([0-9]{0,2}|9{20}),){1,4}", len in 0..120_u64) {
        for range in select(&field, len).unwrap_or_default() {
            assert!(range.start < range.end && range.end <= len);
        }
    }
}
