//! Host lists.

use std::fmt;
use std::iter::repeat_n;
use std::net::Ipv6Addr;

/// As many as can call node 0 at once.
const MOST: usize = 1024;

/// What ssh takes as a destination.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Host {
    user: Option<String>,
    pub name: String,
}

impl Host {
    fn parse(text: &str) -> Result<Self, String> {
        let (user, name) = text.rsplit_once('@').map_or((None, text), |(user, name)| (Some(user), name));
        // ssh would take a word that starts with a hyphen for an option.
        let is_plain = |word: &str| {
            !word.is_empty()
                && !word.starts_with('-')
                && word.chars().all(|letter| letter.is_ascii_alphanumeric() || "._-@".contains(letter))
        };
        let bare = name.strip_prefix('[').and_then(|name| name.strip_suffix(']')).unwrap_or(name);
        let is_ipv6 = bare.parse::<Ipv6Addr>().is_ok();
        if user.is_none_or(is_plain) && (is_ipv6 || is_plain(name)) {
            return Ok(Self { user: user.map(Into::into), name: bare.into() });
        }
        let hint = match name.contains(':') {
            true => "; give a port for ssh with --ssh, and several nodes by repeating the host",
            false => "",
        };
        Err(format!("{text:?} is not HOST or USER@HOST{hint}"))
    }
}

impl fmt::Display for Host {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.user.iter().try_for_each(|user| write!(out, "{user}@"))?;
        out.write_str(&self.name)
    }
}

/// Hosts with commas or white space between them.
pub fn parse_list(text: &str) -> Result<Vec<Host>, String> {
    let words = text.split(|letter: char| letter == ',' || letter.is_whitespace()).filter(|word| !word.is_empty());
    counted(words.map(Host::parse).collect::<Result<_, _>>()?)
}

/// The part of Open MPI's format that says where nodes go: a host on each line, `slots=N`, and comments after `#`.
pub fn parse_file(text: &str) -> Result<Vec<Host>, String> {
    let mut hosts = Vec::new();
    for (number, line) in (1..).zip(text.trim_start_matches('\u{feff}').replace("\r\n", "\n").split(['\r', '\n'])) {
        let mut words = line.split('#').next().unwrap_or_default().split_whitespace();
        let Some(host) = words.next() else { continue };
        let (host, slots) = Host::parse(host)
            .and_then(|host| Ok((host, slots(words)?)))
            .map_err(|problem| format!("line {number}: {problem}"))?;
        hosts.extend(repeat_n(host, slots));
    }
    counted(hosts)
}

fn slots<'a>(mut words: impl Iterator<Item = &'a str>) -> Result<usize, String> {
    words.try_fold(1, |slots, word| match word.split_once('=') {
        Some(("slots", count)) => {
            let count = count.parse().ok().filter(|count| (1..=MOST).contains(count));
            count.ok_or_else(|| format!("{word:?} must give a number from 1 to {MOST}"))
        }
        Some(("max_slots" | "max-slots", _)) => Ok(slots),
        _ => Err(format!("only slots=N may follow a host, not {word:?}")),
    })
}

fn counted(hosts: Vec<Host>) -> Result<Vec<Host>, String> {
    match hosts.len() {
        0 => Err("there is no host".into()),
        1..=MOST => Ok(hosts),
        count => Err(format!("a job has at most {MOST} nodes, not {count}")),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn spelled(hosts: Result<Vec<Host>, String>) -> String {
        hosts.map_or_else(|problem| problem, |hosts| hosts.iter().map(|host| format!("{host};")).collect())
    }

    #[test]
    fn a_list_takes_users_addresses_and_loose_commas() {
        assert_eq!(spelled(parse_list(" a, me@b.c,,[fd00::1]\n10.0.0.1,")), "a;me@b.c;fd00::1;10.0.0.1;");
    }

    #[test]
    fn a_file_takes_slots_comments_and_what_windows_adds() {
        assert_eq!(spelled(parse_file("\u{feff}# rack 1\r\n\r\n a\tslots=2 max_slots=4 # big\rb\r\n")), "a;a;b;");
    }

    #[test]
    fn anything_else_is_named_with_its_line() {
        for (text, problem) in [
            ("a\n-oProxyCommand=x", "line 2: \"-oProxyCommand=x\" is not HOST"),
            ("-l@a", "is not HOST"),
            ("node[1-4]", "is not HOST"),
            ("a:4", "by repeating the host"),
            ("a b", "only slots=N may follow a host, not \"b\""),
            ("a slots=0", "from 1 to 1024"),
            ("a slots=1024\nb", "at most 1024 nodes, not 1025"),
            ("# a", "there is no host"),
        ] {
            assert!(spelled(parse_file(text)).contains(problem), "{text:?}: {}", spelled(parse_file(text)));
        }
    }
}
