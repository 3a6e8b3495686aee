//! Reading the counters of a running group, which may be another process's.

use std::{fs, io};

use tollfree_observe::group::{Client, Count, Group};
use tollfree_observe::{Found, Page};

use crate::error::explain;

/// A running [`Group`](crate::Group), opened by its [name](crate::Group::name) from any process on this host.
///
/// The group takes no part in being read. The kernel lets in only its own user and root, as for `/proc/PID/fd`. Each
/// client brings its figures up to date once in each batch.
#[derive(Debug)]
pub struct Monitor {
    process: u32,
    found: Found<Group>,
}

impl Monitor {
    /// Opens the group with this name. Looking through every process takes some milliseconds.
    ///
    /// # Errors
    ///
    /// `NotFound` if no process that the caller may look at has one, and `InvalidInput` if there are several.
    pub fn open(name: &str) -> io::Result<Self> {
        crate::call::blocking(|| {
            let ids = fs::read_dir("/proc")?.filter_map(|entry| entry.ok()?.file_name().to_str()?.parse().ok());
            only(name, ids.flat_map(|process| Self::all_of(process, name).unwrap_or_default()).collect())
        })
    }

    /// Opens the group with this name in one process.
    ///
    /// # Errors
    ///
    /// As for [`open`](Self::open), and `PermissionDenied` if the caller may not look at that process.
    pub fn open_in(process: u32, name: &str) -> io::Result<Self> {
        let groups = crate::call::blocking(|| Self::all_of(process, name));
        only(name, groups.map_err(|error| explain(format_args!("cannot look at process {process}"), error))?)
    }

    fn all_of(process: u32, name: &str) -> io::Result<Vec<Self>> {
        // A page holds only the end of a long name.
        let is_named = |kept: String| kept == name || (kept.len() > 123 && name.ends_with(&kept));
        let pages = Page::<Group>::find(process)?.into_iter();
        let pages = pages.filter(|found| !found.page.clients().is_empty() && is_named(found.page.name.get()));
        Ok(pages.map(|found| Self { process, found }).collect())
    }

    /// The id of its process.
    pub fn process(&self) -> u32 {
        self.process
    }

    /// Whether it has yet to end. Afterwards its last figures can still be read.
    pub fn is_running(&self) -> bool {
        self.found.file().is_ok()
    }

    /// How many clients it has, counting the most threads that were ever attached at once.
    pub fn clients(&self) -> usize {
        self.found.page.clients().len()
    }

    /// How many fibers it has.
    pub fn fibers(&self) -> u64 {
        self.sum(|client| &client.fibers)
    }

    /// As [`Counters::calls`](crate::Counters::calls).
    pub fn calls(&self) -> u64 {
        self.sum(|client| &client.calls)
    }

    /// As [`Counters::crossings`](crate::Counters::crossings).
    pub fn crossings(&self) -> u64 {
        self.sum(|client| &client.crossings)
    }

    fn sum(&self, pick: fn(&Client) -> &Count) -> u64 {
        self.found.page.clients().iter().fold(0, |sum, client| sum.saturating_add(pick(client).get()))
    }
}

fn only(name: &str, mut groups: Vec<Monitor>) -> io::Result<Monitor> {
    // A forked child may still hold its parent's page, but has none of its threads.
    let has_thread = |group: &Monitor| {
        let mut threads = group.found.page.clients().iter().map(|client| client.thread.get());
        threads.any(|thread| fs::exists(format!("/proc/{}/task/{thread}", group.process)).unwrap_or(false))
    };
    groups.sort_by_cached_key(|group| (group.found.inode, !has_thread(group)));
    groups.dedup_by_key(|group| group.found.inode);
    let processes: Vec<_> = groups.iter().map(Monitor::process).collect();
    let (kind, problem) = match groups.pop() {
        Some(group) if groups.is_empty() => return Ok(group),
        Some(_) => {
            (io::ErrorKind::InvalidInput, format!("several groups are named {name:?}, in processes {processes:?}"))
        }
        None => (io::ErrorKind::NotFound, format!("no running group that this user may read is named {name:?}")),
    };
    Err(io::Error::new(kind, problem))
}
