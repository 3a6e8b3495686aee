//! The manual stays short enough to look things up in. To add to it, first cut what is said twice or belongs in the code.

use std::fs;
use std::path::Path;

use crate::page::{CHECKOUT, files};

/// The most that the README and the pages under `docs` may have together, as `wc` counts.
const BUDGET: [(&str, usize); 3] = [("lines", 3_100), ("words", 31_654), ("bytes", 179_403)];

#[test]
fn the_manual_keeps_within_its_size() {
    let pages = files(Path::new("docs")).into_iter().filter(|path| path.extension().is_some_and(|it| it == "md"));
    let read = |path| fs::read_to_string(Path::new(CHECKOUT).join(path)).unwrap();
    let text: String = pages.chain(["README.md".into()]).map(read).collect();
    let sizes = [text.lines().count(), text.split_whitespace().count(), text.len()];
    for ((unit, most), size) in BUDGET.into_iter().zip(sizes) {
        assert!(size <= most, "the manual has {size} {unit}, and may have {most}");
    }
}
