//! Finding the pages of running processes, which every operator's command starts with.

mod addresses;
pub mod diag;
mod files;
mod gateways;
mod groups;
pub mod processes;
mod sample;
mod service;
mod subject;

use std::collections::HashSet;
use std::io::{self, ErrorKind};

use tollfree_observe::group::Group;
use tollfree_observe::{Found, Page, Sockets};

pub use self::addresses::{Addresses, Ends, is_on_this_host};
pub use self::files::OpenFiles;
pub use self::gateways::{Gateway, link_id};
pub use self::groups::{GroupSample, PoolSample, routed, spell_cpus, spell_wait};
use self::processes::{is_launched, pids};
pub use self::sample::Sample;
pub use self::service::{Names, Service};
pub use self::subject::Subject;
use crate::{failure, text};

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
            // While a process is being reaped, the kernel answers with ESRCH or EACCES.
            let kind =
                if processes::stat(pid).is_none_or(|it| it.state == 'X') { ErrorKind::NotFound } else { error.kind() };
            let problem = match kind {
                ErrorKind::NotFound => format!("there is no process {pid}"),
                ErrorKind::PermissionDenied => {
                    format!("you may not inspect process {pid}: try as root, or as its user if it has not changed user")
                }
                _ => format!("process {pid}: {error}"),
            };
            io::Error::new(kind, problem)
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

/// The processes of a subject that may be inspected, with pages or without. There is at least one.
pub fn open_all(subject: &Subject, alone: bool) -> io::Result<Vec<Target>> {
    let (mut targets, mut errors) = (Vec::new(), Vec::new());
    let pids = subject.pids(alone)?;
    for (outcome, &pid) in processes::ask_each(&pids, Target::open).into_iter().zip(&pids) {
        let has_ended = || processes::stat(pid).is_some_and(|stat| stat.state == 'Z' && stat.num_threads == 1);
        match outcome {
            Ok(_) if *subject == Subject::Pid(pid) && has_ended() => {
                return Err(io::Error::new(ErrorKind::NotFound, format!("process {pid} has ended")));
            }
            Ok(target) => targets.push(target),
            Err(error) if *subject == Subject::Pid(pid) => return Err(error),
            Err(error) => errors.extend((error.kind() != ErrorKind::NotFound).then_some(error)),
        }
    }
    if targets.is_empty() {
        return Err(errors
            .pop()
            .unwrap_or_else(|| io::Error::new(ErrorKind::NotFound, format!("{subject} has ended"))));
    }
    errors.iter().for_each(|error| failure::warn(format_args!("left out: {error}")));
    Ok(targets)
}

/// The processes that have pages. One that several hold, after a `fork`, is the first's.
pub fn owners(targets: impl IntoIterator<Item = Target>) -> Vec<Target> {
    let mut seen = HashSet::new();
    let own_pages = |mut target: Target| {
        target.sockets.retain(|found| seen.insert(found.inode));
        target.groups.retain(|found| seen.insert(found.inode));
        target
    };
    targets.into_iter().map(own_pages).filter(Target::has_pages).collect()
}

/// The processes of a subject that have pages. It is an error if there are none.
pub fn in_use(subject: &Subject, alone: bool) -> io::Result<Vec<Target>> {
    let targets = open_all(subject, alone)?;
    if targets.iter().any(Target::has_pages) { Ok(owners(targets)) } else { Err(not_in_use(&targets[0])) }
}

/// The error for a process that has no pages.
pub fn not_in_use(target: &Target) -> io::Error {
    let why = match is_launched(target.pid) {
        true => "is launched, but keeps no counters, as it does from its first use of a socket",
        false => "does not use tollfree",
    };
    io::Error::other(format!("{} {why}: try 'tollfree doctor {}'", target.title(), target.pid))
}

/// Every process that this user may inspect, and the errors of those whose pages are of another version.
pub fn open_host() -> (Vec<Target>, Vec<io::Error>) {
    let (mut targets, mut errors) = (Vec::new(), Vec::new());
    for outcome in processes::ask_each(&Vec::from_iter(pids()), Target::open) {
        match outcome {
            Ok(target) => targets.push(target),
            Err(error) => errors.extend((error.kind() == ErrorKind::InvalidData).then_some(error)),
        }
    }
    (targets, errors)
}

/// Every process that has pages and that this user may inspect.
pub fn everything() -> Vec<Target> {
    owners(open_host().0)
}

/// The process that holds the far end of a connection with these `ends`, and its number for it, if this user can see both.
pub fn far_end(pid: u32, fd: i32, ends: &Ends) -> Option<(Target, i32)> {
    let inode = if let Some((near, far)) = ends.tcp() {
        addresses::find_tcp(pid, far, near)?
    } else {
        let own = OpenFiles::of(pid).ok()?.socket(fd)?;
        diag::Diag::open(pid).ok()?.unix().ok()?.into_iter().find(|socket| socket.inode == own)?.peer
    };
    let held =
        |pid| OpenFiles::of(pid).ok()?.sockets.into_iter().find(|&(_, held)| held == inode).map(|(fd, _)| (pid, fd));
    // Of several holders, the youngest is likely to be the worker.
    let (pid, fd) = processes::ask_each(&Vec::from_iter(pids()), held).into_iter().flatten().last()?;
    Some((Target::open(pid).ok()?, fd))
}
