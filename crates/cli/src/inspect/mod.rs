//! Finding the pages of running processes, which every operator's command starts with.

mod addresses;
pub mod diag;
mod files;
mod groups;
pub mod processes;
mod sample;
mod service;

use std::collections::HashSet;
use std::io::{self, ErrorKind};

use tollfree_observe::group::Group;
use tollfree_observe::{Found, Page, Sockets};

pub use self::addresses::{Addresses, Ends};
pub use self::files::OpenFiles;
pub use self::groups::{GroupSample, PoolSample, spell_cpus, spell_wait};
use self::processes::{is_launched, pids};
pub use self::sample::Sample;
pub use self::service::{Names, Service};
use crate::text;

/// A process, and the pages that it has.
pub struct Target {
    pub pid: u32,
    pub name: String,
    pub files: OpenFiles,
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
        let (name, files) = (processes::name(pid)?, OpenFiles::of(pid)?);
        let memfds = || files.memfds.iter().map(|fd| Ok(format!("/proc/{pid}/fd/{fd}").into()));
        let (sockets, mut groups) = (Page::find_among(memfds())?, Page::<Group>::find_among(memfds())?);
        groups.retain(|group| !group.page.clients().is_empty());
        Ok(Self { pid, name, files, sockets, groups })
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
    if processes::stat(pid).is_some_and(|stat| stat.state == 'Z' && stat.num_threads == 1) {
        return Err(io::Error::new(ErrorKind::NotFound, format!("process {pid} has ended")));
    }
    for descendant in if alone { Vec::new() } else { processes::with_descendants(&[pid]).split_off(1) } {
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
