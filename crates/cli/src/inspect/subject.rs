//! What an operator names on the command line: a process, a unit, a container or a program.

use std::collections::BTreeMap;
use std::fmt;
use std::io::{self, ErrorKind};

use super::processes;
use super::service::{Names, Service};
use crate::text::printable;

/// The kernel keeps this many bytes of a process's name.
const LONGEST_NAME: usize = 15;
/// A container's id may be cut to this many digits, as its engine does.
const SHORT_ID: usize = 12;

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Subject {
    Pid(u32),
    Name(String),
}

impl Subject {
    /// The word for it in the help.
    pub const SPELLING: &str = "PID|UNIT|CONTAINER|PROGRAM";

    pub fn parse(text: &str) -> Result<Self, &'static str> {
        let text = text.trim();
        let is_numeric = text.bytes().all(|byte| byte.is_ascii_digit() || b"+-, \n".contains(&byte));
        match text.parse() {
            Ok(pid @ 1..) if text.len() < SHORT_ID => Ok(Self::Pid(pid)),
            _ if !is_numeric || (text.len() >= SHORT_ID && text.bytes().all(|byte| byte.is_ascii_digit())) => {
                Ok(Self::Name(text.into()))
            }
            _ => Err("write one process id, or the name of a unit, a container or a program"),
        }
    }

    /// Its processes and, unless it is wanted `alone`, their descendants. Each comes after its parent.
    pub fn pids(&self, alone: bool) -> io::Result<Vec<u32>> {
        let named = match self {
            Self::Pid(pid) => vec![*pid],
            Self::Name(name) => find(name)?,
        };
        Ok(if alone { named } else { processes::with_descendants(&named) })
    }
}

impl fmt::Display for Subject {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Pid(pid) => pid.fmt(out),
            Self::Name(name) => printable(name).fmt(out),
        }
    }
}

/// A unit or a container comes before the programs that have its name.
fn find(name: &str) -> io::Result<Vec<u32>> {
    let (mut services, mut names) = (BTreeMap::<_, Vec<_>>::new(), Names::default());
    let pids = Vec::from_iter(processes::pids());
    for (service, pid) in pids.iter().filter_map(|&pid| Some((Service::of(pid)?, pid))) {
        services.entry(service).or_default().push(pid);
    }
    services.retain(|service, _| match service {
        Service::Unit { name: unit, .. } => unit == name || unit.strip_suffix(".service") == Some(name),
        Service::Container { id, .. } => (name.len() >= SHORT_ID && id.starts_with(name)) || names.of(service) == name,
    });
    let exact = |service: &Service| match service {
        Service::Unit { name, .. } => printable(name),
        Service::Container { id, .. } => id[..SHORT_ID].into(),
    };
    let mut spellings = Vec::from_iter(services.keys().map(exact));
    spellings.dedup();
    if spellings.len() > 1 {
        return Err(io::Error::other(format!("'{}' is ambiguous: write {}", printable(name), spellings.join(" or "))));
    }
    let is_program = |&pid: &u32| {
        let is_named = |own: String| own == name || (own.len() == LONGEST_NAME && name.starts_with(&own));
        processes::name(pid).is_ok_and(is_named)
            || processes::program(pid)
                .is_some_and(|path| path.as_os_str() == name || path.file_name() == Some(name.as_ref()))
    };
    let found: Vec<_> = match services.is_empty() {
        true => pids.into_iter().filter(is_program).collect(),
        false => services.into_values().flatten().collect(),
    };
    if found.is_empty() {
        let problem = format!("no unit, container or program named '{}' is running", printable(name));
        return Err(io::Error::new(ErrorKind::NotFound, problem));
    }
    Ok(found)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_number_is_a_process_unless_it_is_as_long_as_a_containers_id() {
        assert_eq!(Subject::parse(" 42\n"), Ok(Subject::Pid(42)));
        for name in ["redis-server", "php-fpm8.2", "000000000042", "123456789012"] {
            assert_eq!(Subject::parse(name), Ok(Subject::Name(name.into())));
        }
        for text in ["41 42", "41\n42", "41,42", "0", "-1", ""] {
            assert!(Subject::parse(text).unwrap_err().contains("one process id"), "{text}");
        }
    }
}
