//! The spelling of a change.

use std::fmt;
use std::ops::RangeInclusive;
use std::str::FromStr;
use std::time::Duration;

use tollfree_observe::group::Wait;
use tollfree_stream::settings;

use crate::inspect::{spell_cpus, spell_wait};
use crate::text;

#[derive(Clone, Debug, PartialEq)]
pub enum Change {
    Off(bool),
    Spin(bool),
    /// A setting of the pools that `GROUP` or `GROUP.SET` names.
    Pool(String, Setting),
}

#[derive(Clone, Debug, PartialEq)]
pub enum Setting {
    Wait(Wait),
    Concurrency(u32),
    Nice(i32),
    Cpus(Vec<usize>),
}

impl Change {
    /// A group's name may hold anything, so this reads from the right.
    pub fn parse(text: &str) -> Result<Self, String> {
        let (key, value) = text.rsplit_once('=').map_or((text, None), |(key, value)| (key, Some(value.trim())));
        let (path, key) = key.rsplit_once('.').map_or((None, key), |(path, key)| (Some(path.to_owned()), key));
        Ok(match (path, key.trim().to_lowercase().as_str(), value) {
            (None, "off", None) => Self::Off(true),
            (None, "on", None) => Self::Off(false),
            (None, "spin", Some(value)) => {
                Self::Spin(settings::parse_spin(value.as_bytes()).map_err(|why| why.to_string())?)
            }
            (Some(path), "wait", Some(value)) => Self::Pool(path, Setting::Wait(wait(value)?)),
            (Some(path), "concurrency", Some(value)) => {
                Self::Pool(path, Setting::Concurrency(number(value, 1..=65_536)?))
            }
            (Some(path), "nice", Some(value)) => Self::Pool(path, Setting::Nice(number(value, -20..=19)?)),
            (Some(path), "cpus", Some(value)) => Self::Pool(path, Setting::Cpus(cpus(value)?)),
            _ => return Err("write off, on, spin=auto|off, GROUP.wait=MODE, or GROUP.SET.KEY=VALUE".into()),
        })
    }
}

impl fmt::Display for Change {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Off(off) => out.write_str(if *off { "off" } else { "on" }),
            Self::Spin(spin) => out.write_str(if *spin { "spin=auto" } else { "spin=off" }),
            Self::Pool(path, Setting::Wait(wait)) => write!(out, "{path}.wait={}", spell_wait(*wait)),
            Self::Pool(path, Setting::Concurrency(limit)) => write!(out, "{path}.concurrency={limit}"),
            Self::Pool(path, Setting::Nice(nice)) => write!(out, "{path}.nice={nice}"),
            Self::Pool(path, Setting::Cpus(cpus)) => write!(out, "{path}.cpus={}", spell_cpus(cpus)),
        }
    }
}

fn number<T: FromStr + PartialOrd + fmt::Display>(text: &str, range: RangeInclusive<T>) -> Result<T, String> {
    let problem = || format!("write a whole number from {} to {}", range.start(), range.end());
    text.trim().parse().ok().filter(|number| range.contains(number)).ok_or_else(problem)
}

fn wait(text: &str) -> Result<Wait, String> {
    let time = |text| {
        match text::parse_time(text)? {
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

fn cpus(text: &str) -> Result<Vec<usize>, String> {
    if text.eq_ignore_ascii_case("any") {
        return Ok(Vec::new());
    }
    let mut cpus = Vec::new();
    for part in text.split(',') {
        let (first, last) = part.split_once('-').unwrap_or((part, part));
        let first = number(first, 0..=1023)?;
        cpus.extend(first..=number(last, first..=1023)?);
    }
    cpus.sort_unstable();
    cpus.dedup();
    Ok(cpus)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_spelling_comes_back_in_its_plain_form() {
        for (given, plain) in [
            ("OFF", "off"),
            ("spin = Auto", "spin=auto"),
            ("web.wait=some: 32 :0.25ms", "web.wait=some:32:250us"),
            ("a.b=c.file.Wait=ALL:1s", "a.b=c.file.wait=all:1000000us"),
            ("web.blocking.cpus=3, 0-2,1", "web.blocking.cpus=0,1,2,3"),
            ("web.file.nice=+5", "web.file.nice=5"),
        ] {
            assert_eq!(Change::parse(given).unwrap().to_string(), plain);
            assert_eq!(Change::parse(plain), Change::parse(given));
        }
    }

    #[test]
    fn what_is_ambiguous_or_out_of_range_is_refused() {
        let values =
            ["wait=some:32:250", "wait=some:0:1ms", "wait=all:5ns", "nice=20", "concurrency=0", "cpus=3-1", "cpus="];
        for given in
            values.map(|value| format!("web.{value}")).into_iter().chain(["off=1", "wait=any", ""].map(String::from))
        {
            assert!(Change::parse(&given).is_err(), "{given}");
        }
    }
}
