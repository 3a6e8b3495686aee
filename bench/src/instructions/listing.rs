//! The instructions of one call, in order and by function, for whoever has to explain a count.

use std::collections::BTreeMap;
use std::fmt::Write;
use std::{fs, process::Command};

use anyhow::Result;

use crate::harness::Program;

/// `maps` is the text of the process's `/proc/PID/maps`.
pub fn describe(instructions: &[u64], maps: &str) -> Result<String> {
    let places: Vec<_> = instructions.iter().map(|&address| locate(address, maps).unwrap_or(("?", address))).collect();
    let mut lines = String::new();
    let mut totals = BTreeMap::<String, usize>::new();
    for run in places.chunk_by(|one, next| one.0 == next.0) {
        let object = run[0].0;
        let sources = sources(object, run.iter().map(|place| place.1)).unwrap_or_default();
        let name = object.rsplit('/').next().unwrap_or(object);
        for (index, (_, offset)) in run.iter().enumerate() {
            let (function, line) = sources.get(index).map_or(("??", "??"), |(function, line)| (function, line));
            writeln!(lines, "{name}+{offset:#x}  {function}  {line}")?;
            *totals.entry(format!("{function} in {name}")).or_default() += 1;
        }
    }
    let mut totals = Vec::from_iter(totals);
    totals.sort_by_key(|(_, count)| usize::MAX - count);
    let totals: Vec<_> = totals.iter().map(|(function, count)| format!("{count:5}  {function}\n")).collect();
    Ok(format!("{}\n{lines}", totals.concat()))
}

/// The file that is mapped at `address`, and how far that is from the start of the file's first mapping.
fn locate(address: u64, maps: &str) -> Option<(&str, u64)> {
    let mappings = || {
        maps.lines().filter_map(|line| {
            let mut fields = line.split_whitespace();
            let (start, end) = fields.next()?.split_once('-')?;
            Some((u64::from_str_radix(start, 16).ok()?..u64::from_str_radix(end, 16).ok()?, fields.nth(4)?))
        })
    };
    let (_, object) = mappings().find(|(range, _)| range.contains(&address))?;
    let (first, _) = mappings().find(|(_, name)| *name == object)?;
    Some((object, address - first.start))
}

/// The function and the source line of each offset, as far as `addr2line` can tell.
fn sources(object: &str, offsets: impl Iterator<Item = u64>) -> Result<Vec<(String, String)>> {
    let mut command = Command::new(Program { name: "addr2line", package: "binutils" }.find()?);
    command.args(["--functions", "--demangle", "--exe"]).arg(fs::canonicalize(object)?);
    let output = command.args(offsets.map(|offset| format!("{offset:#x}"))).output()?;
    let lines: Vec<_> = std::str::from_utf8(&output.stdout)?.lines().collect();
    Ok(lines.chunks_exact(2).map(|pair| (pair[0].to_owned(), pair[1].to_owned())).collect())
}

#[test]
fn an_offset_counts_from_the_files_first_mapping() {
    let maps = "1000-2000 r--p 0 08:01 7 /a.so\n2000-3000 r-xp 1000 08:01 7 /a.so\n3000-4000 rw-p 0 00:00 0\n";
    assert_eq!(locate(0x2010, maps), Some(("/a.so", 0x1010)));
    assert_eq!(locate(0x3010, maps), None);
}
