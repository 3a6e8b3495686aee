//! Finding the pages of running processes, which every operator's command starts with.

mod addresses;
mod groups;
mod sample;

use std::collections::{HashMap, HashSet};
use std::ffi::OsStr;
use std::fs;
use std::io::{self, ErrorKind};

use procfs::process::{Process, all_processes};
use tollfree_observe::group::Group;
use tollfree_observe::{Found, Page, Sockets};
use tollfree_startup::environment::LIBRARY_VARIABLE;

pub use self::addresses::{Addresses, Ends};
pub use self::groups::{GroupSample, PoolSample, spell_cpus, spell_wait};
pub use self::sample::Sample;
use crate::text;

/// A process, and the pages that it has.
pub struct Target {
    pub pid: u32,
    pub name: String,
    pub sockets: Vec<Found<Sockets>>,
    pub groups: Vec<Found<Group>>,
}

impl Target {
    /// Opens one process. The error says what an operator can do about it.
    pub fn open(pid: u32) -> io::Result<Self> {
        Self::find(pid).map_err(|error| {
            let problem = match error.kind() {
                ErrorKind::NotFound => format!("there is no process {pid}"),
                ErrorKind::PermissionDenied => {
                    format!("you may not inspect process {pid}: try as root, or as its user if it has not changed user")
                }
                _ => format!("process {pid}: {error}"),
            };
            io::Error::new(error.kind(), problem)
        })
    }

    fn find(pid: u32) -> io::Result<Self> {
        let name = fs::read(format!("/proc/{pid}/comm"))?;
        let name = String::from_utf8_lossy(name.strip_suffix(b"\n").unwrap_or(&name)).into_owned();
        let mut groups = Page::<Group>::find(pid)?;
        groups.retain(|group| !group.page.clients().is_empty());
        Ok(Self { pid, name, sockets: Page::find(pid)?, groups })
    }

    pub fn has_pages(&self) -> bool {
        !self.sockets.is_empty() || !self.groups.is_empty()
    }

    /// The process's name and number, for a message.
    pub fn title(&self) -> String {
        text::title(&self.name, self.pid)
    }
}

/// A process and, unless it is wanted `alone`, its descendants: those of them that have pages.
pub fn family(pid: u32, alone: bool) -> io::Result<Vec<Target>> {
    let mut targets = vec![Target::open(pid)?];
    if Process::new(pid as i32)
        .and_then(|process| process.stat())
        .is_ok_and(|stat| stat.state == 'Z' && stat.num_threads == 1)
    {
        return Err(io::Error::new(ErrorKind::NotFound, format!("process {pid} has ended")));
    }
    for descendant in if alone { Vec::new() } else { descendants(pid) } {
        match Target::open(descendant) {
            Ok(target) => targets.push(target),
            Err(error) if error.kind() == ErrorKind::NotFound => {}
            Err(error) => eprintln!("tollfree: left out: {error}"),
        }
    }
    Ok(owners(targets.into_iter()))
}

/// The processes that have pages. One that several hold, after a `fork`, is the first's.
fn owners(targets: impl Iterator<Item = Target>) -> Vec<Target> {
    let mut seen = HashSet::new();
    let own_pages = |mut target: Target| {
        target.sockets.retain(|found| seen.insert(found.inode));
        target.groups.retain(|found| seen.insert(found.inode));
        target
    };
    targets.map(own_pages).filter(Target::has_pages).collect()
}

/// Like [`family`], but it is an error if there are none.
pub fn family_in_use(pid: u32, alone: bool) -> io::Result<Vec<Target>> {
    let targets = family(pid, alone)?;
    if targets.is_empty() {
        let why = match is_launched(pid) {
            true => "has the library loaded, but keeps no counters",
            false => "does not use tollfree",
        };
        return Err(io::Error::other(format!("{} {why}: try 'tollfree doctor {pid}'", Target::open(pid)?.title())));
    }
    Ok(targets)
}

/// Every process that has pages and that this user may inspect.
pub fn everything() -> Vec<Target> {
    owners(pids().filter_map(|pid| Target::open(pid).ok()))
}

/// Whether a process has the library or the image, which may have been mapped from the command's own file.
pub fn is_launched(pid: u32) -> bool {
    let maps = String::from_utf8_lossy(&fs::read(format!("/proc/{pid}/maps")).unwrap_or_default()).into_owned();
    let named = || procfs::process::Process::new(pid as i32).ok()?.environ().ok()?.remove(OsStr::new(LIBRARY_VARIABLE));
    maps.contains("/libtollfree") || named().is_some_and(|path| maps.contains(&*path.to_string_lossy()))
}

pub fn pids() -> impl Iterator<Item = u32> {
    all_processes().into_iter().flatten().flatten().map(|process| process.pid as u32)
}

fn descendants(ancestor: u32) -> Vec<u32> {
    let mut children: HashMap<u32, Vec<u32>> = HashMap::new();
    for stat in all_processes().into_iter().flatten().flatten().filter_map(|process| process.stat().ok()) {
        children.entry(stat.ppid as u32).or_default().push(stat.pid as u32);
    }
    let (mut found, mut next) = (vec![ancestor], 0);
    while let Some(parent) = found.get(next) {
        found.extend(children.remove(parent).unwrap_or_default());
        next += 1;
    }
    found.split_off(1)
}
