//! The spelling of a change.

use std::fmt;

use tollfree_observe::group::Wait;
use tollfree_observe::spelling::{cpus, number, wait};
use tollfree_socket::settings;

use crate::inspect::{spell_cpus, spell_wait};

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
            (Some(_), _, Some(_)) => {
                return Err("the keys of a group or a pool are wait, concurrency, nice and cpus".into());
            }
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
    fn a_refusal_says_what_to_write() {
        assert!(Change::parse("web.file.threads=4").unwrap_err().contains("wait, concurrency, nice and cpus"));
        for given in ["web.cpus=all", "web.cpus=0 1", "web.cpus=1024"] {
            assert!(Change::parse(given).unwrap_err().contains("such as 0,2-3, or any"), "{given}");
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
