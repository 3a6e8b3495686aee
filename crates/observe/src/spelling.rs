//! How a group's settings are written, for `tollfree ctl` and `tollfree_group_set` alike. An error says what to write.

use std::ops::RangeInclusive;
use std::prelude::rust_2024::*;
use std::str::FromStr;
use std::time::Duration;
use std::{fmt, format};

use crate::group::Wait;

/// Reads a length of time that has a unit, such as `250us` or `1.5s`.
pub fn parse_time(text: &str) -> Result<Duration, String> {
    let spelled = text.trim().replace(['µ', 'μ'], "u");
    // To humantime a capital M is a month.
    humantime::parse_duration(&spelled.to_lowercase())
        .map_err(|_| "write a number and a unit, such as 250us or 2s".into())
}

/// Reads a whole number that must lie in `range`.
pub fn number<T: FromStr + PartialOrd + fmt::Display>(text: &str, range: RangeInclusive<T>) -> Result<T, String> {
    let problem = || format!("write a whole number from {} to {}", range.start(), range.end());
    text.trim().parse().ok().filter(|number| range.contains(number)).ok_or_else(problem)
}

/// Reads a wait mode, such as `any` or `some:32:250us`.
pub fn wait(text: &str) -> Result<Wait, String> {
    let time = |text| {
        match parse_time(text)? {
            time if time > Wait::LONGEST || time.subsec_nanos() % 1000 != 0 => {
                Err("write whole microseconds, up to 12 days")
            }
            time => Ok(time),
        }
        .map_err(String::from)
    };
    Ok(match text.to_lowercase().split(':').map(str::trim).collect::<Vec<_>>()[..] {
        ["adaptive"] => Wait::Adaptive,
        ["none"] => Wait::None,
        ["any"] => Wait::Some(1, Duration::ZERO),
        ["some", count, limit] => Wait::Some(number(count, 1..=Wait::ALL - 1)?, time(limit)?),
        ["all", limit] => Wait::Some(Wait::ALL, time(limit)?),
        _ => return Err("write adaptive, none, any, some:COUNT:TIME or all:TIME".into()),
    })
}

/// Reads a list such as `0,2-3`. The list for `any` is empty.
pub fn cpus(text: &str) -> Result<Vec<usize>, String> {
    if text.eq_ignore_ascii_case("any") {
        return Ok(Vec::new());
    }
    let cpu = |text, least| number(text, least..=1023).map_err(|_| "write CPUs from 0 to 1023, such as 0,2-3, or any");
    let mut cpus = Vec::new();
    for part in text.split(',') {
        let (first, last) = part.split_once('-').unwrap_or((part, part));
        let first = cpu(first, 0)?;
        cpus.extend(first..=cpu(last, first)?);
    }
    cpus.sort_unstable();
    cpus.dedup();
    Ok(cpus)
}
