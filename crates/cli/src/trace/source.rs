//! One page that is being traced.

use std::io;
use std::os::fd::OwnedFd;

use rustix::fs::{FlockOperation, flock};
use tollfree_observe::group::Group;
use tollfree_observe::trace::{Event, Reader, Trace};

use crate::inspect::Target;

/// The events of one page.
pub struct Source<'a> {
    pub target: &'a Target,
    pub group: Option<&'a Group>,
    pub reader: Reader<'a>,
    pub events: Vec<Event>,
    /// Locked, to keep other tracers away.
    _file: OwnedFd,
}

impl<'a> Source<'a> {
    pub fn open(target: &'a Target, group: Option<&'a Group>, trace: &'a Trace, file: OwnedFd) -> io::Result<Self> {
        let taken = |_| io::Error::other(format!("{} is being traced already", target.title()));
        flock(&file, FlockOperation::NonBlockingLockExclusive).map_err(taken)?;
        Ok(Self { target, group, reader: Reader::new(trace), events: Vec::new(), _file: file })
    }

    /// The name that an event refers to by number.
    pub fn site(&self, number: u32) -> String {
        self.group.map(|group| group.site(number)).unwrap_or_default()
    }
}
